"""A smaller model with the target's tokenizer as a drafter."""

from collections.abc import Iterator
from typing import cast

import numpy as np

from decoding.engine import Candidates, Engine, States, TopK
from decoding.history import History
from decoding.interfaces import Carry, Distribution
from decoding.probabilities import probabilities
from decoding.randomness import Randomness
from workshop.drafters.guessing import GuessingDrafter, GuessPace
from workshop.drafters.lookup import Guess
from workshop.models.growing_cache import GrowingCache, rows_for


class ModelDrafter(GuessingDrafter):
    """Plain decoding by a smaller model that has the same tokenizer, on a cache of its own."""

    # A draft's confidence is its softmax among this many of the best tokens, which hold nearly all the mass.
    RIVALS = 64

    def __init__(self, model: Engine, capacity: int) -> None:
        self.engine = model
        self.context = min(capacity, model.cfg.max_seq_len)
        self.engine.prepare(rows_for(0, self.context), speculative=True)
        self.cache = GrowingCache(self.engine.new_cache, self.context)
        self.cost = self.engine.cost(1)
        self.verified = 0  # tokens that the target has read and kept

    def own_pace(self, target: Engine, greedy: bool) -> GuessPace | None:
        """When sampling, a draft that is drawn from the model's own q is accepted more often than its best guess."""
        return super().own_pace(target, greedy) if greedy else None

    def observe(self, hidden: States) -> None:
        """Only the count matters: rows beyond it were made from drafts that were rejected."""
        self.verified += hidden.shape[1]
        self.cache.length = min(self.cache.length, self.verified)

    def resume(self, earlier: "ModelDrafter", carry: Carry) -> None:
        self.cache = cast(GrowingCache, carry(earlier.cache, self.cache, 0))

    def propose(self, history: History, rng: Randomness) -> Iterator[tuple[int, Distribution]]:
        return super().propose(history, rng) if self.pace else self.draws(history, rng)

    def draws(self, history: History, rng: Randomness) -> Iterator[tuple[int, Distribution]]:
        while len(history) <= self.context:
            q, _ = self.predict(history)
            yield rng.choose(q, len(history)), q

    def guess(self, history: History) -> Guess | None:
        if len(history) > self.context:
            return None
        q, sureness = self.predict(history)
        return Guess(int(q.argmax()), sureness, "model")

    def predict(self, history: History) -> tuple[Distribution, float]:
        """The next token's q, and the softmax of the best token if anything depends on that."""
        top = history.top
        known = self.engine.cfg.vocab_size
        if top and self.pace:
            top = TopK(self.RIVALS, top.vocab_size)
        # The target may have added tokens, which this model reads as token 0 and ranks last.
        tokens = [token if token < known else 0 for token in history.tokens[self.cache.length :]]
        (logits,) = self.engine.step(tokens, self.cache.with_room(len(tokens)), 1, top=top).logits
        if known < history.vocab_size and not isinstance(logits, Candidates):
            logits = np.pad(logits, (0, history.vocab_size - known), "minimum")
        q = probabilities(logits, history)
        scores = logits.logits if isinstance(logits, Candidates) else logits
        return q, 1 / float(np.exp(scores - scores.max()).sum()) if self.pace else 1.0
