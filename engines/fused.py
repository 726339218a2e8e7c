"""What the fused engines of the two architectures share: the head, narrowing its logits, and the costs."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy import float32 as f32
from numpy import ndarray as Array
from torch import Tensor

from config import require
from decoding.engine import Candidates, Engine, Logits, TopK
from engines.jit import entry_point, kernel
from engines.kernels import as_floats, multiply
from engines.threads import serve, wake_workers
from model import Cache

MOST_CANDIDATES = 256  # with a larger top-k, whole rows are returned
NO_TOKENS, NO_LOGITS = np.empty((0, 0), np.int64), np.empty((0, 0))


@kernel
def count_above(keys: Array, key: int) -> int:
    count = 0
    for i in range(len(keys)):
        count += keys[i] > key
    return count


@kernel
def narrow(logits: Array, tokens: Array, best: Array) -> None:
    """The len(tokens) highest logits, in order, with no sorting and hardly a branch. A NaN counts as the highest.

    The logits are dealt into piles. Only the k piles with the highest tops can hold any of the best k.
    """
    size, k = len(logits), len(tokens)
    n_piles = min(size, max(128, 2 * k))
    keys, tops, found = np.empty(size, np.int64), np.empty(n_piles, np.int64), np.empty(size + 1, np.int64)
    for token in range(size):  # whole numbers that order as the logits do, and then by the lower token
        bits = np.int64(f32(logits[token]).view(np.int32))
        magnitude = bits & 0x7FFFFFFF
        keys[token] = ((-magnitude if logits[token] < 0 else magnitude) << 32) - token
    for pile in range(n_piles):
        tops[pile] = keys[pile]
    for first in range(n_piles, size, n_piles):
        dealt = keys[first : first + n_piles]
        for pile in range(len(dealt)):
            tops[pile] = max(tops[pile], dealt[pile])

    floor, count = 0, 0
    for pile in range(n_piles):
        if count_above(tops, tops[pile]) == k - 1:
            floor = tops[pile]
    for pile in range(n_piles):
        for token in range(pile, size if tops[pile] >= floor else 0, n_piles):
            found[count] = keys[token]
            count += keys[token] >= floor
    for i in range(count):
        rank = count_above(found[:count], found[i])
        if rank < k:
            tokens[rank] = -found[i] & 0xFFFFFFFF
            best[rank] = logits[tokens[rank]]


@entry_point
def head_step(x: Array, head: Array, logits: Array, vocab_size: int, tokens: Array, best: Array) -> None:
    multiply(x, head, logits)
    for i in range(len(tokens)):
        narrow(logits[i, :vocab_size], tokens[i], best[i])


class Fused(Engine):
    name = "fused"
    head_weights: Array
    bytes_per_weight: float

    def warm_up(self) -> None:
        """Compile or load every kernel now."""
        serve(0)
        self.step([0], self.new_cache(1), 1)

    def prepare(self, capacity: int, speculative: bool) -> None:
        pass

    def logits(self, states: Array, top: TopK | None) -> Sequence[Logits] | Array:
        rows = np.empty((len(states), self.cfg.vocab_size), f32)
        if top is None or not 0 < top.k <= min(MOST_CANDIDATES, top.vocab_size, self.cfg.vocab_size):
            if len(states):
                head_step(states, self.head_weights, rows, 0, NO_TOKENS, NO_LOGITS)
            return rows
        tokens, best = np.empty((len(states), top.k), np.int64), np.empty((len(states), top.k))
        head_step(states, self.head_weights, rows, top.vocab_size, tokens, best)
        return [Candidates(tokens[i], best[i]) for i in range(len(states))]

    def head(self, states: Tensor) -> Array:
        require(states.shape[1:] == (self.cfg.dim,), "the fused engine takes the states of one sequence")
        wake_workers()
        return np.asarray(self.logits(as_floats(states), None))

    def cost(self, tokens: int, mtp: bool = False) -> float:
        return 1.0

    def checked(self, taps: tuple[int, ...]) -> tuple[int, ...]:
        require(all(0 <= tap <= self.cfg.n_layers for tap in taps), f"taps must be from 0 to {self.cfg.n_layers}")
        return taps

    # The model's own methods, on tensors with a batch of one, for drafters and programs that are written to those.

    def forward_trunk(
        self, tokens: Tensor, cache: Cache, n_logits: int | None = None, taps: tuple[int, ...] = ()
    ) -> tuple[Tensor, Tensor]:
        require(len(tokens) == 1, "the fused engine takes one sequence")
        hidden, logits = self.step(tokens[0].tolist(), cache, tokens.shape[1] if n_logits is None else n_logits, taps)
        return torch.as_tensor(hidden), torch.as_tensor(logits)[None]

    def mtp_forward(
        self, hidden: Tensor, next_tokens: Tensor, cache: Cache, depth: int = 0, n_logits: int | None = None
    ) -> tuple[Tensor, Tensor]:
        require(len(hidden) == len(next_tokens) == 1, "the fused engine takes one sequence")
        pairs = zip(as_floats(hidden[0]), next_tokens[0].tolist(), strict=True)
        states = [torch.as_tensor(self.mtp_step([state], [token], cache, depth).hidden) for state, token in pairs]
        return self.with_logits(torch.cat(states, dim=1), n_logits)

    def with_logits(self, hidden: Tensor, n_logits: int | None) -> tuple[Tensor, Tensor]:
        require(len(hidden) == 1, "the fused engine takes the states of one sequence")
        skipped = 0 if n_logits is None else max(0, hidden.shape[1] - n_logits)
        return hidden, torch.from_numpy(self.head(hidden[0, skipped:]))[None]
