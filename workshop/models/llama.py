"""The Llama family for inference: Llama 2 and 3, TinyLlama, SmolLM2 and 3, Qwen2.5, Qwen3, Mistral and Granite.

Set beside model.py, it has ordinary attention with a key and a value cached for each group of
heads, one dense MLP in each layer, and no MTP head. Weights keep their Hugging Face names.

Every type is held to transformers on tiny random models. Only SmolLM2, SmolLM3 and Granite 4 have been run with real
weights.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from threading import Lock
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import require
from model import Cache, DeepSeekFlashMini, attention, last_states, rope_frequencies, rope_table
from workshop.models.hf_options import (
    FAMILIES,
    MULTIPLIERS,
    multiplier,
    require_plain_layers,
    require_supported,
    rope_options,
    unrotated_layers,
)

Layer = dict[str, Any]  # one layer's weights by name, and under "rotates" whether it uses RoPE
GROWING_ROPE = Lock()  # or one thread's short table could replace the longer one that another is reading


@dataclass(frozen=True)
class LlamaConfig:
    vocab_size: int
    max_seq_len: int
    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    mlp_dim: int
    norm_eps: float
    rope: dict[str, Any]
    biased: str  # which of the projections q, k, v and o have a bias
    qk_norm: bool
    tied: bool
    n_mtp: int = 0
    unrotated: tuple[int, ...] = ()  # the layers with no RoPE, which know positions only from the causal mask
    embedding_multiplier: float = 1.0
    attention_multiplier: float | None = None  # of the scores, in place of 1 / √head_dim
    residual_multiplier: float = 1.0  # of what attention and the MLP add
    logits_scaling: float = 1.0  # which divides them

    @classmethod
    def from_hf(cls, hf: dict[str, Any]) -> "LlamaConfig":
        family = FAMILIES[hf["model_type"]]
        hf = family.options(hf)
        heads = hf["num_attention_heads"]
        require_supported(hf)
        require_plain_layers(hf)
        multipliers: dict[str, Any] = {name: multiplier(hf, name) for name in MULTIPLIERS if name in family.defaults}
        cfg = cls(
            vocab_size=hf["vocab_size"],
            max_seq_len=hf["max_position_embeddings"],
            dim=hf["hidden_size"],
            n_layers=hf["num_hidden_layers"],
            n_heads=heads,
            n_kv_heads=hf.get("num_key_value_heads") or heads,
            head_dim=hf.get("head_dim") or hf["hidden_size"] // heads,
            mlp_dim=hf[family.mlp_size],
            norm_eps=float(hf["rms_norm_eps"]),
            rope=rope_options(hf, supported=("default", "llama3")),
            biased="qkvo" if hf["attention_bias"] else family.biased,
            qk_norm=family.qk_norm,
            tied=hf["tie_word_embeddings"],
            unrotated=unrotated_layers(hf),
            **multipliers,
        )
        require(heads % cfg.n_kv_heads == 0, f"its {heads} heads cannot share num_key_value_heads={cfg.n_kv_heads}")
        return cfg

    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        d, q, kv = self.dim, self.n_heads * self.head_dim, self.n_kv_heads * self.head_dim
        attention = {"q": (q, d), "k": (kv, d), "v": (kv, d), "o": (d, q)}
        return {
            **{f"self_attn.{name}_proj.weight": shape for name, shape in attention.items()},
            **{f"self_attn.{name}_proj.bias": attention[name][:1] for name in self.biased},
            **{f"self_attn.{name}_norm.weight": (self.head_dim,) for name in "qk" if self.qk_norm},
            **{f"mlp.{name}_proj.weight": (self.mlp_dim, d) for name in ("gate", "up")},
            "mlp.down_proj.weight": (d, self.mlp_dim),
            "input_layernorm.weight": (d,),
            "post_attention_layernorm.weight": (d,),
        }

    def shapes(self) -> dict[str, tuple[int, ...]]:
        table = (self.vocab_size, self.dim)
        layers = {
            f"model.layers.{i}.{name}": s for i in range(self.n_layers) for name, s in self.layer_shapes().items()
        }
        head = {} if self.tied else {"lm_head.weight": table}
        return {"model.embed_tokens.weight": table, "model.norm.weight": (self.dim,), **layers, **head}

    @property
    def active_weights_per_layer(self) -> int:
        return sum(map(math.prod, self.layer_shapes().values()))

    @property
    def attention_scale(self) -> float:
        return self.attention_multiplier or 1 / math.sqrt(self.head_dim)

    def frequencies(self) -> Tensor:
        rope, base = self.rope, rope_frequencies(self.head_dim, self.rope["rope_theta"])
        if rope["rope_type"] == "default":
            return base
        # Llama 3 slows the pairs that turned few times in the original context, and blends those between.
        cycles = base * rope["original_max_position_embeddings"] / (2 * math.pi)
        kept = ((cycles - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        return base * kept + base / rope["factor"] * (1 - kept)


def linear(x: Tensor, weight: Tensor | nn.Module, bias: Tensor | None = None) -> Tensor:
    """A GPU multiplies in the weight's type. A CPU widens it, a slice at a time so that no whole copy ever exists."""
    if isinstance(weight, nn.Module):  # a matrix with an adapter; see lora_inject.py
        out = weight(x)
    elif x.device.type != "cpu":
        out = F.linear(x.to(weight.dtype), weight).to(x.dtype)
    elif weight.dtype == x.dtype or torch.compiler.is_compiling():
        out = F.linear(x, weight.to(x.dtype))
    else:
        out = torch.cat([F.linear(x, part.to(x.dtype)) for part in weight.split(max(1, 2**19 // x.shape[-1]))], dim=-1)
    return out if bias is None else out + bias.to(x.dtype)


def project(name: str, x: Tensor, w: Layer) -> Tensor:
    return linear(x, w[f"self_attn.{name}_proj.weight"], w.get(f"self_attn.{name}_proj.bias"))


def rotate_halves(x: Tensor, rope: Tensor) -> Tensor:
    """RoPE as these checkpoints lay it out: a pair is one number from each half."""
    (cos, sin), (first, second) = rope.unbind(-1), x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1).to(x.dtype)


class Llama:
    def __init__(
        self, cfg: LlamaConfig, weights: dict[str, Tensor], read: Callable[[str], Tensor] | None = None
    ) -> None:
        """`read` gives a weight straight from its file, for an engine that keeps only a rounded copy."""
        self.cfg, self.weights, self.read = cfg, weights, read
        self.embed, self.final_norm = weights["model.embed_tokens.weight"], weights["model.norm.weight"]
        if cfg.logits_scaling != 1:  # divided here, the final states give the true logits to whatever holds the head
            self.final_norm = self.final_norm.float() / cfg.logits_scaling
        self.head = weights.get("lm_head.weight", self.embed)
        self.layers: list[Layer] = []
        for i in range(cfg.n_layers):
            named = {name: weights[f"model.layers.{i}.{name}"] for name in cfg.layer_shapes()}
            self.layers.append({**named, "rotates": i not in cfg.unrotated})
        self.dtype = torch.float32 if self.embed.device.type == "cpu" else self.embed.dtype  # of the arithmetic
        self.rope = torch.empty(0)

    def to(self, device: torch.device) -> "Llama":
        return Llama(self.cfg, {name: weight.to(device) for name, weight in self.weights.items()}, self.read)

    def state_dict(self) -> dict[str, Tensor]:
        return self.weights

    def new_cache(self, capacity: int, batch: int = 1) -> Cache:
        """Like the rotary table, it is sized to the request and not to the whole context."""
        cfg = self.cfg
        with GROWING_ROPE:
            if capacity > len(self.rope):
                self.rope = rope_table(capacity, cfg.frequencies()).to(self.embed.device)
        return Cache(
            self.embed.new_empty(cfg.n_layers, 2, batch, cfg.n_kv_heads, capacity, cfg.head_dim, dtype=self.dtype)
        )

    def forward_trunk(
        self, tokens: Tensor, cache: Cache | None = None, n_logits: int | None = None, taps: tuple[int, ...] = ()
    ) -> tuple[Tensor, Tensor]:
        cache = cache or self.new_cache(tokens.shape[1], len(tokens))
        x = F.embedding(tokens, self.embed).to(self.dtype) * self.cfg.embedding_multiplier
        rope, mask, rows = cache.place(x, self.rope)
        tapped = {0: x}
        for done, (w, layer_rows) in enumerate(zip(self.layers, rows, strict=True), start=1):
            assert layer_rows is not None
            x = self.layer(x, w, rope, mask, layer_rows)
            if done in taps:
                tapped[done] = x
        hidden, logits = self.with_logits(self.norm(x), n_logits)
        return torch.stack([tapped[tap] for tap in taps], dim=2) if taps else hidden, logits

    def with_logits(self, hidden: Tensor, n_logits: int | None) -> tuple[Tensor, Tensor]:
        return hidden, linear(last_states(hidden, n_logits), self.head)

    def layer(self, x: Tensor, w: Layer, rope: Tensor, mask: Tensor | None, rows: Tensor) -> Tensor:
        y = self.norm(x, w["input_layernorm.weight"])
        x = x.add(self.attention(y, w, rope, mask, rows), alpha=self.cfg.residual_multiplier)
        y = self.norm(x, w["post_attention_layernorm.weight"])
        y = F.silu(linear(y, w["mlp.gate_proj.weight"])) * linear(y, w["mlp.up_proj.weight"])
        return x.add(linear(y, w["mlp.down_proj.weight"]), alpha=self.cfg.residual_multiplier)

    def norm(self, x: Tensor, weight: Tensor | None = None) -> Tensor:
        """With no weight it is the final norm, as in model.py."""
        weight = self.final_norm if weight is None else weight
        return F.rms_norm(x.float(), weight.shape, weight.float(), self.cfg.norm_eps).to(x.dtype)

    def heads(self, name: str, x: Tensor, w: Layer) -> Tensor:
        """The queries, keys or values of x [b, s, d], as [b, heads, s, head size]."""
        heads = project(name, x, w).unflatten(-1, (-1, self.cfg.head_dim)).transpose(1, 2)
        return self.norm(heads, w[f"self_attn.{name}_norm.weight"]) if self.cfg.qk_norm and name != "v" else heads

    def positioned(self, name: str, x: Tensor, w: Layer, rope: Tensor) -> Tensor:
        """The queries or keys, rotated if this layer uses RoPE."""
        heads = self.heads(name, x, w)
        return rotate_halves(heads, rope) if w["rotates"] else heads

    def cache_rows(self, x: Tensor, w: Layer, rope: Tensor) -> Tensor:
        return torch.stack([self.positioned("k", x, w, rope), self.heads("v", x, w)])

    def attention(self, x: Tensor, w: Layer, rope: Tensor, mask: Tensor | None, rows: Tensor) -> Tensor:
        rows[..., -x.shape[1] :, :] = self.cache_rows(x, w, rope)
        queries = self.positioned("q", x, w, rope)
        # Each group of heads attends as a sequence of its own, to a view of its one key and value. Torch's `enable_gqa`
        # would do the same, but with a mask it sends CUDA to its slowest kernel.
        groups = queries.unflatten(1, (self.cfg.n_kv_heads, -1)).flatten(0, 1)
        keys, values = rows.flatten(1, 2)[:, :, None].expand(-1, -1, groups.shape[1], -1, -1)
        heads = attention(groups, keys, values, mask, self.cfg.attention_scale)
        return project("o", heads.reshape_as(queries).transpose(1, 2).flatten(2), w)


LanguageModel = DeepSeekFlashMini | Llama  # either architecture
