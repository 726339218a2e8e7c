"""Attention over a cache of keys and values, for the Llama family, whose contexts are long and whose heads are short.

A dot product of one short head would spend most of its time on adding across lanes. So a tile of keys is transposed,
which gives each key a lane, and both of attention's products become `blend`. Every score and every output is summed in
the same order however many tokens a step has, so a verify block gives exactly what plain steps give.

The cache is cut into sections at fixed positions, so that even one key head can keep many cores busy. A query attends
to each section alone, and the results are then weighted by the sections' shares of the whole softmax.
"""

from collections import namedtuple
from typing import Any

import numpy as np
from numba import carray
from numpy import float32 as f32
from numpy import ndarray as Array

from workshop.engines.fused.jit import inlined, kernel, pointer_at, spliced
from workshop.engines.fused.kernels import blend, blend_columns, by_type, columns, paste, rotate, softmax
from workshop.engines.fused.simd import LANES, LINE, item_size, load_one, prefetch_far, transpose
from workshop.engines.fused.threads import share_of, task

KEYS = 4 * LANES  # in a tile
LINES = 36  # queries that share the transposing; their scores must stay in the second-level cache
SECTION = 256  # keys
MOST_PARTS = 64
# A row of `spans` is one sequence: where its cache lies, its first new position, and its rows of x.
ADDRESS, CAPACITY, START, FIRST, COUNT = range(5)
# A layer's new queries, keys and values, not yet rotated. `head_row` has the size and type of a row of its cache.
Heads = namedtuple("Heads", "q k v rope layer head_row")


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
def attend_cached(queries: Array, keys: Array, values: Array, out: Array, seen: Array, scale: float) -> Array:
    """Query i attends to the first seen[i] keys. `seen` never falls. Returns what `softmax` does for each."""
    size = keys.shape[1]
    log_sums = np.empty(len(queries), f32)
    tile = np.zeros((size, KEYS), f32)
    for line in range(0, len(queries), LINES):
        lines = slice(line, min(line + LINES, len(queries)))
        count = seen[lines.stop - 1]
        scores = np.empty((lines.stop - line, count + KEYS + LANES - count % KEYS), f32)  # with room for whole tiles
        for first in range(0, count, KEYS):
            transpose_tile(keys, first, min(KEYS, count - first), tile)
            blend_columns(queries[lines], size, tile, 0, scores, first)
        for i in range(len(scores)):
            log_sums[line + i] = softmax(scores[i], seen[line + i], f32(scale))
        blend(scores, count, values, out[lines])
    return log_sums


@kernel
def cached(new: Heads, span: Array, group: int, first: int, last: int) -> Array:
    """Rotate and cache one key head of a sequence's new tokens from `first` to `last`. Returns the layer's cache."""
    size = len(new.head_row)
    mine = slice(span[FIRST] + first, span[FIRST] + max(first, last))
    shape = new.layer + 1, 2, new.k.shape[1] // size, span[CAPACITY], size
    rows = carray(pointer_at(span[ADDRESS], new.head_row), shape)[new.layer]
    rotate(new.k[mine], group * size, 1, size // 2, new.rope[mine])
    cache_head(rows[0, group], span[START] + first, new.k[mine], group * size)
    cache_head(rows[1, group], span[START] + first, new.v[mine], group * size)
    return rows


@inlined
def sections_in(keys: int) -> int:
    return (keys + SECTION - 1) // SECTION


@task
def attend_sections(
    part: int, parts: int, new: Heads, spans: Array, pieces: Array, seen: Array, scale: float, mixed: Array,
    log_sums: Array,
) -> None:  # fmt: skip
    """Each piece caches the new tokens that fall in its own section, so none waits for another."""
    size = len(new.head_row)
    heads = new.q.shape[1] // new.k.shape[1]
    for piece in share_of(part, parts, len(pieces)):
        span, group, section = spans[pieces[piece, 0]], pieces[piece, 1], pieces[piece, 2]
        start = section * SECTION
        ahead = start - span[START]  # of the first new token
        rows = cached(new, span, group, max(0, ahead), min(span[COUNT], ahead + SECTION))
        first, end = span[FIRST], span[FIRST] + span[COUNT]
        while seen[first] <= start:
            first += 1
        queries = columns(new.q[first:end], group * heads * size, heads * size)
        for head in range(heads):
            rotate(queries, head * size, 1, size // 2, new.rope[first:end])
        lines = queries.reshape(-1, size)  # line i is a head of token first + i // heads
        seen_here = np.empty(len(lines), np.int64)
        for line in range(len(lines)):
            seen_here[line] = min(SECTION, seen[first + line // heads] - start)
        out = np.empty_like(lines)
        sums = attend_cached(lines, rows[0, group, start:], rows[1, group, start:], out, seen_here, scale)
        paste(mixed[section, first:end], group * heads * size, out.reshape(queries.shape), 0, heads * size)
        for line in range(len(lines)):
            log_sums[first + line // heads, group * heads + line % heads, section] = sums[line]


@task
def join_sections(part: int, parts: int, seen: Array, mixed: Array, log_sums: Array, out: Array) -> None:
    size = out.shape[1] // log_sums.shape[1]
    for token in share_of(part, parts, len(out)):
        sections = sections_in(seen[token])
        for head in range(log_sums.shape[1]):
            shares = log_sums[token, head]
            softmax(shares, sections, f32(1))
            for section in range(sections):
                for k in range(np.uintp(head * size), np.uintp((head + 1) * size)):
                    out[token, k] += shares[section] * mixed[section, token, k]


@spliced
def attention(new: Heads, spans: Array, causal: bool, scale: float) -> Array:
    """Cache the new keys and values, and attend. The work is shared in pieces: a sequence, a key head and a section."""
    tokens, width = new.q.shape
    groups = new.k.shape[1] // len(new.head_row)
    seen = np.empty(tokens, np.int64)
    sections = 0
    for span in spans:
        sections = max(sections, sections_in(span[START] + span[COUNT]))
        for i in range(span[COUNT]):
            seen[span[FIRST] + i] = span[START] + (i + 1 if causal else span[COUNT])
    pieces = np.empty((len(spans) * groups * sections, 3), np.int64)
    count = 0
    for number, span in enumerate(spans):
        for group in range(groups if span[COUNT] else 0):
            for section in range(sections_in(span[START] + span[COUNT])):
                pieces[count, 0], pieces[count, 1], pieces[count, 2] = number, group, section
                count += 1
    mixed = np.empty((sections, tokens, width), f32)
    log_sums = np.empty((tokens, width // len(new.head_row), sections), f32)
    attend_sections(min(MOST_PARTS, count), (new, spans, pieces[:count], seen, scale, mixed, log_sums))
    out = np.zeros((tokens, width), f32)
    join_sections(tokens // 8, (seen, mixed, log_sums, out))
    return out
