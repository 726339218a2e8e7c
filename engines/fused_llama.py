"""zoo/llama.py's forward step over the kernels in kernels.py.

These models are large, so a call from Python for each layer costs little by comparison.
"""

from collections import namedtuple
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numba import carray
from numpy import float32 as f32
from numpy import ndarray as Array
from torch import Tensor

from config import UserError, require
from decoding.engine import Pass, Rows, States, Step, TopK
from engines.fused import Fused
from engines.int8 import as_int8
from engines.jit import Held, entry_point, floats_at, kernel
from engines.kernels import add, as_floats, as_weights, attend, columns, embed, gated, linear, paste, rms_norm, rotate
from engines.threads import task, wake_workers
from model import Cache
from support.devices import keep_freed_memory
from zoo.llama import Llama

Projection = namedtuple("Projection", "weight bias norm")  # the last two are empty where a model has none
Layer = namedtuple("Layer", "attn_norm q k v o mlp_norm gate up down")
CHUNK = 240  # tokens of a prompt read at a time, which bounds the memory for activations
MOST_ATTENTION_PARTS = 32
# A row of `spans` is one sequence: where its cache lies, its first new position, and its rows of x.
ADDRESS, CAPACITY, START, FIRST, COUNT = range(5)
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
def attention(
    part: int, parts: int, q: Array, k: Array, v: Array, spans: Array, layer: int, size: int, out: Array
) -> None:
    """For some pairs of a sequence and a key head: cache its keys and values, and attend from its query heads."""
    groups = k.shape[1] // size
    heads = q.shape[1] // k.shape[1]
    for pair in range(len(spans) * groups * part // parts, len(spans) * groups * (part + 1) // parts):
        span = spans[pair // groups]
        group = pair % groups
        start = span[START]
        s = span[COUNT]
        mine = slice(span[FIRST], span[FIRST] + s)
        rows = carray(floats_at(span[ADDRESS]), (layer + 1, 2, groups, span[CAPACITY], size))[layer]
        keys = rows[0, group]
        values = rows[1, group]
        paste(keys[start : start + s], 0, k[mine], group * size, size)
        paste(values[start : start + s], 0, v[mine], group * size, size)
        queries = columns(q[mine], group * heads * size, heads * size).reshape(s * heads, size)
        mixed = np.empty_like(queries)
        attend(queries, keys, values, mixed, start, heads, 1 / np.sqrt(size))
        paste(out[mine], group * heads * size, mixed.reshape(s, heads * size), 0, heads * size)


@entry_point
def embed_step(table: Array, tokens: Array, x: Array) -> None:
    """Not left to torch, whose threads would go on spinning on the cores that the step needs."""
    paste(x, 0, embed(table, tokens), 0, x.shape[1])


@entry_point
def layer_step(x: Array, held: Any, eps: float, rope: Array, spans: Array, layer: int, size: int) -> None:
    """Updates x and this layer's caches in place. Only attention knows which sequence a row of x belongs to."""
    w = held[0]
    y = rms_norm(x, w.attn_norm, eps)
    q, k, v = project(y, w.q, eps), project(y, w.k, eps), project(y, w.v, eps)
    for heads in (q, k):
        for first in range(0, heads.shape[1], size):
            rotate(heads, first, 1, size // 2, rope)
    mixed = np.empty_like(q)
    attention(min(MOST_ATTENTION_PARTS, len(spans) * k.shape[1] // size), (q, k, v, spans, layer, size, mixed))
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
    shares_passes = True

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
        if len(tokens) <= CHUNK:
            return self.step_many([Pass(tokens, cache, n_logits, taps, top)])[0]
        steps = []
        for first in range(0, len(tokens), CHUNK):
            later = max(0, len(tokens) - first - CHUNK)
            steps.append(self.step(tokens[first : first + CHUNK], cache, max(0, n_logits - later), taps, top))
        rows: Any = [row for step in steps for row in step.logits]
        hidden = np.concatenate([step.hidden for step in steps], axis=1)
        return Step(hidden, rows if top else np.array(rows, f32).reshape(-1, self.cfg.vocab_size))

    def step_many(self, passes: Sequence[Pass]) -> list[Step]:
        """All their tokens are the rows of one matrix. No row's result depends on another's, even in rounding."""
        cfg = self.cfg
        tokens = np.array([token for each in passes for token in each.tokens], np.int64)
        x = np.empty((len(tokens), cfg.dim), f32)
        embed_step(self.table, tokens, x)
        tapped = {tap: x.copy() for each in passes for tap in self.checked(each.taps)}
        spans = self.claimed(passes)
        table = self.model.rope.numpy()
        rope = np.concatenate([table[start : start + count] for start, count in spans[:, [START, COUNT]].tolist()])
        require(len(rope) == len(x), "the fused engine needs a cache from its own new_cache")
        for layer, w in enumerate(self.layers):
            wake_workers()
            layer_step(x, w, cfg.norm_eps, NO_ROPE if layer in cfg.unrotated else rope, spans, layer, cfg.head_dim)
            if layer + 1 in tapped:
                tapped[layer + 1] = x.copy()
        final_norm(x, self.norm, cfg.norm_eps)

        own = [slice(first, first + count) for first, count in spans[:, [FIRST, COUNT]].tolist()]
        wanted = [x[rows][max(0, len(each.tokens) - each.n_logits) :] for each, rows in zip(passes, own, strict=True)]
        steps = []
        for each, rows, logits in zip(
            passes, own, self.shared_logits(wanted, [each.top for each in passes]), strict=True
        ):
            states = np.stack([tapped[tap][rows] for tap in each.taps], axis=1) if each.taps else x[rows].copy()
            steps.append(Step(states[None], logits))
        return steps

    def claimed(self, passes: Sequence[Pass]) -> Array:
        """The `spans` of these passes. The kernels check no bounds, so a cache of any other shape is refused."""
        cfg = self.cfg
        spans = []
        first = 0
        for each in passes:
            rows = each.cache.rows
            capacity = rows.shape[-2]
            fits = rows.shape == (cfg.n_layers, 2, 1, cfg.n_kv_heads, capacity, cfg.head_dim) and each.cache.length >= 0
            is_plain = rows.dtype == torch.float32 and rows.is_cpu and rows.is_contiguous()
            require(fits and is_plain, "the fused engine needs a cache from its own new_cache")
            spans.append((rows.data_ptr(), capacity, each.cache.claim(len(each.tokens)), first, len(each.tokens)))
            first += len(each.tokens)
        return np.array(spans, np.int64)

    def shared_logits(self, states: list[Array], tops: list[TopK | None]) -> list[Rows]:
        """The head is read once. If the sequences that want logits agree on `top`, the kernel narrows them too."""
        asked = {top for each, top in zip(states, tops, strict=True) if len(each)}
        rows = self.logits(np.concatenate(states), asked.pop() if len(asked) == 1 else None)
        ends = accumulate(map(len, states), initial=0)
        return [rows[first:end] for first, end in pairwise(ends)]

    def mtp_step(
        self, hidden: Sequence[States], tokens: list[int], cache: Cache, depth: int, top: TopK | None = None
    ) -> Step:
        raise UserError("a model of the Llama family has no MTP module")
