"""model.py's forward step again, as one compiled function over the kernels in kernels.py.

The names and the shape alphabet are model.py's, without the batch. Each kind of weight is stacked
over the layers, with the MTP modules' blocks after the trunk's, so a step is one call from Python.
"""

from collections import namedtuple
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy import float32 as f32
from numpy import ndarray as Array
from torch import nn

from config import ModelConfig, UserError, require
from decoding.engine import States, Step, TopK
from model import LATENT_EPS, Cache, DeepSeekFlashMini, MoE
from workshop.engines.fused.base import Fused
from workshop.engines.fused.int8 import as_int8
from workshop.engines.fused.jit import Held, entry_point, kernel, spliced
from workshop.engines.fused.kernels import (
    add,
    as_floats,
    attend,
    blend,
    columns,
    embed,
    gated,
    linear,
    paste,
    rms_norm,
    rotate,
)
from workshop.engines.fused.simd import as_weights
from workshop.engines.fused.threads import THREADS, board, publish, task, wait_for, wake_workers

Shape = namedtuple("Shape", "h c n r v n_layers n_dense k n_groups n_active_groups route_scale eps latent_eps")
Attention = namedtuple("Attention", "norm q_down q_norm q_up kv_down kv_norm kv_up out")
MLP = namedtuple("MLP", "gate up down")
Mixture = namedtuple("Mixture", "norm dense shared experts router bias")
MTP = namedtuple("MTP", "token_norm hidden_norm merge norm")
Weights = namedtuple("Weights", "shape embed head norm rope attention mixture mtp")
APART = 16  # words between counters that different cores write, which keeps them on separate cache lines


@kernel
def write_cache(x: Array, w: Attention, layer: int, shape: Shape, rope: Array, rows: Array) -> None:
    """Write the new tokens' latents and rotary keys into their cache `rows`."""
    new_rows = linear(x, w.kv_down[layer])
    rotate(new_rows, shape.c, 2, 1, rope)
    paste(rows, 0, rms_norm(new_rows, w.kv_norm[layer], shape.latent_eps), 0, shape.c)
    paste(rows, shape.c, new_rows, shape.c, shape.r)


@spliced
def attention(x: Array, w: Attention, layer: int, shape: Shape, rope: Array, rows: Array, start: int) -> Array:
    """MLA by the absorbed path. `rows` is this layer's cache, in which the new tokens begin at `start`."""
    s, h, c, n, r, v = len(x), shape.h, shape.c, shape.n, shape.r, shape.v
    compressed = rms_norm(linear(x, w.q_down[layer]), w.q_norm[layer], shape.latent_eps) if len(w.q_down) else x
    q = linear(compressed, w.q_up[layer])

    queries, absorbed = np.empty((s, h * (c + r)), f32), np.empty((s, c), f32)
    for head in range(h):
        rotate(q, head * (n + r) + n, 2, 1, rope)
        blend(columns(q, head * (n + r), n), n, w.kv_up[layer, head, :n], absorbed)  # U_Kᵀ q_n
        paste(queries, head * (c + r), absorbed, 0, c)
        paste(queries, head * (c + r) + c, q, head * (n + r) + n, r)

    mixed, heads = np.empty((s, h * c), f32), np.empty((s, h * v), f32)
    attend(queries.reshape(s * h, c + r), rows, rows, mixed.reshape(s * h, c), start, h, 1 / np.sqrt(n + r))
    for head in range(h):
        paste(heads, head * v, linear(columns(mixed, head * c, c), w.kv_up[layer, head, n:]), 0, v)  # U_V Σ a c
    return linear(heads, w.out[layer])


@kernel
def best(values: Array) -> int:
    index = 0
    for i in range(len(values)):
        if values[i] > values[index]:
            index = i
    return index


