"""What a step takes in torch, in microseconds, for `--draft-length auto` to choose by.

The CPU's figures are fitted to two cores. The GPUs' are estimates from their specifications, as none has been measured.
"""

import torch

from config import ModelConfig
from zoo.llama import LlamaConfig

# Python calls the same operators on any device, some fifty in a layer, however small the layer is.
PER_STEP, PER_LAYER, PER_TOKEN_AND_LAYER = 600, 500, 8
PER_LAYER_IF_SEVERAL = 100  # more for several tokens: attention needs a mask, and vectors become matrices
# Reading a weight, and multiplying one token by it. A Mac reads about 200 GB a second, and a CUDA card 1,000.
PER_WEIGHT = {"cpu": (1.5e-4, 0.2e-4), "mps": (1e-5, 4e-7), "cuda": (2e-6, 2e-8)}


def step_size(cfg: ModelConfig | LlamaConfig, mtp: bool = False) -> tuple[int, int]:
    """The layers that a step runs, and the weights that each of its tokens meets."""
    layers = 1 if mtp else cfg.n_layers
    return layers, layers * cfg.active_weights_per_layer + cfg.vocab_size * cfg.dim


def weights_cost(weights: int, tokens: int, device: torch.device) -> float:
    reading, multiplying = PER_WEIGHT.get(device.type, PER_WEIGHT["cuda"])
    return weights * (reading + multiplying * tokens)


def torch_cost(layers: int, weights: int, tokens: int, device: torch.device) -> float:
    """A GPU works while Python launches the next operators, so there only the slower of the two counts."""
    per_layer = PER_LAYER + PER_LAYER_IF_SEVERAL * (tokens > 1) + PER_TOKEN_AND_LAYER * tokens
    calls = PER_STEP + layers * per_layer
    work = weights_cost(weights, tokens, device)
    return calls + work if device.type == "cpu" else max(calls, work)
