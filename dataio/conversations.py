"""Conversations to learn from: masking all but the answers, and packing them into windows.

A masked token is read but never predicted. It is stored as ~token, which is negative, so the mask
goes wherever the tokens go.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from torch import Tensor

from config import require
from dataio.bpe import Tokenizer
from dataio.chat_template import CHAT_TEMPLATE, Messages, render
from dataio.messages import is_learned

GAP = "\ud800"  # halves of surrogate pairs, which no text that has been read holds
ANSWER_END = "\ud802"


def laid_out(messages: Messages, tokenizer: Tokenizer, options: Mapping[str, object]) -> list[tuple[str, str]]:
    """For each answer, the template's text before it, and what the template makes of the answer itself.

    A template may drop an old answer's reasoning, or wrap a new one's in tags, so it must see the real answers. A mark
    after each shows where it ends. It begins where the text parts from that of a conversation with gaps for answers.
    """

    def up_to_each_answer(answer: Callable[[dict[str, Any]], dict[str, Any]]) -> list[str]:
        marked = [answer(message) if message["role"] == "assistant" else message for message in messages]
        template = tokenizer.chat_template or CHAT_TEMPLATE
        return render(template, marked, tokenizer.named, **options, add_generation_prompt=False).split(ANSWER_END)[:-1]

    real = up_to_each_answer(lambda message: message | {"content": message["content"] + ANSWER_END})
    gapped = up_to_each_answer(lambda message: {"role": "assistant", "content": GAP + ANSWER_END})
    count = sum(message["role"] == "assistant" for message in messages)
    require(len(real) == len(gapped) == count, "the model's chat template drops or repeats an answer; use plain text")
    starts = [len(commonprefix(pair)) for pair in zip(real, gapped, strict=True)]
    return [(text[:start], text[start:]) for text, start in zip(real, starts, strict=True)]


def masked_tokens(
    messages: Messages, tokenizer: Tokenizer, end: int, template_options: Mapping[str, object] | None = None
) -> list[int]:
    """From the end token before a conversation to its last answer. The next document's end token closes that."""
    last = max((i for i, message in enumerate(messages) if is_learned(message)), default=-1)
    learned = [is_learned(message) for message in messages[: last + 1] if message["role"] == "assistant"]
    pairs = laid_out(tokenizer.escaped(messages), tokenizer, tokenizer.escaped(template_options or {}))
    parts = tokenizer.encode_parts([text for pair in pairs[: len(learned)] for text in pair])
    ids: list[int] = []
    for number, is_wanted in enumerate(learned):
        context = parts[2 * number]
        if number == 0 and context[:1] != [end]:
            context = [end, *context]
        closing = 1 if number == 0 or learned[number - 1] else 0  # the first token ends the answer before
        ids += context[:closing] + [~token for token in context[closing:]]
        ids += [token if is_wanted else ~token for token in parts[2 * number + 1]]
    return ids


def unmasked(windows: Tensor) -> Tensor:
    return torch.where(windows < 0, ~windows, windows)


def segment_edges(starts: np.ndarray, window: int) -> np.ndarray:
    """Where each document starts, and where one that is longer than a window goes on in the next."""
    long = (np.diff(starts) > window).nonzero()[0]
    return np.unique(np.concatenate([starts, *(np.arange(starts[i], starts[i + 1], window) for i in long)]))


def has_targets(tokens: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """For each segment, whether any of the tokens that it predicts is not masked."""
    return np.maximum.reduceat(tokens[1:], edges[:-1]) >= 0


@lru_cache(maxsize=2)
def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def packed_window(
    tokens: np.ndarray, segments: np.ndarray, size: int, window: int, seed: int, index: int
) -> np.ndarray:
    """`segments` [n, 2], of `size` tokens in all, one after another, so that no answer comes without its question.

    Each pass shuffles them anew, or the model would learn an answer from the one before it in the file.
    """
    count = len(segments)
    epoch, place = divmod(index * window * count // size, count)
    order = shuffled(count, seed, epoch)
    parts: list[np.ndarray] = []
    while sum(map(len, parts)) <= window:
        start, end = segments[order[(place + len(parts)) % count]]
        parts.append(tokens[start + bool(parts) : end + 1])  # neighbours share an end token
    return np.concatenate(parts)[: window + 1]
