"""Ways to run a model's forward step. The torch engine is simply the model itself."""

from functools import cache
from typing import Any

import torch

from config import LoadConfig, UserError, require
from console import install_line, need, note
from model import DeepSeekFlashMini


def choose_engine(name: str | None, device: torch.device, attn: str | None) -> str:
    """The engine that was named if it can run, or else the fastest that can."""
    LoadConfig(engine=name, attn=attn)
    if name == "fused":
        require(attn is None, "--attn picks a path in model.py, which --engine fused does not run; give only one")
        require(device.type == "cpu", "--engine fused runs on a CPU; add --device cpu")
        need("numba", "fast", "--engine fused")
    return name or ("fused" if device.type == "cpu" and attn is None and has_numba() else "torch")


@cache
def has_numba() -> bool:
    try:
        need("numba", "fast", "the fused engine")
    except UserError:
        note(f"using the torch engine; for the much faster fused one, run: {install_line('fast')}")
        return False
    return True


def start_engine(model: Any, engine: str, device: torch.device, attn: str | None = None) -> Any:
    """Something with the model's own `new_cache`, `forward_trunk` and `mtp_forward`."""
    ours = isinstance(model, DeepSeekFlashMini)
    require(ours or attn is None, "--attn chooses between the two MLA paths, and this model has no MLA")
    model = model.to(device)
    if engine == "torch":
        if ours:
            model.set_attn_impl(attn or "absorb")
        return model
    if ours:
        from engines.fused_deepseek import FusedDeepSeek

        return FusedDeepSeek(model)
    from engines.fused_llama import FusedLlama

    return FusedLlama(model)
