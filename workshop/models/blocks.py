"""What the two block drafters share: how a block is laid out, and what each slot may see.

    context: the target's states        block
    t = 0   1   2   ...   a - 1         anchor  MASK  MASK  MASK
                                        a       a+1   a+2   a+3

The anchor is the newest token, which the target has not read yet. A slot sees the context before
the anchor, and its whole block in both directions. Slot k predicts the token at a + k, so one
pass drafts them all. Training packs many blocks into one pass; decoding is the case of one.

The shape alphabet is model.py's, with n blocks of k slots.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import DrafterConfig
from model import Cache, DeepSeekFlashMini
from workshop.models.llama import LanguageModel


@dataclass
class Target:
    """The frozen model. Held in this, it is no part of a drafter's parameters or of its file."""

    model: LanguageModel
    embedding: Tensor
    head: Tensor
    final_norm: Tensor

    @classmethod
    def of(cls, model: LanguageModel) -> "Target":
        if isinstance(model, DeepSeekFlashMini):
            return cls(model, *(part.weight.detach() for part in (model.embed, model.head, model.norm)))
        return cls(model, model.embed, model.head, model.final_norm)

    def embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.embedding).float()


def block_mask(anchors: Tensor, size: int, context: int) -> Tensor:
    """[n k, t + n k]: for each slot, the context before its anchor and then the slots of its own block."""
    block_of = torch.arange(len(anchors) * size, device=anchors.device) // size
    before = torch.arange(context, device=anchors.device) < anchors[block_of, None]
    return torch.cat([before, block_of[:, None] == block_of], dim=1)


class BlockKernels(Protocol):
    """A faster way to decode with a network than its own methods. workshop/engines/fused/blocks.py has one."""

    precision: torch.dtype

    def new_cache(self, capacity: int) -> Cache: ...

    def remember(self, states: Any, cache: Cache) -> None:
        """Add the rows for the target's states [1, s, taps, d]."""

    def logits(self, anchor: int, cache: Cache, top: Any) -> Any:
        """A row for each draft, as an engine gives them."""

    def cost(self) -> float:
        """Of both, in a round."""


class BlockNetwork(nn.Module):
    """A subclass gives `remember`, `read` and `frequencies`, the speeds of its RoPE."""

    frequencies: Tensor
    n_layers: int
    weights_per_layer: int
    layout: dict[str, Any] | None = None  # its config.json, if it has the published architecture
    reads_drafts = False  # whether `given` looks at the token before a slot
    kernels: BlockKernels | None = None  # set by the engine that is to decode with it

    def __init__(
        self, cfg: DrafterConfig, target: LanguageModel, taps: tuple[int, ...], mask_token: int | None = None
    ) -> None:
        """The mask's embedding is learnt, unless it is to be that of `mask_token`."""
        super().__init__()
        self.cfg, self.target, self.taps = cfg, Target.of(target), taps
        self.injected = True  # False hides the context, as a baseline
        self.merged = False
        if mask_token is None:
            self.mask_embedding = nn.Parameter(self.target.embedding.mean(0, dtype=torch.float32))
        else:
            self.register_buffer("mask_embedding", self.target.embedding[mask_token].float().clone(), persistent=False)

    @property
    def precision(self) -> torch.dtype:
        """The type of its matrices."""
        return self.kernels.precision if self.kernels else max(self.parameters(), key=torch.numel).dtype

    def stored(self) -> Mapping[str, Tensor]:
        """What its file holds."""
        return self.state_dict()

    def remember(self, states: Tensor, rope: Tensor) -> list[Tensor]:
        """From the target's tapped states [b, t, taps, d] to each layer's cache rows for them."""
        raise NotImplementedError

    def read(self, x: Tensor, rope: Tensor, mask: Tensor, rows: list[Tensor]) -> Tensor:
        """Run the slots x [b, n k, d] through the layers, which write the last n k of their `rows`."""
        raise NotImplementedError

    def given(self, slots: Tensor, previous: Tensor) -> Tensor:
        """The states for the target's head, once the token before each slot is known."""
        return slots

    def for_decoding(self) -> "BlockNetwork":
        return self.eval().requires_grad_(False)

    def rope(self, positions: Tensor) -> Tensor:
        """As `rope_table`, for any positions: a block may reach past the target's context."""
        angles = positions[:, None] * self.frequencies
        return torch.stack([angles.cos(), angles.sin()], dim=-1)

    def context_rows(self, states: Tensor, start: int = 0) -> Tensor:
        positions = torch.arange(start, start + states.shape[1], device=states.device)
        return torch.stack(self.remember(states.float(), self.rope(positions)))

    def new_cache(self, capacity: int) -> Cache:
        if self.kernels:
            return self.kernels.new_cache(capacity)
        with torch.no_grad():
            row = self.context_rows(self.mask_embedding.expand(1, 1, len(self.taps), -1))
        return Cache(row.new_empty(*row.shape[:-2], capacity, row.shape[-1]))

    def forward(self, tokens: Tensor, anchors: Tensor, rows: Tensor) -> Tensor:
        """Anchor tokens [b, n] at positions [n], over `context_rows`. Returns the drafts' slots [b, n, k - 1, d]."""
        size = self.cfg.block_size
        masks = self.mask_embedding.expand(*tokens.shape, size - 1, -1)
        x = torch.cat([self.target.embed(tokens)[:, :, None], masks], dim=2).flatten(1, 2)
        positions = (anchors[:, None] + torch.arange(size, device=anchors.device)).flatten()
        with_room = [F.pad(layer_rows, (0, 0, 0, len(positions))) for layer_rows in rows]
        x = self.read(x, self.rope(positions), block_mask(anchors, size, rows.shape[-2]), with_room)
        return x.unflatten(1, (-1, size))[:, :, 1:]
