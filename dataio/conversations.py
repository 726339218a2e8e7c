"""Conversations to learn from: masking all but the answers, and packing them into windows.

A masked token is read but never predicted. It is stored as ~token, which is negative, so the mask
goes wherever the tokens go.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from config import require
from dataio.bpe import Tokenizer
from dataio.chat_template import CHAT_TEMPLATE, Messages, render
from dataio.messages import BARE_PROMPT, is_learned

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
    if messages[0]["role"] == BARE_PROMPT:
        prompt, answer = tokenizer.encode_parts([message["content"] for message in messages])
        start = [token for token in tokenizer.encode("", bos=True) if token != end]
        return [end, *(~token for token in start + prompt), *answer]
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


class Segments(NamedTuple):
    """The stretches of a stream of tokens that are worth reading, and what that leaves of its conversations."""

    spans: np.ndarray  # [n, 2]: each one's first token and its last
    size: int  # the tokens in them all
    lost: np.ndarray  # [m, 2]: the stretches that are cut off
    n_cut: int  # conversations that lose their end
    n_dropped: int  # those of them that keep no answer
    longest: int  # conversation


def find_segments(tokens: np.ndarray, starts: np.ndarray, window: int, cut: bool = True) -> Segments:
    """A text goes on from one window to the next. A conversation is `cut` after its first, which has the question."""
    lengths = np.diff(starts)
    long = (lengths > window).nonzero()[0]
    edges = np.unique(np.concatenate([starts, *(np.arange(starts[i], starts[i + 1], window) for i in long)]))
    spans = np.stack([edges[:-1], edges[1:]], axis=1)
    has_targets = np.maximum.reduceat(tokens[1:], edges[:-1]) >= 0

    is_conversation = np.minimum.reduceat(tokens, starts[:-1]) < 0
    is_cut = is_conversation & (lengths > window) & cut
    document = np.searchsorted(starts, edges[:-1], side="right") - 1
    is_first = edges[:-1] == starts[document]
    is_lost = is_cut[document] & ~is_first
    kept = spans[has_targets & ~is_lost]
    n_dropped = int((is_cut[document] & is_first & ~has_targets).sum())
    longest = int(lengths[is_conversation].max(initial=0))
    return Segments(kept, int(np.diff(kept).sum()) + 1, spans[is_lost], int(is_cut.sum()), n_dropped, longest)


def lost_targets(tokens: np.ndarray, segments: Segments) -> Iterator[np.ndarray]:
    for start, end in segments.lost:
        predicted = tokens[start + 1 : end + 1]
        yield predicted[predicted >= 0]


@lru_cache(maxsize=2)
def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def packed_window(tokens: np.ndarray, segments: Segments, window: int, seed: int, index: int) -> np.ndarray:
    """Segments one after another, so that no answer comes without its question.

    Each pass shuffles them anew, or the model would learn an answer from the one before it in the file.
    """
    count = len(segments.spans)
    epoch, place = divmod(index * window * count // segments.size, count)
    order = shuffled(count, seed, epoch)
    parts: list[np.ndarray] = []
    while sum(map(len, parts)) <= window:
        start, end = segments.spans[order[(place + len(parts)) % count]]
        parts.append(tokens[start + bool(parts) : end + 1])  # neighbours share an end token
    return np.concatenate(parts)[: window + 1]
