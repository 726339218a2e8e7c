"""`MTPDrafter` from generate.py for the fused engine, when the model has one MTP module.

A fused draft is so quick that handing tensors to and fro would be a third of it, so this keeps to
NumPy. It also runs the layer for the newest token alone: the others need only their cache rows.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from decoding.history import History
from decoding.interfaces import Distribution
from decoding.pace import step_cost
from decoding.probabilities import probabilities
from decoding.randomness import Randomness


class FusedMTPDrafter:
    def __init__(self, model: Any, capacity: int) -> None:
        self.model, self.cost = model, step_cost(model, 1, mtp=True)
        self.cache = model.new_cache(capacity, mtp=True)
        self.unread: list[np.ndarray] = []
        self.settled = 0  # cache rows that were made from the trunk's true states

    def observe(self, hidden: Tensor) -> None:
        self.unread.append(hidden.numpy())

    def propose(self, history: History, rng: Randomness) -> Iterator[tuple[int, Distribution]]:
        if not self.unread:
            return
        hidden, self.unread = np.concatenate(self.unread, axis=1), []
        self.cache.length, self.settled = self.settled, self.settled + hidden.shape[1]
        while True:
            ids = np.array([history.tokens[-hidden.shape[1] :]], np.int64)
            hidden, logits = self.model.run(ids, hidden, 0, self.cache, 1, last_only=True)
            q = probabilities(logits[0, 0], history)
            yield rng.choose(q, len(history)), q
