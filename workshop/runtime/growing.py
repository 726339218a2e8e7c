"""Gives generate.py's loops and its MTP drafter caches that grow, with no need for them to know."""

from collections.abc import Sequence
from functools import partial

from decoding.engine import Engine, States, Step, TopK
from workshop.models.growing_cache import GrowingCache
from workshop.runtime.stand_in import StandIn


class Growing(StandIn):
    def __init__(self, engine: Engine, n_prompt: int = 0) -> None:
        super().__init__(engine)
        self.n_prompt = n_prompt

    def new_cache(self, capacity: int, *, mtp: bool = False) -> GrowingCache:
        return GrowingCache(partial(self.engine.new_cache, mtp=mtp), capacity, self.n_prompt)

    def step(
        self, tokens: list[int], cache: GrowingCache, n_logits: int, taps: tuple[int, ...] = (), top: TopK | None = None
    ) -> Step:
        return self.engine.step(tokens, cache.with_room(len(tokens)), n_logits, taps, top)

    def mtp_step(
        self, hidden: Sequence[States], tokens: list[int], cache: GrowingCache, depth: int, top: TopK | None = None
    ) -> Step:
        return self.engine.mtp_step(hidden, tokens, cache.with_room(len(tokens)), depth, top)
