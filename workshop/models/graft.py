"""model.py's MTP module, grafted onto a frozen model of the Llama family. See docs/12-a-real-model.md."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import ModelConfig
from model import Cache, DeepSeekFlashMini
from workshop.models.blocks import Target
from workshop.models.llama import LanguageModel


class Borrowed(nn.Module):
    """One of the target's weights, which is neither trained nor saved."""

    weight: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)


def graft_shape(target: LanguageModel, vocab_size: int) -> ModelConfig:
    """Small, as it has little text and time to learn. One routed expert beside the shared one makes a dense MLP."""
    dim = target.cfg.dim
    return ModelConfig(
        vocab_size=vocab_size,
        max_seq_len=target.cfg.max_seq_len,
        dim=dim,
        n_layers=1,
        n_dense_layers=0,
        n_heads=min(max(1, dim // 144), 8),
        q_rank=0,
        kv_rank=128,
        nope_dim=48,
        rope_dim=32,
        v_dim=80,
        n_experts=1,
        n_active=1,
        expert_dim=min(dim * 2 // 3, 512),
        route_scale=1.0,
    )


class Graft(DeepSeekFlashMini):
    """model.py's model without its trunk, whose states the target supplies.

    It reads any token, but its head has only the target's rows for the tokens in `vocabulary`. So its logit i is that
    of the token vocabulary[i], and `cfg.vocab_size` counts those alone.
    """

    vocabulary: Tensor

    def __init__(self, cfg: ModelConfig, target: LanguageModel, vocabulary: Tensor) -> None:
        with torch.device("cpu"):
            super().__init__(cfg)
        self.target = Target.of(target)
        self.register_buffer("vocabulary", vocabulary)
        self.blocks = nn.ModuleList()
        self.embed = Borrowed(self.target.embedding)  # type: ignore[assignment]
        self.head = Borrowed(self.target.head[vocabulary.to(self.target.head.device)].float())  # type: ignore[assignment]
        self.norm = Borrowed(self.target.final_norm.float())  # type: ignore[assignment]
        # The head expects states of the scale that the target's last norm gives.
        self.get_parameter("mtp.0.norm.weight").data.copy_(self.norm.weight)

    def place(self, x: Tensor, cache: Cache | None, layers: int) -> tuple[Tensor, Tensor | None, list[Tensor | None]]:
        """On a GPU the target's states may have 16 bits, and the mask must not take after them."""
        return super().place(x.float(), cache, layers)

    def new_cache(self, capacity: int, batch: int = 1, mtp: bool = False) -> Cache:
        """In float32, like the module, whatever type the target's embedding has."""
        return Cache(super().new_cache(capacity, batch, mtp).rows.float())
