"""Prefix caching: a chat's turn starts from the last one's cache rows, as far as their tokens agree."""

from collections.abc import Iterator
from os.path import commonprefix
from typing import Any

import torch

from decoding.engine import Engine, StandIn, Step, TopK
from decoding.history import History
from decoding.interfaces import Carry, Drafter
from model import Cache


def resume_mtp(drafter: Any, earlier: Any, carry: Carry) -> None:
    """`Drafter.resume` for `generate.MTPDrafter`. It stands here so that the lesson need not know of chats."""
    for depth, (module, old) in enumerate(zip(drafter.modules, earlier.modules, strict=True)):
        module.cache = carry(old.cache, module.cache, depth + 1)  # a row reads the token that much further on
        module.verified_rows = module.cache.length
        module.outputs = old.outputs


class PrefixCache(StandIn):
    """Each request still has a new drafter. It observes the target's states for the prefix, which are kept for it."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self.cache = engine.new_cache(1)
        self.reused = 0  # tokens of the newest request
        self.tokens: list[int] = []
        self.states: list[torch.Tensor] = []
        self.drafter: Drafter | None = None
        self.valid: dict[Cache, int] = {}  # the target's and the drafter's caches, and their rows that can be trusted

    @torch.inference_mode()
    def resumed(self, history: History, drafter: Drafter | None, capacity: int) -> "PrefixCache":
        valid = self.valid
        self.valid = {}  # if Ctrl-C comes now, nothing is trusted
        carried: dict[Cache, int] = {}
        # The newest token is always read again, for its logits.
        self.reused = len(commonprefix([self.tokens[: valid.get(self.cache, 0)], history.tokens[:-1]]))

        def carry(old: Cache, new: Cache, lag: int) -> Cache:
            length = max(0, min(valid.get(old, 0), self.reused - lag))
            if old.rows.shape[-2] < new.rows.shape[-2]:
                new.rows[..., :length, :] = old.rows[..., :length, :]
                old = new
            old.length = carried[old] = length
            return old

        outgrown = self.cache.rows.shape[-2] < capacity
        self.cache = carry(self.cache, self.engine.new_cache(capacity) if outgrown else self.cache, 0)
        if drafter:
            if self.reused:
                drafter.observe(torch.stack(self.states[: self.reused])[None])
            resume = resume_mtp if hasattr(drafter, "trunk_states") else type(drafter).resume
            resume(drafter, self.drafter or drafter, carry)
        self.tokens = history.tokens
        self.drafter = drafter
        self.valid = carried
        return self

    def new_cache(self, capacity: int, *, mtp: bool = False) -> Cache:
        return self.cache

    def step(
        self, tokens: list[int], cache: Cache, n_logits: int, taps: tuple[int, ...] = (), top: TopK | None = None
    ) -> Step:
        step = self.engine.step(tokens, cache, n_logits, taps, top)
        if self.drafter:
            self.states[cache.length - len(tokens) :] = torch.as_tensor(step.hidden)[0]
        return step

    def following(self, tokens: Iterator[int]) -> Iterator[int]:
        """Trust only what the caches hold between rounds. Within one, rows may be a draft's, or not yet written."""
        for token in tokens:
            self.valid = {cache: cache.length for cache in self.valid}
            yield token
