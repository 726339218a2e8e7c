"""workshop/models/llama.py's forward step over the kernels in kernels.py.

These models are large, so a call from Python for each layer costs little by comparison.
"""

import sys
from collections import namedtuple
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy import float32 as f32
from numpy import ndarray as Array
from torch import Tensor

from config import UserError, require
from decoding.engine import Pass, Rows, States, Step, TopK
from model import Cache
from support.console import progress_bar
from support.devices import empty_weights, keep_freed_memory
from workshop.engines.fused.attention import COUNT, FIRST, START, Heads, attention, cached
from workshop.engines.fused.base import Fused
from workshop.engines.fused.int8 import as_int8
from workshop.engines.fused.jit import Held, entry_point, kernel
from workshop.engines.fused.kernels import as_floats, embed, gated, linear, multiplied, operand, paste, rms_norm
from workshop.engines.fused.simd import as_weights
from workshop.engines.fused.threads import share_of, task, wake_workers
from workshop.models.llama import Llama, LlamaConfig

Projection = namedtuple("Projection", "weight bias norm")  # the last two are empty where a model has none
Layer = namedtuple("Layer", "attn_norm q k v o mlp_norm gate up down attention_scale residual_multiplier")
CHUNK = 256  # tokens of a prompt read at a time, which bounds the memory for activations
PATIENCE = 1  # seconds before a progress bar appears
NO_ROPE = np.empty((0, 0, 2), f32)  # a table with no pairs to rotate


@kernel
def project(x: Any, tokens: int, w: Projection, eps: float) -> Array:
    """Of an `operand`."""
    out = multiplied(x, tokens, w.weight)
    for i in range(len(out)):
        for k in range(len(w.bias)):
            out[i, k] += w.bias[k]
    if len(w.norm):  # over each head
        return rms_norm(out.reshape(-1, len(w.norm)), w.norm, eps).reshape(out.shape)
    return out


@kernel
def add_scaled(x: Array, change: Array, factor: float) -> None:
    for i in range(len(x)):
        for k in range(x.shape[1]):
            x[i, k] += change[i, k] * f32(factor)


@task
def gate_tokens(part: int, parts: int, gates: Array, hidden: Array) -> None:
    mine = share_of(part, parts, len(gates))
    gated(gates[mine.start : mine.stop], hidden[mine.start : mine.stop])


@entry_point
def embed_step(table: Array, tokens: Array, x: Array) -> None:
    """Not left to torch, whose threads would go on spinning on the cores that the step needs."""
    paste(x, 0, embed(table, tokens), 0, x.shape[1])


