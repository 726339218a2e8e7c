"""The verification rules beside `rejection_rule` in generate.py, which is the one to read first."""

from collections.abc import Sequence

import numpy as np

from decoding.interfaces import Distribution
from decoding.randomness import Randomness


def block_rule(
    drafts: list[int], q: list[Distribution], p: Sequence[Distribution], rng: Randomness, position: int
) -> tuple[int, int]:
    """Judge the drafts as a whole, so that a likely one can make up for an unlikely one before it.

    Exact, and on average never keeps fewer than rejection (Sun et al., arXiv:2403.10444).
    """
    w = [1.0]  # w[i] is the chance that the first i drafts are kept
    for i, draft in enumerate(drafts):
        w.append(min(1.0, w[i] * p[i][draft] / q[i][draft]))
    if rng.flip(w[-1]):
        return len(drafts), rng.choose(p[-1], position + len(drafts))
    for kept in reversed(range(len(drafts))):  # the longest run that passes wins; at 0, w is 1 and it must
        rest = np.maximum(w[kept] * p[kept] - q[kept], 0.0)  # with w = 1, the rejection rule's residual
        mass = rest.sum()
        if w[kept] == 1 or rng.flip(mass / (mass + 1 - w[kept])):
            break
    return kept, rng.choose(rest if mass > 0 else p[kept], position + kept)


def match_rule(
    drafts: list[int], q: list[Distribution], p: Sequence[Distribution], rng: Randomness, position: int
) -> tuple[int, int]:
    """The target draws its own tokens, and drafts are kept while they agree.

    With `SharedNoise` these are the very draws that plain decoding makes, so the text is the same.
    """
    for i, draft in enumerate(drafts):
        token = rng.choose(p[i], position + i)
        if token != draft:
            return i, token
    return len(drafts), rng.choose(p[-1], position + len(drafts))


def topp_rule(
    drafts: list[int], q: list[Distribution], p: Sequence[Distribution], rng: Randomness, position: int
) -> tuple[int, int]:
    """LOSSY, and here as a warning: keep any draft among the best 5 tokens that the filters left.

    Each token looks plausible, yet how often it appears is now up to the drafter, not the target.
    """
    kept = 0
    for draft in drafts:
        chance = p[kept][draft]
        likelier = (p[kept] > chance).sum()
        if chance == 0 or likelier >= 5:
            break
        kept += 1
    return kept, rng.choose(p[kept], position + kept)
