"""The arithmetic of a forward step, as Numba kernels. Read this after model.py.

PyTorch spends microseconds on calling each operator, and a small model's step is hundreds of tiny
ones. Compiling the whole step into one function leaves only the arithmetic. Nearly all of that is
`matmul`, and speculation pays only if `matmul` does five tokens for little more than one.

Activations are float32 matrices with a row for each token. Weights stay in 16 bits if they came
that way, which halves the memory to read, and are widened in registers. For 8 bits, see int8.py.
"""

from typing import Any

import numpy as np
import torch
from numba import from_dtype
from numba.extending import overload
from numpy import float32 as f32
from numpy import ndarray as Array

from workshop.engines.fused.int8 import count_rows, integer_matmul, quantize
from workshop.engines.fused.jit import inlined, kernel, spliced
from workshop.engines.fused.simd import (
    LANES,
    LINE,
    fma,
    item_size,
    load,
    load_one,
    prefetch,
    prefetch_far,
    splat,
    store,
    totals,
)
from workshop.engines.fused.threads import THREADS, board, task

UNROLL = 64  # columns in one turn of a tile's loop
PART_WORK = 2**17  # weights times tokens, below which a part costs more to hand out than it saves
LONG_PART = 2**21  # a thread gets several parts, to even out the shares, only if each repays its reading's cold start
MOST_PARTS_EACH = 4
AHEAD = 384  # bytes of weights that are asked for before they are needed
ROWS_AHEAD = 32  # likewise, in `blend`
L2_FLOATS = 2**16  # activations that stay in the second-level cache while the weights stream past


def as_floats(tensor: torch.Tensor) -> Array:
    return tensor.detach().float().contiguous().numpy()


# ---- The matrix product ------------------------------------------------------------------------


@inlined
def fma3(three: Any, one: Any, sums: Any) -> Any:
    return fma(three[0], one, sums[0]), fma(three[1], one, sums[1]), fma(three[2], one, sums[2])


@inlined
def advance(sums: Any, x: Array, tokens: Any, at: int, w: Array, rows: Any) -> Any:
    """One more vector of columns. Each weight is loaded and widened once, and then serves every token."""
    three = load(w, rows[0], at), load(w, rows[1], at), load(w, rows[2], at)
    a, b = fma3(three, load(x, tokens[0], at), sums[0]), fma3(three, load(x, tokens[1], at), sums[1])
    return a, b, fma3(three, load(x, tokens[2], at), sums[2]), fma3(three, load(x, tokens[3], at), sums[3])


@inlined
def put(out: Array, token: int, rows: Any, sums: Any) -> None:
    line, (a, b, c) = np.uintp(token), totals(sums)  # unsigned, or each index is tested for being negative
    out[line, np.uintp(rows[0])], out[line, np.uintp(rows[1])], out[line, np.uintp(rows[2])] = a, b, c


