"""Checking sampled sequences against exact probabilities, for the tests and benchmarks/exactness.py."""

from collections import Counter
from collections.abc import Callable

import numpy as np
import torch

Sequence = tuple[int, ...]


def exact_probabilities(
    next_token: Callable[[Sequence], np.ndarray], length: int, ends: frozenset[int], floor: float = 0.0
) -> dict[Sequence, float]:
    """Of every completion of up to `length` tokens whose probability is above `floor`."""
    finished, growing = {}, [(Sequence(), 1.0)]
    while growing:
        tokens, chance = growing.pop()
        if len(tokens) == length or (tokens and tokens[-1] in ends):
            finished[tokens] = chance
        else:
            chances = chance * next_token(tokens)
            growing += [((*tokens, int(token)), chances[token]) for token in (chances > floor).nonzero()[0]]
    return finished


def chi_squared_p_value(seen: Counter[Sequence], exact: dict[Sequence, float]) -> float:
    """The chance that true samples from `exact` would stray at least this far from it."""
    total = sum(seen.values())
    bins = [(seen[tokens], total * chance) for tokens, chance in exact.items() if total * chance >= 5]
    rest = total - sum(count for count, _ in bins), total - sum(expected for _, expected in bins)
    if rest[1] < 1e-6 and rest[0]:  # something impossible happened
        return 0.0
    if rest[1] >= 5:  # the statistic is only chi-squared if no bin is rare, so rare sequences share one
        bins.append(rest)
    else:
        smallest = bins.pop(int(np.argmin([expected for _, expected in bins])))
        bins.append((smallest[0] + rest[0], smallest[1] + rest[1]))
    if len(bins) == 1:
        return 1.0
    statistic = sum((count - expected) ** 2 / expected for count, expected in bins)
    return torch.special.gammaincc(*torch.tensor([(len(bins) - 1) / 2, statistic / 2], dtype=torch.float64)).item()
