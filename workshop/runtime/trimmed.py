"""Lets generate.py's MTP drafter use a grafted head, whose logits are for a part of the vocabulary."""

from collections.abc import Sequence

import numpy as np

from decoding.engine import Candidates, Engine, States, Step, TopK
from model import Cache
from workshop.runtime.stand_in import StandIn


class Trimmed(StandIn):
    """Every other token gets a logit of -inf. So its q is 0, and it can come only from the target's own draw."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self.vocabulary = engine.model.vocabulary.numpy(force=True)
        self.vocab_size = engine.model.target.model.cfg.vocab_size

    def mtp_step(
        self, hidden: Sequence[States], tokens: list[int], cache: Cache, depth: int, top: TopK | None = None
    ) -> Step:
        size = len(self.vocabulary)
        states, (logits,) = self.engine.mtp_step(hidden, tokens, cache, depth, top and TopK(min(top.k, size), size))
        if isinstance(logits, Candidates):
            return Step(states, [Candidates(self.vocabulary[logits.tokens], logits.logits)])
        row = np.full(self.vocab_size, -np.inf, np.float32)
        row[self.vocabulary] = logits
        return Step(states, [row])
