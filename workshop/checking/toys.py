"""Tokenizers and models so small that every text which they can write can be listed."""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import tokenizers
import torch
from torch import Tensor

from dataio.bpe import BYTE_OF, END_OF_TEXT, Tokenizer
from model import Cache

Table = Callable[[tuple[int, ...]], Any]  # the tokens so far -> the next token's logits


@cache
def toy_tokenizer(*pieces: str) -> Tokenizer:
    """Token 0 is the end of text, and token i + 1 is pieces[i]."""
    spell = {byte: char for char, byte in BYTE_OF.items()}
    names = [END_OF_TEXT] + ["".join(spell[byte] for byte in piece.encode()) for piece in pieces]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({name: i for i, name in enumerate(names)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens([END_OF_TEXT])
    return Tokenizer(inner)


class TableModel:
    """Its logits are `table(tokens so far)`. It keeps those tokens in the cache, so a wrong rollback shows."""

    def __init__(self, table: Table, vocab_size: int, context: int = 256) -> None:
        self.table: Table = cache(lambda tokens: np.array(table(tokens), np.float32))
        self.cfg = SimpleNamespace(
            vocab_size=vocab_size, max_seq_len=context, n_mtp=0, n_layers=1, dim=1, active_weights_per_layer=1
        )

    def to(self, device: torch.device) -> "TableModel":
        return self

    def new_cache(self, capacity: int) -> Cache:
        return Cache(torch.empty(capacity, 1, dtype=torch.long))

    def forward_trunk(self, tokens: Tensor, cache: Cache, n_logits: int) -> tuple[Tensor, Tensor]:
        rows = cache.rows.numpy()[:, 0]
        start = cache.claim(tokens.shape[1])
        rows[start : cache.length] = tokens.numpy()[0]
        ends = range(cache.length - n_logits + 1, cache.length + 1)
        logits = np.array([[self.table(tuple(rows[:end].tolist())) for end in ends]])
        return tokens[..., None], torch.from_numpy(logits)


def random_table(vocab_size: int, seed: int, spread: float = 1.0, context: int = 256) -> TableModel:
    """Other logits after every text. The larger the `spread`, the further they are from uniform."""

    def table(tokens: tuple[int, ...]) -> np.ndarray:
        return np.random.default_rng([seed, len(tokens), *tokens]).normal(0, spread, vocab_size)

    return TableModel(table, vocab_size, context)


def blurred(model: TableModel, seed: int, spread: float) -> TableModel:
    """A model that is like this one, but not the same."""
    noise = random_table(model.cfg.vocab_size, seed, spread)
    return TableModel(lambda tokens: model.table(tokens) + noise.table(tokens), model.cfg.vocab_size)