@inlined
def tile(x: Array, w: Array, out: Array, token: int, rows: Any, n: int) -> None:
    """Dot products of 3 weight rows with n <= 4 tokens, as far as whole vectors go.

    Twelve running sums, three weights and one token fill AVX2's sixteen registers. Callers give a
    constant n, so the compiler drops the sums that are never stored.
    """
    tokens, zero = (token, token + min(1, n - 1), token + min(2, n - 1), token + n - 1), splat(f32(0))
    zeros, width, size = (zero, zero, zero), x.shape[1], item_size(w)
    sums = zeros, zeros, zeros, zeros
    ahead = (AHEAD if len(x) <= 4 else 3 * AHEAD) // size  # further, to keep memory busy during a row's later tiles
    for first in range(0, width - UNROLL + 1, UNROLL):
        for vector in range(UNROLL // LANES):
            at = first + vector * LANES
            if vector * LANES * size % LINE == 0:
                prefetch(w, rows[0], at + ahead)
                prefetch(w, rows[1], at + ahead)
                prefetch(w, rows[2], at + ahead)
            sums = advance(sums, x, tokens, at, w, rows)
    for at in range(width - width % UNROLL, width - LANES + 1, LANES):
        sums = advance(sums, x, tokens, at, w, rows)
    put(out, token, rows, sums[0])
    if n > 1:
        put(out, token + 1, rows, sums[1])
    if n > 2:
        put(out, token + 2, rows, sums[2])
    if n > 3:
        put(out, token + 3, rows, sums[3])


@task
def matmul(part: int, parts: int, x: Array, w: Array, out: Array) -> None:
    """One part of out = x @ w[: out's width].T

    Tokens are the inner loop, so weights come from memory once and from the cache after that.
    A tile takes one row from each third of the weights. Memory is then read as three long streams,
    which it serves about a quarter faster than the short ones of neighbouring rows.
    """
    (tokens, width), count = x.shape, out.shape[1]
    third = (count + 2) // 3
    begin, end = third * part // parts, third * (part + 1) // parts
    batch = max(12, L2_FLOATS // width // 4 * 4)
    for first in range(0, tokens, batch):
        last = min(first + batch, tokens)
        for row in range(begin, end):
            second = row + third if row + third < count else row  # a tile that is short of rows repeats one
            token, rows = first, (row, second, second + third if second + third < count else row)
            if tokens == 1:  # the commonest case skips the choice of tiles, which short rows would feel
                tile(x, w, out, 0, rows, 1)
                continue
            while token < last:
                left = last - token
                if left == 1:
                    tile(x, w, out, token, rows, 1)
                    token += 1
                elif left == 2:
                    tile(x, w, out, token, rows, 2)
                    token += 2
                elif left == 3 or left == 5 or left == 6:  # even tiles keep more sums in flight
                    tile(x, w, out, token, rows, 3)
                    token += 3
                else:
                    tile(x, w, out, token, rows, 4)
                    token += 4

    for at in range(width - width % LANES, width):  # the columns that fill no vector
        for first in range(begin, end):
            for row in range(first, count, third):
                weight = load_one(w, row, at)
                for token in range(tokens):
                    out[token, row] += x[token, at] * weight


def by_type(dtype: Any, for_it: Any, otherwise: Any) -> Any:
    """A function of (array, ...) that is one or the other. Only the one that the array's type needs is compiled."""

    def function(*args: Any) -> Any:
        raise NotImplementedError("only kernels can call this")

    overload(function, strict=False, inline="always")(
        lambda array, *rest: for_it if array.dtype == from_dtype(np.dtype(dtype)) else otherwise
    )
    return function


outputs = by_type(np.int8, lambda w: count_rows(w), otherwise=lambda w: len(w))
operand = by_type(np.int8, lambda w, x: quantize(x), otherwise=lambda w, x: x)  # x, as weights like w take it
product = by_type(
    np.int8,
    lambda w, x, out, parts: integer_matmul(parts, (x, w, out)),
    otherwise=lambda w, x, out, parts: matmul(parts, (x, w, out)),
)


@spliced
def multiply(x: Any, w: Array, out: Array) -> None:
    """out = x @ w.T for an `operand` x, with the weight rows shared among the cores if there are enough of them."""
    work = len(out) * w.size
    threads = max(1, board()[THREADS])
    parts_each = max(1, min(MOST_PARTS_EACH, work // (threads * LONG_PART)))
    product(w, x, out, min(threads * parts_each, work // PART_WORK))


@kernel
def multiplied(x: Any, tokens: int, w: Array) -> Array:
    """`linear` for an `operand`, which several matrices may share."""
    out = np.empty((tokens, outputs(w)), f32)
    multiply(x, w, out)
    return out


@kernel
def linear(x: Array, w: Array) -> Array:
    return multiplied(operand(w, x), len(x), w)


@inlined
def blend_tile(shares: Array, count: int, rows: Array, k: int, out: Array, at: int, line: int, n: int) -> None:
    """Four vectors of columns for n <= 3 lines, which share each load. As in `tile`, n is a constant."""
    zero, second, third = splat(f32(0)), line + min(1, n - 1), line + n - 1
    a = b = c = d = zero, zero, zero
    for i in range(count):
        for at_line in range(0, 4 * LANES if line == 0 else 0, LINE // item_size(rows)):  # later lines find them cached
            prefetch_far(rows, i + ROWS_AHEAD, k + at_line)
        three = splat(load_one(shares, line, i)), splat(load_one(shares, second, i)), splat(load_one(shares, third, i))
        a, b = fma3(three, load(rows, i, k), a), fma3(three, load(rows, i, k + LANES), b)
        c, d = fma3(three, load(rows, i, k + 2 * LANES), c), fma3(three, load(rows, i, k + 3 * LANES), d)
    for part, sums in enumerate((a, b, c, d)):
        store(out, line, at + part * LANES, sums[0])
        if n > 1:
            store(out, second, at + part * LANES, sums[1])
        if n > 2:
            store(out, third, at + part * LANES, sums[2])


@kernel
def blend_columns(shares: Array, count: int, rows: Array, k: int, out: Array, at: int) -> None:
    """`blend` for the four vectors of columns from rows[:, k], into those from out[:, at]."""
    lines = len(shares)
    for line in range(0, lines - 2, 3):
        blend_tile(shares, count, rows, k, out, at, line, 3)
    if lines % 3 == 2:
        blend_tile(shares, count, rows, k, out, at, lines - 2, 2)
    elif lines % 3 == 1:
        blend_tile(shares, count, rows, k, out, at, lines - 1, 1)


@kernel
def blend(shares: Array, count: int, rows: Array, out: Array) -> None:
    """out = shares[:, :count] @ rows[:count, : out's width]: for each line, a weighted sum of rows."""
    lines, width = out.shape
    tiled_width = width - width % (4 * LANES)
    zero = splat(f32(0))
    for k in range(0, tiled_width, 4 * LANES):
        blend_columns(shares, count, rows, k, out, k)
    for line in range(lines):
        for k in range(tiled_width, width - LANES + 1, LANES):
            a = zero
            for i in range(count):
                a = fma(load(rows, i, k), splat(shares[line, i]), a)
            store(out, line, k, a)
        for k in range(width - width % LANES, width):
            total = f32(0)
            for i in range(count):
                total += shares[line, i] * load_one(rows, i, k)
            out[line, k] = total


# ---- Everything else ---------------------------------------------------------------------------


@inlined
def exp(x: Any) -> Any:
    """e^x = 2^n e^r with r small. Unlike the C library's, this one vectorises. Within 3e-7."""
    x = min(max(x, f32(-87)), f32(87))
    n = np.floor(x * f32(1.442695041) + f32(0.5))
    r = x - n * f32(0.6931471806)
    series = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    return series * np.int32((np.int32(n) + 127) << 23).view(f32)


@kernel
def embed(table: Array, tokens: Array) -> Array:
    out = np.empty((len(tokens), table.shape[1]), f32)
    for i, token in enumerate(tokens):
        if not 0 <= token < len(table):
            raise IndexError("a token is outside the model's vocabulary")
        for k in range(table.shape[1]):
            out[i, k] = load_one(table, token, k)
    return out


@kernel
def columns(x: Array, first: int, count: int) -> Array:
    """x[:, first : first + count], copied so that its rows lie end to end."""
    out = np.empty((len(x), count), f32)
    paste(out, 0, x, first, count)
    return out


@kernel
def paste(target: Array, at: int, source: Array, first: int, count: int) -> None:
    """target[:, at : at + count] = source[:, first : first + count]"""
    for i in range(len(source)):
        for k in range(np.uintp(count)):
            target[i, np.uintp(at) + k] = source[i, np.uintp(first) + k]


@kernel
def add(x: Array, change: Array) -> None:
    for i in range(len(x)):
        for k in range(x.shape[1]):
            x[i, k] += change[i, k]


@kernel
def rms_norm(x: Array, weight: Array, eps: float) -> Array:
    """Of the first len(weight) columns."""
    out = np.empty((len(x), len(weight)), f32)
    for i in range(len(x)):
        squares = f32(0)
        for k in range(len(weight)):
            squares += x[i, k] * x[i, k]
        scale = f32(1 / np.sqrt(squares / len(weight) + eps))
        for k in range(len(weight)):
            out[i, k] = x[i, k] * scale * weight[k]
    return out


@kernel
def rotate(x: Array, first: int, stride: int, gap: int, rope: Array) -> None:
    """RoPE in place. Pair j of a row is at column first + j * stride, and `gap` further on."""
    for i in range(len(x)):
        for j in range(rope.shape[1]):
            k = np.uintp(first + j * stride)
            partner = k + np.uintp(gap)
            cos, sin = rope[i, j, 0], rope[i, j, 1]
            x[i, k], x[i, partner] = x[i, k] * cos - x[i, partner] * sin, x[i, k] * sin + x[i, partner] * cos


@kernel
def gated(gates: Array, hidden: Array) -> Array:
    """silu(gates) * hidden, written over `hidden`."""
    for i in range(len(gates)):
        for k in range(gates.shape[1]):
            hidden[i, k] *= gates[i, k] / (f32(1) + exp(-gates[i, k]))
    return hidden


@spliced
def attend(queries: Array, keys: Array, values: Array, out: Array, start: int, heads: int, scale: float) -> None:
    """Causal attention for `heads` heads that share keys and values. Line i is a head of token i // heads."""
    for first in range(0, len(queries), 24):  # a few lines at a time, so that the scores stay small
        last = min(first + 24, len(queries))
        scores = np.empty((last - first, start + (last - 1) // heads + 1), f32)
        matmul(1, (queries[first:last], keys, scores))
        for line in range(last - first):
            softmax(scores[line], start + (first + line) // heads + 1, f32(scale))
        blend(scores, scores.shape[1], values, out[first:last])


@inlined
def sort_key(x: Any) -> Any:
    """An integer that orders as the float x does, with NaN highest. Unlike a float's, its maximum vectorises."""
    magnitude = np.int32(f32(x).view(np.int32) & 0x7FFFFFFF)
    return np.int32(-magnitude) if x < 0 else magnitude


@inlined
def from_sort_key(key: Any) -> Any:
    return -np.int32(-key).view(f32) if key < 0 else np.int32(key).view(f32)


@inlined
def largest(values: Array) -> Any:
    top = np.int32(-(2**31))
    for i in range(len(values)):
        top = max(top, sort_key(values[i]))
    return from_sort_key(top)


@kernel
def softmax(scores: Array, seen: int, scale: Any) -> Any:
    """In place, over the first `seen` scores. The others become 0. Returns the log of the sum that it divided by."""
    top, total = largest(scores[:seen]), f32(0)
    for t in range(seen):
        scores[t] = exp((scores[t] - top) * scale)
        total += scores[t]
    for t in range(len(scores)):
        scores[t] = scores[t] / total if t < seen else f32(0)
    return top * scale + np.log(total)
