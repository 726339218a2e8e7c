"""The one source of randomness in decoding. Tests swap in one that walks every branch."""

from bisect import bisect

import numpy as np


class Randomness:
    """Every draw is fresh, which the rejection and block rules depend on."""

    def __init__(self, seed: int, sample: int = 0) -> None:
        self.stream = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(sample,)))

    def uniform(self) -> float:
        """In [0, 1)."""
        return self.stream.random()

    def flip(self, chance: float) -> bool:
        """Strictly less, so that a chance of 0 never comes up."""
        return bool(self.uniform() < chance)

    def choose(self, weights: np.ndarray, position: int) -> int:
        """A token for `position`, in proportion to its weight. A token of weight 0 is never a candidate."""
        weights = np.asarray(weights, np.float64)
        candidates = (weights > 0).nonzero()[0]
        edges = np.add.accumulate(weights[candidates])
        point = self.uniform() * edges.item(-1)
        return candidates.item(bisect(edges, point, hi=len(edges) - 1))


class SharedNoise(Randomness):
    """Draws by argmax(log weight + Gumbel noise), with noise fixed by (seed, sample, position, token).

    Whoever draws for a position meets the same noise, so similar distributions tend to give the same
    token. For plain decoding and the match rule only: the other rules would be biased by it.
    """

    def __init__(self, seed: int, sample: int = 0) -> None:
        super().__init__(seed, sample)
        self.key = int(self.stream.integers(2**64, dtype=np.uint64))

    def choose(self, weights: np.ndarray, position: int) -> int:
        weights = np.asarray(weights, np.float64)
        candidates = (weights > 0).nonzero()[0]
        if len(candidates) == 1:
            return candidates.item()
        bits = scramble(candidates.astype(np.uint64) + (self.key + (position << 32)) % 2**64)
        uniform = ((bits >> 12).astype(np.float64) + 0.5) * 2.0**-52
        # Gumbel noise is -log(-log u), so this picks the same token without the outer logarithm.
        return candidates.item((weights[candidates] / np.log(uniform)).argmin())


MIXING = [(0x9E3779B97F4A7C15, 30), (0xBF58476D1CE4E5B9, 27), (0x94D049BB133111EB, 31)]
MIXING_ARRAYS = [(np.array(factor, np.uint64), np.array(shift, np.uint64)) for factor, shift in MIXING]


def scramble(counters: np.ndarray) -> np.ndarray:
    """SplitMix64's output at these counters: noise for the candidates alone, not the whole vocabulary."""
    for factor, shift in MIXING_ARRAYS:
        counters = counters * factor
        counters = counters ^ (counters >> shift)
    return counters
