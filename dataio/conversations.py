"""Conversations to learn from: masking all but the answers, and packing them into windows.

A masked token is read but never predicted. It is stored as ~token, which is negative, so the mask
goes wherever the tokens go.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from dataio.bpe import Tokenizer
from dataio.chat_template import CHAT_TEMPLATE, Messages, render

GAP = "\ud800"  # half of a surrogate pair, which no text that has been read holds


def masked_tokens(messages: Messages, tokenizer: Tokenizer, end: int) -> list[int]:
    """From the end token before a conversation to its last answer. The next document's end token closes that."""
    answers = [message["content"] for message in messages if message["role"] == "assistant"]
    gapped = [message | {"content": GAP} if message["role"] == "assistant" else message for message in messages]
    layout = render(tokenizer.chat_template or CHAT_TEMPLATE, gapped, tokenizer.named, add_generation_prompt=False)
    ids: list[int] = []
    for context, answer in zip(layout.split(GAP), answers, strict=False):
        first, *rest = tokenizer.encode_rendered(context)
        if not ids and first != end:
            first, rest = end, [first, *rest]
        ids += [first, *(~token for token in rest), *tokenizer.encode(answer)]  # `first` ends the answer before
    return ids


def unmasked(windows: Tensor) -> Tensor:
    return torch.where(windows < 0, ~windows, windows)


def segment_edges(starts: np.ndarray, window: int) -> np.ndarray:
    """Where each document starts, and where one that is longer than a window goes on in the next."""
    long = (np.diff(starts) > window).nonzero()[0]
    return np.unique(np.concatenate([starts, *(np.arange(starts[i], starts[i + 1], window) for i in long)]))


@lru_cache(maxsize=2)
def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def packed_window(tokens: np.ndarray, edges: np.ndarray, window: int, seed: int, index: int) -> np.ndarray:
    """Segments one after another, so that no answer comes without its question.

    Each pass shuffles them anew, or the model would learn an answer from the one before it in the file.
    """
    count = len(edges) - 1
    epoch, place = divmod(index * window * count // len(tokens), count)
    order, parts = shuffled(count, seed, epoch), list[np.ndarray]()
    while sum(map(len, parts)) <= window:
        segment = order[(place + len(parts)) % count]
        parts.append(tokens[edges[segment] + bool(parts) : edges[segment + 1] + 1])  # neighbours share an end token
    return np.concatenate(parts)[: window + 1]
