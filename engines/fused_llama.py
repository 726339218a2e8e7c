"""zoo/llama.py's forward step over the kernels in kernels.py.

These models are large, so a call from Python for each layer costs nothing by comparison, and the
weights can stay where they were loaded.
"""

from collections import namedtuple
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import prange
from numpy import float32 as f32
from numpy import ndarray as Array
from torch import Tensor

from config import require
from engines.fused import Fused
from engines.jit import borrowed, entry_point, kernel, threaded
from engines.kernels import (
    add,
    as_floats,
    as_int8,
    as_weights,
    attend,
    columns,
    gated,
    paste,
    rms_norm,
    rotate,
    wide_linear,
)
from model import Cache
from zoo.llama import Llama

Projection = namedtuple("Projection", "weight bias norm")  # the last two are empty where a model has none
Layer = namedtuple("Layer", "attn_norm q k v o mlp_norm gate up down")
CHUNK = 240  # tokens of a prompt read at a time, which bounds the memory for activations


@kernel
def project(x: Array, w: Projection, eps: float) -> Array:
    out = wide_linear(x, w.weight)
    for i in range(len(out)):
        for k in range(len(w.bias)):
            out[i, k] += w.bias[k]
    if len(w.norm):  # over each head
        return rms_norm(out.reshape(-1, len(w.norm)), w.norm, eps).reshape(out.shape)
    return out


@kernel
def attend_group(group: int, q: Array, k: Array, v: Array, rows: Array, start: int, out: Array) -> None:
    """Cache one key head and its values, and attend from the query heads that share them."""
    keys, values = rows[0, 0, group], rows[1, 0, group]
    s, size = len(q), keys.shape[1]
    heads = q.shape[1] // k.shape[1]
    paste(keys[start : start + s], 0, k, group * size, size)
    paste(values[start : start + s], 0, v, group * size, size)
    queries = columns(q, group * heads * size, heads * size).reshape(s * heads, size)
    mixed = np.empty_like(queries)
    attend(queries, keys, values, mixed, start, heads, 1 / np.sqrt(size))
    paste(out, group * heads * size, mixed.reshape(s, heads * size), 0, heads * size)


@threaded
def attend_all(q: Array, k: Array, v: Array, rows: Array, start: int, out: Array) -> None:
    for group in prange(rows.shape[2]):
        attend_group(int(np.intp(group)), borrowed(q), borrowed(k), borrowed(v), borrowed(rows), start, borrowed(out))


@entry_point
def layer_step(x: Array, w: Layer, eps: float, rope: Array, rows: Array, start: int) -> None:
    """Updates x and this layer's cache, `rows`, in place."""
    y, size = rms_norm(x, w.attn_norm, eps), rows.shape[-1]
    q, k, v = project(y, w.q, eps), project(y, w.k, eps), project(y, w.v, eps)
    for heads in (q, k):
        for first in range(0, heads.shape[1], size):
            rotate(heads, first, 1, size // 2, rope)
    mixed = np.empty_like(q)
    attend_all(q, k, v, rows, start, mixed)
    add(x, project(mixed, w.o, eps))
    y = rms_norm(x, w.mlp_norm, eps)
    add(x, wide_linear(gated(wide_linear(y, w.gate), wide_linear(y, w.up)), w.down))


@entry_point
def finish(x: Array, norm: Array, eps: float, head: Array, n_logits: int) -> Any:
    x = rms_norm(x, norm, eps)
    return x, wide_linear(x[len(x) - n_logits :], head)


def gather_layer(w: dict[str, Tensor], stored: Callable[[Tensor], Array] = as_weights) -> Layer:
    def projection(name: str) -> Projection:
        optional = (w.get(f"self_attn.{name}_{part}", torch.empty(0)) for part in ("proj.bias", "norm.weight"))
        return Projection(stored(w[f"self_attn.{name}_proj.weight"]), *map(as_floats, optional))

    q, k, v, o = map(projection, "qkvo")
    gate, up, down = (stored(w[f"mlp.{name}_proj.weight"]) for name in ("gate", "up", "down"))
    before, between = as_floats(w["input_layernorm.weight"]), as_floats(w["post_attention_layernorm.weight"])
    return Layer(before, q, k, v, o, between, gate, up, down)


class FusedLlama(Fused):
    def __init__(self, model: Llama, int8: bool = False) -> None:
        self.model, self.cfg, self.new_cache = model, model.cfg, model.new_cache
        stored = as_int8 if int8 else as_weights
        self.layers = [gather_layer(w, stored) for w in model.layers]
        self.norm, self.head = as_floats(model.final_norm), stored(model.head)
        self.warm_up()

    def forward_trunk(
        self, tokens: Tensor, cache: Cache, n_logits: int | None = None, taps: tuple[int, ...] = ()
    ) -> tuple[Tensor, Tensor]:
        require(len(tokens) == 1, "the fused engine takes one sequence")
        x = np.ascontiguousarray(self.model.embed[tokens[0]].float().numpy(), f32)
        tapped = {tap: x.copy() for tap in self.checked(taps)}
        for first in range(0, len(x), CHUNK):
            chunk = x[first : first + CHUNK]
            start = cache.claim(len(chunk))
            rope = self.model.rope[start : cache.length].numpy()
            for done, (w, rows) in enumerate(zip(self.layers, cache.rows.numpy(), strict=True), start=1):
                layer_step(chunk, w, self.cfg.norm_eps, rope, rows, start)
                if done in tapped:
                    tapped[done][first : first + CHUNK] = chunk
        n_logits = len(x) if n_logits is None else min(n_logits, len(x))
        states, logits = finish(x, self.norm, self.cfg.norm_eps, self.head, n_logits)
        states = np.stack([tapped[tap] for tap in taps], axis=1) if taps else states
        return torch.from_numpy(states)[None], torch.from_numpy(logits)[None]
