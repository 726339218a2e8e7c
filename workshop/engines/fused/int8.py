"""The matrix product in 8-bit integers, for --quantize int8 and for draft models.

Weights and activations are both rounded in groups of GROUP numbers that share a scale, so the arithmetic inside a
group is in whole numbers. A CPU does four times as many of those at once as of floats, which makes a verify block
about as cheap as one token. Each token is rounded by itself, so a block gives exactly what plain steps give.

A few activations are a hundred times the others, and would leave the rest of their group no precision. So each
group is first multiplied by a Hadamard matrix H, which spreads an outlier evenly over it. The weights are multiplied
by H / GROUP, and as H Hᵀ = GROUP · I, the product stays the same.

A matrix is kept in panels of PANEL rows, interleaved so that a lane holds four weights of one row. Every lane then
gathers the sum for its row, and nothing is left to add across lanes. A panel is one row of the array, with a block for
each group of columns:

    panel   | the matrix's rows, as a float32, in a cache line | block | block | ...
    block   | scales [PANEL], bfloat16 | weights [GROUP / 4, PANEL, 4] |
"""

from collections import namedtuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy import float32 as f32
from numpy import ndarray as Array

from support.devices import empty_weights
from workshop.engines.fused.integer_simd import (
    BLOCK_BYTES,
    GROUP,
    PANEL,
    RUN,
    SCALE_BYTES,
    STEPS,
    STREAMS,
    TILE,
    add_tile,
)
from workshop.engines.fused.jit import entry_point, inlined, kernel
from workshop.engines.fused.rounding import round_group, round_weights
from workshop.engines.fused.simd import (
    LANES,
    LINE,
    as_weights,
    load,
    load_float,
    splat,
    store,
)
from workshop.engines.fused.threads import share_of, task, wake_workers

BATCH = 48  # tokens that meet the weights together, in whole tiles; they should fit the second-level cache
ROUNDING_PARTS = 8
# Activations. Row group * tokens + token of each array has what `round_group` makes of that token's group.
Rounded = namedtuple("Rounded", "whole scales starts")


@task
def round_panels(part: int, parts: int, w: Array, out: Array) -> None:
    for number in share_of(part, parts, len(out)):
        panel = out[number]
        rows = min(PANEL, len(w) - number * PANEL)
        if rows < PANEL:
            panel[:] = 0
        for row in range(rows):
            for group in range(w.shape[1] // GROUP):
                at = LINE + group * BLOCK_BYTES
                round_weights(w, number * PANEL + row, group * GROUP, panel, at + 2 * row, at + SCALE_BYTES + 4 * row)


@entry_point
def round_matrix(w: Array, out: Array) -> None:
    round_panels(min(len(out), ROUNDING_PARTS), (w, out))


def as_int8(tensor: torch.Tensor) -> Array:
    """From matrices [..., rows, columns] to their panels, about as fast as memory gives them."""
    *stack, rows, columns = tensor.shape
    panels = -(-rows // PANEL)
    groups = -(-columns // GROUP)
    out = empty_weights((*stack, panels, LINE + groups * BLOCK_BYTES), torch.int8).numpy()
    w = as_weights(F.pad(tensor.detach(), (0, -columns % GROUP)) if columns % GROUP else tensor)
    for index in np.ndindex(*stack):
        wake_workers()
        round_matrix(w[index], out[index])
    out[..., :4] = np.array([rows], f32).view(np.int8)
    return out


@inlined
def count_rows(w: Array) -> int:
    return int(load_float(w, 0, 0))


@task
def round_tokens(part: int, parts: int, x: Array, out: Rounded) -> None:
    tokens = len(x)
    padded = np.zeros((1, GROUP), f32)
    for token in share_of(part, parts, tokens):
        for group in range((x.shape[1] + GROUP - 1) // GROUP):
            source, row, column = x, token, group * GROUP
            if column + GROUP > x.shape[1]:
                for k in range(column, x.shape[1]):
                    padded[0, k - column] = x[token, k]
                source, row, column = padded, 0, 0
            round_group(source, row, column, out, group * tokens + token)


@kernel
def quantize(x: Array) -> Rounded:
    count = len(x) * ((x.shape[1] + GROUP - 1) // GROUP)
    out = Rounded(np.empty((count, GROUP), np.int8), np.empty(count, f32), np.empty((count, STEPS // RUN), np.int32))
    round_tokens(len(x) // 16, (x, out))
    return out


@inlined
def put_panel(out: Array, token: int, row: int, sums: Array, line: int) -> None:
    if row + PANEL <= out.shape[1]:
        store(out, token, row, load(sums, line, 0))
        store(out, token, row + LANES, load(sums, line, LANES))
    else:
        for k in range(out.shape[1] - row):
            out[token, row + k] = sums[line, k]


@task
def integer_matmul(part: int, parts: int, x: Rounded, w: Array, out: Array) -> None:
    """One part of the panels. A block comes from memory once, and from the cache for a batch's later tiles.

    The panels that take turns lie far apart, so that each continues a long stream, as in kernels.py's `matmul`.
    """
    tokens = len(out)
    groups = (w.shape[1] - LINE) // BLOCK_BYTES
    apart = (len(w) + STREAMS - 1) // STREAMS
    sums = np.empty((STREAMS * BATCH, PANEL), f32)
    for first in range(0, tokens, BATCH):
        count = min(BATCH, tokens - first)
        for lowest in share_of(part, parts, apart):
            streams = min(STREAMS, (len(w) - lowest + apart - 1) // apart)
            for line in range(streams * count):
                store(sums, line, 0, splat(f32(0)))
                store(sums, line, LANES, splat(f32(0)))
            for group in range(groups):
                at = LINE + group * BLOCK_BYTES
                for stream in range(streams):
                    panel = lowest + stream * apart
                    for i in range(0, count, TILE):
                        add_tile(w, panel, at, x, group * tokens + first + i, sums, stream * count + i, count - i)
            for stream in range(streams):
                for i in range(count):
                    put_panel(out, first + i, (lowest + stream * apart) * PANEL, sums, stream * count + i)
