"""Data parallelism: the one process of an ordinary run, or the several that `torchrun` starts."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from config import require
from support import console
from support.devices import pick_device


class Distributed:
    def __init__(self, device: str) -> None:
        self.rank, self.world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.is_main = self.rank == 0  # the main process alone evaluates, reports and saves
        self.device = pick_device(device)
        console.quiet = not self.is_main
        if self.world_size > 1:
            if self.device.type == "cuda":
                self.device = pick_device(f"cuda:{os.environ['LOCAL_RANK']}")
                torch.cuda.set_device(self.device)
            require(self.device.type != "mps", "torchrun cannot share an MPS device; add --device cpu")
            timeout = timedelta(days=1)  # the others wait while rank 0 tokenises, or a model writes its text
            backend = "nccl" if self.device.type == "cuda" and dist.is_nccl_available() else "gloo"  # none on Windows
            if not dist.is_initialized():
                dist.init_process_group(backend, timeout=timeout)

    def wrap(self, module: nn.Module) -> nn.Module:
        """Make `module`'s backward pass average its gradients over all processes."""
        return DistributedDataParallel(module) if self.world_size > 1 else module

    def all_reduce(self, values: Tensor) -> Tensor:
        """The sum over all processes."""
        if self.world_size > 1:
            dist.all_reduce(values := values.to(self.device))
        return values

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """The others run the block only once rank 0 has, and so find the files it wrote. If it fails, they leave."""
        failed = torch.tensor(int(self.is_main))
        if not self.is_main and self.all_reduce(failed):
            raise SystemExit  # quietly, as rank 0 gives the reason and the exit status
        try:
            yield
            failed.zero_()
        finally:
            if self.is_main:
                self.all_reduce(failed)

    def close(self) -> None:
        if self.world_size > 1:
            dist.barrier()
            dist.destroy_process_group()


def gradient_sync(module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
    """Gradients that are still accumulating need not be sent."""
    return module.no_sync() if isinstance(module, DistributedDataParallel) and not enabled else nullcontext()
