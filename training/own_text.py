"""Text that the target writes, for a drafter to learn from."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from console import progress_bar

# For a model that cannot write from nothing, when --prompts gives it none.
TOPICS = (
    "Explain how bread rises.", "Write a short Python function, and say what it does.", "Plan a weekend trip.",
    "What is 15% of 240? Show the steps.", "Describe a harbour at dawn.", "Write a polite letter to a landlord.",
)  # fmt: skip


def write_own_text(
    generator: Any, n_tokens: int, seed: int, path: Path, prompts: Sequence[str] = ("",), limit: int | None = None
) -> None:
    """The text that a drafter meets in use is the model's own. After an interruption this carries on."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial, tokenizer = path.with_name(path.name + ".partial"), generator.tokenizer
    lines = partial.read_bytes().split(b"\n")[:-1] if partial.exists() else []  # a kill may have left half a line
    written, sample = sum(json.loads(line)["tokens"] for line in lines), len(lines)
    with open(partial, "ab") as file, progress_bar(desc="writing text", total=n_tokens, initial=written) as bar:
        file.truncate(sum(map(len, lines)) + len(lines))
        while written < n_tokens:
            prompt = prompts[sample % len(prompts)]
            request: Any = [{"role": "user", "content": prompt}] if tokenizer.chat_template else prompt
            if not prompt:  # filters would always start with the commonest kind of text, and never reach the others
                first = generator.stream(
                    "", sample, seed=seed, max_new_tokens=1, temperature=1, top_k=0, top_p=1
                ).finish()
                request = first["prompt_ids"] + first["ids"]
            meta = generator.stream(request, sample, seed=seed, max_new_tokens=limit or generator.context).finish()
            ids = (meta["prompt_ids"] + meta["ids"])[len(tokenizer.encode("", bos=True)) :]
            ids = ids[:-1] if meta["finish_reason"] == "eos" else ids
            text = tokenizer.inner.decode(ids, skip_special_tokens=False)  # a template's special tokens stay
            file.write(json.dumps({"text": text, "tokens": meta["tokens"]}).encode() + b"\n")
            bar.update(min(meta["tokens"], n_tokens - written))
            written, sample = written + meta["tokens"], sample + 1
    partial.replace(path)
