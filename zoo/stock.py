"""Whether model.py is still the DeepSeek-V3 architecture that kernels and other runtimes implement.

You are meant to edit model.py. Whatever has its own copy of the architecture asks here first, so that it
refuses an edited model and never runs or writes a wrong one.
"""

import zlib
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from config import ModelConfig
from model import DeepSeekFlashMini
from zoo.comparison import disagreement, tolerance
from zoo.llama import LanguageModel, Llama

# A model that uses every part of the architecture, and is long enough to show a limit on attention's reach.
PROBE = {
    "vocab_size": 16, "max_seq_len": 1100, "dim": 12, "n_layers": 2, "n_mtp": 1, "tie_embeddings": False,
    "norm_eps": 1e-6, "n_heads": 2, "q_rank": 8, "kv_rank": 10, "nope_dim": 6, "rope_dim": 4, "v_dim": 5,
    "rope_theta": 500.0, "n_dense_layers": 1, "dense_dim": 16, "n_experts": 12, "n_active": 3, "n_shared": 1,
    "expert_dim": 4, "n_groups": 4, "n_active_groups": 2, "route_scale": 2.0,
}  # fmt: skip
# What `summary` gives for its trunk and its MTP module. tests/test_edits.py checks the trunk's against transformers.
PROBE_RESULTS = [[-0.0594, 0.2078, 0.5812, -0.0489, 1.7825], [0.0926, 0.8674, -0.7325, -0.1048, 1.4449]]


def weight_shapes(cfg: ModelConfig) -> dict[str, tuple[int, ...]]:
    """The state dict of the unedited architecture."""
    d, h, c, n, r, v, e = cfg.dim, cfg.n_heads, cfg.kv_rank, cfg.nope_dim, cfg.rope_dim, cfg.v_dim, cfg.n_experts

    def mlp(name: str, f: int, *experts: int) -> dict[str, tuple[int, ...]]:
        return {f"{name}.gate": (*experts, f, d), f"{name}.up": (*experts, f, d), f"{name}.down": (*experts, d, f)}

    def block(prefix: str, dense: bool) -> dict[str, tuple[int, ...]]:
        layers = {"attn_norm": (d,), "mlp_norm": (d,), "attn.q_up": (h * (n + r), cfg.q_rank or d)}
        layers |= {"attn.kv_down": (c + r, d), "attn.kv_norm": (c,), "attn.kv_up": (h * (n + v), c)}
        layers |= {"attn.out": (d, h * v)}
        layers |= {"attn.q_down": (cfg.q_rank, d), "attn.q_norm": (cfg.q_rank,)} if cfg.q_rank else {}
        shapes: dict[str, tuple[int, ...]] = {f"{name}.weight": shape for name, shape in layers.items()}
        if dense:
            shapes |= mlp("mlp", cfg.dense_dim)
        else:
            shapes |= mlp("mlp.experts", cfg.expert_dim, e) | mlp("mlp.shared", cfg.expert_dim * cfg.n_shared)
            shapes |= {"mlp.router.weight": (e, d), "mlp.router.bias": (e,)}
        return {f"{prefix}.{name}": shape for name, shape in shapes.items()}

    shapes: dict[str, tuple[int, ...]] = {"norm.weight": (d,)}
    shapes |= {"embed.weight": (cfg.vocab_size, d), "head.weight": (cfg.vocab_size, d)}
    for i in range(cfg.n_layers):
        shapes |= block(f"blocks.{i}", dense=i < cfg.n_dense_layers)
    for i in range(cfg.n_mtp):
        shapes |= {f"mtp.{i}.{name}.weight": (d,) for name in ("token_norm", "hidden_norm", "norm")}
        shapes |= {f"mtp.{i}.merge.weight": (d, 2 * d)} | block(f"mtp.{i}.block", dense=False)
    return shapes


def changed_weights(model: DeepSeekFlashMini) -> str | None:
    """Names a weight that was added, removed or resized, if one was."""
    found, expected = {name: tuple(w.shape) for name, w in model.state_dict().items()}, weight_shapes(model.cfg)
    for name in sorted(found.keys() | expected.keys()):
        if found.get(name) != expected.get(name):
            change = "adds" if name not in expected else "lacks" if name not in found else "resizes"
            return f"model.py {change} the weight {name}"
    return None


def numbers(name: str) -> np.random.RandomState:
    """Unlike other generators, this one no release of NumPy may change."""
    return np.random.RandomState(zlib.crc32(name.encode()))


def fixed_weight(name: str, shape: tuple[int, ...], spread: float) -> Tensor:
    return torch.from_numpy(numbers(name).normal("norm" in name, spread, shape))


def probe_model(cfg: ModelConfig, spread: float = 0.4, **changes: int) -> tuple[DeepSeekFlashMini, Tensor]:
    """The model of `PROBE`, with fixed weights, and its tokens. Settings that a user has added come from `cfg`."""
    with torch.random.fork_rng(devices=[]):
        model = DeepSeekFlashMini(replace(cfg, **PROBE | changes)).eval()  # type: ignore[arg-type]
    for name, weight in model.state_dict().items():
        weight.copy_(fixed_weight(name, weight.shape, spread))
    tokens = numbers("tokens").randint(model.cfg.vocab_size, size=(1, model.cfg.max_seq_len))
    return model, torch.from_numpy(tokens).long()


def probe_llama(model: Llama, **changes: int) -> Llama:
    """Narrow and with fixed weights, but of this model's class, depth, options and weight type."""
    sizes = {"vocab_size": 64, "dim": 32, "n_heads": 2, "n_kv_heads": 1, "head_dim": 16, "mlp_dim": 32}
    cfg = replace(model.cfg, **sizes | changes)  # type: ignore[arg-type]
    weights = {name: fixed_weight(name, shape, 0.2).to(model.embed.dtype) for name, shape in cfg.shapes().items()}
    return type(model)(cfg, weights)


def tiny_like(model: LanguageModel, vocab_size: int, n_layers: int) -> LanguageModel:
    """A tiny model on the CPU that runs the same code as this one. Its weights are small, so no token is certain."""
    sizes = {"vocab_size": vocab_size, "n_layers": n_layers, "max_seq_len": 64}
    if isinstance(model, Llama):
        return probe_llama(model, **sizes)
    return probe_model(model.cfg, 0.2, n_mtp=model.cfg.n_mtp, **sizes)[0]


def summary(logits: Tensor) -> list[float]:
    """A few numbers that depend on every logit. They are means, so one near-tie between experts hardly moves them."""
    return [*logits[0].mean(0)[:4].tolist(), logits[0].square().mean().item()]


@torch.no_grad()
def changed_arithmetic(cfg: ModelConfig, with_mtp: bool) -> str | None:
    """Says so if model.py, with fixed weights, no longer gives the results of the unedited architecture."""
    model, tokens = probe_model(cfg)
    hidden, logits = model.forward_trunk(tokens)
    results = [summary(logits), summary(model.mtp_forward(hidden[:, :-1], tokens[:, 1:])[1])]
    for part, found, expected in zip(("trunk", "MTP module")[: 1 + with_mtp], results, PROBE_RESULTS, strict=False):
        if disagreement(found, expected) > tolerance():
            return f"the {part} in model.py no longer computes what DeepSeek-V3's does"
    return None