@kernel
def route(logits: Array, bias: Array, shape: Shape) -> None:
    """Turn one token's router logits into each expert's weight, which is 0 for the unchosen."""
    scores, biased = np.empty_like(logits), np.empty_like(logits)
    for e in range(len(logits)):
        scores[e] = f32(1) / (f32(1) + np.exp(-logits[e]))
        biased[e], logits[e] = scores[e] + bias[e], 0

    if shape.n_active_groups < shape.n_groups:
        size, group_scores = len(logits) // shape.n_groups, np.full(shape.n_groups, -np.inf, f32)
        for a in range(len(logits)):  # a group's score is the best sum of two of its members
            for b in range(a // size * size, a):
                group_scores[a // size] = max(group_scores[a // size], biased[a] + biased[b])
        for _ in range(shape.n_active_groups):
            group_scores[best(group_scores)] = -np.inf
        for e in range(len(logits)):
            if group_scores[e // size] > -np.inf:
                biased[e] = -np.inf

    total = 1e-20
    for _ in range(shape.k):
        e = best(biased)
        logits[e], biased[e] = scores[e], -np.inf
        total += scores[e]
    for e in range(len(logits)):
        logits[e] *= shape.route_scale / total


@kernel
def swiglu(x: Array, gate: Array, up: Array, down: Array) -> Array:
    return linear(gated(linear(x, gate), linear(x, up)), down)


@spliced
def mixture(x: Array, w: Mixture, layer: int, shape: Shape) -> Array:
    """Each expert is visited once, with all its tokens, so a verify block reads no weight twice."""
    if layer < shape.n_dense:
        return swiglu(x, w.dense.gate[layer], w.dense.up[layer], w.dense.down[layer])
    layer -= shape.n_dense
    out = swiglu(x, w.shared.gate[layer], w.shared.up[layer], w.shared.down[layer])
    shares = linear(x, w.router[layer])
    for token in range(len(x)):
        route(shares[token], w.bias[layer], shape)

    owners, batch = np.empty(len(x), np.intp), np.empty_like(x)
    for e in range(shares.shape[1]):
        count = 0
        for token in range(len(x)):
            if shares[token, e] != 0:
                owners[count] = token
                for k in range(x.shape[1]):
                    batch[count, k] = x[token, k]
                count += 1
        if count:
            y = swiglu(batch[:count], w.experts.gate[layer, e], w.experts.up[layer, e], w.experts.down[layer, e])
            for i in range(count):
                token, share = owners[i], shares[owners[i], e]
                for k in range(x.shape[1]):
                    out[token, k] += share * y[i, k]
    return out


@kernel
def keep_tapped(tapped: Array, taps: Array, done: int, x: Array) -> None:
    for i in range(len(taps)):
        if taps[i] == done:
            paste(tapped, i * x.shape[1], x, 0, x.shape[1])


@task
def blocks(
    part: int, parts: int, tokens: Array, held: Any, first: int, cache: Array, start: int, taps: Array, tapped: Array,
    written: Array,
) -> None:  # fmt: skip
    """Take one part of the tokens through the layers from `first` on. So a verify block gets a core for each token.

    All that a part needs of earlier parts is their cache rows. `written` counts the layers for which each
    part has written them.
    """
    a, b, w = len(tokens) * part // parts, len(tokens) * (part + 1) // parts, held[0]
    x, start = tokens[a:b], start + a
    keep_tapped(tapped[a:b], taps, 0, x)
    for done in range(len(cache)):
        layer, rows, rope = first + done, cache[done, 0], w.rope[start:]
        normed = rms_norm(x, w.attention.norm[layer], w.shape.eps)
        write_cache(normed, w.attention, layer, w.shape, rope, rows[start:])
        if part:
            wait_for(written, (part - 1) * APART, done + 1, -1)
        publish(written, part * APART, done + 1)
        add(x, attention(normed, w.attention, layer, w.shape, rope, rows, start))
        add(x, mixture(rms_norm(x, w.mixture.norm[layer], w.shape.eps), w.mixture, layer, w.shape))
        keep_tapped(tapped[a:b], taps, done + 1, x)


@entry_point
def forward(
    held: Any, tokens: Array, hidden: Array, depth: int, cache: Array, start: int, taps: Array, tapped: Array,
    out: Array,
) -> None:  # fmt: skip
    """The trunk if `depth` is -1, or else that MTP module, reading `hidden`. The final states go to `out`.

    If an MTP module's `out` has room for the last tokens only, the others get their cache rows and no more.
    """
    w = held[0]
    shape, x = w.shape, embed(w.embed, tokens)
    s, d = x.shape
    first, norm, skipped = 0, w.norm, s - len(out)
    if depth >= 0:
        both = np.empty((s, 2 * d), f32)
        paste(both, 0, rms_norm(x, w.mtp.token_norm[depth], shape.eps), 0, d)
        paste(both, d, rms_norm(hidden, w.mtp.hidden_norm[depth], shape.eps), 0, d)
        x, first, norm = linear(both, w.mtp.merge[depth]), shape.n_layers + depth, w.mtp.norm[depth]
        if skipped:
            normed = rms_norm(x[:skipped], w.attention.norm[first], shape.eps)
            write_cache(normed, w.attention, first, shape, w.rope[start:], cache[0, 0, start:])
            x = x[skipped:]

    parts = max(1, min(len(x), board()[THREADS]))
    blocks(parts, (x, held, first, cache, start + skipped, taps, tapped, np.zeros(parts * APART, np.int64)))
    paste(out, 0, rms_norm(x, norm, shape.eps), 0, d)


def gather_weights(model: DeepSeekFlashMini, int8: bool = False) -> Weights:
    """A copy of the weights, with the matrices in 16 bits if that loses nothing.

    `int8` spares the routers, whose close scores would flip, and what is not read by `matmul`.
    """
    cfg, mtp = model.cfg, list(model.mtp)
    layers = [*model.blocks, *(module.get_submodule("block") for module in mtp)]
    mixtures = [block.mlp for block in layers if isinstance(block.mlp, MoE)]
    exact = all(torch.equal(w, w.bfloat16().to(w.dtype)) for w in model.parameters() if w.ndim > 1)
    dtype = torch.bfloat16 if exact else torch.float32

    def matrices(modules: Sequence[nn.Module], name: str, ndim: int = 2) -> Array:
        found = [attrgetter(name)(module).detach().to(dtype) for module in modules]
        stored = as_int8 if int8 and name not in ("embed.weight", "attn.kv_up.weight", "router.weight") else as_weights
        return stored(torch.stack(found) if found else torch.empty([0] + [1] * ndim, dtype=dtype))

    def vectors(modules: Sequence[nn.Module], name: str) -> Array:
        return as_floats(
            torch.stack([attrgetter(name)(module) for module in modules]) if modules else torch.empty(0, 0)
        )

    def mlps(modules: Sequence[nn.Module], name: str, ndim: int = 2) -> MLP:
        return MLP(*(matrices(modules, f"{name}.{part}", ndim) for part in MLP._fields))

    ranked = layers if cfg.q_rank else []
    # A graft has no trunk. Its embedding is its target's, and too large to copy.
    table = matrices([model], "embed.weight")[0] if model.blocks else as_weights(model.embed.weight)
    return Weights(
        Shape(cfg.n_heads, cfg.kv_rank, cfg.nope_dim, cfg.rope_dim, cfg.v_dim, len(model.blocks), cfg.n_dense_layers,
              cfg.n_active, cfg.n_groups, cfg.n_active_groups, float(cfg.route_scale), float(cfg.norm_eps),
              float(LATENT_EPS)),
        table,
        table if model.head.weight is model.embed.weight and not int8 else matrices([model], "head.weight")[0],
        vectors([model], "norm.weight")[0],
        as_floats(model.rope),
        Attention(
            vectors(layers, "attn_norm.weight"),
            matrices(ranked, "attn.q_down.weight"),
            vectors(ranked, "attn.q_norm.weight"),
            matrices(layers, "attn.q_up.weight"),
            matrices(layers, "attn.kv_down.weight"),
            vectors(layers, "attn.kv_norm.weight"),
            matrices(layers, "attn.kv_up.weight").reshape(len(layers), cfg.n_heads, -1, cfg.kv_rank),
            matrices(layers, "attn.out.weight"),
        ),
        Mixture(
            vectors(layers, "mlp_norm.weight"),
            mlps(layers[: cfg.n_dense_layers], "mlp"),
            mlps(mixtures, "shared"),
            mlps(mixtures, "experts", ndim=3),
            matrices(mixtures, "router.weight"),
            vectors(mixtures, "router.bias"),
        ),
        MTP(vectors(mtp, "token_norm.weight"), vectors(mtp, "hidden_norm.weight"), matrices(mtp, "merge.weight"),
            vectors(mtp, "norm.weight")),
    )  # fmt: skip


NO_STATES, NO_TAPS = np.empty((0, 0), f32), np.empty(0, np.int64)


class ArrayCache(Cache):
    """Keeps its rows at hand as a NumPy array too, since a call into torch would be felt beside so short a step."""

    def __init__(self, rows: torch.Tensor) -> None:
        super().__init__(rows)
        self.array = rows.numpy()


class FusedDeepSeek(Fused):
    """The kernels check no bounds, so whatever could lead them astray is refused here."""

    cfg: ModelConfig

    def __init__(self, model: DeepSeekFlashMini, int8: bool = False) -> None:
        self.model = model
        self.cfg = model.cfg
        self.precision = torch.int8 if int8 else torch.float32
        self.weights = gather_weights(model, int8)
        self.held = Held(self.weights)
        self.head_weights = self.weights.head
        self.warm_up()

    def new_cache(self, capacity: int, *, mtp: bool = False) -> Cache:
        cfg = self.cfg
        require(capacity <= cfg.max_seq_len, f"{capacity} tokens do not fit a context of {cfg.max_seq_len}")
        shape = (1 if mtp else cfg.n_layers, 1, capacity, cfg.kv_rank + cfg.rope_dim)
        return ArrayCache(torch.empty(shape, dtype=torch.float32))

    def step(
        self, tokens: list[int], cache: Cache, n_logits: int, taps: tuple[int, ...] = (), top: TopK | None = None
    ) -> Step:
        count, wanted, tapped = len(tokens), NO_TAPS, NO_STATES
        if taps:
            wanted, tapped = np.array(self.checked(taps), np.int64), np.empty((count, len(taps) * self.cfg.dim), f32)
        states = self.run(tokens, NO_STATES, -1, cache, wanted, tapped, count)
        logits = self.logits(states if n_logits >= count else states[count - n_logits :], top)
        return Step(tapped.reshape(1, count, len(taps), -1) if taps else states[None], logits)

    def mtp_step(
        self, hidden: Sequence[States], tokens: list[int], cache: Cache, depth: int, top: TopK | None = None
    ) -> Step:
        inputs, last = np.array(hidden, f32), self.cfg.n_mtp - 1
        if not 0 <= depth <= last or inputs.shape != (len(tokens), self.cfg.dim):
            raise UserError("an MTP step needs an existing module, and one state for each token")
        states = self.run(tokens, inputs, depth, cache, NO_TAPS, NO_STATES, 1 if depth == last else len(tokens))
        return Step(states[None], self.logits(states[-1:], top))

    def run(
        self, tokens: list[int], hidden: Array, depth: int, cache: Cache, taps: Array, tapped: Array, n_states: int
    ) -> Array:
        rows = cache.array if isinstance(cache, ArrayCache) else cache.rows.numpy()
        if len(rows) != (1 if depth >= 0 else self.cfg.n_layers):
            raise UserError("the fused engine needs a cache from its own new_cache")
        ids, states = np.array(tokens, np.int64), np.empty((n_states, self.cfg.dim), f32)
        wake_workers()
        forward(self.held, ids, hidden, depth, rows, cache.claim(len(tokens)), taps, tapped, states)
        return states
