"""Muon for the matrices, and AdamW for the rest."""

import re
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from config import TrainConfig
from support.devices import fast_dtype, gains_by_bfloat16


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push every singular value of [..., m, n] towards 1, by Newton-Schulz iteration."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalise(matrices.mT).mT.contiguous()
    x = matrices.reshape(-1, *matrices.shape[-2:])
    # bfloat16 is enough, but where the hardware lacks it, as most CPUs do, it is far slower.
    dtype = torch.bfloat16 if gains_by_bfloat16(x) else fast_dtype(x.device)
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)).to(dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x.view(matrices.shape).to(matrices.dtype)


class Muon(torch.optim.Optimizer):
    """Momentum whose update is orthogonalised, so that rare directions move as far as common ones.

    The method and its coefficients are from Jordan et al. (2024). Unlike `torch.optim.Muon`, this
    one takes stacks of expert matrices, and uses bfloat16 only where that is fast.
    """

    def __init__(self, params: list[nn.Parameter], lr: float, weight_decay: float, momentum: float = 0.9) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alike = defaultdict(list)  # matrices of one shape go together, as one at a time would idle a GPU
            for weight in group["params"]:
                if weight.grad is not None:
                    alike[weight.shape].append(weight)
                    if not self.state[weight]:
                        self.state[weight]["velocity"] = torch.zeros_like(weight)
            for shape, weights in alike.items():
                grads, velocities = [w.grad for w in weights], [self.state[w]["velocity"] for w in weights]
                torch._foreach_lerp_(velocities, grads, 1 - group["momentum"])
                ahead = torch._foreach_lerp(grads, velocities, group["momentum"])  # Nesterov's look-ahead
                tallness = max(1.0, shape[-2] / shape[-1]) ** 0.5
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_sub_(weights, orthogonalise(torch.stack(ahead)).unbind(), alpha=group["lr"] * tallness)


def make_optimisers(parameters: Iterable[tuple[str, nn.Parameter]], cfg: TrainConfig) -> list[torch.optim.Optimizer]:
    trained = [(name, weight) for name, weight in parameters if weight.requires_grad]
    # The rows of a table belong to separate tokens or experts, which Muon would mix.
    is_table = re.compile("embed|head|router").search
    gains = [weight for _, weight in trained if weight.ndim == 1]
    tables = [weight for name, weight in trained if weight.ndim > 1 and is_table(name)]
    matrices = [weight for name, weight in trained if weight.ndim > 1 and not is_table(name)]
    groups = [{"params": tables, "weight_decay": cfg.weight_decay}, {"params": gains, "weight_decay": 0.0}]
    return [Muon(matrices, cfg.lr, cfg.weight_decay), torch.optim.AdamW(groups, cfg.adam_lr, (0.9, 0.98), fused=True)]
