"""The drafters beside `MTPDrafter` in generate.py."""

from collections.abc import Iterator

import numpy as np
import torch

from decoding.engine import Candidates, Logits, Rows, States, TopK, as_batch, as_engine
from decoding.guessing import PER_LOOKUP, GuessingDrafter, GuessPace
from decoding.history import History
from decoding.interfaces import Carry, Distribution, Drafter, Model
from decoding.lookup import Guess
from decoding.pace import block_costs
from decoding.probabilities import probabilities
from decoding.randomness import Randomness
from zoo.blocks import BlockKernels, BlockNetwork


class NgramDrafter(GuessingDrafter):
    """Guesses that the text repeats. It is the lookup of lookup.py, with no model behind it."""

    built_in = True
    cost = PER_LOOKUP

    def __init__(self, target: Model, capacity: int) -> None:
        pass

    def guess(self, history: History) -> Guess | None:
        return self.lookup.guess(history.tokens)

    def best_guess(self, history: History, pace: GuessPace) -> Guess | None:
        pace.spent += self.cost
        return self.guess(history)


class ModelDrafter(GuessingDrafter):
    """Plain decoding by a smaller model that has the same tokenizer, on a cache of its own."""

    built_in = True
    MIN_CONFIDENCE = 0.4  # that all of a round's drafts so far are right, below which `stop_when_unsure` ends it
    # A draft's confidence is its softmax among this many of the best tokens, which hold nearly all the mass.
    RIVALS = 64

    def __init__(self, model: Model, capacity: int) -> None:
        self.engine = as_engine(model)
        self.context = min(capacity, model.cfg.max_seq_len)
        self.engine.prepare(self.context, speculative=True)
        self.cache = self.engine.new_cache(self.context)
        self.cost = self.engine.cost(1)
        self.verified = 0  # tokens that the target has read and kept
        self.min_confidence = 0.0

    def own_pace(self, target: Model, greedy: bool) -> GuessPace | None:
        """When sampling, a draft that is drawn from the model's own q is accepted more often than its best guess."""
        return super().own_pace(target, greedy) if greedy else None

    def stop_when_unsure(self) -> bool:
        self.min_confidence = self.MIN_CONFIDENCE
        return True

    def observe(self, hidden: States) -> None:
        """Only the count matters: rows beyond it were made from drafts that were rejected."""
        self.verified += hidden.shape[1]
        self.cache.length = min(self.cache.length, self.verified)

    def resume(self, earlier: "ModelDrafter", carry: Carry) -> None:
        self.cache = carry(earlier.cache, self.cache, 0)

    def propose(self, history: History, rng: Randomness) -> Iterator[tuple[int, Distribution]]:
        """Stopping early is exact, as it depends only on drafts that are all handed over to be verified."""
        if self.pace:
            yield from super().propose(history, rng)
            return
        confidence = 1.0
        while len(history) <= self.context and confidence >= self.min_confidence:
            q, sureness = self.predict(history)
            confidence *= sureness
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
        weighs = self.pace or self.min_confidence
        if top and weighs:
            top = TopK(self.RIVALS, top.vocab_size)
        # The target may have added tokens, which this model reads as token 0 and ranks last.
        tokens = [token if token < known else 0 for token in history.tokens[self.cache.length :]]
        (logits,) = self.engine.step(tokens, self.cache, 1, top=top).logits
        if known < history.vocab_size and not isinstance(logits, Candidates):
            logits = np.pad(logits, (0, history.vocab_size - known), "minimum")
        q = probabilities(logits, history)
        scores = logits.logits if isinstance(logits, Candidates) else logits
        return q, 1 / float(np.exp(scores - scores.max()).sum()) if weighs else 1.0


class BlockDrafter(Drafter):
    """One pass of a network from zoo/ gives a state for every draft. The target's own head reads them."""

    built_in = True

    def __init__(self, network: BlockNetwork, target: Model, capacity: int) -> None:
        self.network = network
        self.engine = as_engine(target)
        self.taps = network.taps
        self.longest = network.cfg.block_size - 1
        self.round_cost, self.cost = block_costs(network, target)
        self.unread: list[States] = []  # the target's states, which wait until a block needs them
        self.cache = network.new_cache(capacity)

    def observe(self, hidden: States) -> None:
        """Only verified tokens ever reach the cache, so there is nothing to take back."""
        if self.network.injected:
            self.unread.append(hidden)

    def resume(self, earlier: "BlockDrafter", carry: Carry) -> None:
        self.cache = carry(earlier.cache, self.cache, 1)  # `propose` needs at least one state to read
        self.unread = [states[:, self.cache.length :] for states in self.unread]

    def propose(self, history: History, rng: Randomness) -> Iterator[tuple[int, Distribution]]:
        kernels = self.network.kernels
        for logits in self.on_kernels(kernels, history) if kernels else self.in_torch(history):
            q = probabilities(logits, history)
            yield rng.choose(q, len(history)), q

    def on_kernels(self, kernels: BlockKernels, history: History) -> Rows:
        if self.unread:
            states = np.concatenate(self.unread, axis=1)
            self.unread = []
            kernels.remember(states, self.cache)
        return kernels.logits(history.tokens[-1], self.cache, history.top)

    @torch.inference_mode()
    def in_torch(self, history: History) -> Iterator[Logits]:
        network = self.network
        cache = self.cache
        if self.unread:
            states = torch.cat([torch.as_tensor(part) for part in self.unread], dim=1)
            self.unread = []
            start = cache.claim(states.shape[1])
            cache.rows[..., start : cache.length, :] = network.context_rows(states, start)
        anchor = as_batch(history.tokens[-1:], cache)
        position = torch.tensor([len(history) - 1], device=cache.rows.device)
        slots = network(anchor, position, cache.rows[..., : cache.length, :])
        # The head reads all the slots at once, unless each must first know the draft before it.
        for part in slots[0].split(1 if network.reads_drafts else self.longest, dim=1):
            states = network.given(part, as_batch(history.tokens[-1:], cache))
            yield from self.engine.head(states[0], history.top)


def drafter_for(loaded: Model | BlockNetwork, target: Model, capacity: int) -> ModelDrafter | BlockDrafter:
    if isinstance(loaded, BlockNetwork):
        return BlockDrafter(loaded, target, capacity)
    return ModelDrafter(loaded, capacity)
