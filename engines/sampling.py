"""`filtered` from decoding/probabilities.py, and the draws of decoding/randomness.py, as one kernel each.

On the fused engine a small model's step is so quick that two dozen NumPy calls are a real cost,
and speculation pays it twice for each draft.
"""

import numpy as np
from numpy import ndarray as Array

from config import SampleConfig
from decoding.randomness import MIXING, Randomness, SharedNoise
from engines.jit import entry_point, kernel

MOST = 256  # beyond this many candidates, sorting by insertion is the slow way


@kernel
def first_floor(scores: Array, k: int) -> float:
    """A score that at least k others beat. Deal the scores into 2k piles: half of the piles' best will do."""
    piles = np.full(2 * k, -np.inf)
    for first in range(0, len(scores) - len(piles) + 1, len(piles)):
        dealt = scores[first : first + len(piles)]
        for i in range(len(piles)):
            piles[i] = dealt[i] if dealt[i] > piles[i] else piles[i]
    floor = -np.inf
    for candidate in piles[::4]:
        better = 0
        for i in range(len(piles)):
            better += piles[i] > candidate
        floor = candidate if better >= k and candidate > floor else floor
    return floor


@entry_point
def top_k_filter(scores: Array, temperature: float, k: int, top_p: float, min_p: float) -> Array:
    """The distribution, or an empty array if the scores give none."""
    # One pass that keeps the best k in order. Nearly every token fails the first test.
    tokens, best = np.zeros(k, np.intp), np.full(k, -np.inf)
    floor = first_floor(scores, k)
    for token in range(len(scores)):
        score = scores[token]
        if not score <= floor:
            if not score < np.inf:
                return np.zeros(0)
            place = k - 1
            while place and best[place - 1] < score:
                tokens[place], best[place] = tokens[place - 1], best[place - 1]
                place -= 1
            tokens[place], best[place] = token, score
            floor = max(floor, best[k - 1])
    if best[0] == -np.inf:
        return np.zeros(0)

    weights, total = np.empty(k), 0.0
    for i in range(k):
        weights[i] = np.exp((best[i] - best[0]) / temperature)
        total += weights[i]
    kept, mass = 0, 0.0
    while kept < k and weights[kept] > 0 and weights[kept] >= min_p and (top_p == 1 or mass < top_p * total):
        mass += weights[kept]
        kept += 1
    distribution = np.zeros(len(scores))
    for i in range(kept):
        distribution[tokens[i]] = weights[i] / mass
    return distribution


def fast_filter(scores: Array, cfg: SampleConfig) -> Array | None:
    """None leaves the case to the general code."""
    if not (cfg.temperature and 0 < cfg.top_k <= MOST):
        return None
    distribution = top_k_filter(scores, float(cfg.temperature), cfg.top_k, float(cfg.top_p), float(cfg.min_p))
    return distribution if len(distribution) else None


@kernel
def above_zero(weights: Array) -> Array:
    """As `(weights > 0).nonzero()`. Nearly all are 0, and a vector of them can be passed over at once."""
    found, count = np.empty(len(weights), np.intp), 0
    for first in range(0, len(weights), 32):
        some, hits = weights[first : first + 32], 0
        for i in range(len(some)):
            hits += some[i] > 0
        for i in range(len(some) if hits else 0):
            found[count] = first + i
            count += some[i] > 0
    if not count:
        raise ValueError("there is no token to choose")
    return found[:count]


@entry_point
def by_edges(weights: Array, uniform: float) -> int:
    candidates, total, edge = above_zero(weights), 0.0, 0.0
    for token in candidates:
        total += weights[token]
    for token in candidates:
        edge += weights[token]
        if edge > uniform * total:
            break
    return token


@entry_point
def by_noise(weights: Array, counter: np.uint64, mixing: Array) -> int:
    chosen, best = 0, -1.0
    for token in above_zero(weights):
        bits = np.uint64(token) + counter
        for i in range(len(mixing)):
            bits *= mixing[i, 0]
            bits ^= bits >> mixing[i, 1]
        score = weights[token] / -np.log(((bits >> np.uint64(12)) + 0.5) * 2.0**-52)
        if score > best:
            chosen, best = token, score
    return chosen


class FastRandomness(Randomness):
    def choose(self, weights: Array, position: int) -> int:
        return by_edges(weights, self.uniform())


class FastSharedNoise(SharedNoise):
    mixing = np.array(MIXING, np.uint64)

    def choose(self, weights: Array, position: int) -> int:
        return by_noise(weights, np.uint64((self.key + (position << 32)) % 2**64), self.mixing)
