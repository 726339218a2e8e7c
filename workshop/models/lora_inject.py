"""LoRA-Inject: the target's own layers, with low-rank adapters, draft a block.

Layer l takes its context from the target's states as they entered layer l. Only the adapters and
the mask's embedding are trained and saved. A block costs as much as a pass of the target, so the
speed-up stays under half the accepted length.

Two things are this project's choice: every attention matrix has an adapter and no MLP does, and
the context goes through the adapted key and value matrices, as the block does.
"""

from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import DrafterConfig
from model import Block, DeepSeekFlashMini, draw_weights, rope_frequencies
from workshop.models.blocks import BlockNetwork
from workshop.models.llama import LanguageModel, Layer, Llama, linear


class Adapter(nn.Module):
    """A frozen matrix W, used as W + up · down. `up` starts at zero, so at first nothing changes."""

    def __init__(self, weight: Tensor, rank: int) -> None:
        super().__init__()
        self.weight = weight.detach()  # shared with the target, and no parameter of this module
        self.down = nn.Parameter(draw_weights(torch.empty(rank, weight.shape[1])))
        self.up = nn.Parameter(torch.zeros(weight.shape[0], rank))
        self.merged = False

    def forward(self, x: Tensor) -> Tensor:
        out = linear(x, self.weight)
        return out if self.merged else out + F.linear(F.linear(x, self.down), self.up)

    def merge(self) -> None:
        """One matrix in place of three. It is float32, as 16 bits would round much of the change away."""
        weight, self.merged = (self.weight + self.up @ self.down).detach(), True
        del self.weight, self.down, self.up
        self.register_buffer("weight", weight)


class AdaptedBlock:
    """A layer of model.py that shares the target's weights."""

    def __init__(self, block: Block, rank: int) -> None:
        frozen = {id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in block.parameters()}
        self.block = deepcopy(block, frozen).eval()
        self.block.attn.absorb = False  # that path reads a matrix itself, and would miss its adapter
        matrices = {name: part for name, part in self.block.attn.named_children() if isinstance(part, nn.Linear)}
        self.adapters = {name: Adapter(matrix.weight, rank) for name, matrix in matrices.items()}
        for name, adapter in self.adapters.items():
            setattr(self.block.attn, name, adapter)

    def cache_rows(self, states: Tensor, rope: Tensor) -> Tensor:
        return self.block.attn.cache_rows(self.block.attn_norm(states), rope)

    def __call__(self, x: Tensor, rope: Tensor, mask: Tensor, rows: Tensor) -> Tensor:
        return self.block(x, rope, mask, rows)


class AdaptedLlamaLayer:
    """The same for a layer of llama.py."""

    def __init__(self, model: Llama, w: Layer, rank: int) -> None:
        self.adapters = {name: Adapter(w[f"self_attn.{name}_proj.weight"], rank) for name in "qkvo"}
        self.model = model
        self.w: Layer = w | {f"self_attn.{name}_proj.weight": a for name, a in self.adapters.items()}

    def cache_rows(self, states: Tensor, rope: Tensor) -> Tensor:
        return self.model.cache_rows(self.model.norm(states, self.w["input_layernorm.weight"]), self.w, rope)

    def __call__(self, x: Tensor, rope: Tensor, mask: Tensor, rows: Tensor) -> Tensor:
        return self.model.layer(x, self.w, rope, mask, rows)


class LoRAInject(BlockNetwork):
    def __init__(self, cfg: DrafterConfig, target: LanguageModel, taps: tuple[int, ...] = ()) -> None:
        super().__init__(cfg, target, taps or tuple(range(target.cfg.n_layers)))
        self.n_layers, self.weights_per_layer = target.cfg.n_layers, target.cfg.active_weights_per_layer
        self.layers: list[AdaptedBlock | AdaptedLlamaLayer]
        if isinstance(target, DeepSeekFlashMini):
            self.layers = [AdaptedBlock(block, cfg.lora_rank) for block in target.blocks if isinstance(block, Block)]
            frequencies = rope_frequencies(target.cfg.rope_dim, target.cfg.rope_theta)
            self.embedding_multiplier = 1.0
        else:
            self.layers = [AdaptedLlamaLayer(target, w, cfg.lora_rank) for w in target.layers]
            frequencies = target.cfg.frequencies()
            self.embedding_multiplier = target.cfg.embedding_multiplier
        self.adapters = nn.ModuleList(nn.ModuleDict(layer.adapters) for layer in self.layers)
        self.register_buffer("frequencies", frequencies, persistent=False)

    def remember(self, states: Tensor, rope: Tensor) -> list[Tensor]:
        return [layer.cache_rows(x, rope) for layer, x in zip(self.layers, states.unbind(2), strict=True)]

    def read(self, x: Tensor, rope: Tensor, mask: Tensor, rows: list[Tensor]) -> Tensor:
        x = x * self.embedding_multiplier
        for layer, layer_rows in zip(self.layers, rows, strict=True):
            x = layer(x, rope, mask, layer_rows)
        return F.rms_norm(x.float(), x.shape[-1:], self.target.final_norm.float(), self.target.model.cfg.norm_eps)

    def for_decoding(self) -> BlockNetwork:
        if not self.merged:
            self.merged = True
            for layer in self.layers:
                for adapter in layer.adapters.values():
                    adapter.merge()
                if isinstance(layer, AdaptedBlock):
                    layer.block.attn.absorb = True
        return super().for_decoding()
