"""Whether a drafter pays: a short race on held-out text, which is run and scored as evaluate.py's are."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from dataio.conversations import unmasked
from dataio.tokens import Corpus, as_batch
from support.console import note, progress_bar
from workshop.distilling.own_text import FILTERS
from workshop.evaluation.race import timed_turn
from workshop.evaluation.results import PLAIN
from workshop.evaluation.scoring import Sample, figures
from workshop.runtime.generator import BaseGenerator

PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 12, 64, 64
LEAST_GAIN = 1.05  # a smaller speed-up is within the noise of so short a timing


def openings(data: Corpus, length: int) -> Iterator[list[int]]:
    """From all over the held-out text: a conversation up to its first answer, or else a stretch of `length` tokens."""
    if data.starts:
        spans = data.segments[1].spans
    else:
        starts = np.unique(np.linspace(0, max(0, len(data.valid) - length), PROMPTS).astype(int))
        spans = np.stack([starts, starts + length], axis=1)
    for start, end in spans[:: -(-len(spans) // PROMPTS)]:
        window = as_batch([data.valid[start:end]])[0]
        is_masked = [*(window[1:] < 0).tolist(), False]
        count = 1 + is_masked.index(False) if is_masked[0] else length
        yield unmasked(window[:count]).tolist()


def judge(
    generator: BaseGenerator, draft: str, longest: int, data: Corpus, temperature: float, seconds: float
) -> str | None:
    """Race plain decoding, `draft` and the lookup, for about `seconds`. Returns the --draft that pays best, if any."""
    deadline = time.perf_counter() + seconds
    # Accepted lengths are taken with every draft made, and speeds as generate.py would run, with --draft-length auto.
    ways: dict[str, dict[str, Any]] = {
        PLAIN: {},
        "full": {"draft": draft, "draft_length": longest},
        draft: {"draft": draft},
        "ngram": {"draft": "ngram"},
    }
    samples: dict[str, list[Sample]] = {name: [] for name in ways}
    prompts = [ids[: generator.context - 1] for ids in openings(data, min(PROMPT_TOKENS, generator.context // 2))]
    sampling = {"max_new_tokens": min(NEW_TOKENS, generator.context // 2), "temperature": temperature} | FILTERS
    with progress_bar(prompts, desc="trying the drafter", leave=False, delay=2) as bar:
        for index, prompt in enumerate(bar):
            for name, options in ways.items():
                samples[name].append([timed_turn(generator, prompt, index, sampling | options)])
            if time.perf_counter() > deadline:
                break

    plain = samples.pop(PLAIN)
    found = {name: figures(samples[name], plain, greedy=False) for name in samples}
    lengths = {name: found[name]["avg_accept_length"] for name in found}
    # No drafter gains more than its accepted length, so whatever the clock shows beyond that is noise.
    speedups = {name: min(found[name]["speedup"], lengths[name]) for name in (draft, "ngram")}
    pays = "it pays" if speedups[draft] > LEAST_GAIN else "it does not pay"
    note(
        f"on {len(plain)} held-out prompt(s) at temperature {temperature:g}, its accepted length is "
        f"{lengths['full']:.2f} and it decodes at {speedups[draft]:.2f} times the plain rate, so {pays}; "
        f"--draft ngram reaches {lengths['ngram']:.2f} and {speedups['ngram']:.2f}"
    )
    best = max(speedups, key=speedups.__getitem__)
    return best if speedups[best] > LEAST_GAIN else None
