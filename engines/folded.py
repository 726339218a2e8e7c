"""model.py's layer for a few tokens on a CPU, in a third of the operators.

A small model's step waits for Python to call operators. So whatever does not depend on the tokens is
multiplied out beforehand: norm gains into the next matrix, U_K into the queries' matrix, U_V into
the output's, and all the experts side by side into one wide MLP. The cache is model.py's, and prompts,
batches and training still go through model.py.
"""

from copy import copy
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, einsum, nn

from model import MLA, MLP, MTP, Block, DeepSeekFlashMini, Linear, MoE, RMSNorm, Router

MOST_WEIGHTS = 64e6  # a larger model waits for memory, and a second copy of its weights would be felt
PARTS = {DeepSeekFlashMini, Block, MLA, MLP, MoE, Router, MTP, RMSNorm, Linear, nn.ModuleList, nn.Identity}
VIEWS: WeakKeyDictionary[DeepSeekFlashMini, tuple[object, DeepSeekFlashMini]] = WeakKeyDictionary()


def is_paired(block: Any) -> bool:
    """Whether its cache rows can be read as complex numbers."""
    return block.attn.c % 2 == 0


def can_fold(model: DeepSeekFlashMini) -> bool:
    """Not if someone has hooked into the model or changed a part of it, as folding would pass that by."""
    weight, small = model.embed.weight, sum(w.numel() for w in model.parameters()) <= MOST_WEIGHTS
    untouched = all(
        type(part) in PARTS and not (part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part))
        for part in model.modules()
    )
    return weight.is_cpu and weight.dtype == torch.float32 and small and untouched and is_paired(model.blocks[0])


def view_as(kind: type, module: nn.Module) -> Any:
    """The same parameters and parts under another class. Replacing a part of the view leaves the original alone."""
    view = copy(module)
    view.__class__, view._modules = kind, dict(module._modules)
    return view


def unit(x: Tensor, floor: Tensor) -> Tensor:
    """RMSNorm without its gain, over √size. `floor` is √(size eps)."""
    return x / torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot(floor)


def gain(norm: Any) -> Tensor:
    return norm.weight.detach() * len(norm.weight) ** 0.5


def floor(norm: Any) -> Tensor:
    return torch.tensor(len(norm.weight) * norm.eps).sqrt()


def is_step(x: Tensor) -> bool:
    """Whether x [b, s, d] is a step of decoding, which is all that the folded parts do themselves."""
    return len(x) == 1 and x.shape[1] <= MoE.FEW_TOKENS and not torch.is_grad_enabled()


class Wide:
    """A matrix of many outputs in both layouts, as torch is over twice as fast with the right one for the tokens."""

    def __init__(self, rows: Tensor) -> None:
        self.rows, self.columns = rows, rows.T.contiguous()

    def __call__(self, x: Tensor) -> Tensor:
        return x.mm(self.columns) if len(x) < 4 else self.rows.mm(x.T).T


