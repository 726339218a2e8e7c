"""Attention over a cache of keys and values, for the Llama family, whose contexts are long and whose heads are short.

A dot product of one short head would spend most of its time on adding across lanes. So a tile of keys is transposed,
which gives each key a lane, and both of attention's products become `blend`. Every score and every output is summed in
the same order however many tokens a step has, so a verify block gives exactly what plain steps give.
"""

from typing import Any

import numpy as np
from numpy import float32 as f32
from numpy import ndarray as Array

from workshop.engines.fused.jit import inlined, kernel
from workshop.engines.fused.kernels import blend, blend_columns, by_type, softmax
from workshop.engines.fused.simd import LANES, LINE, item_size, load_one, prefetch_far, transpose

KEYS = 4 * LANES  # in a tile
LINES = 36  # queries that share the transposing; their scores must stay in the second-level cache


@inlined
def to_float16(x: Any) -> Any:
    """The bits of the nearest finite float16. Not every CPU has an instruction for this. A NaN stays one."""
    sign = (f32(x).view(np.int32) >> 16) & 0x8000
    size = f32(min(abs(x), f32(65504)))
    bits = f32(size).view(np.int32)
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13  # a tie goes to the even neighbour
    subnormal = f32(size + f32(0.5)).view(np.int32) - (126 << 23)  # the addition does the rounding
    return np.int16(0x7E00 if x != x else sign | (subnormal if size < f32(2**-14) else normal))


stored = by_type(np.int16, lambda rows, x: to_float16(x), otherwise=lambda rows, x: x)


@kernel
def cache_head(rows: Array, start: int, heads: Array, first: int) -> None:
    """rows[start:] = one head's columns of `heads`, in the cache's type."""
    for i in range(len(heads)):
        for k in range(np.uintp(rows.shape[1])):
            rows[np.uintp(start + i), k] = stored(rows, heads[i, np.uintp(first) + k])


@inlined
def transpose_tile(keys: Array, first: int, count: int, tile: Array) -> None:
    """tile[:, :count] = keys[first : first + count].T"""
    size = keys.shape[1]
    whole = count - count % LANES
    for key in range(0, whole, LANES):
        for k in range(0, size - LANES + 1, LANES):
            for at in range(k * LANES, (k + LANES) * LANES, LINE // item_size(keys)):  # as much as is read here
                prefetch_far(keys, first + key + KEYS, at)
            transpose(keys, first + key, k, tile, k, key)
    for k in range(size):
        for key in range(whole if k < size - size % LANES else 0, count):
            tile[k, key] = load_one(keys, first + key, k)


@kernel
def attend_cached(queries: Array, keys: Array, values: Array, out: Array, seen: Array, scale: float) -> None:
    """Query i attends to the first seen[i] keys. `seen` never falls."""
    size = keys.shape[1]
    tile = np.zeros((size, KEYS), f32)
    for line in range(0, len(queries), LINES):
        lines = slice(line, min(line + LINES, len(queries)))
        count = seen[lines.stop - 1]
        scores = np.empty((lines.stop - line, count + KEYS + LANES - count % KEYS), f32)  # with room for whole tiles
        for first in range(0, count, KEYS):
            transpose_tile(keys, first, min(KEYS, count - first), tile)
            blend_columns(queries[lines], size, tile, 0, scores, first)
        for i in range(len(scores)):
            softmax(scores[i], seen[line + i], f32(scale))
        blend(scores, count, values, out[lines])
