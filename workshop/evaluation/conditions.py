"""What a result was measured on."""

import platform
import sys

import torch

from decoding.engine import Engine
from workshop.models.blocks import BlockNetwork

LIBRARIES = ("torch", "numpy", "tokenizers", "numba")


def machine(device: torch.device) -> dict[str, object]:
    versions = {name: str(sys.modules[name].__version__) for name in LIBRARIES if sys.modules.get(name)}
    processor = f"{platform.processor() or platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    return {
        "device": str(device),
        "device_name": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
        "threads": torch.get_num_threads(),
        "platform": platform.platform(),
        "versions": {"python": platform.python_version(), **versions},
    }


def precision(engine: Engine | BlockNetwork) -> str:
    """The type of its matrices. The models of model.py are loaded as float32, which widens them exactly."""
    return str(engine.precision).removeprefix("torch.")
