"""The fused engine is a second implementation of model.py, so it must show that it agrees before it is used."""

from collections.abc import Iterator
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from decoding.engine import Engine, TorchEngine
from engines.errors import ModelEdited
from engines.fused_deepseek import FusedDeepSeek
from model import DeepSeekFlashMini, MoE
from zoo.stock import changed_weights

TOLERANCE = 1e-3  # of the largest logit; the two orders of summing differ by a hundredth of this
FAR = 4096  # tokens of context, at most, that the second step of a trial has behind it
TRIALS = 3

Module = TypeVar("Module", bound=nn.Module)


def checked_engine(model: DeepSeekFlashMini, int8: bool) -> FusedDeepSeek:
    """It is the unrounded engine that is compared, as int8 would hide a small edit among its own errors."""
    if edit := changed_weights(model):  # first, as the kernels check no bounds
        raise ModelEdited(f"{edit}, which the fused kernels do not know")
    rope = dict(model.named_buffers()).get("rope", torch.empty(0))
    if rope.shape != (model.cfg.max_seq_len, model.cfg.rope_dim // 2, 2):
        raise ModelEdited("model.py lays its RoPE table out otherwise than the fused kernels")
    engine = FusedDeepSeek(model)
    # An edit shows in every trial. A near-tie between experts, which rounding decides, shows in one at most.
    if all(differs(engine, model, seed) for seed in range(TRIALS)):
        raise ModelEdited("model.py gives other logits than the fused kernels")
    return FusedDeepSeek(model, int8=True) if int8 else engine


def differs(engine: FusedDeepSeek, model: DeepSeekFlashMini, seed: int) -> bool:
    """Both sides get the same random router biases for the trial, which break any ties in the model's own scores."""
    view, biases = float32_view(model), engine.weights.mixture.bias
    own_biases = biases.copy()
    try:
        biases[:] = np.random.default_rng(seed).normal(0, 0.1, biases.shape)
        for router, bias in zip(view.routers(), biases, strict=True):
            router.bias = torch.tensor(bias)
        # First a pass like training's, and then one like decoding's, at the far end of the context.
        for attn, count, length in [("naive", MoE.FEW_TOKENS + 1, 0), ("absorb", 2, FAR)]:
            count = min(count, model.cfg.max_seq_len)
            trial = count, min(length, model.cfg.max_seq_len - count), seed
            for ours, theirs in zip(logits(engine, *trial), logits(TorchEngine(view, attn), *trial), strict=True):
                atol = TOLERANCE * np.abs(np.nan_to_num(theirs)).max()
                if ours.shape != theirs.shape or not np.allclose(ours, theirs, 0, atol, equal_nan=True):
                    return True
        return False
    finally:
        biases[:] = own_biases


def logits(engine: Engine, count: int, length: int, seed: int) -> Iterator[np.ndarray]:
    """Of the trunk and of each MTP module, for `count` random tokens that follow `length` random cache rows."""
    rng = np.random.default_rng(seed)
    tokens = rng.integers(engine.cfg.vocab_size, size=count).tolist()
    tokens[count // 2 - 1] = 0  # the end-of-text token, which an edit may treat apart
    for depth in range(-1, engine.cfg.n_mtp):
        cache = engine.new_cache(length + count, mtp=depth >= 0)
        cache.rows.numpy()[:], cache.length = rng.standard_normal(cache.rows.shape[1:], np.float32), length
        if depth < 0:
            yield np.asarray(engine.step(tokens, cache, count).logits)
        else:
            states = list(rng.standard_normal((count, engine.cfg.dim), np.float32))
            yield np.asarray(engine.mtp_step(states, tokens, cache, depth).logits)


def float32_view(module: Module) -> Module:
    """A copy that shares the float32 weights and the hooks, so that the caller's model is never touched."""
    view = object.__new__(type(module))
    vars(view).update(vars(module))
    for name in ("_parameters", "_buffers"):
        tensors = vars(module)[name].items()
        vars(view)[name] = {key: t.float() if t is not None and t.is_floating_point() else t for key, t in tensors}
    view._modules = {name: None if child is None else float32_view(child) for name, child in module._modules.items()}
    return view
