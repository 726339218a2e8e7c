"""Drafting a whole block in one pass of a network from workshop/models/."""

from collections.abc import Iterator
from typing import cast

import numpy as np
import torch

from decoding.costs import torch_prices
from decoding.engine import Engine, Logits, Rows, States, as_batch
from decoding.history import History
from decoding.interfaces import Carry, Distribution, Drafter
from decoding.probabilities import probabilities
from decoding.randomness import Randomness
from workshop.models.blocks import BlockKernels, BlockNetwork
from workshop.models.growing_cache import GrowingCache


class BlockDrafter(Drafter):
    """One pass of a network gives a state for every draft. The target's own head reads them."""

    def __init__(self, network: BlockNetwork, target: Engine, capacity: int) -> None:
        self.network = network
        self.engine = target
        self.taps = network.taps
        self.longest = network.cfg.block_size - 1
        self.round_cost, self.cost = block_costs(network, target)
        self.unread: list[States] = []  # the target's states, which wait until a block needs them
        self.cache = GrowingCache(network.new_cache, capacity + network.cfg.block_size)

    def observe(self, hidden: States) -> None:
        """Only verified tokens ever reach the cache, so there is nothing to take back."""
        if self.network.injected:
            self.unread.append(hidden)

    def resume(self, earlier: "BlockDrafter", carry: Carry) -> None:
        self.cache = cast(GrowingCache, carry(earlier.cache, self.cache, 1))  # `propose` needs a state to read
        self.unread = [states[:, self.cache.length :] for states in self.unread]

    def propose(self, history: History, rng: Randomness) -> Iterator[tuple[int, Distribution]]:
        self.cache.with_room(sum(states.shape[1] for states in self.unread) + self.network.cfg.block_size)
        kernels = self.network.kernels
        for logits in self.on_kernels(kernels, history) if kernels else self.in_torch(history):
            q = probabilities(logits, history)
            yield rng.choose(q, len(history)), q

    def on_kernels(self, kernels: BlockKernels, history: History) -> Rows:
        if self.unread:
            states = np.concatenate(self.unread, axis=1)
            self.unread = []
            kernels.remember(states, self.cache.inner)
        return kernels.logits(history.tokens[-1], self.cache.inner, history.top)

    @torch.inference_mode()
    def in_torch(self, history: History) -> Iterator[Logits]:
        network = self.network
        cache = self.cache.inner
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


def block_costs(network: BlockNetwork, target: Engine) -> tuple[float, float]:
    """Of a block drafter's pass, and of each draft that the target's head reads from it."""
    if network.kernels:
        return network.kernels.cost(), 0.0
    prices = torch_prices(network.mask_embedding.device)
    size = network.cfg.block_size
    block = prices.cost(network.n_layers, network.n_layers * network.weights_per_layer, size)
    head = target.cfg.vocab_size * target.cfg.dim
    if network.reads_drafts:
        return block, prices.cost(0, head, 1)
    return block + prices.cost(0, head, size - 1), 0.0
