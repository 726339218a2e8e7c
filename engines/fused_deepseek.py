"""model.py's forward step again, as one compiled function over the kernels in kernels.py.

The names and the shape alphabet are model.py's, without the batch. Each kind of weight is stacked
over the layers, with the MTP modules' blocks after the trunk's, so a step is one call from Python.
"""

from collections import namedtuple
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numba import prange
from numba.typed import List
from numpy import float32 as f32
from numpy import ndarray as Array
from torch import Tensor

from config import require
from engines.fused import Fused
from engines.fused_mtp import FusedMTPDrafter
from engines.jit import borrowed, bump, entry_point, kernel, threaded, warming_up
from engines.kernels import (
    add,
    as_floats,
    as_int8,
    as_weights,
    attend,
    blend,
    columns,
    embed,
    gated,
    linear,
    paste,
    rms_norm,
    rotate,
    wide_linear,
)
from model import LATENT_EPS, Cache, DeepSeekFlashMini, MoE

Shape = namedtuple("Shape", "h c n r v n_layers n_dense k n_groups n_active_groups route_scale eps")
Attention = namedtuple("Attention", "norm q_down q_norm q_up kv_down kv_norm kv_up out")
MLP = namedtuple("MLP", "gate up down")
Mixture = namedtuple("Mixture", "norm dense shared experts router bias")
MTP = namedtuple("MTP", "token_norm hidden_norm merge norm")
Weights = namedtuple("Weights", "shape embed head norm rope attention mixture mtp")


@kernel
def remember(x: Array, w: Attention, layer: int, shape: Shape, rope: Array, rows: Array) -> None:
    """Write the new tokens' latents and rotary keys into their cache `rows`."""
    new_rows = linear(x, w.kv_down[layer])
    rotate(new_rows, shape.c, 2, 1, rope)
    paste(rows, 0, rms_norm(new_rows, w.kv_norm[layer], LATENT_EPS), 0, shape.c)
    paste(rows, shape.c, new_rows, shape.c, shape.r)


