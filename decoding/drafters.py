"""The drafters beside `MTPDrafter` in generate.py. Neither needs the target's hidden states."""

from collections.abc import Iterator

from torch import Tensor

from decoding.history import History
from decoding.interfaces import Distribution, Model, one_hot, step
from decoding.pace import step_cost
from decoding.probabilities import probabilities
from decoding.randomness import Randomness


class NgramDrafter:
    """Guesses that the text repeats: finds the last few tokens earlier on, and copies what followed."""

    SIZES = (4, 3, 2)
    cost = 10.0

    def __init__(self, target: Model, capacity: int) -> None:
        self.follower: dict[tuple[int, ...], int] = {}  # the token that last came after an n-gram
        self.indexed = 0

    def observe(self, hidden: Tensor) -> None:
        pass

    def propose(self, history: History, rng: Randomness) -> Iterator[tuple[int, Distribution]]:
        tokens = history.tokens
        for position in range(self.indexed, len(tokens)):  # each token is indexed once, and no draft is
            for size in self.SIZES:
                if size <= position:
                    self.follower[tuple(tokens[position - size : position])] = tokens[position]
        self.indexed = len(tokens)
        while found := [gram for size in self.SIZES if (gram := tuple(tokens[-size:])) in self.follower]:
            token = self.follower[found[0]]
            yield token, one_hot(token, history.vocab_size)  # a lookup is certain of its answer


class ModelDrafter:
    """Plain decoding by a smaller model that has the same tokenizer, on a cache of its own."""

    def __init__(self, model: Model, capacity: int) -> None:
        self.model, self.context = model, min(capacity, model.cfg.max_seq_len)
        self.cache = model.new_cache(self.context)
        self.settled = 0
        self.cost = step_cost(model, 1)

    def observe(self, hidden: Tensor) -> None:
        """Only the count matters: rows beyond it were made from drafts that did not stand."""
        self.settled += hidden.shape[1]
        self.cache.length = min(self.cache.length, self.settled)

    def propose(self, history: History, rng: Randomness) -> Iterator[tuple[int, Distribution]]:
        while len(history) <= self.context:  # past its own context it has nothing to offer
            _, logits = step(self.model, history.tokens[self.cache.length :], self.cache, n_logits=1)
            q = probabilities(logits[0], history)
            yield rng.choose(q, len(history)), q
