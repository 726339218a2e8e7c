"""workshop/models/published_dflash.py on the kernels. Its layers are Llama's, so llama.py runs them."""

from dataclasses import replace

import numpy as np
import torch
from numpy import ndarray as Array

from decoding.engine import Engine, Pass, Rows, States, TopK
from model import Cache
from workshop.engines.fused.jit import entry_point
from workshop.engines.fused.kernels import as_floats, linear, paste, rms_norm
from workshop.engines.fused.llama import FusedLlama, cache_step
from workshop.engines.fused.threads import wake_workers
from workshop.models.llama import Llama
from workshop.models.published_dflash import PublishedDFlash


@entry_point
def fuse_taps(states: Array, weight: Array, norm: Array, eps: float, context: Array) -> None:
    paste(context, 0, rms_norm(linear(states, weight), norm, eps), 0, len(norm))


class FusedBlocks:
    """A `workshop.models.blocks.BlockKernels`."""

    def __init__(self, network: PublishedDFlash, int8: bool, target: Engine | None = None) -> None:
        """The head is the target's. If its engine has rounded it already, that copy is shared."""
        stack = network.stack
        head = network.target.head
        model = Llama(replace(stack.cfg, vocab_size=len(head), tied=False), stack.weights | {"lm_head.weight": head})
        rounded_head = None
        if int8 and isinstance(target, FusedLlama) and target.precision == torch.int8:
            rounded_head = target.head_weights
        self.layers = FusedLlama(model, int8, rounded_head, causal=False)
        self.precision = self.layers.precision
        self.masks = [network.mask_token] * (network.cfg.block_size - 1)
        self.fuse = self.layers.stored(network.named["fc.weight"])
        self.fuse_weights = network.named["fc.weight"].numel()
        self.norm = as_floats(network.named["hidden_norm.weight"])
        self.remember(np.zeros((1, 1, len(network.taps), stack.cfg.dim), np.float32), self.new_cache(1))  # to compile

    def new_cache(self, capacity: int) -> Cache:
        """With room for a block after the last token."""
        return self.layers.new_cache(capacity + len(self.masks) + 1)

    def remember(self, states: States, cache: Cache) -> None:
        layers = self.layers
        cfg = layers.cfg
        count = states.shape[1]
        context = np.empty((count, cfg.dim), np.float32)
        taps = np.array(np.asarray(states).reshape(count, -1), np.float32)
        wake_workers()
        fuse_taps(taps, self.fuse, self.norm, cfg.norm_eps, context)
        spans, rope = layers.placed([Pass([0] * count, cache, 0)])
        for number, w in enumerate(layers.layers):
            cache_step(context, w, cfg.norm_eps, rope, spans, number, layers.head_row)

    def logits(self, anchor: int, cache: Cache, top: TopK | None) -> Rows:
        length = cache.length
        rows = self.layers.step([anchor, *self.masks], cache, len(self.masks), top=top).logits
        cache.length = length  # the block's own rows are never kept
        return rows

    def cost(self) -> float:
        """The taps of a round's few tokens are fused at the speed of memory."""
        return self.layers.cost(len(self.masks) + 1) + self.layers.reading_cost(self.fuse_weights)
