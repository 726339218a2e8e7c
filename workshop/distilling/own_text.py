"""Text that the target writes, for a drafter to learn from."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import numpy as np
import torch

from config import (
    SampleConfig,
)
from dataio.bpe import Tokenizer
from dataio.saving import append_line, recover_lines
from decoding.engine import fetch
from decoding.history import History
from decoding.probabilities import probabilities
from decoding.randomness import Randomness
from support.console import progress_bar
from workshop.evaluation.prompt_sets import request_for
from workshop.models.llama import LanguageModel
from workshop.runtime.batch import Order
from workshop.runtime.completion import Completion
from workshop.runtime.generator import BaseGenerator

# For a model that cannot write from nothing, when --prompts gives it none.
TOPICS = (
    "Explain how bread rises.", "Write a short Python function, and say what it does.", "Plan a weekend trip.",
    "What is 15% of 240? Show the steps.", "Describe a harbour at dawn.", "Write a polite letter to a landlord.",
)  # fmt: skip

Texts = list[tuple[list[int], int]]  # each text's tokens, and how many of them the model generated


def token_counts(path: Path) -> list[int]:
    """Of each text in a file. Texts that were written at once stay or go together, as only so can they be repeated."""
    records = recover_lines(path)
    while records and records[-1].get("more"):
        records.pop()
    return [record["tokens"] for record in recover_lines(path, len(records))]


def collect(
    write: Callable[[int, int], Texts], tokenizer: Tokenizer, n_tokens: int, path: Path, in_time: Callable[[int], bool]
) -> None:
    """Call `write(texts so far, tokens lacking)` until there is enough, or `in_time(tokens so far)` no longer holds.

    After an interruption this carries on.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):  # where earlier versions left unfinished writing
        path.with_name(path.name + ".partial").replace(path)
    counts = token_counts(path)
    with progress_bar(desc="writing text", total=n_tokens, initial=sum(counts)) as bar:
        while (lacking := n_tokens - sum(counts)) > 0 and in_time(sum(counts)):
            texts = write(len(counts), lacking)
            for number, (ids, count) in enumerate(texts, start=1):
                text = tokenizer.inner.decode(ids, skip_special_tokens=False)  # a template's tokens stay
                append_line(path, {"text": text, "tokens": count, "more": number < len(texts)})
                counts.append(count)
            bar.update(min(n_tokens, sum(counts)) - bar.n)


@torch.inference_mode()
def write_freely(
    model: LanguageModel,
    tokenizer: Tokenizer,
    n_tokens: int,
    rng: Randomness,
    limit: int,
    temperature: float = SampleConfig.temperature,
    deadline: float = math.inf,
) -> Texts:
    """Texts that need no prompt are all as long as each other at every step, so many can be written at once."""
    count = max(1, min(-(-n_tokens // limit), 128, 2**31 // model.new_cache(limit).rows.nbytes))
    cache, bos = model.new_cache(limit, count), tokenizer.encode("", bos=True)
    history = History(bos, limit, SampleConfig(temperature=temperature), tokenizer)  # with no penalties, one serves all
    # Left to itself, a model nearly always opens with one kind of text. A random token leads into every kind.
    rows = [[*bos, rng.choose(np.ones(tokenizer.vocab_size), len(bos))] for _ in range(count)]
    for _ in progress_bar(range(limit - len(bos)), desc=f"{count} texts at once", leave=False):
        unread = torch.tensor([row[cache.length :] for row in rows], device=cache.rows.device)
        logits = model.forward_trunk(unread, cache, n_logits=1)[1].transpose(0, 1)
        for row, scores in zip(rows, fetch(logits, history.top), strict=True):
            row.append(rng.choose(probabilities(scores, history), len(row)))
        if time.perf_counter() > deadline:
            break
    breaks = {*tokenizer.eos_ids, *bos}
    runs = [(ended, list(ids)) for row in rows for ended, ids in groupby(row, breaks.__contains__)]
    return [(ids, len(ids)) for ended, ids in runs if not ended] or [([], count * limit)]


Prompt = str | list[str]  # alone, or after its system message
PARALLEL = 16  # answers that the model writes at once, on an engine that gains by it
LEAST_WINDOWS = 3  # of its own text, however little time there is


def write_own_text(
    generator: BaseGenerator,
    n_tokens: int,
    seed: int,
    path: Path,
    prompts: Sequence[Prompt] = ("",),
    limit: int | None = None,
    template_options: dict[str, object] | None = None,
    temperature: float = SampleConfig.temperature,
    deadline: float = math.inf,
) -> None:
    """The text that a drafter meets in use is the model's own. At the `deadline`, a few windows are enough."""
    tokenizer = generator.tokenizer
    length = min(limit or generator.context, generator.context)
    answers: Iterator[Completion] | None = None

    def order(sample: int) -> Order:
        prompt = prompts[sample % len(prompts)]
        system, text = ("", prompt) if isinstance(prompt, str) else prompt
        request = request_for("", (text,), [], bool(tokenizer.chat_template), system)
        sampling = {"seed": seed, "max_new_tokens": length, "temperature": temperature}
        return Order(request, sample, {**sampling, "template_options": template_options})

    def write(sample: int, lacking: int) -> Texts:
        nonlocal answers
        if not any(prompts):
            rng = Randomness(seed, sample)
            return write_freely(generator.target_model, tokenizer, lacking, rng, length, temperature, deadline)
        if answers is None:  # no more at once than could be needed
            parallel = min(PARALLEL, -(-lacking // length)) if generator.target_engine.shares_passes else 1
            answers = generator.stream_many(map(order, itertools.count(sample)), parallel)
        meta = next(answers).finish()
        ids = (meta["prompt_ids"] + meta["ids"])[len(tokenizer.encode("", bos=True)) :]
        return [(ids[:-1] if meta["finish_reason"] == "eos" else ids, meta["tokens"])]

    def in_time(written: int) -> bool:
        return written < LEAST_WINDOWS * length or time.perf_counter() < deadline

    collect(write, tokenizer, n_tokens, path, in_time)
