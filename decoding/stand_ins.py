"""Two stand-ins for an engine, which let either loop do more without knowing of it."""

from collections.abc import Iterator
from os.path import commonprefix
from typing import Any

import numpy as np
import torch

from decoding.engine import Engine, Step, TopK
from decoding.history import History
from decoding.interfaces import Drafter
from model import Cache


@Engine.register
class StandIn:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self.engine, name)


class Scorer(StandIn):
    """Keeps the logits of the newest step, which are those that the loop's newest tokens were drawn from."""

    def step(
        self, tokens: list[int], cache: Cache, n_logits: int, taps: tuple[int, ...] = (), top: TopK | None = None
    ) -> Step:
        step = self.engine.step(tokens, cache, n_logits, taps)  # without `top`, as a softmax needs the whole row
        self.rows = dict(enumerate(np.asarray(step.logits), start=cache.length - n_logits + 1))
        return step

    def logprob(self, token: int, position: int) -> float:
        logits = self.rows[position].astype(np.float64)
        logits -= logits.max()
        return float(logits[token] - np.log(np.exp(logits).sum()))


class PrefixCache(StandIn):
    """Prefix caching: a request starts from the last one's cache rows, as far as their tokens agree.

    Each request still has a new drafter. It observes the target's states for that prefix, which are kept for it.
    """

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self.cache, self.reused = engine.new_cache(1), 0
        self.tokens: list[int] = []
        self.states: list[torch.Tensor] = []
        self.drafter: Drafter | None = None
        self.valid: dict[Cache, int] = {}  # the target's and the drafter's caches, and their rows that can be trusted

    @torch.inference_mode()
    def resumed(self, history: History, drafter: Drafter | None, capacity: int) -> "PrefixCache":
        valid, self.valid, carried = self.valid, {}, {}  # if Ctrl-C comes now, nothing is trusted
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
            drafter.resume(self.drafter or drafter, carry)
        self.tokens, self.drafter, self.valid = history.tokens, drafter, carried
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
