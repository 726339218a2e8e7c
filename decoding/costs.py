"""What a step takes, in microseconds, for `--draft-length auto` to choose by. Each engine has its own `Prices`.

The CPU's figures are fitted to two cores. The GPUs' are estimates from their specifications, as none has been measured.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import add
from typing import Protocol

import torch


class Shape(Protocol):
    """What decoding reads of a model's configuration, such as `ModelConfig`."""

    @property
    def vocab_size(self) -> int: ...
    @property
    def max_seq_len(self) -> int: ...
    @property
    def dim(self) -> int: ...
    @property
    def n_layers(self) -> int: ...
    @property
    def n_mtp(self) -> int: ...
    @property
    def active_weights_per_layer(self) -> int: ...


@dataclass(frozen=True)
class Prices:
    """A step's overhead, which is the same for any width of model, and the work on its weights."""

    step: float
    layer: float
    reading: float  # one weight
    multiplying: float  # one token by one weight
    token: float = 0.0
    token_and_layer: float = 0.0
    layer_if_several: float = 0.0  # more for several tokens: attention needs a mask, and vectors become matrices
    reading_and_multiplying: Callable[[float, float], float] = add  # less than their sum if they overlap
    overhead_and_work: Callable[[float, float], float] = add

    def cost(self, layers: int, weights: float, tokens: int) -> float:
        per_layer = self.layer + self.layer_if_several * (tokens > 1) + self.token_and_layer * tokens
        overhead = self.step + self.token * tokens + layers * per_layer
        work = weights * self.reading_and_multiplying(self.reading, self.multiplying * tokens)
        return self.overhead_and_work(overhead, work)


def step_size(cfg: Shape, mtp: bool = False) -> tuple[int, int]:
    """The layers that a step runs, and the weights that each of its tokens meets."""
    layers = 1 if mtp else cfg.n_layers
    return layers, layers * cfg.active_weights_per_layer + cfg.vocab_size * cfg.dim


# Reading a weight, and multiplying one token by it. A Mac reads about 200 GB a second, and a CUDA card 1,000.
PER_WEIGHT = {"cpu": (1.5e-4, 0.2e-4), "mps": (1e-5, 4e-7), "cuda": (2e-6, 2e-8)}


def torch_prices(device: torch.device) -> Prices:
    """Python calls the same operators on any device, some fifty in a layer, however small the layer is.

    A GPU works while Python launches the next operators, so there only the slower of the two counts.
    """
    reading, multiplying = PER_WEIGHT.get(device.type, PER_WEIGHT["cuda"])
    return Prices(
        step=600,
        layer=500,
        reading=reading,
        multiplying=multiplying,
        token_and_layer=8,
        layer_if_several=100,
        overhead_and_work=add if device.type == "cpu" else max,
    )
