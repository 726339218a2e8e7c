"""A DeepSeek-V3-style language model, whole, in one file.

It is an ordinary pre-norm transformer with three changes, in the order they appear below:

  MLA   attention whose cache holds one small latent per token, not keys and values per head
  MoE   an MLP made of many experts, of which each token uses a few
  MTP   a small extra layer that predicts one token further ahead than the main model, called the trunk

MLA is from DeepSeek-V2 (arXiv:2405.04434). The router and MTP are those of DeepSeek-V3 (arXiv:2412.19437).

Shapes use one alphabet:

  b  batch         s  new tokens       t  all tokens, cached and new     d  model width
  h  heads         c  the KV latent    n  key part without position      r  rotary key part
  v  value         e  experts          k  experts used by one token      f  MLP hidden size

A token's position is the number of tokens before it, here and everywhere else. Try:

    python generate.py --attn naive
    python generate.py --attn absorb
"""

import torch
import torch.nn.functional as F
from torch import Tensor, einsum, nn

from config import ModelConfig, UserError, require
from support.devices import safe_keys

LATENT_EPS = 1e-6  # V3 fixes the epsilon of the two norms inside MLA


class RMSNorm(nn.Module):
    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        """x / sqrt(mean(x²) + eps) * weight"""
        return F.rms_norm(x.to(self.weight.dtype), self.weight.shape, self.weight, self.eps)


class Linear(nn.Linear):
    """No bias, and small first weights, so that each layer starts as a small change."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def reset_parameters(self) -> None:
        draw_weights(self.weight)


def draw_weights(weight: Tensor) -> Tensor:
    bound = weight.shape[-1] ** -0.5
    return nn.init.uniform_(weight, -bound, bound)


# ---- Positions and the cache -------------------------------------------------------------------


def rope_table(length: int, frequencies: Tensor) -> Tensor:
    """[length, r/2, 2]: the cosine and sine of the angle by which each position rotates each pair."""
    angles = torch.outer(torch.arange(length, device=frequencies.device), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=-1)


def rope_frequencies(dim: int, theta: float) -> Tensor:
    return 1.0 / theta ** (torch.arange(0, dim, 2, device="cpu") / dim)


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """RoPE: rotate adjacent pairs of x [..., s, r], so that q·k depends only on their distance."""
    cos, sin = rope.unbind(-1)
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    pairs = torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1)
    return pairs.flatten(-2).to(x.dtype)


class Cache:
    """What attention remembers: one row for each layer and token. The caller owns it.

    Rows from `length` on are never read, so to take tokens back, just lower `length`.
    """

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows  # [layers, b, capacity, row size]
        self.length = 0

    def claim(self, count: int) -> int:
        """Make room for `count` more tokens, and return the position of the first."""
        start = self.length
        capacity = self.rows.shape[-2]
        if start + count > capacity:
            raise UserError(f"{start + count} tokens do not fit a cache of {capacity}")
        self.length += count
        return start

    def place(self, x: Tensor, rope: Tensor) -> tuple[Tensor, Tensor | None, list[Tensor | None]]:
        """Put new tokens x [b, s, d] after the cached ones: their rotations, their mask and each layer's rows."""
        count = x.shape[1]
        start = self.claim(count)
        require(self.length <= len(rope), f"{self.length} tokens do not fit a context of {len(rope)}")
        rows_in_use = self.rows[..., : self.length, :]
        return rope[start : self.length], causal_mask(start, count, x), [*rows_in_use]


def causal_mask(start: int, count: int, like: Tensor) -> Tensor | None:
    """[s, t]: new token i stands at position start + i, and sees no further than itself.

    Attention is faster with no mask, and two cases need none. One new token sees everything, and a
    sequence that begins at 0 can use attention's own `is_causal`.
    """
    if start == 0 or count == 1:
        return None
    blocked = like.new_full((count, start + count), -torch.inf)
    return blocked.triu(start + 1)


def attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float | None = None) -> Tensor:
    """softmax(scale q·k + mask) v, for each head. With no mask it is causal."""
    is_causal = queries.shape[2] > 1 and mask is None
    keys = safe_keys(queries, keys, mask)  # the same numbers; this only avoids a bug on CUDA
    return F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=is_causal, scale=scale)


