"""What the fused engines of the two architectures have in common."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from config import SampleConfig, require
from engines.jit import entry_point, warming_up
from engines.kernels import as_floats, wide_linear
from engines.sampling import FastRandomness, FastSharedNoise, fast_filter


@entry_point
def head_step(x: Array, head: Array) -> Array:
    return wide_linear(x, head)


class Fused:
    """Stands in for a model in decoding: one sequence, always on a cache."""

    engine = "fused"
    fast_filter = staticmethod(fast_filter)
    quicker: dict[str, Any] = {"Randomness": FastRandomness, "SharedNoise": FastSharedNoise}
    cfg: Any
    head: Array
    new_cache: Any
    forward_trunk: Any

    def warm_up(self) -> None:
        with warming_up():
            self.with_logits(self.forward_trunk(torch.zeros(1, 1, dtype=torch.long), self.new_cache(1))[0], 1)
            for dtype in (np.float32, np.float64):
                fast_filter(np.zeros(1, dtype), SampleConfig())
            for kind in (FastRandomness, FastSharedNoise):
                kind(0).choose(np.ones(1), 0)

    def with_logits(self, hidden: Tensor, n_logits: int | None) -> tuple[Tensor, Tensor]:
        require(hidden.shape[::2] == (1, self.cfg.dim), "the fused engine takes the states of one sequence")
        skipped = 0 if n_logits is None else max(0, hidden.shape[1] - n_logits)
        return hidden, torch.from_numpy(head_step(as_floats(hidden[0, skipped:]), self.head)[None])

    def checked(self, taps: tuple[int, ...]) -> tuple[int, ...]:
        require(all(0 <= tap <= self.cfg.n_layers for tap in taps), f"taps must be from 0 to {self.cfg.n_layers}")
        return taps
