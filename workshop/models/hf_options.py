"""Reading a Hugging Face config.json as transformers does. An option that changes the result is honoured or refused."""

from typing import Any

from config import require

Options = dict[str, Any]

# What transformers takes a missing key to be, for each model_type that loads here. A test holds these to its classes.
LLAMA = {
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
QWEN2 = LLAMA | {
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
SMOLLM3 = LLAMA | {
    "vocab_size": 128256,
    "max_position_embeddings": 32768,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "rope_theta": 2000000.0,
    "tie_word_embeddings": True,
    "no_rope_layer_interval": 4,
}
DEEPSEEK_V3 = LLAMA | {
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
DEFAULTS: dict[str, Options] = {
    "llama": LLAMA,
    "qwen2": QWEN2,
    "qwen3": QWEN2 | {"head_dim": 128},
    "smollm3": SMOLLM3,
    "deepseek_v3": DEEPSEEK_V3,
}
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


def unrotated_layers(hf: Options) -> tuple[int, ...]:
    """Despite its name, SmolLM3's `no_rope_layers` holds a 1 for each layer that does use RoPE."""
    if hf["model_type"] != "smollm3":
        return ()
    layers = range(hf["num_hidden_layers"])
    rotates = hf.get("no_rope_layers")
    if rotates is None:
        rotates = [(i + 1) % hf["no_rope_layer_interval"] for i in layers]
    require(len(rotates) >= len(layers), "no_rope_layers must have an entry for each layer")
    return tuple(i for i in layers if not rotates[i])


def has_sliding_layer(hf: Options) -> bool:
    """Whether any layer sees less than the whole context. Many a model names a window that no layer uses."""
    window = hf.get("sliding_window")
    if window is not None and window >= hf["max_position_embeddings"]:
        return False
    if hf.get("layer_types") is not None:
        return not set(hf["layer_types"]) <= {"full_attention", "attention"}
    if hf["model_type"] == "llama" or window is None or not hf.get("use_sliding_window"):
        return False
    if hf["model_type"] == "smollm3":
        return bool(unrotated_layers(hf))
    return hf["max_window_layers"] < hf["num_hidden_layers"]
