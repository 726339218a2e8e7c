"""The unedited architecture, DeepSeek-V3's, which the kernels and other runtimes implement: its weights and results."""

import zlib
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from config import ModelConfig
from dataio.behaviour import differ, nudged, some_logits
from model import DeepSeekFlashMini
from workshop.models.llama import LanguageModel, Llama

# A model that uses every part of the architecture, and is long enough to show a limit on attention's reach.
PROBE = {
    "vocab_size": 16, "max_seq_len": 1100, "dim": 12, "n_layers": 2, "n_mtp": 1, "tie_embeddings": False,
    "norm_eps": 1e-6, "n_heads": 2, "q_rank": 8, "kv_rank": 10, "nope_dim": 6, "rope_dim": 4, "v_dim": 5,
    "rope_theta": 500.0, "n_dense_layers": 1, "dense_dim": 16, "n_experts": 12, "n_active": 3, "n_shared": 1,
    "expert_dim": 4, "n_groups": 4, "n_active_groups": 2, "route_scale": 2.0,
}  # fmt: skip
# What `probe_results` gives for the unedited model.py. A test holds the trunk's to transformers.
PROBE_RESULTS = [
    [[-0.29473, -0.01325, 0.17656, 0.29378, -0.47220, -0.53820, 0.04418, 0.25182,
      -0.17069, 0.38226, 0.12661, -0.03158, -0.36358, 0.09882, -0.19781, 0.13050],
     [-0.22465, -0.06062, -0.64640, -0.24372, 0.33973, 0.04356, 0.18795, 0.18873,
      -0.13466, -0.33779, 0.10764, 0.00879, 0.23850, -0.13264, 0.12861, 0.42419]],
    [[-0.00016, -0.03194, -0.26835, 0.21626, 0.13117, 0.23700, 0.12391, -0.27151,
      0.21002, 0.14938, 0.10368, 0.15735, -0.31103, 0.13196, -0.04734, 0.06781],
     [0.15252, 0.07171, -0.11732, 0.36471, 0.38298, 0.43413, -0.02480, -0.02172,
      -0.18874, -0.18325, -0.14905, 0.26393, -0.07512, 0.35534, -0.14977, -0.03291]],
]  # fmt: skip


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


def fixed_weight(name: str, shape: tuple[int, ...], spread: float) -> Tensor:
    numbers = np.random.RandomState(zlib.crc32(name.encode()))  # which no release of NumPy may change
    return torch.from_numpy(numbers.normal("norm" in name, spread, shape))


def probe_model(cfg: ModelConfig, spread: float = 0.4, **changes: int) -> DeepSeekFlashMini:
    """The model of `PROBE`, with fixed weights. Settings that a user has added come from `cfg`."""
    with torch.random.fork_rng(devices=[]):
        model = DeepSeekFlashMini(replace(cfg, **PROBE | changes)).eval()  # type: ignore[arg-type]
    for name, weight in model.state_dict().items():
        weight.copy_(fixed_weight(name, weight.shape, spread))
    return model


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
    return probe_model(model.cfg, 0.2, n_mtp=model.cfg.n_mtp, **sizes)


def probe_results(model: DeepSeekFlashMini, trial: int) -> list[Tensor]:
    """One number for each place, which depends on all of its logits."""
    return [logits.mean(-1) for logits in some_logits(nudged(model, trial), trial, model.cfg.max_seq_len)]


def changed_arithmetic(cfg: ModelConfig, with_mtp: bool) -> str | None:
    """Says so if model.py, with fixed weights, no longer gives the results of the unedited architecture."""
    if differ(partial(probe_results, probe_model(cfg, n_mtp=int(with_mtp))), PROBE_RESULTS.__getitem__):
        return "model.py no longer computes what DeepSeek-V3 does"
    return None
