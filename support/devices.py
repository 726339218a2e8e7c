"""Choosing a device, and knowing what it is good at."""

import ctypes
import importlib.util
import math
import os
import shutil
import sys
from contextlib import suppress

import numpy as np
import torch

from support.containers import cpu_quota, memory_limit
from support.settings import UserError, require


def pick_device(name: str | torch.device = "auto") -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    try:
        device = torch.device(next(kind for kind in available if available[kind]) if name == "auto" else name)
    except RuntimeError:
        raise UserError(f"--device {name} is unknown; use auto, cpu, cuda, cuda:N or mps") from None
    present = available.get(device.type) and (device.type != "cuda" or (device.index or 0) < torch.cuda.device_count())
    require(present, f"--device {name} is not available on this machine; use --device cpu or auto")
    if device.type == "mps":  # https://github.com/pytorch/pytorch/issues/195910
        cause = f"on MPS, attention in torch {torch.__version__} sees future tokens"
        require(torch.__version__ >= "2.13", f'{cause}; run pip install "torch>=2.13", or use --device cpu')
    if device.type == "cuda":  # cuDNN plans its attention anew for each length, and every decoding step has a new one
        torch.backends.cuda.enable_cudnn_sdp(False)
    fit_threads()
    return device


def fit_threads() -> None:
    """Torch counts the machine's cores. Threads beyond a container's quota would spend it on waiting for each other."""
    quota = cpu_quota()
    if torch.get_num_threads() > quota and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(math.ceil(quota))


def safe_keys(queries: torch.Tensor, keys: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """Where heads share a view of their keys, CUDA masks the last of 33, 65, ... queries wrongly. A copy avoids that.

    See https://github.com/pytorch/pytorch/issues/191937.
    """
    count = queries.shape[2]
    is_affected = mask is not None and count > 1 and count % 32 == 1
    return keys.contiguous() if is_affected else keys


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 on a GPU that computes in it natively, else float32."""
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32


def gains_by_bfloat16(weight: torch.Tensor) -> bool:
    """A CPU with AVX-512's bfloat16 multiplies it twice as fast, which repays the converting if the matrix is large."""
    return weight.is_cpu and min(weight.shape[-2:]) >= 512 and torch.cpu._is_avx512_bf16_supported()


def keep_freed_memory(any_size: bool = False) -> None:
    """glibc gives large tensors back to the system, and the next step would fault them all in again.

    Those above 32 MB are kept only with `any_size`, which is for after the weights are loaded.
    """
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(-1, 2**30)  # M_TRIM_THRESHOLD
        mallopt(-3, 2**25)  # M_MMAP_THRESHOLD, at its largest
        if any_size:
            mallopt(-4, 0)  # M_MMAP_MAX


def empty_weights(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """As `torch.empty`. NumPy asks Linux for huge pages from 4 MB up, and a step reads those a tenth faster."""
    if (size := math.prod(shape) * dtype.itemsize) < 2**22:
        return torch.empty(shape, dtype=dtype)
    memory = np.empty(size + 64, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % 64 :][:size]).view(dtype).view(shape)  # from a cache line


def require_compiler(flag: str, device: torch.device) -> None:
    """What torch.compile needs, checked first because its own errors run to pages."""
    if device.type == "mps":  # which compiles its own kernels
        return
    triton = device.type == "cpu" or importlib.util.find_spec("triton")
    remedy = "run pip install triton (triton-windows on Windows), or leave it out"
    require(triton, f"{flag} needs Triton on a GPU; {remedy}")
    compiler = any(map(shutil.which, (os.environ.get("CXX", "c++"), "g++", "clang++", "cl")))
    require(compiler, f"{flag} needs a C++ compiler, and none was found; leave it out")
    spaced = " " in torch.__file__  # torch does not quote its own path for the linker
    require(not spaced, f"{flag} fails when torch's path has a space in it; leave it out")


def memory_bytes() -> float:
    """The machine's memory, or a container's share of it. Infinite where the system does not say."""
    limits = [memory_limit()]
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(limits)
