"""What tests/on_device/standin.py counts of the work on its device."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

running = []  # the `Counts` of each `counting` block that has not ended


class Attention(NamedTuple):
    """One call of scaled_dot_product_attention."""

    has_mask: bool
    is_causal: bool
    cudnn_enabled: bool
    queries: int
    keys: int


@dataclass
class Counts:
    by_operator: Counter = field(default_factory=Counter)  # by name, such as "mm"; a graph's replay is one "replay"
    waits: int = 0  # reads by the host, each of which waits for all the work before it
    read_bytes: int = 0
    uploads: int = 0
    attention: list[Attention] = field(default_factory=list)

    @property
    def operators(self):
        """Kernels launched. Views, allocations and transfers launch none."""
        return self.by_operator.total()


@contextmanager
def counting():
    """Yields the `Counts` of what the device does inside the block. Blocks may nest."""
    running.append(Counts())
    try:
        yield running[-1]
    finally:
        running.pop()


def count_launch(name):
    for counts in running:
        counts.by_operator[name] += 1


def count_read(size):
    for counts in running:
        counts.waits += 1
        counts.read_bytes += size


def count_upload():
    for counts in running:
        counts.uploads += 1


def count_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    cudnn_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    for counts in running:
        counts.attention.append(
            Attention(attn_mask is not None, is_causal, cudnn_enabled, query.size(-2), key.size(-2))
        )
