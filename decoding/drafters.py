"""The drafters beside `MTPDrafter` in generate.py."""

from collections.abc import Iterator

import torch
from torch import Tensor

from decoding.history import History
from decoding.interfaces import Distribution, Model, as_batch, on_host, one_hot, step
from decoding.pace import block_costs, step_cost
from decoding.probabilities import probabilities
from decoding.randomness import Randomness
from zoo.blocks import BlockNetwork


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


class BlockDrafter:
    """One pass of a network from zoo/ gives a state for every draft. The target's own head reads them."""

    def __init__(self, network: BlockNetwork, target: Model, capacity: int) -> None:
        self.network, self.target = network, target
        self.taps, self.longest = network.taps, network.cfg.block_size - 1
        self.round_cost, self.cost = block_costs(network, target)
        self.unread: list[Tensor] = []  # the target's states, which wait until a block needs them
        self.cache = network.new_cache(capacity)

    def observe(self, hidden: Tensor) -> None:
        """Only settled tokens ever reach the cache, so there is nothing to take back."""
        if self.network.injected:
            self.unread.append(hidden)

    def propose(self, history: History, rng: Randomness) -> Iterator[tuple[int, Distribution]]:
        network, cache, device = self.network, self.cache, self.cache.rows.device
        if self.unread:
            states, self.unread = torch.cat(self.unread, dim=1), []
            start = cache.claim(states.shape[1])
            cache.rows[..., start : cache.length, :] = network.context_rows(states, start)
        anchor = as_batch(history.tokens[-1:], cache)
        slots = network(anchor, torch.tensor([len(history) - 1], device=device), cache.rows[..., : cache.length, :])
        for slot in slots.split(1, dim=2):
            state = network.given(slot[0], as_batch(history.tokens[-1:], cache))
            q = probabilities(on_host(self.target.with_logits(state, 1)[1])[0], history)
            yield rng.choose(q, len(history)), q


def drafter_for(loaded: Model | BlockNetwork, target: Model, capacity: int) -> ModelDrafter | BlockDrafter:
    return (
        BlockDrafter(loaded, target, capacity) if isinstance(loaded, BlockNetwork) else ModelDrafter(loaded, capacity)
    )
