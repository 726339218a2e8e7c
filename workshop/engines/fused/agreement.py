"""A fused engine is a second implementation of a model's file, so it must show that it agrees before it is used.

It is always an unrounded engine that is compared, as int8 would hide a small edit among its own errors.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from dataio.behaviour import differ, disagreement, nudged, some_logits, tolerance
from decoding.engine import Engine, TorchEngine
from model import DeepSeekFlashMini, MoE
from workshop.engines.errors import ModelEdited
from workshop.engines.fused.blocks import FusedBlocks
from workshop.engines.fused.deepseek import FusedDeepSeek
from workshop.engines.fused.llama import FusedLlama
from workshop.models.graft import Graft
from workshop.models.llama import LanguageModel, Llama
from workshop.models.published_dflash import PublishedDFlash, new_layout, read_layout, weight_shapes
from workshop.models.stock import changed_arithmetic, changed_weights, fixed_weight, probe_llama, probe_model

FAR = 4096  # tokens of context, at most, that the step like decoding's has behind it


def checked_deepseek(model: DeepSeekFlashMini, int8: bool) -> FusedDeepSeek:
    if edit := changed_weights(model):  # first, as the kernels check no bounds
        raise ModelEdited(f"{edit}, which the fused kernels do not know")
    rope = dict(model.named_buffers()).get("rope", torch.empty(0))
    if rope.shape != (model.cfg.max_seq_len, model.cfg.rope_dim // 2, 2):
        raise ModelEdited("model.py lays its RoPE table out otherwise than the fused kernels")
    engine = FusedDeepSeek(model)
    biases = engine.weights.mixture.bias
    own_biases = biases.copy()

    def nudged_engine(trial: int) -> Engine:
        for router, bias in zip(nudged(model, trial).routers(), biases, strict=True):
            bias[:] = router.bias.numpy()
        return engine

    require_agreement(nudged_engine, model, "model.py")
    biases[:] = own_biases
    return FusedDeepSeek(model, int8=True) if int8 else engine


def checked_graft(graft: Graft, int8: bool) -> FusedDeepSeek:
    """It has no trunk to compare by, so model.py must compute what the kernels were written for."""
    if edit := changed_weights(probe_model(graft.cfg)) or changed_arithmetic(graft.cfg, with_mtp=True):
        raise ModelEdited(edit)
    return FusedDeepSeek(graft, int8)


def checked_llama(model: Llama, int8: bool) -> FusedLlama:
    """A narrow copy stands in for the model, since one pass of a large one in torch takes seconds."""
    probe = probe_llama(model)
    require_agreement(lambda trial: FusedLlama(probe), probe, "workshop/models/llama.py")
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
        raise ModelEdited("workshop/models/published_dflash.py gives other logits than the fused kernels")
    return FusedBlocks(network, int8, target)


def require_agreement(engine_for: Callable[[int], Engine], model: LanguageModel, file: str) -> None:
    """First in a pass like training's, and then in a step like decoding's, at the far end of the context."""

    def on_kernels(length: int, cached: int, trial: int) -> list[torch.Tensor]:
        return some_logits(engine_for(trial), trial, length, cached)

    def in_torch(length: int, cached: int, trial: int) -> list[torch.Tensor]:
        with TorchEngine(nudged(model, trial), "absorb" if cached else "naive").decoding() as view:
            return some_logits(view, trial, length, cached)

    context = model.cfg.max_seq_len
    for length, cached in [(MoE.FEW_TOKENS + 1, 0), (model.cfg.n_mtp + 2, FAR)]:
        length = min(length, context)
        cached = min(cached, context - length)
        if differ(partial(on_kernels, length, cached), partial(in_torch, length, cached)):
            raise ModelEdited(f"{file} gives other logits than the fused kernels")
