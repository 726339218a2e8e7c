"""Prefix caching: a chat's turn starts from the last one's cache rows, as far as their tokens agree."""

from collections.abc import Iterator
from os.path import commonprefix
from typing import Any

import torch

from decoding.engine import Engine, Pass, Step, TopK
from decoding.history import History
from decoding.interfaces import Drafter
from model import Cache
from workshop.models.growing_cache import GrowingCache, rows_for
from workshop.runtime.growing import Growing


class PrefixCache(Growing):
    """Each request still has a new drafter. It observes the target's states for the prefix, which are kept for it."""

    def __init__(self, engine: Engine, capacity: int = 1) -> None:
        super().__init__(engine, capacity)
        self.cache = super().new_cache(capacity)
        self.reused = 0  # tokens of the newest request
        self.tokens: list[int] = []
        self.states: list[torch.Tensor] = []
        self.drafter: Drafter | None = None
        self.valid: dict[Cache, int] = {}  # the target's and the drafter's caches, and their rows that can be trusted

    def in_common(self, prompt: list[int]) -> int:
        """How many rows a request with this prompt could keep. Its last token is always read again, for the logits."""
        return len(commonprefix([self.tokens[: self.valid.get(self.cache, 0)], prompt[:-1]]))

    @torch.inference_mode()
    def copy(self, length: int) -> "PrefixCache":
        """The target's first rows and states, for another request. Its drafter will start afresh."""
        other = PrefixCache(self.engine, max(1, length))
        other.cache.rows[..., :length, :] = self.cache.rows[..., :length, :]
        other.tokens = self.tokens[:length]
        other.states = self.states[:length]
        other.valid = {other.cache: length}
        return other

    @torch.inference_mode()
    def resumed(self, history: History, drafter: Drafter | None, afresh: bool = False) -> None:
        self.reused = 0 if afresh else self.in_common(history.tokens)
        valid = self.valid
        self.valid = {}  # if Ctrl-C comes now, nothing is trusted
        carried: dict[Cache, int] = {}

        def carry(old: Any, new: Any, lag: int) -> GrowingCache:
            old.length = carried[old] = max(0, min(valid.get(old, 0), self.reused - lag))
            old.capacity = new.capacity
            old.shrink(rows_for(len(history), new.capacity))
            return old

        self.cache.capacity = history.capacity
        carry(self.cache, self.cache, 0)
        self.cache.with_room(len(history) - self.cache.length)
        if drafter:
            if self.reused:
                drafter.observe(torch.stack(self.states[: self.reused])[None])
            drafter.resume(self.drafter or drafter, carry)
        self.tokens = history.tokens
        self.drafter = drafter
        self.valid = carried

    def new_cache(self, capacity: int, *, mtp: bool = False) -> GrowingCache:
        return self.cache

    def step(
        self, tokens: list[int], cache: GrowingCache, n_logits: int, taps: tuple[int, ...] = (), top: TopK | None = None
    ) -> Step:
        step = super().step(tokens, cache, n_logits, taps, top)
        self.note(Pass(tokens, cache, n_logits), step)
        return step

    def note(self, done: Pass, step: Step) -> None:
        if self.drafter:
            self.states[done.cache.length - len(done.tokens) :] = torch.as_tensor(step.hidden)[0]

    def trust(self) -> None:
        """Only between rounds. Within one, rows may be a draft's, or not yet written."""
        self.valid = {cache: cache.length for cache in self.valid}

    def following(self, tokens: Iterator[int]) -> Iterator[int]:
        for token in tokens:
            self.trust()
            yield token
