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

from engines.integer_simd import GROUP, TILE, TILED, dot, dot_tile, load_group, round_group
from engines.jit import inlined, kernel
from engines.simd import LANES, LINE, fma, load, load_bfloat16, load_float, prefetch, splat, store, times
from engines.threads import task
from support.devices import empty_weights

SCALES_AT = 4  # bytes into a panel
AHEAD = 6144  # bytes of weights that are asked for before they are needed
BATCH = 32  # tokens that meet the weights together; their bytes must stay in the second-level cache
HADAMARD = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(GROUP)] for i in range(GROUP)])


def as_int8(tensor: torch.Tensor) -> Array:
    """From matrices [..., rows, columns] to their panels."""
    *stack, rows, columns = tensor.shape
    panels, groups = -(-rows // LANES), -(-columns // GROUP)
    weights_at = -(-(SCALES_AT + 2 * groups * LANES) // LINE) * LINE
    out = empty_weights((*stack, panels, weights_at + groups * GROUP * LANES), torch.int8)
    out[..., :SCALES_AT] = torch.tensor([float(rows)]).view(torch.int8)
    for index in np.ndindex(*stack):
        for part, packed in zip(tensor.detach()[index].split(8 * LANES), out[index].split(8), strict=True):  # in cache
            part = F.pad(part.float(), (0, -columns % GROUP, 0, -len(part) % LANES)).view(-1, LANES, groups, GROUP)
            part = part @ (HADAMARD / GROUP)
            scales = (part.abs().amax(3, keepdim=True) / 127).clamp_min(1e-30).bfloat16()
            whole = (part / scales).round_().clamp_(-127, 127).to(torch.int8)
            packed[:, SCALES_AT:][:, : 2 * groups * LANES] = scales[..., 0].mT.reshape(len(part), -1).view(torch.int8)
            packed[:, weights_at:] = whole.flatten(2).view(torch.int32).mT.reshape(len(part), -1).view(torch.int8)
    return out.numpy()


@inlined
def count_rows(w: Array) -> int:
    return int(load_float(w, 0, 0))


@kernel
def quantize(x: Array) -> tuple[Array, Array, Array]:
    """The whole numbers [groups, tokens * GROUP] of x, and each group's scale and sum, [groups, tokens]."""
    tokens, groups = len(x), (x.shape[1] + GROUP - 1) // GROUP
    whole, padded = np.empty((groups, tokens * GROUP), np.int8), np.zeros((1, groups * GROUP), f32)
    scales, totals = np.empty((groups, tokens), f32), np.empty((groups, tokens), np.int32)
    for token in range(tokens):
        for k in range(x.shape[1]):
            padded[0, k] = x[token, k]
        for group in range(groups):
            at = (group * tokens + token) * GROUP
            scales[group, token], totals[group, token] = round_group(padded, 0, group * GROUP, whole, at)
    return whole, scales, totals


@inlined
def add_scaled(sums: Array, i: int, product: Any, weight_scales: Any, token_scale: float) -> None:
    store(sums, i, 0, fma(product, times(weight_scales, splat(token_scale)), load(sums, i, 0)))


@task
def integer_matmul(part: int, parts: int, whole: Array, scales: Array, totals: Array, w: Array, out: Array) -> None:
    """One part of the panels. A group of weights stays in registers while every token meets it."""
    (groups, tokens), sums = scales.shape, np.empty((BATCH, LANES), f32)
    weights_at = w.shape[1] - groups * GROUP * LANES
    batches = (tokens + BATCH - 1) // BATCH
    for batch in range(batches):
        first = tokens * batch // batches
        count = tokens * (batch + 1) // batches - first
        tiled = count - count % TILE if TILED else 0
        for panel in range(len(w) * part // parts, len(w) * (part + 1) // parts):
            for i in range(count):
                store(sums, i, 0, splat(f32(0)))
            for line in range(0, weights_at, LINE):
                prefetch(w, panel + 1, line)
            for group in range(groups):
                at = weights_at + group * GROUP * LANES
                for line in range(0, GROUP * LANES, LINE):
                    prefetch(w, panel, at + line + AHEAD)
                scale = load_bfloat16(w, panel, SCALES_AT + 2 * group * LANES)
                for i in range(0, tiled, TILE):
                    products = dot_tile(whole, group, (first + i) * GROUP, load_group(w, panel, at))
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
