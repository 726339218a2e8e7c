"""Timing helpers, and the machine's own limits."""

import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch


class Lap(NamedTuple):
    """One request, or the sum of several."""

    tokens: int  # that were generated
    prefill: float  # seconds; NaN if they are not known apart, and so are part of `decoding`
    decoding: float
    rounds: int = 0
    predicted: float = 0.0  # what decoding should take, by the engine's costs

    @staticmethod
    def total(laps: list["Lap"]) -> "Lap":
        return Lap(*map(sum, zip(*laps, strict=True)))

    @property
    def rate(self) -> float:
        return self.tokens / (self.decoding + (0 if math.isnan(self.prefill) else self.prefill))

    @property
    def decoding_rate(self) -> float:
        return math.nan if math.isnan(self.prefill) else self.tokens / self.decoding


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    work()
    return statistics.median(seconds(work) for _ in range(repeats))


def arithmetic_rate(device: torch.device | str = "cpu") -> float:
    """Floating-point operations a second, in torch's float32 matrix product. `item` waits for a GPU."""
    a, out = torch.randn(2048, 2048, device=device), torch.empty(2048, 2048, device=device)
    return 2 * 2048**3 / median_seconds(lambda: torch.mm(a, a, out=out)[0, 0].item(), 9)


def memory_bandwidth(device: torch.device | str = "cpu") -> float:
    """Bytes read a second from an array far larger than the caches, by the better of two reductions."""
    data = torch.ones(2**28, device=device)
    rows = data.view(2, -1) if len(data) % torch.get_num_threads() else data.view(torch.get_num_threads(), -1)
    reductions = (lambda: data.sum().item(), lambda: rows.amax(1).tolist())
    return data.nbytes / min(median_seconds(work, 5) for work in reductions)
