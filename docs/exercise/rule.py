"""The exercise of chapter 11: write the rule. Then run `python -m pytest docs/exercise/test_rule.py`."""

from collections.abc import Sequence

import numpy as np

from decoding.randomness import Randomness


def rule(
    drafts: list[int], q: list[np.ndarray], p: Sequence[np.ndarray], rng: Randomness, position: int
) -> tuple[int, int]:
    """Return how many of the drafts to keep, and the token that follows them.

    drafts[i] was drawn from the distribution q[i], and p[i] is the model's own distribution for that place.
    p has one more row, for the token after the last draft. Each row is a NumPy vector that sums to 1.

    All your randomness must come from these two calls, so that the test can walk every branch:

        rng.flip(chance)                True with that chance; a chance above 1 counts as 1
        rng.choose(weights, position)   a token, in proportion to its weight; the position does not matter here
    """
    # This first attempt trusts the drafter. It is fast, and it writes the drafter's text and not the model's.
    return len(drafts), rng.choose(p[-1], position)
