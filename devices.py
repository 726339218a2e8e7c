"""Choosing a device, and knowing what it is good at."""

import math
import os
from contextlib import suppress
from pathlib import Path

import torch

from config import UserError, require


def pick_device(name: str | torch.device = "auto") -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        return torch.device(next(kind for kind, present in available.items() if present))
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UserError(f"--device {name} is unknown; use auto, cpu, cuda, cuda:N or mps") from None
    present = available.get(device.type) and (device.type != "cuda" or (device.index or 0) < torch.cuda.device_count())
    require(present, f"--device {name} is not available on this machine; use --device cpu or auto")
    return device


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 on a GPU that computes in it natively, else float32."""
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32


def memory_bytes() -> float:
    """The machine's memory, or a container's share of it. Infinite where the system does not say."""
    limits = [math.inf]
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)
