"""DFlash (arXiv:2602.06036): a few small layers draft a block, with the target's features as context.

The layers are model.py's own dense `Block`, whatever the target is. They never read the text
itself: each makes its keys and values from one summary of the target's states. The embedding and
the head are the target's.

One thing is added to the paper's design, as minutes of training cannot spare it: every slot starts
from the newest row of context, which attention would be slow to learn to fetch.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import DrafterConfig, ModelConfig
from model import Block, Linear, RMSNorm, rope_frequencies
from workshop.models.blocks import BlockNetwork
from workshop.models.llama import LanguageModel

N_TAPS = 4
EPS = 1e-6
ROPE_THETA = 100.0  # small, so that most pairs turn fast enough to tell neighbours apart


def spread_taps(n_layers: int) -> tuple[int, ...]:
    """Evenly spaced, and ending with the last layer's output."""
    count = min(N_TAPS, n_layers)
    return tuple(n_layers * (i + 1) // count for i in range(count))


def rms_normed(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=EPS)


class TokenBias(nn.Module):
    """Slots are computed together, so none knows what was drawn for the one before it. This tells it.

    DSpark adds W1[previous token] W2 to a slot's logits. Here W2 ends in the target's head, so the bias
    is added to the state, and W1 is a gated layer over the token's embedding and the slot. Neither
    then has a row for each token, which would be most of the file and slow to train.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.gate_up, self.down = Linear(2 * dim, 4 * dim), Linear(2 * dim, dim)

    def forward(self, slots: Tensor, embedded: Tensor) -> Tensor:
        gate, up = self.gate_up(torch.cat([rms_normed(slots), rms_normed(embedded)], dim=-1)).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)


class DFlash(BlockNetwork):
    def __init__(self, cfg: DrafterConfig, target: LanguageModel, taps: tuple[int, ...] = ()) -> None:
        super().__init__(cfg, target, taps or spread_taps(target.cfg.n_layers))
        dim = target.cfg.dim
        shape = ModelConfig(dim=dim, n_heads=max(2, dim // 48), q_rank=0, kv_rank=min(dim, 256), dense_dim=2 * dim)
        self.n_layers, self.weights_per_layer = cfg.draft_layers, 11 * dim * dim
        self.fuse, self.context_norm = Linear(len(self.taps) * dim, dim), RMSNorm(dim, EPS)
        self.from_token, self.from_newest = Linear(dim, dim), Linear(shape.kv_rank, dim)
        self.layers = [Block(shape, dense=True) for _ in range(cfg.draft_layers)]
        self.blocks = nn.ModuleList(self.layers)  # the same, under the name that files know them by
        self.bias = TokenBias(dim) if cfg.token_bias else None
        self.reads_drafts = cfg.token_bias
        self.norm = RMSNorm(dim, EPS)
        self.norm.weight.data.copy_(self.target.final_norm)  # the scale that the head expects
        self.register_buffer("frequencies", rope_frequencies(shape.rope_dim, ROPE_THETA), persistent=False)

    def remember(self, states: Tensor, rope: Tensor) -> list[Tensor]:
        # Later layers' states are many times larger, and would drown out the others.
        context = self.context_norm(self.fuse(rms_normed(states).flatten(2)))
        return [block.attn.cache_rows(context, rope) for block in self.layers]

    def read(self, x: Tensor, rope: Tensor, mask: Tensor, rows: list[Tensor]) -> Tensor:
        # A slot that sees no context gets row -1, which is still blank.
        newest = rows[0][:, mask[:, : -x.shape[1]].sum(1) - 1, : self.from_newest.in_features]
        x = self.from_token(rms_normed(x)) + self.from_newest(newest)
        for block, block_rows in zip(self.layers, rows, strict=True):
            x = block(x, rope, mask, block_rows)
        return x

    def given(self, slots: Tensor, previous: Tensor) -> Tensor:
        return self.norm(slots + self.bias(slots, self.target.embed(previous)) if self.bias else slots)

    def for_decoding(self) -> BlockNetwork:
        for block in self.layers:
            block.attn.absorb = True
        for matrix in self.bias.parameters() if self.bias else ():  # one row multiplies faster by this layout
            matrix.data = matrix.data.T.contiguous().T
        return super().for_decoding()
