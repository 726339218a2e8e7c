"""What generate.py shows: the text, and the closing statistics."""

import json
from typing import Any

from config import PromptConfig
from workshop.runtime.completion import Completion, show


def output(ask: PromptConfig, prompt: str, completion: Completion) -> None:
    if ask.json:
        print(json.dumps(completion.finish(), ensure_ascii=False), flush=True)
    else:  # a trace would break up the text, so it goes first
        show(prompt, list(completion) if ask.trace else completion)


def summary(meta: dict[str, Any]) -> str:
    line = f"{meta['tokens']} tokens in {meta['seconds']:.2f} s, {meta['tok_per_s']:.1f} tokens/s, {meta['mode']}"
    if meta["mode"] == "speculative":
        line += (
            f", acceptance {meta['accept_rate']:.0%} ({meta['accepted']}/{meta['drafted']})"
            f", accepted length {meta['accept_length']:.2f}"
        )
    if "cached_tokens" in meta:
        line += f", {meta['cached_tokens']} of {len(meta['prompt_ids'])} prompt tokens cached"
    line = f"[{line}, finish: {meta['finish_reason']}]"
    if meta["rounds"] >= 10 and meta["drafted"] < meta["rounds"] / 2:
        line += "\nmost rounds had no draft, as none was found or worth its cost; --draft-length N ignores the cost"
    return line + (f"\nwarning: {meta['warning']}" if "warning" in meta else "")
