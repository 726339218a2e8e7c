"""Whether a drafter pays: what it must reach, and what it did reach. Both are taken by the clock."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from dataio.conversations import unmasked
from dataio.tokens import as_batch
from decoding.completion import Completion
from support.console import note, progress_bar

PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 12, 64, 64
TIMED_PASSES = 9
LEAST_GAIN = 1.05  # a smaller speed-up is within the noise of so short a timing


def openings(tokens: np.ndarray, length: int) -> Iterator[list[int]]:
    """Stretches from all over the held-out text."""
    for start in np.unique(np.linspace(0, max(0, len(tokens) - length), PROMPTS).astype(int)):
        yield unmasked(as_batch([tokens[start : start + length]]))[0].tolist()


def pass_seconds(completion: Completion) -> float:
    """The median of a few passes, and so not the first, which reads the prompt."""
    times = [time.perf_counter()]
    completion.readers.append(lambda record: times.append(time.perf_counter()))
    while len(times) <= TIMED_PASSES and not completion.finish_reason:
        completion.advance()
    return float(np.median(np.diff(times)))


def note_break_even(
    stream: Callable[..., Completion], context: int, draft: object, longest: int, held_out: np.ndarray
) -> None:
    """A round that takes as long as c plain steps must give c tokens. Untrained drafts take as long as good ones."""
    prompt = next(openings(held_out, min(PROMPT_TOKENS, context // 4 + 1)))
    new_tokens = min(TIMED_PASSES * (longest + 1), context - len(prompt))
    complete = partial(stream, prompt, max_new_tokens=new_tokens, ignore_eos=True)
    plain = complete()
    step = pass_seconds(plain)
    round = pass_seconds(complete(spec=True, draft=draft, draft_length=longest))
    note(
        f"to break even on the {plain.meta['engine']} engine, it needs an accepted length of about "
        f"{max(1, round / step):.1f} with {longest} draft(s) in a round"
    )


def judge(
    stream: Callable[..., Completion],
    context: int,
    draft: str,
    longest: int,
    held_out: np.ndarray,
    temperature: float,
    seconds: float,
) -> str | None:
    """Race plain decoding, `draft` and the lookup, for about `seconds`. Returns the --draft that pays best, if any."""
    deadline = time.perf_counter() + seconds
    # Accepted lengths are taken with every draft made, and speeds as generate.py would run, with --draft-length auto.
    decoders: dict[str, dict[str, Any]] = {
        "plain": {},
        "full": {"spec": True, "draft": draft, "draft_length": longest},
        draft: {"spec": True, "draft": draft},
        "ngram": {"spec": True, "draft": "ngram"},
    }
    totals: dict[str, Counter[str]] = {name: Counter() for name in decoders}
    prompts = list(openings(held_out, min(PROMPT_TOKENS, context // 2)))
    sampling: dict[str, Any] = {"max_new_tokens": min(NEW_TOKENS, context // 2), "temperature": temperature}
    raced = 0
    with progress_bar(prompts, desc="trying the drafter", leave=False, delay=2) as bar:
        for prompt in bar:
            for name, options in decoders.items():
                meta = stream(prompt, **sampling, **options).finish()
                totals[name].update({key: meta[key] for key in ("tokens", "seconds", "rounds")})
            raced += 1
            if time.perf_counter() > deadline:
                break

    rates = {name: max(1, total["tokens"]) / total["seconds"] for name, total in totals.items()}
    lengths = {name: total["tokens"] / max(1, total["rounds"]) for name, total in totals.items()}
    # No drafter gains more than its accepted length, so whatever the clock shows beyond that is noise.
    speedups = {name: min(rates[name] / rates["plain"], lengths[name]) for name in (draft, "ngram")}
    pays = "it pays" if speedups[draft] > LEAST_GAIN else "it does not pay"
    note(
        f"on {raced} held-out prompt(s) at temperature {temperature:g}, its accepted length is {lengths['full']:.2f} "
        f"and it decodes at {speedups[draft]:.2f} times the plain rate, so {pays}; "
        f"--draft ngram reaches {lengths['ngram']:.2f} and {speedups['ngram']:.2f}"
    )
    best = max(speedups, key=speedups.__getitem__)
    return best if speedups[best] > LEAST_GAIN else None
