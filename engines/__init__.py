"""Ways to run a model's forward step.

torch     the model itself; on a CPU, with the weights of its layers folded together (folded.py)
fused     Numba kernels, for a CPU (kernels.py, fused_deepseek.py, fused_llama.py)
compiled  the model itself in steps of fixed shape, under torch.compile (compiled.py)
"""

from functools import cache
from typing import Any

import torch

from config import LoadConfig, UserError, require
from console import install_line, need, note
from engines.folded import FoldedBlock, folded, is_paired, view_as
from model import DeepSeekFlashMini
from zoo.blocks import BlockNetwork
from zoo.dflash import DFlash


def choose_engine(name: str | None, device: torch.device, attn: str | None, quantize: str | None = None) -> str:
    """The engine that was named if it can run, or else the fastest that can."""
    LoadConfig(engine=name, attn=attn, quantize=quantize)
    require(not quantize or name in (None, "fused"), f"--quantize needs the fused engine; leave out --engine {name}")
    if name == "fused" or quantize:
        asked = "--quantize" if quantize else "--engine fused"
        require(attn is None, f"--attn picks a path in model.py, which {asked} does not run; give only one")
        require(device.type == "cpu", f"{asked} runs on a CPU; add --device cpu")
        need("numba", "fast", asked)
    if quantize:
        note(f"warning: --quantize {quantize} rounds the weights, so the output follows a slightly different model")
    return name or ("fused" if device.type == "cpu" and attn is None and has_numba() else "torch")


@cache
def has_numba() -> bool:
    try:
        need("numba", "fast", "the fused engine")
    except UserError:
        note(f"using the torch engine; for the much faster fused one, run: {install_line('fast')}")
        return False
    return True


def start_engine(
    model: Any, engine: str, device: torch.device, attn: str | None = None, quantize: str | None = None
) -> Any:
    """Something with the model's own `new_cache`, `forward_trunk`, `mtp_forward` and `with_logits`."""
    ours = isinstance(model, DeepSeekFlashMini)
    require(ours or attn is None, "--attn chooses between the two MLA paths, and this model has no MLA")
    model = model.to(device)
    if engine == "fused" and ours:
        from engines.fused_deepseek import FusedDeepSeek

        return FusedDeepSeek(model, int8=bool(quantize))
    if engine == "fused":
        from engines.fused_llama import FusedLlama

        return FusedLlama(model, int8=bool(quantize))
    if ours:
        model.set_attn_impl(attn or "absorb")
    if engine == "compiled":
        from engines.compiled import Compiled

        return Compiled(model, device)
    return model


def start_drafting(drafter: Any, engine: str, device: torch.device, attn: str | None = None) -> Any:
    """A block drafter runs in torch. A draft model may be rounded unasked, as the output stays exact."""
    if isinstance(drafter, DFlash) and device.type == "cpu" and is_paired(drafter.blocks[0]):
        drafter.blocks = torch.nn.ModuleList(view_as(FoldedBlock, block).fold() for block in drafter.blocks)
    if isinstance(drafter, BlockNetwork):
        return drafter
    large = not isinstance(drafter, DeepSeekFlashMini)  # so that its step waits for memory
    return start_engine(drafter, engine, device, attn, "int8" if large and engine == "fused" else None)


def for_request(model: Any, attn: str | None) -> Any:
    """What decodes the next request. Since the last, the model may have been trained or lent to another Generator."""
    if isinstance(weights := getattr(model, "model", model), DeepSeekFlashMini):
        weights.set_attn_impl(attn or "absorb")
    return folded(model) if isinstance(model, DeepSeekFlashMini) and attn is None else model


def quickest(kind: Any, model: Any) -> Any:
    """A class, or the engine's own version of it."""
    return getattr(model, "quicker", {}).get(getattr(kind, "__name__", None), kind)


def compile_ahead(model: Any, capacity: int, drafter: Any) -> None:
    """Before a request's clock starts."""
    draft_model = getattr(drafter, "model", None)  # the model itself, if its MTP head drafts
    for each in (model, draft_model):
        if each is not None and getattr(each, "engine", None) == "compiled":
            each.prepare(capacity, blocks=drafter is not None, mtp=draft_model is model)