@entry_point
def layer_step(
    x: Array, held: Any, eps: float, rope: Array, spans: Array, layer: int, head_row: Array, causal: bool
) -> None:
    """Updates x and this layer's caches in place. Only attention knows which sequence a row of x belongs to."""
    w = held[0]
    y = operand(w.q.weight, rms_norm(x, w.attn_norm, eps))
    q, k, v = project(y, len(x), w.q, eps), project(y, len(x), w.k, eps), project(y, len(x), w.v, eps)
    mixed = attention(Heads(q, k, v, rope, layer, head_row), spans, causal, w.attention_scale)
    add_scaled(x, project(operand(w.o.weight, mixed), len(x), w.o, eps), w.residual_multiplier)
    y = operand(w.up, rms_norm(x, w.mlp_norm, eps))
    hidden = multiplied(y, len(x), w.up)
    gate_tokens(len(x) // 4, (multiplied(y, len(x), w.gate), hidden))
    add_scaled(x, linear(hidden, w.down), w.residual_multiplier)


@entry_point
def cache_step(context: Array, held: Any, eps: float, rope: Array, spans: Array, layer: int, head_row: Array) -> None:
    """Only the caching of `layer_step`, for one sequence. A block drafter's context needs no more."""
    w = held[0]
    y = operand(w.k.weight, context)
    k, v = project(y, len(context), w.k, eps), project(y, len(context), w.v, eps)
    for group in range(k.shape[1] // len(head_row)):
        cached(Heads(k, k, v, rope, layer, head_row), spans[0], group, 0, len(context))


@entry_point
def final_norm(x: Array, weight: Array, eps: float) -> None:
    paste(x, 0, rms_norm(x, weight, eps), 0, len(weight))


def gather_layer(w: dict[str, Tensor], cfg: LlamaConfig, stored: Callable[[Tensor], Array]) -> Layer:
    def projection(name: str) -> Projection:
        optional = (w.get(f"self_attn.{name}_{part}", torch.empty(0)) for part in ("proj.bias", "norm.weight"))
        return Projection(stored(w[f"self_attn.{name}_proj.weight"]), *map(as_floats, optional))

    q, k, v, o = map(projection, "qkvo")
    gate, up, down = (stored(w[f"mlp.{name}_proj.weight"]) for name in ("gate", "up", "down"))
    before, between = as_floats(w["input_layernorm.weight"]), as_floats(w["post_attention_layernorm.weight"])
    return Layer(before, q, k, v, o, between, gate, up, down, cfg.attention_scale, cfg.residual_multiplier)


def suits_float16(w: dict[str, Tensor], name: str) -> bool:
    """Whether float16 would add next to nothing to the error that int8 leaves in a layer's keys or values.

    int8 errs by about 1% of their spread, and float16 by 0.02% of their size. That matters only if a bias dwarfs the
    spread, as some of Qwen2's do, or if they are outside float16's range.
    """
    matrix = w[f"self_attn.{name}_proj.weight"].detach()
    some_rows = matrix[:: max(1, len(matrix) // 8)].float()
    spread = (some_rows * w["input_layernorm.weight"].detach()).norm(dim=1).mean()
    bias = w.get(f"self_attn.{name}_proj.bias", torch.zeros(1))
    return bool(1e-5 < spread < 1e3 and bias.abs().max() < 8 * spread)


class FusedLlama(Fused):
    shares_passes = True

    def __init__(self, model: Llama, int8: bool = False, head: Array | None = None, causal: bool = True) -> None:
        """For a block drafter, `head` is the target's as it is stored already, and new tokens all see each other."""
        keep_freed_memory()
        self.model = model
        self.cfg = model.cfg
        self.causal = causal
        self.precision = torch.int8 if int8 else model.layers[0]["mlp.up_proj.weight"].dtype
        self.cache_type = torch.float16 if int8 else torch.float32  # or a long one would be as large as the weights
        self.stored = as_int8 if int8 else as_weights
        layers = iter(model.layers)
        head_tensor = model.head
        if int8 and (read := model.read):  # a layer at a time, so that the 16-bit weights never fill the memory
            names = model.cfg.layer_shapes()
            layers = ({name: read(f"model.layers.{i}.{name}") for name in names} for i in range(model.cfg.n_layers))
            head_tensor = read("model.embed_tokens.weight" if model.head is model.embed else "lm_head.weight")
        self.table = as_weights(model.embed)
        self.head_weights = self.stored(head_tensor) if head is None else head
        del head_tensor
        self.layers: list[Held] = []
        self.add_layer(next(layers))  # which may compile, and says so itself
        for w in progress_bar(layers, desc="rounding to int8", total=model.cfg.n_layers, initial=1, delay=PATIENCE):
            self.add_layer(w)
        self.norm = as_floats(model.final_norm)
        self.warm_up()

    def add_layer(self, w: dict[str, Tensor]) -> None:
        self.layers.append(Held(gather_layer(w, self.model.cfg, self.stored)))
        if self.cache_type == torch.float16 and not all(suits_float16(w, name) for name in "kv"):
            self.cache_type = torch.float32

    @property
    def head_row(self) -> Array:
        """A stand-in for one head's row of the cache, which tells a kernel its size and type."""
        return np.empty(self.cfg.head_dim, np.int16 if self.cache_type == torch.float16 else f32)

    def new_cache(self, capacity: int, *, mtp: bool = False) -> Cache:
        """In huge pages, like the weights, as a step after a long prompt reads nearly as much of it."""
        return Cache(empty_weights(self.model.new_cache(capacity).rows.shape, self.cache_type))

    def step(
        self, tokens: list[int], cache: Cache, n_logits: int, taps: tuple[int, ...] = (), top: TopK | None = None
    ) -> Step:
        if len(tokens) <= CHUNK:
            return self.step_many([Pass(tokens, cache, n_logits, taps, top)])[0]
        steps = []
        with progress_bar(
            desc="reading the prompt",
            total=len(tokens),
            unit="token",
            leave=False,
            delay=PATIENCE,
            disable=not sys.stderr.isatty(),
        ) as bar:
            for first in range(0, len(tokens), CHUNK):
                chunk = tokens[first : first + CHUNK]
                later = len(tokens) - first - len(chunk)
                steps.append(self.step(chunk, cache, max(0, n_logits - later), taps, top))
                bar.update(len(chunk))
        rows: Any = [row for step in steps for row in step.logits]
        hidden = np.concatenate([step.hidden for step in steps], axis=1)
        return Step(hidden, rows if top else np.array(rows, f32).reshape(-1, self.cfg.vocab_size))

    def step_many(self, passes: Sequence[Pass]) -> list[Step]:
        """All their tokens are the rows of one matrix. No row's result depends on another's, even in rounding."""
        cfg = self.cfg
        tokens = np.array([token for each in passes for token in each.tokens], np.int64)
        x = np.empty((len(tokens), cfg.dim), f32)
        embed_step(self.table, tokens, x)
        x *= cfg.embedding_multiplier
        tapped = {tap: x.copy() for each in passes for tap in self.checked(each.taps)}
        spans, rope = self.placed(passes)
        for layer, w in enumerate(self.layers):
            wake_workers()
            turns = NO_ROPE if layer in cfg.unrotated else rope
            layer_step(x, w, cfg.norm_eps, turns, spans, layer, self.head_row, self.causal)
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

    def placed(self, passes: Sequence[Pass]) -> tuple[Array, Array]:
        """The `spans` and rotations of these passes. The kernels check no bounds, so a foreign cache is refused."""
        cfg = self.cfg
        spans = []
        first = 0
        for each in passes:
            rows = each.cache.rows
            capacity = rows.shape[-2]
            fits = rows.shape == (cfg.n_layers, 2, 1, cfg.n_kv_heads, capacity, cfg.head_dim) and each.cache.length >= 0
            is_plain = rows.dtype == self.cache_type and rows.is_cpu and rows.is_contiguous()
            require(fits and is_plain, "the fused engine needs a cache from its own new_cache")
            spans.append((rows.data_ptr(), capacity, each.cache.claim(len(each.tokens)), first, len(each.tokens)))
            first += len(each.tokens)
        table = self.model.rope.numpy()
        rope = np.concatenate([table[span[START] : span[START] + span[COUNT]] for span in spans])
        require(len(rope) == first, "the fused engine needs a cache from its own new_cache")
        return np.array(spans, np.int64), rope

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