# ---- Multi-head latent attention ---------------------------------------------------------------


class MLA(nn.Module):
    """Attention in which every head's key and value are linear functions of one shared latent.

        key = (U_K c, k_r)        value = U_V c

    So only c and k_r need caching. The rotary part k_r is kept apart ("decoupled") because a
    rotation that depends on the position, placed between U_K and c, would rule out `absorbed`.
    """

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.h = cfg.n_heads
        self.c = cfg.kv_rank
        self.n = cfg.nope_dim
        self.r = cfg.rope_dim
        self.v = cfg.v_dim
        self.scale = (self.n + self.r) ** -0.5
        self.absorb = False
        # Compressing the query saves parameters. It has no bearing on the cache.
        self.q_down = Linear(cfg.dim, cfg.q_rank) if cfg.q_rank else nn.Identity()
        self.q_norm = RMSNorm(cfg.q_rank, LATENT_EPS) if cfg.q_rank else nn.Identity()
        self.q_up = Linear(cfg.q_rank or cfg.dim, self.h * (self.n + self.r))
        self.kv_down = Linear(cfg.dim, self.c + self.r)
        self.kv_norm = RMSNorm(self.c, LATENT_EPS)
        self.kv_up = Linear(self.c, self.h * (self.n + self.v))  # for each head, U_K then U_V
        self.out = Linear(self.h * self.v, cfg.dim)

    def forward(self, x: Tensor, rope: Tensor, mask: Tensor | None, rows: Tensor | None) -> Tensor:
        """`rows` [b, t, c + r] is this layer's cache. Its last s rows are written here."""
        q = self.q_up(self.q_norm(self.q_down(x)))
        q = q.unflatten(-1, (self.h, -1)).transpose(1, 2)  # [b, h, s, n + r]
        q_n, q_r = q.split([self.n, self.r], dim=-1)
        q_r = rotate(q_r, rope)

        new_rows = self.cache_rows(x, rope).to(q.dtype)
        if rows is None:
            rows = new_rows
        else:
            rows[:, -x.shape[1] :] = new_rows

        path = self.absorbed if self.absorb else self.naive
        heads = path(q_n, q_r, rows, mask)  # [b, h, s, v]
        return self.out(heads.transpose(1, 2).flatten(2))

    def cache_rows(self, x: Tensor, rope: Tensor) -> Tensor:
        """[b, s, c + r]: all that later tokens will ever see of these."""
        c, k_r = self.kv_down(x).split([self.c, self.r], dim=-1)
        return torch.cat([self.kv_norm(c), rotate(k_r, rope)], dim=-1)

    def naive(self, q_n: Tensor, q_r: Tensor, rows: Tensor, mask: Tensor | None) -> Tensor:
        """Expand all t latents into keys and values, then attend as usual. Best when s is near t."""
        c, k_r = rows.split([self.c, self.r], dim=-1)
        expanded = self.kv_up(c).unflatten(-1, (self.h, -1)).transpose(1, 2)  # [b, h, t, n + v]
        k_n, values = expanded.split([self.n, self.v], dim=-1)
        keys = torch.cat([k_n, k_r[:, None].expand(-1, self.h, -1, -1)], dim=-1)
        queries = torch.cat([q_n, q_r], dim=-1)
        return self.attend(queries, keys, values, mask)

    def absorbed(self, q_n: Tensor, q_r: Tensor, rows: Tensor, mask: Tensor | None) -> Tensor:
        """The same result by associativity, so that no latent is expanded. Best when s is small.

            q·(U_K c) = (U_Kᵀ q)·c            Σ a (U_V c) = U_V (Σ a c)

        Here a is an attention weight. U_K and U_V now touch the s new tokens only, and every head
        attends directly to the cached latents.
        """
        u_k, u_v = self.kv_up.weight.unflatten(0, (self.h, -1)).split([self.n, self.v], dim=1)
        queries = torch.cat([einsum("bhsn,hnc->bhsc", q_n, u_k), q_r], dim=-1)
        shared = rows[:, None].expand(-1, self.h, -1, -1)  # as keys and as values; a view, no copy
        mixed = self.attend(queries, shared, shared, mask)[..., : self.c]  # Σ a c, less the k_r that came along
        return einsum("bhsc,hvc->bhsv", mixed, u_v)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        return attention(queries, keys, values, mask, self.scale)


