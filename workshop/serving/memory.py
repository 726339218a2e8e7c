"""How much memory the caches may take. It is counted in rows: a row is what one token takes in a request's caches."""

import ctypes
import sys
from collections.abc import Iterable

import torch

from support.devices import memory_bytes
from workshop.runtime.generator import BaseGenerator

MOST_MEMORY = 64e9  # bytes, by default
DRAFT_ROWS_PER_TOKEN = 2  # that a draft model with another tokenizer may use


def default_memory(device: torch.device) -> float:
    """In bytes, on the device that holds the caches. The models must be loaded already."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] / 2
    if device.type == "mps":
        return (torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()) / 2
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX: its own size, and then the machine's memory
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return min(status[1] / 3, MOST_MEMORY)
    return min(memory_bytes() / 3, MOST_MEMORY)


def bytes_per_row(generator: BaseGenerator, speculative: bool) -> int:
    """In the target's cache, any drafter's, and the states that are kept for a drafter."""
    cfg = generator.target_engine.cfg
    caches = [generator.target_engine.new_cache(1)]
    states = 0
    if speculative:
        for name, model in generator.draft_models.items():
            caches += [model.new_cache(1)] * (
                DRAFT_ROWS_PER_TOKEN if name in generator.launcher.other_tokenizers else 1
            )
        caches += [generator.target_engine.new_cache(1, mtp=True) for _ in range(cfg.n_mtp)]
        taps = [len(getattr(model, "taps", ())) for model in generator.draft_models.values()]
        states = 4 * cfg.dim * max([1, *taps])
    return states + sum(cache.rows.nbytes // cache.rows.shape[-2] for cache in caches)


def can_all_finish(requests: Iterable[tuple[int, int]], budget: int) -> bool:
    """Each request has some rows, and may come to need more. Could they all get those, if need be one after another?

    This is the banker's algorithm. While it holds, some request can always go on, so none is ever cut short.
    """
    requests = sorted(requests, key=lambda request: request[1] - request[0])
    free = budget - sum(held for held, _ in requests)
    for held, most in requests:
        if most - held > free:
            return False
        free += held
    return True
