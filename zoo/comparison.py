"""Whether two ways of computing a model give the same numbers. Every check of that kind uses what is here."""

from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from model import Router

Module = TypeVar("Module", bound=nn.Module)
AnyModel = TypeVar("AnyModel")


def tolerance(dtype: torch.dtype = torch.float32) -> float:
    """The `disagreement` that arithmetic in this type may cause. In float32, rounding causes a hundredth of it."""
    return 1e-3 if dtype == torch.float32 else 5e-2


def disagreement(found: Any, expected: Any) -> float:
    """The largest difference between two arrays or tensors, as a share of the largest expected number."""
    found, expected = (torch.as_tensor(each).detach().float().cpu() for each in (found, expected))
    if found.shape != expected.shape or not torch.equal(found.isfinite(), expected.isfinite()):
        return np.inf
    found, expected = (each.nan_to_num(0, 0, 0) for each in (found, expected))
    difference = (found - expected).abs().max().item()
    return difference and difference / max(expected.abs().max().item(), 1e-30)


def float32_view(module: Module) -> Module:
    """A copy for evaluation that shares the float32 weights and the hooks, so that the original is never touched."""
    view = object.__new__(type(module))
    vars(view).update(vars(module), training=False)
    for group in ("_parameters", "_buffers"):
        tensors = vars(view)[group] = dict(vars(module)[group])
        for name, tensor in tensors.items():
            if tensor is not None:
                tensors[name] = tensor.detach().float() if tensor.is_floating_point() else tensor
    children = module._modules.items()
    view._modules = {name: None if child is None else float32_view(child) for name, child in children}
    return view


def nudged(model: AnyModel, seed: int, size: float = 0.03) -> AnyModel:
    """A view of the model whose routers' biases are moved at random, by about `size`.

    Between two experts that nearly tie, rounding decides, and the logits then jump. That is no fault. Nudging breaks
    the model's own ties, and a new one is rare, so a disagreement that is still there under several seeds is real.
    """
    if not isinstance(model, nn.Module):
        return model
    view = float32_view(model)
    numbers = np.random.RandomState(seed)  # which, unlike other generators, no release may change
    for router in view.modules():
        if isinstance(router, Router) and hasattr(router, "bias"):
            noise = torch.from_numpy(numbers.normal(0, size, router.bias.shape)).float()
            router.bias = router.bias + noise.to(router.bias.device)
    return view
