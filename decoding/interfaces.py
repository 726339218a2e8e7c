"""What the speculative loop knows about a drafter, a rule and a pace."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from decoding.engine import States
from decoding.history import History
from decoding.randomness import Randomness
from model import Cache

# Probabilities are float64 NumPy vectors on the host, whatever device the model is on.
Distribution = np.ndarray
# (drafts, q, p, rng, the first draft's position) -> (how many drafts to keep, the token after them)
Rule = Callable[[list[int], list[Distribution], Sequence[Distribution], Randomness, int], tuple[int, int]]


@dataclass
class Round:
    """What a round came to. `p` has a row for each draft, and one for the token after them."""

    drafts: list[int]
    q: list[Distribution]
    p: Sequence[Distribution]
    accepted: int
    token: int


Watcher = Callable[[Round], None]


class Pace(Protocol):
    """Chooses the number of drafts, which changes the speed and never the distribution. See pace.py."""

    def next_length(self) -> int:
        """The most drafts to ask for in the next round. With 0, the round is a plain step."""

    def update(self, round: Round) -> None:
        """Learn from a round."""


# (the last turn's cache, a new one, how many later tokens a row depends on) -> the cache to go on with
Carry = Callable[[Cache, Cache, int], Cache]
Self = TypeVar("Self")


class Drafter(Protocol):
    """Made anew for each request. It may guess however it likes, so long as it reports q truly."""

    def observe(self, hidden: States) -> None:
        """Take the target's states [1, s, d] for the next s tokens that it has read and kept."""

    def propose(self, history: History, rng: Randomness) -> Iterator[tuple[int, Distribution]]:
        """Yield drafts, each with the distribution it was drawn from.

        The loop appends a draft to `history` before it asks for the next, and may stop asking.
        """

    # The rest is optional, and only for speed. A first reading can stop here.

    cost: float  # of one draft, in the microseconds of `Engine.cost`
    round_cost: float = 0.0  # paid once in a round that has any drafts
    longest: int | None = None  # the most drafts that it can give in a round
    taps: tuple[int, ...] = ()  # the layers whose states it observes, if not the final ones

    def resume(self: Self, earlier: Self, carry: Carry) -> None:
        """In a chat, it may take over the last turn's caches, once it has observed the common prefix."""
        return


def one_hot(token: int, size: int) -> Distribution:
    distribution = np.zeros(size)
    distribution[token] = 1.0
    return distribution
