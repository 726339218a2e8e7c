"""The sampling settings that a request leaves out. The terminal, Python, the server and evaluate.py all ask here."""

from collections.abc import Mapping
from typing import Any

from config import CHAT_TOKENS, SampleConfig, UserError

ADVISED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def advice_in(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """What a Hugging Face model's makers recommend, as fields of `SampleConfig`."""
    advice = {name: generation_config[name] for name in ADVISED if generation_config.get(name) is not None}
    if generation_config.get("do_sample") is False:
        advice["temperature"] = 0.0
    return advice


def sampling_for(given: Mapping[str, Any], generation_config: Mapping[str, Any], is_chat: bool) -> SampleConfig:
    """What was given comes first, then the model's advice, and last the defaults of `SampleConfig`."""
    advice = {name: value for name, value in advice_in(generation_config).items() if name not in given}
    try:
        SampleConfig(**advice)
    except UserError as error:
        raise UserError(f"in the model's generation_config.json, {error}; give that flag yourself") from None
    settings = {**advice, **given}
    if "temperature" in settings or "top_p" in settings:  # whoever chose these expects no further filter
        settings.setdefault("top_k", 0)
    if is_chat:
        settings.setdefault("max_new_tokens", CHAT_TOKENS)
    return SampleConfig(**settings)
