"""Reading a Hugging Face config.json as transformers does. An option that changes the result is honoured or refused."""

import math
from dataclasses import dataclass, field
from typing import Any

from config import require

Options = dict[str, Any]

# What transformers takes a missing key to be, for each model_type that loads here. A test holds these to its classes.
COMMON = {
    "vocab_size": 32000,
    "max_position_embeddings": 2048,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
LLAMA = COMMON | {"attention_bias": False, "mlp_bias": False, "layer_types": None}
MISTRAL = COMMON | {
    "max_position_embeddings": 131072,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
}
QWEN2 = COMMON | {
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "layer_types": None,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
QWEN3 = QWEN2 | {"head_dim": 128, "attention_bias": False}
SMOLLM3 = LLAMA | {
    "vocab_size": 128256,
    "max_position_embeddings": 32768,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "rope_theta": 2000000.0,
    "tie_word_embeddings": True,
    "use_sliding_window": False,
    "sliding_window": None,
    "no_rope_layers": None,
    "no_rope_layer_interval": 4,
}
MULTIPLIERS = dict.fromkeys(
    ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"), 1
)
GRANITE = LLAMA | MULTIPLIERS
GRANITE_HYBRID = COMMON | MULTIPLIERS | {
    "attention_bias": False,
    "layer_types": ["mamba"],
    "num_local_experts": 8,
    "shared_intermediate_size": 1024,
    "position_embedding_type": None,
}  # fmt: skip
DEEPSEEK_V3 = COMMON | {
    "vocab_size": 129280,
    "max_position_embeddings": 4096,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "num_mtp_layers": 1,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}
# A type reads one of these options only if its defaults name it. For the others, it is as it stands here.
UNREAD = MULTIPLIERS | {
    "attention_multiplier": None,
    "attention_bias": False,
    "mlp_bias": False,
    "layer_types": None,
    "use_sliding_window": True,
    "sliding_window": None,
    "max_window_layers": 0,
    "no_rope_layers": None,
    "no_rope_layer_interval": None,
    "position_embedding_type": "rope",
    "num_local_experts": 0,
}


@dataclass(frozen=True)
class Family:
    """All that sets one model_type of the Llama family apart."""

    defaults: Options
    biased: str = ""  # the projections that have a bias whatever the options say
    qk_norm: bool = False
    mlp_size: str = "intermediate_size"  # the option that holds it
    stacked: dict[str, tuple[str, ...]] = field(default_factory=dict)  # Llama's matrices that one of its own holds

    def options(self, hf: Options) -> Options:
        unread = {name: value for name, value in UNREAD.items() if name not in self.defaults}
        return self.defaults | hf | unread


SHARED_MLP = {
    "shared_mlp.input_linear": ("mlp.gate_proj", "mlp.up_proj"),
    "shared_mlp.output_linear": ("mlp.down_proj",),
}
FAMILIES = {
    "llama": Family(LLAMA),
    "mistral": Family(MISTRAL),
    "qwen2": Family(QWEN2, biased="qkv"),
    "qwen3": Family(QWEN3, qk_norm=True),
    "smollm3": Family(SMOLLM3),
    "granite": Family(GRANITE),
    "granitemoehybrid": Family(GRANITE_HYBRID, mlp_size="shared_intermediate_size", stacked=SHARED_MLP),
}
DEFAULTS: dict[str, Options] = {kind: each.defaults for kind, each in FAMILIES.items()} | {"deepseek_v3": DEEPSEEK_V3}
ROPE_FIELDS = {
    "default": (),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


def with_defaults(hf: Options) -> Options:
    return DEFAULTS[hf["model_type"]] | hf


def require_supported(hf: Options, **only: Any) -> None:
    """Each of these options, and a few that no model here has, may be absent or have this one value."""
    require(not hf.get("quantization_config"), "its weights are quantised (quantization_config); use the original ones")
    require(not hf.get("auto_map"), "the option auto_map asks for the model's own code, which is never run")
    for name in ("per_layer_config", "transformers_weights"):
        require(not hf.get(name), f"the option {name} is not supported")
    for name, value in ({"hidden_act": "silu", "is_causal": True} | only).items():
        require(hf.get(name, value) == value, f"the option {name}={hf.get(name)!r:.60} is not supported")


def rope_options(hf: Options, supported: tuple[str, ...]) -> Options:
    """transformers 4 wrote `rope_theta` and `rope_scaling`; version 5 writes `rope_parameters`."""
    inner = hf.get("rope_scaling") or hf.get("rope_parameters") or {}
    require(not any(isinstance(each, dict) for each in inner.values()), "RoPE for each type of layer is not supported")
    rope = hf | {"rope_type": inner.get("type", "default")} | inner
    kind = rope["rope_type"]
    require(kind in supported, f"RoPE scaling of type {kind!r} is not supported, only {' and '.join(supported)}")
    require(rope.get("partial_rotary_factor") in (None, 1), "the option partial_rotary_factor is not supported")
    original = "original_max_position_embeddings"  # the one key for which the outer value wins
    rope[original] = hf.get(original, inner.get(original, hf["max_position_embeddings"]))
    return {"rope_type": kind} | {name: float(rope[name]) for name in ("rope_theta", *ROPE_FIELDS[kind])}


def multiplier(hf: Options, name: str) -> float:
    value = float(hf[name])
    require(0 < value < math.inf, f"the option {name}={value} is not supported, only a positive number")
    return value


def unrotated_layers(hf: Options) -> tuple[int, ...]:
    """Despite its name, SmolLM3's `no_rope_layers` holds a 1 for each layer that does use RoPE."""
    layers = range(hf["num_hidden_layers"])
    if hf["position_embedding_type"] != "rope":
        return tuple(layers)
    rotates = hf["no_rope_layers"]
    if rotates is None:
        interval = hf["no_rope_layer_interval"]
        rotates = [interval is None or (i + 1) % interval for i in layers]
    require(len(rotates) >= len(layers), "no_rope_layers must have an entry for each layer")
    return tuple(i for i in layers if not rotates[i])


def has_sliding_layer(hf: Options) -> bool:
    """Whether any layer sees less than the whole context. Many a model names a window that no layer uses."""
    window = hf["sliding_window"]
    if window is not None and window >= hf["max_position_embeddings"]:
        return False
    if hf["layer_types"] is not None:
        return not set(hf["layer_types"]) <= {"full_attention", "attention"}
    if window is None or not hf["use_sliding_window"]:
        return False
    if hf["no_rope_layer_interval"]:  # then the window is for the layers with no RoPE
        return bool(unrotated_layers(hf))
    return hf["max_window_layers"] < hf["num_hidden_layers"]


def require_plain_layers(hf: Options) -> None:
    """Each must be attention over the whole context, and then one MLP with no bias."""
    has_mamba = {"mamba", "linear_attention"} & set(hf["layer_types"] or ())
    require(
        not has_mamba, "it has Mamba layers (layer_types), which are not supported; use a model with only attention"
    )
    require(
        not hf["num_local_experts"], "it has experts (num_local_experts), which are not supported; use a dense model"
    )
    require(not hf["mlp_bias"], "the option mlp_bias=True is not supported")
    require(not has_sliding_layer(hf), "some of its layers have a sliding window, which is not supported")
