"""The output head and its cross-entropy in one step, a few rows at a time.

In a small model the logits are by far the largest tensor, and moving them through memory costs
more than computing them. The gradient of the loss in the logits is softmax - one-hot, so each
chunk's gradients can be taken while it is still in the CPU's cache, and the chunk dropped.

Torch 2.13 added `linear_cross_entropy`, which does the same about as fast. It can replace `ChunkedLoss` once the
project stops supporting torch 2.11 and 2.12.
"""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import BackwardCFunction, FunctionCtx

CHUNK = 2**20  # logits


def head_cross_entropy(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """The mean of cross_entropy(hidden @ headᵀ, targets). A negative target is masked, and does not count."""
    hidden, targets, scored = hidden.flatten(0, -2), targets.flatten(), targets.flatten() >= 0
    if hidden.device.type == "cpu" and torch.is_grad_enabled():
        return ChunkedLoss.apply(hidden[scored], head, targets[scored])
    losses = F.cross_entropy(F.linear(hidden, head).float(), targets.clamp(min=0), reduction="none")
    return masked_mean(losses, scored, (0,))


def masked_mean(values: Tensor, scored: Tensor, dims: tuple[int, ...]) -> Tensor:
    return (values * scored).sum(dims) / scored.sum(dims).clamp(min=1)


class ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        loss, d_hidden, d_head = hidden.new_zeros(()), torch.empty_like(hidden), torch.zeros_like(head)
        rows = max(64, CHUNK // len(head))
        for x, d_x, wanted in zip(hidden.split(rows), d_hidden.split(rows), targets[:, None].split(rows), strict=True):
            d_logits = F.linear(x, head).softmax(-1)
            likelihood = d_logits.gather(1, wanted)
            loss -= likelihood.clamp_min(1e-37).log().sum()
            d_logits.scatter_(1, wanted, likelihood - 1)
            d_x.copy_(d_logits @ head)
            d_head.addmm_(d_logits.T, x)
        ctx.save_for_backward(d_hidden, d_head)
        return loss / max(1, len(targets))

    @staticmethod
    def backward(ctx: BackwardCFunction, *d_loss: Tensor) -> tuple[Tensor, Tensor, None]:
        d_hidden, d_head = cast(tuple[Tensor, Tensor], ctx.saved_tensors)
        scale = d_loss[0] / max(1, len(d_hidden))
        return d_hidden * scale, d_head * scale, None
