"""The matrix product in 8-bit integers, for --quantize int8 and for draft models.

Weights and activations are both rounded in groups of GROUP numbers that share a scale, so the arithmetic inside a
group is in whole numbers. A CPU does four times as many of those at once as of floats, which makes a verify block
about as cheap as one token. Each token is rounded by itself, so a block gives exactly what plain steps give.

A few activations are a hundred times the others, and would leave the rest of their group no precision. So each
group is first multiplied by a Hadamard matrix H, which spreads an outlier evenly over it. The weights are multiplied
by H / GROUP, and as H Hᵀ = GROUP · I, the product stays the same.

A matrix is kept in panels of LANES rows, interleaved so that one vector holds four weights of each row. Every
lane then gathers the sum for one row, and nothing is left to add across lanes. A panel is one row of the array:

    | the matrix's rows, as a float32 | scales [groups, LANES], bfloat16 | weights [columns / 4, LANES, 4] |
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy import float32 as f32
from numpy import ndarray as Array

from support.devices import empty_weights
from workshop.engines.fused.integer_simd import GROUP, TILE, dot, dot_tile, load_group, round_group, round_weights
from workshop.engines.fused.jit import entry_point, inlined, kernel
from workshop.engines.fused.simd import (
    LANES,
    LINE,
    as_weights,
    fma,
    load,
    load_bfloat16,
    load_float,
    prefetch_far,
    splat,
    store,
    times,
)
from workshop.engines.fused.threads import task, wake_workers

SCALES_AT = 4  # bytes into a panel
AHEAD = 6144  # bytes of weights that are asked for before they are needed
BATCH = 32  # tokens that meet the weights together; their bytes must stay in the second-level cache
ROUNDING_PARTS = 8


@task
def round_panels(part: int, parts: int, w: Array, out: Array) -> None:
    groups = w.shape[1] // GROUP
    weights_at = out.shape[1] - groups * GROUP * LANES
    for number in range(len(out) * part // parts, len(out) * (part + 1) // parts):
        panel = out[number]
        rows = min(LANES, len(w) - number * LANES)
        if rows < LANES:
            panel[SCALES_AT:] = 0
        for lane in range(rows):
            for group in range(groups):
                scale_at = SCALES_AT + 2 * (group * LANES + lane)
                at = weights_at + group * GROUP * LANES + 4 * lane
                round_weights(w, number * LANES + lane, group * GROUP, panel, scale_at, at)


@entry_point
def round_matrix(w: Array, out: Array) -> None:
    round_panels(min(len(out), ROUNDING_PARTS), (w, out))


def as_int8(tensor: torch.Tensor) -> Array:
    """From matrices [..., rows, columns] to their panels, about as fast as memory gives them."""
    *stack, rows, columns = tensor.shape
    panels = -(-rows // LANES)
    groups = -(-columns // GROUP)
    weights_at = -(-(SCALES_AT + 2 * groups * LANES) // LINE) * LINE
    out = empty_weights((*stack, panels, weights_at + groups * GROUP * LANES), torch.int8).numpy()
    w = as_weights(F.pad(tensor.detach(), (0, -columns % GROUP)) if columns % GROUP else tensor)
    for index in np.ndindex(*stack):
        wake_workers()
        round_matrix(w[index], out[index])
    out[..., :SCALES_AT] = np.array([rows], f32).view(np.int8)
    return out


@inlined
def count_rows(w: Array) -> int:
    return int(load_float(w, 0, 0))


@task
def round_tokens(part: int, parts: int, x: Array, whole: Array, scales: Array, totals: Array) -> None:
    groups, tokens = scales.shape
    padded = np.zeros((1, GROUP), f32)
    for token in range(tokens * part // parts, tokens * (part + 1) // parts):
        for group in range(groups):
            source, row, column = x, token, group * GROUP
            if column + GROUP > x.shape[1]:
                for k in range(column, x.shape[1]):
                    padded[0, k - column] = x[token, k]
                source, row, column = padded, 0, 0
            at = (group * tokens + token) * GROUP
            scales[group, token], totals[group, token] = round_group(source, row, column, whole, at)


@kernel
def quantize(x: Array) -> tuple[Array, Array, Array]:
    """The whole numbers [groups, tokens * GROUP] of x, and what `round_group` returns for each, [groups, tokens]."""
    tokens = len(x)
    groups = (x.shape[1] + GROUP - 1) // GROUP
    whole = np.empty((groups, tokens * GROUP), np.int8)
    scales = np.empty((groups, tokens), f32)
    totals = np.empty((groups, tokens), np.int32)
    round_tokens(tokens // BATCH, (x, whole, scales, totals))
    return whole, scales, totals


@inlined
def add_scaled(sums: Array, i: int, product: Any, weight_scales: Any, token_scale: float) -> None:
    store(sums, i, 0, fma(product, times(weight_scales, splat(token_scale)), load(sums, i, 0)))


@task
def integer_matmul(part: int, parts: int, whole: Array, scales: Array, totals: Array, w: Array, out: Array) -> None:
    """One part of the panels. A group of weights stays in registers while every token meets it."""
    (groups, tokens), sums = scales.shape, np.empty((BATCH, LANES), f32)
    weights_at = w.shape[1] - groups * GROUP * LANES
    for first in range(0, tokens, BATCH):
        count = min(BATCH, tokens - first)
        tiled = count - count % TILE if TILE > 1 else 0
        for panel in range(len(w) * part // parts, len(w) * (part + 1) // parts):
            for i in range(count):
                store(sums, i, 0, splat(f32(0)))
            for line in range(0, weights_at, LINE):
                prefetch_far(w, panel + 1, line)
            for group in range(groups):
                at = weights_at + group * GROUP * LANES
                for line in range(0, GROUP * LANES, LINE):
                    prefetch_far(w, panel, at + line + AHEAD)
                scale = load_bfloat16(w, panel, SCALES_AT + 2 * group * LANES)
                for i in range(0, tiled, TILE):
                    products = dot_tile(whole, group, (first + i) * GROUP, totals, first + i, load_group(w, panel, at))
                    for j in range(TILE):
                        add_scaled(sums, i + j, products[j], scale, scales[group, np.uintp(first + i + j)])
                weights = load_group(w, panel, at)
                for i in range(tiled, count):
                    token = np.uintp(first + i)
                    product = dot(whole, group, (first + i) * GROUP, totals[group, token], weights)
                    add_scaled(sums, i, product, scale, scales[group, token])
            for i in range(count):
                if (panel + 1) * LANES <= out.shape[1]:
                    store(out, first + i, panel * LANES, load(sums, i, 0))
                else:
                    for row in range(panel * LANES, out.shape[1]):
                        out[first + i, row] = sums[i, row - panel * LANES]
