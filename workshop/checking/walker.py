"""Runs code once for each way that its random draws can fall, and adds up the chances of its results.

That gives the exact distribution of the results, with no sampling and so no luck.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import numpy as np

from decoding.randomness import Randomness

Result = TypeVar("Result")
AnyWalker = TypeVar("AnyWalker", bound="Walker")
Path = list[tuple[int, float]]  # each draw's outcome, and its chance
OWN_RANDOMNESS = "the same draws from `rng` gave different results, so it has randomness or a memory of its own"


class Unwalkable(Exception):
    """Its text says why."""


def as_chances(weights: Any) -> np.ndarray:
    """As `Randomness` reads weights, which passes over those that are not above 0."""
    weights = np.fmax(np.asarray(weights, np.float64), 0.0)
    if not weights.any():
        raise ValueError("rng.choose was given no weight above 0")
    return weights / weights.sum()


class Walker(Randomness):
    """Stands in for `Randomness`. It follows `path`, and then takes each first branch and notes the others."""

    def __init__(self, path: Path, unexplored: list[Path]) -> None:
        self.path = path
        self.unexplored = unexplored
        self.depth = 0

    def choose(self, weights: Any, position: int = 0) -> int:
        chances = as_chances(weights)
        if self.depth == len(self.path):
            first, *others = [(int(branch), chances[branch]) for branch in chances.nonzero()[0]]
            self.unexplored += [[*self.path, other] for other in others]
            self.path.append(first)
        branch, chance = self.path[self.depth]
        if branch >= len(chances) or not math.isclose(chances[branch], chance, rel_tol=1e-4):
            raise Unwalkable(OWN_RANDOMNESS)
        self.depth += 1
        return branch

    def flip(self, chance: float) -> bool:
        chance = min(float(chance), 1.0) if chance > 0 else 0.0
        return bool(self.choose([1 - chance, chance], 0))

    def uniform(self) -> Any:
        return Uniform(self, [0.0, 1.0])


class Uniform:
    """A uniform number that is never drawn. Each comparison with it is a coin flip, and narrows where it lies."""

    __array_priority__ = 1000  # so that NumPy's numbers leave comparing and multiplying to this class

    def __init__(self, walker: Walker, interval: list[float], scale: float = 1.0) -> None:
        self.walker = walker
        self.interval = interval  # shared with its multiples
        self.scale = scale

    def __mul__(self, factor: float) -> "Uniform | float":
        if factor < 0:
            self.refuse()
        return Uniform(self.walker, self.interval, self.scale * float(factor)) if factor else 0.0

    def __lt__(self, bound: float) -> bool:
        low, high = self.interval
        cut = min(max(float(bound) / self.scale, low), high)
        below = self.walker.flip((cut - low) / (high - low))
        self.interval[:] = (low, cut) if below else (cut, high)
        return below

    def __gt__(self, bound: float) -> bool:
        return not self < bound

    def refuse(self, *_: object, **__: object) -> NoReturn:
        raise Unwalkable("it computes with rng.uniform(), which can be walked only if it is compared with a number")

    __rmul__ = __mul__
    __le__ = __lt__  # equality has chance 0
    __ge__ = __gt__
    __float__ = __int__ = __array__ = __neg__ = __pow__ = __truediv__ = __rtruediv__ = refuse
    __add__ = __radd__ = __sub__ = __rsub__ = refuse


def branches(
    run: Callable[[AnyWalker], Result], new_walker: Callable[[Path, list[Path]], AnyWalker], most: float
) -> Iterator[tuple[Result, float]]:
    """The result of each branch, and its chance."""
    unexplored: list[Path] = [[]]
    walked = 0
    while unexplored:
        walker = new_walker(unexplored.pop(), unexplored)
        result = run(walker)
        if walker.depth < len(walker.path):
            raise Unwalkable(OWN_RANDOMNESS)
        yield result, math.prod(chance for _, chance in walker.path)
        walked += 1
        if walked > most:
            raise Unwalkable(f"its random draws can fall in over {most:,} ways")


def every_branch(run: Callable[[Walker], Result], most: float = math.inf) -> defaultdict[Result, float]:
    """The chance of each result of `run`, which must take all its randomness from the walker that it is given."""
    totals: defaultdict[Result, float] = defaultdict(float)
    for result, chance in branches(run, Walker, most):
        totals[result] += chance
    return totals
