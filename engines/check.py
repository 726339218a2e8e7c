"""A fused engine is a second implementation of a model's file, so it must show that it agrees before it is used.

It is always an unrounded engine that is compared, as int8 would hide a small edit among its own errors.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from decoding.engine import Engine, TorchEngine
from engines.errors import ModelEdited
from engines.fused_blocks import FusedBlocks
from engines.fused_deepseek import FusedDeepSeek
from engines.fused_llama import FusedLlama
from model import DeepSeekFlashMini, MoE
from zoo.comparison import disagreement, nudged, tolerance
from zoo.llama import Llama
from zoo.published_dflash import PublishedDFlash, new_layout, read_layout, weight_shapes
from zoo.stock import changed_weights, fixed_weight, probe_llama

FAR = 4096  # tokens of context, at most, that the second step of a trial has behind it
TRIALS = 3


def checked_deepseek(model: DeepSeekFlashMini, int8: bool) -> FusedDeepSeek:
    if edit := changed_weights(model):  # first, as the kernels check no bounds
        raise ModelEdited(f"{edit}, which the fused kernels do not know")
    rope = dict(model.named_buffers()).get("rope", torch.empty(0))
    if rope.shape != (model.cfg.max_seq_len, model.cfg.rope_dim // 2, 2):
        raise ModelEdited("model.py lays its RoPE table out otherwise than the fused kernels")
    engine = FusedDeepSeek(model)
    # An edit shows in every trial. A near-tie between experts, which rounding decides, shows in one at most.
    if all(differs_when_nudged(engine, model, seed) for seed in range(TRIALS)):
        raise ModelEdited("model.py gives other logits than the fused kernels")
    return FusedDeepSeek(model, int8=True) if int8 else engine


def checked_llama(model: Llama, int8: bool) -> FusedLlama:
    """A narrow copy stands in for the model, since one pass of a large one in torch takes seconds."""
    probe = probe_llama(model)
    if differs(FusedLlama(probe), probe, seed=0):
        raise ModelEdited("zoo/llama.py gives other logits than the fused kernels")
    return FusedLlama(model, int8)


@torch.no_grad()
def checked_blocks(network: PublishedDFlash, int8: bool, target: Engine | None) -> FusedBlocks:
    """Likewise with a narrow drafter of the same class, beside a narrow target."""
    small_target = probe_llama(network.stack, n_layers=4)
    cfg = replace(network.cfg, draft_layers=2)
    layout = new_layout(cfg, small_target.cfg)
    shape, taps, _ = read_layout(layout, small_target)
    shapes = weight_shapes(shape, len(taps))
    weights = {name: fixed_weight(name, size, 0.2).to(small_target.embed.dtype) for name, size in shapes.items()}
    probe = type(network)(cfg, small_target, layout=layout, weights=weights)
    states = fixed_weight("states", (1, 5, len(taps), shape.dim), 1.0)
    slots = probe(torch.tensor([[1]]), torch.tensor([5]), probe.context_rows(states))
    expected = small_target.with_logits(probe.given(slots, slots)[0], None)[1][0]
    kernels = FusedBlocks(probe, int8=False)
    cache = kernels.new_cache(5)
    kernels.remember(states, cache)
    if disagreement(np.asarray(kernels.logits(1, cache, None)), expected) > tolerance():
        raise ModelEdited("zoo/published_dflash.py gives other logits than the fused kernels")
    return FusedBlocks(network, int8, target)


def differs_when_nudged(engine: FusedDeepSeek, model: DeepSeekFlashMini, seed: int) -> bool:
    view = nudged(model, seed)
    biases = engine.weights.mixture.bias
    own_biases = biases.copy()
    try:
        for router, bias in zip(view.routers(), biases, strict=True):
            bias[:] = router.bias.numpy()
        return differs(engine, view, seed)
    finally:
        biases[:] = own_biases


def differs(engine: Engine, model: DeepSeekFlashMini | Llama, seed: int) -> bool:
    """First a pass like training's, and then one like decoding's, at the far end of the context."""
    context = model.cfg.max_seq_len
    for attn, count, length in [("naive", MoE.FEW_TOKENS + 1, 0), ("absorb", 2, FAR)]:
        count = min(count, context)
        trial = count, min(length, context - count), seed
        pairs = zip(logits(engine, *trial), logits(TorchEngine(model, attn), *trial), strict=True)
        if any(disagreement(*pair) > tolerance() for pair in pairs):
            return True
    return False


def logits(engine: Engine, count: int, length: int, seed: int) -> Iterator[np.ndarray]:
    """Of the trunk and of each MTP module, for `count` random tokens that follow `length` random cache rows."""
    rng = np.random.default_rng(seed)
    tokens = rng.integers(engine.cfg.vocab_size, size=count).tolist()
    tokens[count // 2 - 1] = 0  # the end-of-text token, which an edit may treat apart
    for depth in range(-1, engine.cfg.n_mtp):
        cache = engine.new_cache(length + count, mtp=depth >= 0)
        cache.rows.numpy()[:] = rng.standard_normal(cache.rows.shape[1:], np.float32)
        cache.length = length
        if depth < 0:
            yield np.asarray(engine.step(tokens, cache, count).logits)
        else:
            states = list(rng.standard_normal((count, engine.cfg.dim), np.float32))
            yield np.asarray(engine.mtp_step(states, tokens, cache, depth).logits)