class FoldedBlock(Block):
    @torch.no_grad()
    def fold(self) -> "FoldedBlock":
        """Matrices are kept as [inputs, outputs], by which one row multiplies fastest."""
        attn: Any = self.attn
        mlp = self.mlp
        u_k, u_v = attn.kv_up.weight.unflatten(0, (attn.h, -1)).split([attn.n, attn.v], dim=1)
        q_n, q_r = attn.q_up.weight.unflatten(0, (attn.h, -1)).split([attn.n, attn.r], dim=1)
        queries = torch.cat([einsum("hnq,hnc->hcq", q_n, u_k), q_r], dim=1).flatten(0, 1) * attn.scale
        self.ranked = not isinstance(attn.q_down, nn.Identity)
        self.q_down = (attn.q_down.weight * gain(self.attn_norm)).T.contiguous() if self.ranked else torch.empty(0)
        self.q_up = (queries * gain(attn.q_norm if self.ranked else self.attn_norm)).T.contiguous()
        self.kv_down, self.kv_gain = (attn.kv_down.weight * gain(self.attn_norm)).T.contiguous(), gain(attn.kv_norm)
        self.out = einsum("dhv,hvc->hcd", attn.out.weight.unflatten(1, (attn.h, -1)), u_v).flatten(0, 1).contiguous()

        parts = [mlp.experts, mlp.shared] if isinstance(mlp, MoE) else [mlp]
        gates_then_ups = [getattr(part, name).flatten(0, -2) for name in ("gate", "up") for part in parts]
        self.gate_up, self.mlp_gain = Wide(torch.cat(gates_then_ups)), gain(self.mlp_norm)
        downs = torch.cat([part.down.mT.flatten(0, -2) for part in parts])
        self.down = downs.T.contiguous().T  # long sums run faster along rows
        # The shared experts follow the routed ones, with a share that is always 1.
        self.route = mlp.router.forward if isinstance(mlp, MoE) else None
        if isinstance(mlp, MoE):
            self.shares = torch.ones(MoE.FEW_TOKENS, len(self.down) // mlp.experts.gate.shape[1])
            self.shares[:, : len(mlp.experts.gate)] = 0
        self.sizes = attn.h, attn.c
        self.floors = floor(self.attn_norm), floor(attn.q_norm if self.ranked else attn.kv_norm), floor(attn.kv_norm)
        return self

    def forward(self, x: Tensor, rope: Tensor, mask: Tensor | None, rows: Tensor | None) -> Tensor:
        s = x.shape[1]
        if rows is None or not is_step(x) or (mask is None and s > 1):
            return super().forward(x, rope, mask, rows)
        (h, c), (floor, q_floor, kv_floor), x, rows = self.sizes, self.floors, x[0], rows[0]
        y, turn = unit(x, floor), torch.view_as_complex(rope)  # to rotate a pair is to multiply complex numbers

        new_rows = torch.mm(y, self.kv_down, out=rows[-s:])
        latent = new_rows[:, :c]
        torch.mul(unit(latent, kv_floor), self.kv_gain, out=latent)
        new_rows[:, c:].view(torch.complex64).mul_(turn)
        queries = (unit(y.mm(self.q_down), q_floor) if self.ranked else y).mm(self.q_up).view(s, h, -1)
        queries[..., c:].view(torch.complex64).mul_(turn[:, None])

        scores = queries.view(s * h, -1).mm(rows.T)
        if s > 1 and mask is not None:
            scores.view(s, h, -1).add_((mask if mask.is_floating_point() else mask.log())[:, None])
        x = x.addmm(scores.softmax(-1).mm(rows[:, :c]).view(s, -1), self.out)

        y = unit(x, floor).mul_(self.mlp_gain)
        gates, hidden = self.gate_up(y).chunk(2, dim=-1)
        hidden = F.silu(gates).mul_(hidden)
        if self.route:
            shares = self.shares[:s].scatter(1, *self.route(y))
            hidden.view(*shares.shape, -1).mul_(shares[..., None])
        return x.addmm(hidden, self.down)[None]


class FoldedHead(Linear):
    wide: Wide

    def forward(self, x: Tensor) -> Tensor:
        return self.wide(x[0]).contiguous()[None] if is_step(x) else super().forward(x)


class FoldedMTP(MTP):
    @torch.no_grad()
    def fold(self) -> "FoldedMTP":
        self.block = view_as(FoldedBlock, self.block).fold()
        self.merging = (self.merge.weight * torch.cat([gain(self.token_norm), gain(self.hidden_norm)])).T.contiguous()
        self.floor, self.gain = floor(self.norm), gain(self.norm)
        return self

    def forward(
        self, hidden: Tensor, embedded: Tensor, rope: Tensor, mask: Tensor | None, rows: Tensor | None
    ) -> Tensor:
        if not is_step(hidden):
            return super().forward(hidden, embedded, rope, mask, rows)
        x = unit(torch.stack([embedded, hidden], dim=2), self.floor).flatten(2) @ self.merging
        return unit(self.block.forward(x, rope, mask, rows), self.floor).mul_(self.gain)


def folded(model: DeepSeekFlashMini) -> DeepSeekFlashMini:
    """A view of the model with folded layers. It is made again once the weights change, as in training."""
    if not can_fold(model):
        return model
    with torch.no_grad():
        state = [(weight.data_ptr(), weight.sum().item()) for weight in model.parameters()]
    if model not in VIEWS or VIEWS[model][0] != state:
        view = view_as(DeepSeekFlashMini, model)
        view.blocks = nn.ModuleList(view_as(FoldedBlock, block).fold() for block in model.blocks)
        view.mtp = nn.ModuleList(view_as(FoldedMTP, module).fold() for module in model.mtp)
        view.head = view_as(FoldedHead, model.head)
        view.head.wide = Wide(model.head.weight.detach())
        VIEWS[model] = state, view
    return VIEWS[model][1]
