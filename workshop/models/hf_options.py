"""Reading a Hugging Face config.json. An option that would change the result is honoured or refused."""

from typing import Any

from config import require

ROPE_FIELDS = {
    "default": (),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


def require_supported(hf: dict[str, Any], **only: Any) -> None:
    """Each of these options, and a few that no model here has, may be absent or have this one value."""
    never = {"quantization_config": None, "hidden_act": "silu", "partial_rotary_factor": 1, "is_causal": True}
    for name, value in (never | only).items():
        require(hf.get(name, value) == value, f"the option {name}={hf.get(name)!r:.60} is not supported")
    require(not hf.get("auto_map"), "the option auto_map asks for the model's own code, which is never run")


def rope_options(hf: dict[str, Any], supported: tuple[str, ...]) -> dict[str, Any]:
    """transformers 4 wrote `rope_theta` and `rope_scaling`; version 5 writes `rope_parameters`."""
    rope = {"rope_theta": hf.get("rope_theta", 10000.0)} | (hf.get("rope_scaling") or hf.get("rope_parameters") or {})
    kind = rope.get("rope_type", rope.get("type", "default"))
    require(kind in supported, f"RoPE scaling of type {kind!r} is not supported")
    require_supported(rope)
    return {"rope_type": kind} | {name: float(rope[name]) for name in ("rope_theta", *ROPE_FIELDS[kind])}
