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
    cost, round_cost = 30.0, 200.0  # looking up is all but free; making q and judging the guess are not

    def __init__(self, target: Model, capacity: int) -> None:
        self.text = ""  # the settled tokens, a character each, as strings are searched so quickly

    def observe(self, hidden: Tensor) -> None:
        pass

    def propose(self, history: History, rng: Randomness) -> Iterator[tuple[int, Distribution]]:
        self.text += "".join(map(chr, history.tokens[len(self.text) :]))
        tail = self.text[-max(self.SIZES) :]
        while follower := self.follower(tail):
            yield ord(follower), one_hot(ord(follower), history.vocab_size)  # a lookup is certain of its answer
            tail += follower

    def follower(self, tail: str) -> str:
        """What last came after the longest ending of `tail` that has been seen, if any has."""
        for size in self.SIZES:
            if size <= len(tail) and (found := self.text.rfind(tail[-size:], 0, -1)) >= 0:
                return self.text[found + size]
        return ""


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
