"""Noticing an edited model.py, by what it computes. You are meant to edit it, so nothing may assume that you have not.

`some_logits` runs a model on fixed tokens, and `differ` compares the result with that of whatever stands for model.py:
the record in a checkpoint, the fused kernels, or the architecture that an export describes. An edit that computes the
same, such as a renaming or a faster formula, goes unremarked.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from model import Cache, DeepSeekFlashMini, Router

Module = TypeVar("Module", bound=nn.Module)
AnyModel = TypeVar("AnyModel")
Trials = Callable[[int], Sequence[Any]]  # from a trial's number to what `some_logits` gives for it

TRIALS = 2  # a near-tie between experts may spoil one of them, and an edit spoils both
PLACES = 16  # positions whose logits are compared
RECORDED_LENGTH = 512  # tokens; a checkpoint does not notice an edit that acts only beyond them
RECORDED_WIDTH = 16  # logits that it keeps at each place


@torch.no_grad()
def some_logits(model: Any, trial: int, length: int, cached: int = 0) -> list[Tensor]:
    """Of the trunk and then of each MTP module, for `length` fixed tokens.

    They are computed as in training or, if some tokens are `cached`, as in decoding after that many random rows.
    """
    numbers = np.random.RandomState(trial)  # which, unlike other generators, no release of NumPy may change
    tokens = torch.from_numpy(numbers.randint(model.cfg.vocab_size, size=(1, length))).long()
    if cached:
        tokens[0, 0] = 0  # the end-of-text token, which an edit may treat apart

    def random_cache(**kind: bool) -> Cache | None:
        if not cached:
            return None
        cache = model.new_cache(cached + length, **kind)
        cache.rows.numpy()[:] = np.random.default_rng(trial).standard_normal(cache.rows.shape[1:], np.float32)
        cache.length = cached
        return cache

    hidden, _ = model.forward_trunk(tokens, random_cache(), n_logits=0)
    states = [hidden]
    for depth in range(min(model.cfg.n_mtp, length - 1)):
        hidden, _ = model.mtp_forward(hidden[:, :-1], tokens[:, depth + 1 :], random_cache(mtp=True), depth, n_logits=0)
        states.append(hidden)
    spaced = [each[:, torch.linspace(0, each.shape[1] - 1, PLACES).long()] for each in states]
    return [model.with_logits(each, None)[1][0] for each in spaced]


def differ(found: Trials, expected: Trials) -> bool:
    """Whether the two disagree in every trial. An MTP module that only one of them has does not count."""
    for trial in range(TRIALS):
        pairs = zip(found(trial), expected(trial), strict=False)
        if all(disagreement(*pair) <= tolerance() for pair in pairs):
            return False
    return True


# ---- A checkpoint holds weights and no code, so it records what its own model.py gave -------------


def recorded_logits(model: DeepSeekFlashMini, trial: int, length: int) -> list[Tensor]:
    return [logits[:, :RECORDED_WIDTH].clone() for logits in some_logits(nudged(model, trial), trial, length)]


def record(model: DeepSeekFlashMini) -> dict[str, Any]:
    length = min(RECORDED_LENGTH, model.cfg.max_seq_len)
    return {"length": length, "logits": [recorded_logits(model, trial, length) for trial in range(TRIALS)]}


def has_changed(model: DeepSeekFlashMini, recorded: dict[str, Any]) -> bool:
    return differ(lambda trial: recorded_logits(model, trial, recorded["length"]), recorded["logits"].__getitem__)


# ---- Comparing numbers, without being misled by rounding -----------------------------------------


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
    numbers = np.random.RandomState(seed)
    for router in view.modules():
        if isinstance(router, Router) and hasattr(router, "bias"):
            noise = torch.from_numpy(numbers.normal(0, size, router.bias.shape)).float()
            router.bias = router.bias + noise.to(router.bias.device)
    return view
