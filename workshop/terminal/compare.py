"""generate.py --compare: one request decoded plainly and speculatively, side by side."""

import json
from collections.abc import Callable
from itertools import islice
from os.path import commonprefix
from typing import Any

from config import require
from support.console import as_installed, note
from workshop.runtime.completion import Completion

Meta = dict[str, Any]
Decode = Callable[[], Completion]
LITTLE_GAIN = 1.1  # a speed-up below this is explained
WARM_UP_TOKENS, MOST_RUNS, ENOUGH_SECONDS = 8, 15, 2.0


def compare(
    plain: Decode,
    speculative: Decode,
    prompt: str,
    as_json: bool,
    one_draft: Decode | None = None,
    is_near_tie: Callable[[int], bool] = lambda index: False,
) -> None:
    """Print the text once, or both texts if they differ, and then the figures.

    Texts that differ are an error, unless `is_near_tie` finds one at the first token that does.
    If speculation gains little because it seldom drafts, `one_draft` is timed as well, to show why.
    """
    first, second, runs = race(plain, speculative)
    for meta in (first, second) if as_json or first["ids"] != second["ids"] else (first,):
        print(json.dumps(meta, ensure_ascii=False) if as_json else prompt + meta["text"], flush=True)
    note(comparison(first, second, runs))
    if first["ids"] != second["ids"]:
        agreed = len(commonprefix([first["ids"], second["ids"]]))
        remedy = as_installed("run python check.py with the same --ckpt and --draft to find the cause")
        require(is_near_tie(agreed), f"the texts differ after {agreed} tokens, and that was no near-tie; {remedy}")
        note(f"The texts differ after {agreed} tokens, where rounding decided a near-tie. Try another --seed.")
    if "warning" in first:
        note(f"warning: {first['warning']}")
    if second["tok_per_s"] < LITTLE_GAIN * first["tok_per_s"]:
        if one_draft and second["drafted"] < second["rounds"] / 2:
            note(reason(*race(plain, one_draft)[:2], "a round that asks for one draft"))
        else:
            note(reason(first, second, "a round"))


def reason(plain: Meta, speculative: Meta, kind: str) -> str:
    step = plain["seconds"] / plain["tokens"]
    steps = speculative["seconds"] / speculative["rounds"] / step
    return (
        f"Drafting gains little here: a plain step takes {1000 * step:.2f} ms, and {kind} takes {steps:.2f} "
        f"times as long to give {speculative['accept_length']:.2f} tokens."
    )


def race(plain: Decode, speculative: Decode) -> tuple[Meta, Meta, int]:
    """The median run of each, and the number of runs. They take turns, as a machine's speed drifts."""
    for decode in (plain, speculative):  # the first steps are slow, while weights and code reach the CPU's caches
        completion = decode()
        list(islice(completion.tokens, min(WARM_UP_TOKENS, completion.limit)))
    laps: list[tuple[Meta, Meta]] = []
    while len(laps) < MOST_RUNS and sum(a["seconds"] + b["seconds"] for a, b in laps) < ENOUGH_SECONDS:
        laps.append((plain().finish(), speculative().finish()))
    first, second = (sorted(runs, key=lambda run: run["seconds"])[len(laps) // 2] for runs in zip(*laps, strict=True))
    return first, second, len(laps)


def comparison(plain: Meta, speculative: Meta, runs: int) -> str:
    prefill = len(plain["prompt_ids"]) > 1  # speculation reads the prompt in a pass of its own
    lines = ["", f"{'':12}{'tokens':>8}{'passes':>8}{'tokens/s':>10}{'speed-up':>10}"]
    for meta, passes in [(plain, plain["tokens"]), (speculative, speculative["rounds"] + prefill)]:
        speedup = meta["tok_per_s"] / plain["tok_per_s"]
        lines.append(f"{meta['mode']:12}{meta['tokens']:8}{passes:8}{meta['tok_per_s']:10,.1f}{speedup:9.2f}x")
    if plain["ids"] == speculative["ids"]:
        lines.append("Both wrote the same text, token for token.")
    timed = f"the median of {runs} runs" if runs > 1 else "one run"
    return "\n".join([*lines, f"Each speed is {timed} after a warm-up, and includes reading the prompt."])
