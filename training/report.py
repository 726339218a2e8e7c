"""The figures of an evaluation during training, under the names that log.jsonl gives them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from model import Router

Report = dict[str, Any]  # numbers, and perhaps the experts' loads and a sample of text


def acceptance_report(chances: list[float]) -> Report:
    """`mtp_accept` is the first draft's chance, `mtp_accept_2` the second's, and so on."""
    return {"mtp_accept" if k == 1 else f"mtp_accept_{k}": chance for k, chance in enumerate(chances, start=1)}


def loss_report(losses: list[float]) -> Report:
    """`loss` is the trunk's or the drafter's, `mtp_loss` the first MTP module's, `mtp_loss_2` the second's."""
    names = ["loss", "mtp_loss", *(f"mtp_loss_{k}" for k in range(2, len(losses)))]
    return dict(zip(names, losses, strict=False))


@contextmanager
def counting_loads(routers: list[Router]) -> Iterator[list[Tensor]]:
    """The tokens that each router gives each expert meanwhile. A router counts them by itself only in training."""

    def count(load: Tensor, router: Router, inputs: object, outputs: tuple[Tensor, Tensor]) -> None:
        load += F.one_hot(outputs[0].flatten(), len(load)).sum(0)

    loads = [torch.zeros_like(router.bias) for router in routers]
    with ExitStack() as hooks:
        for router, load in zip(routers, loads, strict=True):
            hooks.enter_context(router.register_forward_hook(partial(count, load)))
        yield loads


def load_report(loads: list[Tensor]) -> Report:
    """From the number of tokens that each router gave each expert. A load of 1 is an even share."""
    shares = [(load / load.mean()).tolist() for load in loads if load.any()]
    if not shares:
        return {}
    rounded = [[round(share, 3) for share in layer] for layer in shares]
    return {"min_load": min(map(min, shares)), "max_load": max(map(max, shares)), "expert_loads": rounded}
