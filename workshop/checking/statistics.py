"""A chi-squared test of sampled completions against their exact probabilities, and what that test could have seen."""

import math
from collections import Counter
from collections.abc import Callable

import numpy as np
import torch

ALPHA = 1e-4  # a right sampler fails one test with this chance
Text = tuple[int, ...]


def exact_probabilities(
    next_token: Callable[[Text], np.ndarray], length: int, ends: frozenset[int], floor: float = 0.0
) -> dict[Text, float]:
    """Of every completion of up to `length` tokens whose probability is above `floor`.

    The rarer ones are grouped under their longest beginning that is above it, so all the chances add up to 1.
    """
    groups = {}
    growing = [(Text(), 1.0)]
    while growing:
        tokens, chance = growing.pop()
        if is_finished(tokens, length, ends):
            groups[tokens] = chance
            continue
        chances = chance * next_token(tokens)
        growing += [((*tokens, int(token)), chances[token]) for token in (chances > floor).nonzero()[0]]
        if rare := chances[chances <= floor].sum():
            groups[tokens] = rare
    return groups


def is_finished(tokens: Text, length: int, ends: frozenset[int]) -> bool:
    return len(tokens) == length or (len(tokens) > 0 and tokens[-1] in ends)


def bins_of(seen: Counter[Text], exact: dict[Text, float]) -> list[tuple[float, float]]:
    """The samples in each group, and how many were expected."""
    total = seen.total()
    counts: Counter[Text] = Counter()
    for tokens, count in seen.items():
        beginnings = (tokens[:length] for length in range(len(tokens), -1, -1))
        counts[next((beginning for beginning in beginnings if beginning in exact), tokens)] += count
    bins = [(counts[group], total * chance) for group, chance in exact.items() if total * chance >= 5]

    # The statistic is only chi-squared if no bin is rare, so the rare groups share one, or else join the smallest.
    count = total - sum(count for count, _ in bins)
    expected = total - sum(expected for _, expected in bins)
    impossible = count and expected < 1e-6
    if bins and expected < 5 and not impossible:
        smallest = bins.pop(int(np.argmin([expected for _, expected in bins])))
        return [*bins, (count + smallest[0], expected + smallest[1])]
    return [*bins, (count, max(expected, 1e-9))]


def chi_squared_tail(statistic: float, freedom: int) -> float:
    return torch.special.gammaincc(*torch.tensor([freedom / 2, statistic / 2], dtype=torch.float64)).item()


def chi_squared_p_value(seen: Counter[Text], exact: dict[Text, float]) -> float:
    """The chance that true samples from `exact` would stray at least this far from it."""
    bins = bins_of(seen, exact)
    if len(bins) == 1:
        return 1.0
    statistic = sum((count - expected) ** 2 / expected for count, expected in bins)
    return chi_squared_tail(statistic, len(bins) - 1)


def visible_bias(samples: int, n_bins: int) -> float:
    """The test sees about nine in ten biases that move this share of the probability between its bins, or more.

    Such a bias adds at least 4 x samples x share² to the statistic's mean, and twice that to half its variance.
    """
    freedom = n_bins - 1
    if not freedom:
        return 1.0
    critical = float(freedom)
    while chi_squared_tail(critical, freedom) > ALPHA:
        critical *= 1.01
    added = critical - freedom
    for _ in range(20):  # until the critical value is 1.28 standard deviations below the mean
        added = critical - freedom + 1.28 * math.sqrt(2 * (freedom + 2 * added))
    return min(1.0, math.sqrt(added / (4 * samples)))
