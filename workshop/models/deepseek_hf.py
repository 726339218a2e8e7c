"""model.py in the terms of transformers' `DeepseekV3ForCausalLM`. Export and import share these tables."""

import re
from typing import Any

import torch
from torch import Tensor

from config import ModelConfig
from model import DeepSeekFlashMini
from workshop.models.hf_options import require_supported, rope_options, with_defaults

CONFIG_NAMES = {
    "vocab_size": "vocab_size",
    "max_seq_len": "max_position_embeddings",
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_mtp": "num_nextn_predict_layers",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
    "n_heads": "num_attention_heads",
    "q_rank": "q_lora_rank",
    "kv_rank": "kv_lora_rank",
    "nope_dim": "qk_nope_head_dim",
    "rope_dim": "qk_rope_head_dim",
    "v_dim": "v_head_dim",
    "rope_theta": "rope_theta",
    "n_dense_layers": "first_k_dense_replace",
    "dense_dim": "intermediate_size",
    "n_experts": "n_routed_experts",
    "n_active": "num_experts_per_tok",
    "n_shared": "n_shared_experts",
    "expert_dim": "moe_intermediate_size",
    "n_groups": "n_group",
    "n_active_groups": "topk_group",
    "route_scale": "routed_scaling_factor",
}
FIXED = {
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "rope_interleave": True,
    "attention_bias": False,
    "moe_layer_freq": 1,
}
OUTER_NAMES = {
    "embed.weight": "model.embed_tokens.weight",
    "norm.weight": "model.norm.weight",
    "head.weight": "lm_head.weight",
}
LAYER_NAMES = {
    "attn_norm.weight": "input_layernorm.weight",
    "attn.q_down.weight": "self_attn.q_a_proj.weight",
    "attn.q_norm.weight": "self_attn.q_a_layernorm.weight",
    "attn.q_up.weight": "self_attn.q_b_proj.weight",
    "attn.kv_down.weight": "self_attn.kv_a_proj_with_mqa.weight",
    "attn.kv_norm.weight": "self_attn.kv_a_layernorm.weight",
    "attn.kv_up.weight": "self_attn.kv_b_proj.weight",
    "attn.out.weight": "self_attn.o_proj.weight",
    "mlp_norm.weight": "post_attention_layernorm.weight",
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.router.bias": "mlp.gate.e_score_correction_bias",
    **{f"mlp.{part}": f"mlp.{part}_proj.weight" for part in ("gate", "up", "down")},
    **{f"mlp.shared.{part}": f"mlp.shared_experts.{part}_proj.weight" for part in ("gate", "up", "down")},
    **{f"mlp.experts.{part}": f"mlp.experts.{{}}.{part}_proj.weight" for part in ("gate", "up", "down")},
    # An MTP module is stored as one more layer, with these in addition.
    "token_norm.weight": "enorm.weight",
    "hidden_norm.weight": "hnorm.weight",
    "merge.weight": "eh_proj.weight",
    "norm.weight": "shared_head.norm.weight",
}


def hf_config(cfg: ModelConfig) -> dict[str, Any]:
    sizes = {theirs: getattr(cfg, ours) for ours, theirs in CONFIG_NAMES.items()}
    identity = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "hidden_act": "silu"}
    return identity | FIXED | sizes | {"q_lora_rank": cfg.q_rank or None, "num_key_value_heads": cfg.n_heads}


def config_from_hf(hf: dict[str, Any]) -> ModelConfig:
    hf = with_defaults(hf)
    require_supported(hf, **FIXED)
    hf |= rope_options(hf, supported=("default",))
    hf["q_lora_rank"] = hf["q_lora_rank"] or 0
    hf["first_k_dense_replace"] = min(hf["first_k_dense_replace"], hf["num_hidden_layers"])
    # transformers has two names for each of these.
    hf["n_routed_experts"] = hf.get("num_local_experts", hf["n_routed_experts"])
    hf.setdefault("num_nextn_predict_layers", hf["num_mtp_layers"])
    return ModelConfig(**{ours: hf[theirs] for ours, theirs in CONFIG_NAMES.items()})


def hf_name(name: str, cfg: ModelConfig) -> str:
    """For a stack of experts, `{}` stands for the expert's number."""
    found = re.fullmatch(r"(blocks|mtp)\.(\d+)\.(?:block\.)?(.*)", name)
    if not found:
        return OUTER_NAMES[name]
    layer = int(found[2]) + (cfg.n_layers if found[1] == "mtp" else 0)
    theirs = LAYER_NAMES[found[3]]
    return f"model.layers.{layer}.{theirs if cfg.q_rank else theirs.replace('q_b_proj', 'q_proj')}"


def to_hf(weights: dict[str, Tensor], cfg: ModelConfig) -> dict[str, Tensor]:
    renamed: dict[str, Tensor] = {}
    for name, weight in weights.items():
        theirs = hf_name(name, cfg)
        if "{}" in theirs:
            renamed |= {theirs.format(e): expert for e, expert in enumerate(weight)}
        elif not (name == "head.weight" and cfg.tie_embeddings):
            renamed[theirs] = weight
    return renamed


def blank_weights(cfg: ModelConfig) -> dict[str, Tensor]:
    """The names and shapes of a model, without the memory."""
    with torch.device("meta"):
        weights = DeepSeekFlashMini(cfg).state_dict()
    return {name: w for name, w in weights.items() if not (name == "head.weight" and cfg.tie_embeddings)}


def shapes(cfg: ModelConfig) -> dict[str, tuple[int, ...]]:
    return {name: tuple(weight.shape) for name, weight in to_hf(blank_weights(cfg), cfg).items()}


def from_hf(weights: dict[str, Tensor], cfg: ModelConfig) -> dict[str, Tensor]:
    def fetch(theirs: str) -> Tensor:
        return (
            torch.stack([weights[theirs.format(e)] for e in range(cfg.n_experts)])
            if "{}" in theirs
            else weights[theirs]
        )

    return {name: fetch(hf_name(name, cfg)) for name in blank_weights(cfg)}
