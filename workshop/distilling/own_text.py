"""Text that the target writes, for a drafter to learn from."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch

from config import DistillConfig, SampleConfig, require
from dataio.bpe import Tokenizer
from dataio.chat_template import Messages
from dataio.layouts import ANSWER_START
from dataio.saving import append_line, recover_lines
from decoding.engine import fetch
from decoding.history import History
from decoding.probabilities import probabilities
from decoding.randomness import Randomness
from support.console import note, progress_bar
from workshop.distilling.states import StateFiles
from workshop.evaluation.prompt_sets import request_for
from workshop.evaluation.race import fitting_tokens
from workshop.models.llama import LanguageModel
from workshop.runtime.batch import Order
from workshop.runtime.completion import Completion
from workshop.runtime.generator import BaseGenerator

# For a model that cannot write from nothing, when --prompts gives it none.
TOPICS = (
    "Explain how bread rises.", "Write a short Python function, and say what it does.", "Plan a weekend trip.",
    "What is 15% of 240? Show the steps.", "Describe a harbour at dawn.", "Write a polite letter to a landlord.",
)  # fmt: skip

FILTERS: dict[str, Any] = {"top_k": 50, "top_p": 0.95}  # fixed, so that a lost file is written again as it was

Texts = list[tuple[list[int], int, list[int]]]  # each text's tokens, how many the model generated, and its prompt's


def token_counts(path: Path) -> list[int]:
    """Of each text in a file. Texts that were written at once stay or go together, as only so can they be repeated."""
    records = recover_lines(path)
    while records and records[-1].get("more"):
        records.pop()
    return [record["tokens"] for record in recover_lines(path, len(records))]


def collect(
    write: Callable[[int, int], Texts], tokenizer: Tokenizer, n_tokens: int, path: Path, deadline: float, least: int
) -> None:
    """Call `write(texts so far, tokens lacking)` until there is enough, or the `least` and no time for more.

    After an interruption this carries on.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):  # where earlier versions left unfinished writing
        path.with_name(path.name + ".partial").replace(path)
    counts = token_counts(path)
    decode = partial(tokenizer.inner.decode, skip_special_tokens=False)  # a template's tokens stay
    total = n_tokens if deadline == math.inf else None  # with a deadline, nobody knows how much there will be
    with progress_bar(desc="writing text", total=total, initial=sum(counts), unit=" tokens") as bar:
        while (lacking := n_tokens - sum(counts)) > 0 and (sum(counts) < least or time.perf_counter() < deadline):
            texts = write(len(counts), lacking)
            for number, (ids, count, prompt) in enumerate(texts, start=1):
                record = {"text": decode(ids), "tokens": count, "more": number < len(texts)}
                append_line(path, record | ({ANSWER_START: len(decode(prompt))} if prompt else {}))
                counts.append(count)
            bar.update(min(n_tokens, sum(counts)) - bar.n)


@torch.inference_mode()
def write_freely(
    model: LanguageModel,
    tokenizer: Tokenizer,
    n_tokens: int,
    rng: Randomness,
    limit: int,
    temperature: float = DistillConfig.own_temperature,
    deadline: float = math.inf,
) -> Texts:
    """Texts that need no prompt are all as long as each other at every step, so many can be written at once."""
    count = max(1, min(-(-n_tokens // limit), 128, 2**31 // model.new_cache(limit).rows.nbytes))
    cache, bos = model.new_cache(limit, count), tokenizer.encode("", bos=True)
    sampling = SampleConfig(max_new_tokens=limit, temperature=temperature, **FILTERS)
    history = History(bos, limit, sampling, tokenizer)  # with no penalties, one serves all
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
    return [(ids, len(ids), []) for ended, ids in runs if not ended] or [([], count * limit, [])]


Prompt = str | list[str] | Messages  # a text alone, a text after its system message, or given turns
PARALLEL = 16  # answers that the model writes at once, on an engine that gains by it
LEAST_WINDOWS = 3  # of its own text, however little time there is
MORE_ROOM = "give shorter --prompts or, for a drafter in a file of its own, a higher --max-seq-len"


def as_request(prompt: Prompt, tokenizer: Tokenizer) -> str | Messages:
    parts: list[Any] = ["", prompt] if isinstance(prompt, str) else prompt
    if isinstance(parts[0], dict):
        return parts
    return request_for("", (parts[1],), [], bool(tokenizer.chat_template), parts[0])


def write_own_text(
    generator: BaseGenerator,
    n_tokens: int,
    seed: int,
    path: Path,
    prompts: Sequence[Prompt] = ("",),
    limit: int | None = None,
    template_options: dict[str, object] | None = None,
    temperature: float = DistillConfig.own_temperature,
    deadline: float = math.inf,
    states: StateFiles | None = None,
) -> None:
    """The text that a drafter meets in use is the model's own. At the `deadline`, a few windows are enough."""
    watching = {"draft": states.new_onlooker, "draft_length": 1, "verify": "match"} if states else {}
    tokenizer = generator.tokenizer
    length = min(limit or generator.context, generator.context)
    answers: Iterator[Completion] | None = None

    n_too_long = 0

    def fitting() -> Iterator[list[int]]:
        nonlocal n_too_long
        for prompt in prompts:
            if ids := fitting_tokens(as_request(prompt, tokenizer), tokenizer, template_options, length - 1):
                yield ids
            else:
                n_too_long += 1
        require(n_too_long < len(prompts), f"no prompt leaves room for an answer in {length:,} tokens; {MORE_ROOM}")

    def orders(first: int) -> Iterator[Order]:
        for sample, ids in itertools.islice(enumerate(itertools.cycle(fitting())), first, None):
            sampling = {"seed": seed, "max_new_tokens": length - 1 - len(ids), "temperature": temperature}
            yield Order(ids, sample, sampling | FILTERS | watching)

    def write(sample: int, lacking: int) -> Texts:
        nonlocal answers
        if not any(prompts):
            rng = Randomness(seed, sample)
            return write_freely(generator.target_model, tokenizer, lacking, rng, length, temperature, deadline)
        if answers is None:  # no more at once than could be needed
            parallel = min(PARALLEL, -(-lacking // length)) if generator.target_engine.shares_passes else 1
            answers = generator.stream_many(orders(sample), parallel)
        meta = next(answers).finish()
        prompt = meta["prompt_ids"][len(tokenizer.encode("", bos=True)) :]
        answer = meta["ids"][:-1] if meta["finish_reason"] == "eos" else meta["ids"]
        if states:
            states.keep_oldest_answer(meta["prompt_ids"] + answer)
        return [(prompt + answer, meta["tokens"], prompt)]

    collect(write, tokenizer, n_tokens, path, deadline, LEAST_WINDOWS * length)
    if n_too_long:
        note(f"skipped {n_too_long:,} prompt(s) that leave no room for an answer in {length:,} tokens; {MORE_ROOM}")