# ---- Mixture of experts ------------------------------------------------------------------------


def swiglu(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """The feed-forward layer. Given stacks of matrices [e, ...], it gives every expert's output [e, s, d]."""
    return (F.silu(x @ gate.mT) * (x @ up.mT)) @ down.mT


class MLP(nn.Module):
    """The weights of a SwiGLU layer or, given a number of experts, of a stack of them."""

    def __init__(self, dim: int, hidden: int, *experts: int) -> None:
        super().__init__()
        self.gate = nn.Parameter(draw_weights(torch.empty(*experts, hidden, dim)))
        self.up = nn.Parameter(draw_weights(torch.empty(*experts, hidden, dim)))
        self.down = nn.Parameter(draw_weights(torch.empty(*experts, dim, hidden)))

    def forward(self, x: Tensor) -> Tensor:
        return swiglu(x, self.gate, self.up, self.down)


class Router(nn.Module):
    """Chooses k experts for each token, and keeps the experts about equally busy.

    Left alone, a few experts win early, learn fastest and starve the rest. A strong auxiliary
    balance loss would prevent that, but it hurts the predictions. V3 keeps only a faint one, and adds a
    bias to each expert's score that counts when experts are chosen but not when they are weighted.
    The trainer nudges the bias after every step.
    """

    bias: Tensor

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.cfg = cfg
        self.weight = nn.Parameter(draw_weights(torch.empty(cfg.n_experts, cfg.dim)))
        self.register_buffer("bias", torch.zeros(cfg.n_experts))
        # Left by each forward pass in training, for the trainer.
        self.load = torch.zeros(cfg.n_experts, device="cpu")
        self.imbalance = torch.zeros((), device="cpu")

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The chosen experts and their weights, both [b, s, k]."""
        cfg = self.cfg
        with torch.autocast(x.device.type, enabled=False):  # close scores must not round to a tie
            scores = F.linear(x.float(), self.weight.float()).sigmoid()
        biased = scores + self.bias
        if cfg.n_active_groups < cfg.n_groups:  # in V3 a group is a machine, so this limits traffic
            groups = biased.unflatten(-1, (cfg.n_groups, -1))
            group_scores = groups.topk(2).values.sum(-1)
            dropped = group_scores.topk(cfg.n_groups - cfg.n_active_groups, largest=False).indices
            is_dropped = F.one_hot(dropped, cfg.n_groups).any(-2)
            biased = groups.masked_fill(is_dropped[..., None], -torch.inf).flatten(-2)
        chosen = biased.topk(cfg.n_active).indices
        weights = scores.gather(-1, chosen)
        if self.training:
            self.record(scores, chosen)
        total = weights.sum(-1, keepdim=True) + 1e-20
        return chosen, weights * (cfg.route_scale / total)

    def record(self, scores: Tensor, chosen: Tensor) -> None:
        picks = torch.zeros_like(scores).scatter(-1, chosen, 1.0)
        self.load = picks.sum((0, 1))
        # V3's sequence-wise balance loss, which is lowest when each sequence uses the experts evenly.
        used = picks.mean(1) * self.cfg.n_experts / self.cfg.n_active
        wanted = (scores / scores.sum(-1, keepdim=True)).mean(1)
        self.imbalance = (used * wanted).sum(-1).mean()

    def rebalance(self, load: Tensor, rate: float) -> None:
        """Lower the bias of experts that got more than their share of `load`; raise the others'."""
        self.bias += rate * torch.sign(load.mean() - load)

    def _apply(self, fn, recurse=True):  # type: ignore[no-untyped-def]
        """Keep the bias in float32 through `.to(dtype)`: 16 bits would swallow its small steps."""
        bias = self.bias
        super()._apply(fn, recurse)
        self.bias = bias.to(self.bias.device)
        return self


class MoE(nn.Module):
    FEW_TOKENS = 16  # up to this many, running every expert is quicker than sorting the tokens

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.router = Router(cfg)
        self.experts = MLP(cfg.dim, cfg.expert_dim, cfg.n_experts)
        # What every token needs goes here, which leaves the routed experts free to differ.
        self.shared = MLP(cfg.dim, cfg.expert_dim * cfg.n_shared)

    def forward(self, x: Tensor) -> Tensor:
        chosen, weights = self.router(x)
        tokens = x.flatten(0, 1)  # from here on, s counts the tokens of the whole batch
        mix = self.mix_all if len(tokens) <= self.FEW_TOKENS else self.mix_chosen
        shared = self.shared(x)
        routed = mix(tokens, chosen.flatten(0, 1), weights.flatten(0, 1).to(x.dtype))
        return shared + routed.view_as(x)

    def mix_all(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Run every expert on every token, and give the unchosen ones a weight of 0."""
        outputs = self.experts(x)  # [e, s, d]
        dense_weights = weights.new_zeros(len(x), len(outputs)).scatter(1, chosen, weights)  # [s, e]
        return (dense_weights.T[..., None] * outputs).sum(0)

    def mix_chosen(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Sort the tokens by expert, and give each expert only its own."""
        experts = self.experts
        order = chosen.flatten().argsort(stable=True)  # of all s k pairs of a token and an expert
        owners = order // chosen.shape[1]  # each pair's token
        counts = chosen.flatten().bincount(minlength=len(experts.gate)).tolist()
        batches = x.index_select(0, owners).split(counts)
        jobs = zip(batches, experts.gate, experts.up, experts.down, strict=True)
        outputs = torch.cat([swiglu(batch, gate, up, down) for batch, gate, up, down in jobs])
        weighted = outputs * weights.flatten()[order, None]
        return torch.zeros_like(x).index_add_(0, owners, weighted)


# ---- The layer, the MTP module and the model ---------------------------------------------------


class Block(nn.Module):
    def __init__(self, cfg: ModelConfig, dense: bool) -> None:
        super().__init__()
        self.attn_norm = RMSNorm(cfg.dim, cfg.norm_eps)
        self.attn = MLA(cfg)
        self.mlp_norm = RMSNorm(cfg.dim, cfg.norm_eps)
        self.mlp = MLP(cfg.dim, cfg.dense_dim) if dense else MoE(cfg)

    def forward(self, x: Tensor, rope: Tensor, mask: Tensor | None, rows: Tensor | None) -> Tensor:
        x = x + self.attn(self.attn_norm(x), rope, mask, rows)
        return x + self.mlp(self.mlp_norm(x))


class MTP(nn.Module):
    """From the state that predicted a token, and that token, predict the one after it.

    The trunk's state already holds the context, so one layer can stand in for the whole trunk.
    """

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.token_norm = RMSNorm(cfg.dim, cfg.norm_eps)
        self.hidden_norm = RMSNorm(cfg.dim, cfg.norm_eps)
        self.merge = Linear(2 * cfg.dim, cfg.dim)
        self.block = Block(cfg, dense=False)
        self.norm = RMSNorm(cfg.dim, cfg.norm_eps)

    def forward(
        self, hidden: Tensor, embedded: Tensor, rope: Tensor, mask: Tensor | None, rows: Tensor | None
    ) -> Tensor:
        pair = torch.cat([self.token_norm(embedded), self.hidden_norm(hidden)], dim=-1)
        x = self.merge(pair).to(hidden.dtype)
        return self.norm(self.block(x, rope, mask, rows))


def last_states(hidden: Tensor, count: int | None) -> Tensor:
    """The last `count` of the states [b, s, d], or as many as there are. None means all."""
    if count is None:
        return hidden
    return hidden[:, max(0, hidden.shape[1] - count) :]


class DeepSeekFlashMini(nn.Module):
    rope: Tensor
    attn_impl: str | None = None  # until `set_attn_impl` is called, training is naive and decoding is absorbed

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.cfg = cfg
        self.embed = Linear(cfg.dim, cfg.vocab_size)  # a token's embedding is its row
        self.head = self.embed if cfg.tie_embeddings else Linear(cfg.dim, cfg.vocab_size)
        self.blocks = nn.ModuleList(Block(cfg, dense=i < cfg.n_dense_layers) for i in range(cfg.n_layers))
        self.norm = RMSNorm(cfg.dim, cfg.norm_eps)
        self.mtp = nn.ModuleList(MTP(cfg) for _ in range(cfg.n_mtp))
        rope = rope_table(cfg.max_seq_len, rope_frequencies(cfg.rope_dim, cfg.rope_theta))
        self.register_buffer("rope", rope, persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """The next-token logits [b, s, vocabulary] for tokens [b, s]. Training and decoding call `forward_trunk`."""
        return self.forward_trunk(tokens)[1]

    def forward_trunk(
        self, tokens: Tensor, cache: Cache | None = None, n_logits: int | None = None, taps: tuple[int, ...] = ()
    ) -> tuple[Tensor, Tensor]:
        """Run the trunk, which is the model without its MTP modules, on tokens [b, s] that follow a cache.

        Returns their final hidden states [b, s, d] and the logits of the last `n_logits` (default: all).
        With `taps=(2, 5)` the states are instead those after 2 and 5 layers, [b, s, 2, d], which some drafters read.
        """
        states = [F.embedding(tokens, self.embed.weight)]
        rope, mask, rows = self.place(states[0], cache, len(self.blocks))
        for block, block_rows in zip(self.blocks, rows, strict=True):
            states.append(block(states[-1], rope, mask, block_rows))
        hidden, logits = self.with_logits(self.norm(states[-1]), n_logits)
        if taps:
            hidden = torch.stack([states[tap] for tap in taps], dim=2)
        return hidden, logits

    def mtp_forward(
        self,
        hidden: Tensor,
        next_tokens: Tensor,
        cache: Cache | None = None,
        depth: int = 0,
        n_logits: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Run MTP module `depth` on a one-layer cache of its own. Returns what `forward_trunk` does.

        Module 0 reads the trunk's state at i with token i + 1, and predicts token i + 2. Each
        further module reads the states of the one before it, with tokens one further on.
        """
        rope, mask, (rows,) = self.place(hidden, cache, 1)
        embedded = F.embedding(next_tokens, self.embed.weight)
        states = self.mtp[depth](hidden, embedded, rope, mask, rows)
        return self.with_logits(states, n_logits)

    def place(self, x: Tensor, cache: Cache | None, layers: int) -> tuple[Tensor, Tensor | None, list[Tensor | None]]:
        """As `Cache.place`. With no cache, as in training, the new tokens are the whole sequence."""
        if cache:
            return cache.place(x, self.rope)
        count = x.shape[1]
        require(count <= len(self.rope), f"{count} tokens do not fit a context of {len(self.rope)}")
        return self.rope[:count], causal_mask(0, count, x), [None] * layers

    def with_logits(self, hidden: Tensor, n_logits: int | None) -> tuple[Tensor, Tensor]:
        return hidden, self.head(last_states(hidden, n_logits))

    def new_cache(self, capacity: int, batch: int = 1, mtp: bool = False) -> Cache:
        """An empty cache for the trunk, or for one MTP module. The number of heads plays no part."""
        cfg = self.cfg
        layers = 1 if mtp else cfg.n_layers
        return Cache(self.embed.weight.new_zeros(layers, batch, capacity, cfg.kv_rank + cfg.rope_dim))

    def set_attn_impl(self, name: str) -> None:
        """Both paths give the same result from the same cache, so this can change at any time."""
        require(name in ("naive", "absorb"), f"the attention path is naive or absorb, not {name!r}")
        self.attn_impl = name
        for module in self.modules():
            if isinstance(module, MLA):
                module.absorb = name == "absorb"

    def routers(self) -> list[Router]:
        return [module for module in self.modules() if isinstance(module, Router)]
