"""What the fused engines of the two architectures share: the head, narrowing its logits, and the costs."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from numpy import float32 as f32
from numpy import ndarray as Array
from torch import Tensor

from config import require
from decoding.costs import Prices, step_size
from decoding.engine import Candidates, Engine, Rows, TopK
from model import Cache, last_states
from workshop.engines.fused.integer_simd import multiply_add, pmaddubsw, portable, sdot, vnni
from workshop.engines.fused.jit import entry_point, inlined, kernel
from workshop.engines.fused.kernels import as_floats, from_sort_key, multiply, operand, sort_key
from workshop.engines.fused.simd import LANES, all_below, load, splat
from workshop.engines.fused.threads import serve, wake_workers

MOST_CANDIDATES = 256  # with a larger top-k, whole rows are returned
NO_TOKENS, NO_LOGITS = np.empty((0, 0), np.int64), np.empty((0, 0))

# What a step takes on two cores with AVX-512, in microseconds. benchmarks/steps.py measures the same.
# `step` and `token` are Python's time, for the call and for sampling from each row of logits.
CACHED = Prices(step=20, token=15, layer=5, reading=3.7e-5, multiplying=2.2e-5)
CACHE_BYTES = 32e6  # weights up to this size stay in the CPU's cache
PER_BYTE = 3e-5  # of a model that is read from memory
PER_FLOAT_PRODUCT = 1.15e-5 if LANES == 16 else 1.7e-5
# Arm's is an estimate from its count of instructions.
PER_INTEGER_PRODUCT = {
    vnni: 0.2e-5 * 16 / LANES,
    pmaddubsw: 0.25e-5 if LANES == 16 else 0.43e-5,
    sdot: 0.6e-5,
    portable: 4.4e-5,
}[multiply_add]


@cache
def prices_from_memory(bytes_per_weight: int) -> Prices:
    """Memory and arithmetic overlap, though not perfectly."""
    multiplying = PER_INTEGER_PRODUCT if bytes_per_weight == 1 else PER_FLOAT_PRODUCT
    reading = PER_BYTE * bytes_per_weight
    return replace(CACHED, layer=50, reading=reading, multiplying=multiplying, reading_and_multiplying=math.hypot)


@inlined
def count_above(keys: Array, key: int) -> int:
    count = 0
    for i in range(len(keys)):
        count += keys[i] > key
    return count


@kernel
def narrow(rows: Array, row: int, size: int, tokens: Array, best: Array) -> None:
    """The len(tokens) highest of rows[row, :size], in order, with no sorting. A NaN counts as the highest.

    The logits are dealt into piles. At least k of them reach the top of the k-th best pile, and few others do.
    """
    logits, k = rows[row], len(tokens)
    tops = np.empty(min(size, max(128, 2 * k)), np.int32)
    for pile in range(len(tops)):
        tops[pile] = sort_key(logits[pile])
    for first in range(len(tops), size, len(tops)):
        for pile in range(min(len(tops), size - first)):
            tops[pile] = max(tops[pile], sort_key(logits[np.uintp(first + pile)]))
    floor = np.int32(2**31 - 1)
    for pile in range(len(tops)):
        floor = min(floor, tops[pile]) if count_above(tops, tops[pile]) < k else floor

    found, count, ties, floors = np.empty(size, np.int64), 0, 0, splat(from_sort_key(floor))
    for first in range(0, size, LANES):
        if first + LANES <= size and all_below(load(rows, row, first), floors):
            continue
        for token in range(first, min(size, first + LANES)):
            key = sort_key(logits[np.uintp(token)])
            ties += key == floor
            found[np.uintp(count)] = (np.int64(key) << 32) - token  # which orders a tie by the lower token
            count += key + (ties <= k) > floor
    found = found[:count]
    for i in range(count):
        rank = count_above(found, found[i])
        if rank < k:
            tokens[rank] = -found[i] & 0xFFFFFFFF
            best[rank] = logits[tokens[rank]]


@entry_point
def head_step(x: Array, head: Array, logits: Array, vocab_size: int, tokens: Array, best: Array) -> None:
    multiply(operand(head, x), head, logits)
    for i in range(len(tokens)):
        narrow(logits, i, vocab_size, tokens[i], best[i])


class Fused(Engine):
    name = "fused"
    head_weights: Array

    def warm_up(self) -> None:
        """Compile or load every kernel now."""
        serve(0, 0)
        self.step([0], self.new_cache(1), 1)

    def prepare(self, capacity: int, speculative: bool) -> None:
        pass

    def logits(self, states: Array, top: TopK | None) -> Rows:
        rows = np.empty((len(states), self.cfg.vocab_size), f32)
        if top is None or not 0 < top.k <= min(MOST_CANDIDATES, top.vocab_size, self.cfg.vocab_size):
            if len(states):
                head_step(states, self.head_weights, rows, 0, NO_TOKENS, NO_LOGITS)
            return rows
        tokens, best = np.empty((len(states), top.k), np.int64), np.empty((len(states), top.k))
        head_step(states, self.head_weights, rows, min(top.vocab_size, self.cfg.vocab_size), tokens, best)
        return [Candidates(tokens[i], best[i]) for i in range(len(states))]

    def head(self, states: Tensor, top: TopK | None = None) -> Rows:
        require(states.shape[1:] == (self.cfg.dim,), "the fused engine takes the states of one sequence")
        wake_workers()
        return self.logits(as_floats(states), top)

    def cost(self, tokens: int, mtp: bool = False) -> float:
        layers, weights = step_size(self.cfg, mtp)
        size = self.head_weights.itemsize
        if weights * size < CACHE_BYTES:
            head = self.cfg.vocab_size * self.cfg.dim
            return CACHED.cost(layers, weights - head / 2, tokens)  # the cores share the head
        return prices_from_memory(size).cost(layers, weights, tokens)

    def reading_cost(self, weights: int) -> float:
        return weights * PER_BYTE * self.head_weights.itemsize

    def checked(self, taps: tuple[int, ...]) -> tuple[int, ...]:
        require(all(0 <= tap <= self.cfg.n_layers for tap in taps), f"taps must be from 0 to {self.cfg.n_layers}")
        return taps

    # The model's own methods, on tensors with a batch of one, for drafters and programs that are written to those.

    def forward_trunk(
        self, tokens: Tensor, cache: Cache | None = None, n_logits: int | None = None, taps: tuple[int, ...] = ()
    ) -> tuple[Tensor, Tensor]:
        require(len(tokens) == 1, "the fused engine takes one sequence")
        cache = cache or self.new_cache(tokens.shape[1])
        hidden, logits = self.step(tokens[0].tolist(), cache, tokens.shape[1] if n_logits is None else n_logits, taps)
        return torch.as_tensor(hidden), torch.as_tensor(logits)[None]

    def mtp_forward(
        self,
        hidden: Tensor,
        next_tokens: Tensor,
        cache: Cache | None = None,
        depth: int = 0,
        n_logits: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        require(len(hidden) == len(next_tokens) == 1, "the fused engine takes one sequence")
        cache = cache or self.new_cache(hidden.shape[1], mtp=True)
        pairs = zip(as_floats(hidden[0]), next_tokens[0].tolist(), strict=True)
        states = [torch.as_tensor(self.mtp_step([state], [token], cache, depth).hidden) for state, token in pairs]
        return self.with_logits(torch.cat(states, dim=1), n_logits)

    def with_logits(self, hidden: Tensor, n_logits: int | None) -> tuple[Tensor, Tensor]:
        require(len(hidden) == 1, "the fused engine takes the states of one sequence")
        return hidden, torch.as_tensor(self.head(last_states(hidden, n_logits)[0]))[None]