@kernel
def attention(x: Array, w: Attention, layer: int, shape: Shape, rope: Array, rows: Array, start: int) -> Array:
    """MLA by the absorbed path. `rows` is this layer's cache, in which the new tokens begin at `start`."""
    s, h, c, n, r, v = len(x), shape.h, shape.c, shape.n, shape.r, shape.v
    compressed = rms_norm(linear(x, w.q_down[layer]), w.q_norm[layer], LATENT_EPS) if len(w.q_down) else x
    q = linear(compressed, w.q_up[layer])

    queries, absorbed = np.empty((s, h * (c + r)), f32), np.empty((s, c), f32)
    for head in range(h):
        rotate(q, head * (n + r) + n, 2, 1, rope)
        blend(columns(q, head * (n + r), n), w.kv_up[layer, head, :n], absorbed)  # U_Kᵀ q_n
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
        size, merit = len(logits) // shape.n_groups, np.full(shape.n_groups, -np.inf, f32)
        for a in range(len(logits)):  # a group's merit is the best sum of two of its members
            for b in range(a // size * size, a):
                merit[a // size] = max(merit[a // size], biased[a] + biased[b])
        for _ in range(shape.n_active_groups):
            merit[best(merit)] = -np.inf
        for e in range(len(logits)):
            if merit[e // size] > -np.inf:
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


@kernel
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


@entry_point
def hold(w: Weights) -> Any:
    """The weights in a list of one, which Numba need not unpack at each call and can pass to a threaded loop."""
    return List([borrowed(w)])


@kernel
def keep_tapped(tapped: Array, taps: Array, done: int, x: Array) -> None:
    for i in range(len(taps)):
        if taps[i] == done:
            paste(tapped, i * x.shape[1], x, 0, x.shape[1])


@kernel
def blocks(
    x: Array, held: Any, first: int, cache: Array, start: int, taps: Array, tapped: Array, written: Array, part: int
) -> None:
    """Take the tokens x through the layers from `first` on. They are part `part` of the step's tokens.

    All that they need of earlier parts is those parts' cache rows. `written` counts the layers for which
    each part has written them.
    """
    w = held[0]
    keep_tapped(tapped, taps, 0, x)
    for done in range(len(cache)):
        layer, rows, rope = first + done, cache[done, 0], w.rope[start:]
        normed = rms_norm(x, w.attention.norm[layer], w.shape.eps)
        remember(normed, w.attention, layer, w.shape, rope, rows[start:])
        while part and bump(written, part - 1, 0) <= done:
            pass
        bump(written, part, 1)
        add(x, attention(normed, w.attention, layer, w.shape, rope, rows, start))
        add(x, mixture(rms_norm(x, w.mixture.norm[layer], w.shape.eps), w.mixture, layer, w.shape))
        keep_tapped(tapped, taps, done + 1, x)


@threaded
def blocks_on_all_cores(
    x: Array, held: Any, first: int, cache: Array, start: int, taps: Array, tapped: Array, written: Array
) -> None:
    """A single token cannot use the other cores this way. A verify block gets them almost for free."""
    cores = len(written) - 1
    for _ in prange(cores):
        part = bump(written, cores, 1)  # handed out in order, so none waits for a part that has not begun
        a, b = len(x) * part // cores, len(x) * (part + 1) // cores
        blocks(
            borrowed(x)[a:b], held, first, borrowed(cache), start + a, borrowed(taps), borrowed(tapped)[a:b],
            borrowed(written), part,
        )  # fmt: skip


@entry_point
def forward(
    held: Any, tokens: Array, hidden: Array, depth: int, cache: Array, start: int, n_logits: int, cores: int,
    taps: Array, last_only: bool,
) -> Any:  # fmt: skip
    """The trunk if `depth` is -1, or else that MTP module, reading `hidden`. Arrays keep a batch of one.

    With `last_only`, an MTP module writes every token's cache row but goes on with the last token alone.
    """
    w = held[0]
    shape, x = w.shape, embed(w.embed, tokens[0])
    s, d = x.shape
    first, norm = 0, w.norm
    if depth >= 0:
        both = np.empty((s, 2 * d), f32)
        paste(both, 0, rms_norm(x, w.mtp.token_norm[depth], shape.eps), 0, d)
        paste(both, d, rms_norm(hidden[0], w.mtp.hidden_norm[depth], shape.eps), 0, d)
        x, first, norm = linear(both, w.mtp.merge[depth]), shape.n_layers + depth, w.mtp.norm[depth]
        if last_only and s > 1:
            normed = rms_norm(x[: s - 1], w.attention.norm[first], shape.eps)
            remember(normed, w.attention, first, shape, w.rope[start:], cache[0, 0, start:])
            x, start, s = x[s - 1 :], start + s - 1, 1

    tapped, written = np.empty((s, len(taps) * d), f32), np.zeros(min(s, cores) + 1, np.int64)
    if min(s, cores) > 1:
        blocks_on_all_cores(x, held, first, cache, start, taps, tapped, written)
    else:
        blocks(x, held, first, cache, start, taps, tapped, written, 0)
    x = rms_norm(x, norm, shape.eps)
    states, logits = tapped if len(taps) else x, wide_linear(x[s - n_logits :], w.head)
    return states.reshape(1, s, states.shape[1]), logits.reshape(1, n_logits, len(w.head))


def gather_weights(model: DeepSeekFlashMini, int8: bool = False) -> Weights:
    """A copy of the weights, with the matrices in 16 bits if that loses nothing.

    `int8` spares the routers, whose close scores would flip, and what is not read by `matmul`.
    """
    cfg, mtp = model.cfg, list(model.mtp)
    layers: list[Any] = [*model.blocks, *(module.block for module in mtp)]
    mixtures = [block.mlp for block in layers if isinstance(block.mlp, MoE)]
    exact = all(torch.equal(w, w.bfloat16().to(w.dtype)) for w in model.parameters() if w.ndim > 1)
    dtype = torch.bfloat16 if exact else torch.float32

    def matrices(modules: list[Any], name: str, ndim: int = 2) -> Array:
        found = [attrgetter(name)(module).detach().to(dtype) for module in modules]
        stored = as_int8 if int8 and name not in ("embed.weight", "attn.kv_up.weight", "router.weight") else as_weights
        return stored(torch.stack(found) if found else torch.empty([0] * (ndim + 1), dtype=dtype))

    def vectors(modules: list[Any], name: str) -> Array:
        return as_floats(
            torch.stack([attrgetter(name)(module) for module in modules]) if modules else torch.empty(0, 0)
        )

    def mlps(modules: list[Any], name: str, ndim: int = 2) -> MLP:
        return MLP(*(matrices(modules, f"{name}.{part}", ndim) for part in MLP._fields))

    ranked = layers if cfg.q_rank else []
    table = matrices([model], "embed.weight")[0]
    return Weights(
        Shape(cfg.n_heads, cfg.kv_rank, cfg.nope_dim, cfg.rope_dim, cfg.v_dim, cfg.n_layers, cfg.n_dense_layers,
              cfg.n_active, cfg.n_groups, cfg.n_active_groups, float(cfg.route_scale), float(cfg.norm_eps)),
        table,
        table if cfg.tie_embeddings and not int8 else matrices([model], "head.weight")[0],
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


class FusedDeepSeek(Fused):
    def __init__(self, model: DeepSeekFlashMini, int8: bool = False) -> None:
        self.cfg, self.weights = model.cfg, gather_weights(model, int8)
        self.head, self.no_hidden, self.no_taps = self.weights.head, np.empty((1, 0, 0), f32), np.empty(0, np.int64)
        self.quicker = self.quicker | ({"MTPDrafter": FusedMTPDrafter} if self.cfg.n_mtp == 1 else {})
        with warming_up():
            self.held = hold(self.weights)
        self.warm_up()

    def new_cache(self, capacity: int, *, mtp: bool = False) -> Cache:
        cfg = self.cfg
        require(capacity <= cfg.max_seq_len, f"{capacity} tokens do not fit a context of {cfg.max_seq_len}")
        return Cache(torch.empty(1 if mtp else cfg.n_layers, 1, capacity, cfg.kv_rank + cfg.rope_dim))

    def direct_step(
        self, tokens: list[int], cache: Cache, n_logits: int, taps: tuple[int, ...] = ()
    ) -> tuple[Tensor, Array]:
        """As `decoding.interfaces.step`, with no detour through tensors."""
        states, logits = self.run(np.array([tokens], np.int64), self.no_hidden, -1, cache, n_logits, taps)
        return torch.from_numpy(states), logits[0]

    def forward_trunk(
        self, tokens: Tensor, cache: Cache, n_logits: int | None = None, taps: tuple[int, ...] = ()
    ) -> tuple[Tensor, Tensor]:
        states, logits = self.run(np.ascontiguousarray(tokens.numpy()), self.no_hidden, -1, cache, n_logits, taps)
        return torch.from_numpy(states), torch.from_numpy(logits)

    def mtp_forward(
        self, hidden: Tensor, next_tokens: Tensor, cache: Cache, depth: int = 0, n_logits: int | None = None
    ) -> tuple[Tensor, Tensor]:
        require(depth >= 0, "mtp_forward needs an existing module")
        states, logits = self.run(np.ascontiguousarray(next_tokens.numpy()), as_floats(hidden), depth, cache, n_logits)
        return torch.from_numpy(states), torch.from_numpy(logits)

    def run(
        self, ids: Array, hidden: Array, depth: int, cache: Cache, n_logits: int | None, taps: tuple[int, ...] = (),
        last_only: bool = False,
    ) -> tuple[Array, Array]:  # fmt: skip
        cfg, rows, (batch, count) = self.cfg, cache.rows.numpy(), ids.shape
        # The kernels check no bounds, so whatever could lead them astray is refused here.
        fits = batch == 1 and len(rows) == (1 if depth >= 0 else cfg.n_layers)
        require(fits, "the fused engine takes one sequence, on a cache from its own new_cache")
        fits = depth < 0 or depth < cfg.n_mtp and hidden.shape == (1, count, cfg.dim)
        require(fits, "mtp_forward needs an existing module, and one state for each token")
        n_logits = count if n_logits is None else min(n_logits, count)
        wanted = np.array(self.checked(taps), np.int64) if taps else self.no_taps
        states, logits = forward(
            self.held,
            ids,
            hidden,
            depth,
            rows,
            cache.claim(count),
            n_logits,
            torch.get_num_threads(),
            wanted,
            last_only,
        )
        return states.reshape(1, count, len(taps), cfg.dim) if taps else states, logits
