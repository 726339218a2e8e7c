"""While the pace asks for no drafts, the plain loop takes the place of the rounds.

A round with no drafts writes the same token as a plain step, but its bookkeeping is felt beside a very short pass.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch

from decoding.engine import Engine, States, Step, TopK
from decoding.history import History
from decoding.interfaces import Drafter, Pace, Round
from model import Cache
from workshop.runtime.stand_in import StandIn

NO_DRAFTS = Round([], [], [], accepted=0, token=0)  # as much of such a round as a pace reads


class TwoLoops(StandIn):
    """Give it to both loops as the engine. They then share one cache, and take turns in `tokens`."""

    def __init__(self, engine: Engine, history: History, drafter: Drafter, pace: Pace) -> None:
        super().__init__(engine)
        self.history = history
        self.drafter = drafter
        self.pace = pace
        self.cache: Cache | None = None
        self.hidden: States = np.empty(0)  # from the newest pass

    def new_cache(self, capacity: int) -> Cache:
        self.cache = self.cache or self.engine.new_cache(capacity)
        return self.cache

    def step(
        self, tokens: list[int], cache: Cache, n_logits: int, taps: tuple[int, ...] = (), top: TopK | None = None
    ) -> Step:
        step = self.engine.step(tokens, cache, n_logits, self.drafter.taps, top)
        self.hidden = step.hidden
        return step

    def tokens(self, speculative: Iterator[int], plain: Iterator[int]) -> Iterator[int]:
        while True:
            start = len(self.history)
            yield next(speculative)
            yield from islice(speculative, len(self.history) - start - 1)  # the rest of that round

            missed = []
            while not self.pace.next_length():
                token = next(plain)
                missed.append(self.hidden)
                self.pace.update(NO_DRAFTS)
                yield token
            if missed:
                self.drafter.observe(joined(missed))


def joined(states: list[States]) -> States:
    if isinstance(states[0], np.ndarray):
        return np.concatenate(states, axis=1)
    return torch.cat([torch.as_tensor(each) for each in states], dim=1)
