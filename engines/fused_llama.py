"""zoo/llama.py's forward step over the kernels in kernels.py.

These models are large, so a call from Python for each layer costs little by comparison.
"""

from collections import namedtuple
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy import float32 as f32
from numpy import ndarray as Array
from torch import Tensor

from config import UserError
from decoding.engine import States, Step, TopK
from engines.fused import Fused
from engines.int8 import as_int8
from engines.jit import Held, entry_point, kernel
from engines.kernels import add, as_floats, as_weights, attend, columns, embed, gated, linear, paste, rms_norm, rotate
from engines.threads import task, wake_workers
from model import Cache
from support.devices import keep_freed_memory
from zoo.llama import Llama

Projection = namedtuple("Projection", "weight bias norm")  # the last two are empty where a model has none
Layer = namedtuple("Layer", "attn_norm q k v o mlp_norm gate up down")
CHUNK = 240  # tokens of a prompt read at a time, which bounds the memory for activations
NO_ROPE = np.empty((0, 0, 2), f32)  # a table with no pairs to rotate


@kernel
def project(x: Array, w: Projection, eps: float) -> Array:
    out = linear(x, w.weight)
    for i in range(len(out)):
        for k in range(len(w.bias)):
            out[i, k] += w.bias[k]
    if len(w.norm):  # over each head
        return rms_norm(out.reshape(-1, len(w.norm)), w.norm, eps).reshape(out.shape)
    return out


@task
def attention(part: int, parts: int, q: Array, k: Array, v: Array, rows: Array, start: int, out: Array) -> None:
    """For a part of the key heads: cache each with its values, and attend from the query heads that share it."""
    s, heads, (groups, _, size) = len(q), q.shape[1] // k.shape[1], rows.shape[2:]
    for group in range(groups * part // parts, groups * (part + 1) // parts):
        keys, values = rows[0, 0, group], rows[1, 0, group]
        paste(keys[start : start + s], 0, k, group * size, size)
        paste(values[start : start + s], 0, v, group * size, size)
        queries = columns(q, group * heads * size, heads * size).reshape(s * heads, size)
        mixed = np.empty_like(queries)
        attend(queries, keys, values, mixed, start, heads, 1 / np.sqrt(size))
        paste(out, group * heads * size, mixed.reshape(s, heads * size), 0, heads * size)


@entry_point
def embed_step(table: Array, tokens: Array, x: Array) -> None:
    """Not left to torch, whose threads would go on spinning on the cores that the step needs."""
    paste(x, 0, embed(table, tokens), 0, x.shape[1])


@entry_point
def layer_step(x: Array, held: Any, eps: float, rope: Array, rows: Array, start: int) -> None:
    """Updates x and this layer's cache, `rows`, in place."""
    w = held[0]
    y, size = rms_norm(x, w.attn_norm, eps), rows.shape[-1]
    q, k, v = project(y, w.q, eps), project(y, w.k, eps), project(y, w.v, eps)
    for heads in (q, k):
        for first in range(0, heads.shape[1], size):
            rotate(heads, first, 1, size // 2, rope)
    mixed = np.empty_like(q)
    attention(rows.shape[2], (q, k, v, rows, start, mixed))
    add(x, project(mixed, w.o, eps))
    y = rms_norm(x, w.mlp_norm, eps)
    add(x, linear(gated(linear(y, w.gate), linear(y, w.up)), w.down))


@entry_point
def final_norm(x: Array, weight: Array, eps: float) -> None:
    paste(x, 0, rms_norm(x, weight, eps), 0, len(weight))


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
        keep_freed_memory()
        self.model = model
        self.cfg = model.cfg
        self.precision = torch.int8 if int8 else model.embed.dtype
        stored = as_int8 if int8 else as_weights
        layers = iter(model.layers)
        head = model.head
        if int8 and (read := model.read):  # a layer at a time, so that the 16-bit weights never fill the memory
            names = model.cfg.layer_shapes()
            layers = ({name: read(f"model.layers.{i}.{name}") for name in names} for i in range(model.cfg.n_layers))
            head = read("model.embed_tokens.weight" if model.head is model.embed else "lm_head.weight")
        self.table = as_weights(model.embed)
        self.head_weights = stored(head)
        self.layers = [Held(gather_layer(w, stored)) for w in layers]
        self.norm = as_floats(model.final_norm)
        self.warm_up()

    def new_cache(self, capacity: int, *, mtp: bool = False) -> Cache:
        return self.model.new_cache(capacity)

    def step(
        self, tokens: list[int], cache: Cache, n_logits: int, taps: tuple[int, ...] = (), top: TopK | None = None
    ) -> Step:
        x, rope, layer_rows = np.empty((len(tokens), self.cfg.dim), f32), self.model.rope.numpy(), cache.rows.numpy()
        embed_step(self.table, np.array(tokens, np.int64), x)
        tapped = {tap: x.copy() for tap in self.checked(taps)}
        for first in range(0, len(x), CHUNK):
            chunk = x[first : first + CHUNK]
            start = cache.claim(len(chunk))
            for done, (w, rows) in enumerate(zip(self.layers, layer_rows, strict=True), start=1):
                wake_workers()
                rotations = NO_ROPE if done - 1 in self.cfg.unrotated else rope[start:]
                layer_step(chunk, w, self.cfg.norm_eps, rotations, rows, start)
                if done in tapped:
                    tapped[done][first : first + CHUNK] = chunk
        final_norm(x, self.norm, self.cfg.norm_eps)
        states = np.stack([tapped[tap] for tap in taps], axis=1) if taps else x
        return Step(states[None], self.logits(x[max(0, len(x) - n_logits) :], top))

    def mtp_step(
        self, hidden: Sequence[States], tokens: list[int], cache: Cache, depth: int, top: TopK | None = None
    ) -> Step:
        raise UserError("a model of the Llama family has no MTP module")
