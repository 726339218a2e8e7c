"""Text that the target writes, for a drafter to learn from."""

import json
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch

from config import SampleConfig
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
    partial, limit = path.with_name(path.name + ".partial"), min(limit or generator.context, generator.context)
    lines = partial.read_bytes().split(b"\n")[:-1] if partial.exists() else []  # a kill may have left half a line
    written, sample = sum(json.loads(line)["tokens"] for line in lines), len(lines)
    with open(partial, "ab") as file, progress_bar(desc="writing text", total=n_tokens, initial=written) as bar:
        file.truncate(sum(map(len, lines)) + len(lines))
        while written < n_tokens:
            if any(prompts):
                texts = [answer(generator, prompts[sample % len(prompts)], seed, sample, limit)]
            else:
                texts = write_freely(generator.target, generator.tokenizer, n_tokens - written, [seed, sample], limit)
            for ids, count in texts:
                text = generator.tokenizer.inner.decode(ids, skip_special_tokens=False)  # a template's tokens stay
                file.write(json.dumps({"text": text, "tokens": count}).encode() + b"\n")
                bar.update(max(0, min(count, n_tokens - written)))
                written, sample = written + count, sample + 1
    partial.replace(path)


def answer(generator: Any, prompt: str, seed: int, sample: int, limit: int) -> tuple[list[int], int]:
    """The prompt with its answer, and how many tokens that took."""
    request: Any = [{"role": "user", "content": prompt}] if generator.tokenizer.chat_template else prompt
    meta = generator.stream(request, sample, seed=seed, max_new_tokens=limit).finish()
    ids = (meta["prompt_ids"] + meta["ids"])[len(generator.tokenizer.encode("", bos=True)) :]
    return ids[:-1] if meta["finish_reason"] == "eos" else ids, meta["tokens"]


@torch.inference_mode()
def write_freely(
    model: Any, tokenizer: Any, n_tokens: int, seeds: list[int], limit: int
) -> list[tuple[list[int], int]]:
    """Texts that need no prompt are all as long as each other at every step, so many can be written at once."""
    one = model.new_cache(limit).rows
    most, room = (4096, torch.cuda.get_device_properties(one.device).total_memory // 8) if one.is_cuda else (128, 2**31)
    count = max(1, min(-(-n_tokens // limit), most, room // one.nbytes))
    cache, cfg = model.new_cache(limit, count), SampleConfig()
    rng = torch.Generator(one.device).manual_seed(int(np.random.default_rng(seeds).integers(2**63)))
    # Left to itself, a model nearly always opens with one kind of text. A random token leads into every kind.
    bos = torch.tensor(tokenizer.encode("", bos=True), device=one.device).expand(count, -1)
    tokens = [torch.cat([bos, torch.randint(tokenizer.vocab_size, (count, 1), generator=rng, device=one.device)], 1)]
    for _ in progress_bar(range(limit - bos.shape[1]), desc=f"{count} texts at once", leave=False):
        logits = model.forward_trunk(tokens[-1], cache, n_logits=1)[1][:, 0, : tokenizer.vocab_size].float()
        best = logits.topk(min(cfg.top_k, logits.shape[1]))
        p = (best.values / cfg.temperature).softmax(-1)
        tokens.append(best.indices.gather(1, (p * (p.cumsum(-1) - p < cfg.top_p)).multinomial(1, generator=rng)))
    rows, breaks = torch.cat(tokens, dim=1).tolist(), {*tokenizer.eos_ids, *bos[0].tolist()}
    runs = [(ended, list(ids)) for row in rows for ended, ids in groupby(row, breaks.__contains__)]
    return [(ids, len(ids)) for ended, ids in runs if not ended] or [([], count * limit)]
