"""The processes that share a run: one, or as many as `torchrun` started."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import console
from config import require
from devices import pick_device


class Team:
    def __init__(self, device: str) -> None:
        self.rank, self.size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.leads = self.rank == 0  # the leader alone evaluates, reports and saves
        self.device = pick_device(device)
        self.ddp: DistributedDataParallel | None = None
        console.quiet = not self.leads
        if self.size > 1:
            if self.device.type == "cuda":
                self.device = pick_device(f"cuda:{os.environ['LOCAL_RANK']}")
                torch.cuda.set_device(self.device)
            require(self.device.type != "mps", "torchrun cannot share an MPS device; add --device cpu")
            patience = timedelta(days=1)  # the others wait while the leader tokenises, or a model writes its text
            dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo", timeout=patience)

    def share(self, module: nn.Module) -> nn.Module:
        """Make `module`'s backward pass average its gradients over the team."""
        if self.size == 1:
            return module
        self.ddp = DistributedDataParallel(module)
        return self.ddp

    def syncing(self, now: bool) -> AbstractContextManager[None]:
        """Gradients that are still accumulating need not be sent."""
        return nullcontext() if now or self.ddp is None else self.ddp.no_sync()

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values := values.to(self.device))
        return values

    @contextmanager
    def leader_first(self) -> Iterator[None]:
        """The others run the block only once the leader has, and so find the files it wrote."""
        if self.size > 1 and not self.leads:
            dist.barrier()
        yield
        if self.size > 1 and self.leads:
            dist.barrier()

    def disband(self) -> None:
        if self.size > 1:
            dist.barrier()
            dist.destroy_process_group()
