"""Tiny random models of the Llama family, as transformers saves them."""

import json
from pathlib import Path

import pytest
import tokenizers
import torch

from workshop.models import hub

from helpers.common import byte_tokenizer

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 260,
    "hidden_size": 36,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 131072,
    "eos_token_id": 0,
    "bos_token_id": 0,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
GRANITE = {"embedding_multiplier": 12, "attention_multiplier": 0.2, "residual_multiplier": 0.263, "logits_scaling": 3}
ONLY_ATTENTION = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "mamba_n_heads": 2}
GRANITE4 = GRANITE | ONLY_ATTENTION | {"shared_intermediate_size": 44, "position_embedding_type": "rope"}
VARIANTS = {
    "llama2": ("Llama", torch.float16, {}),
    "llama3": ("Llama", torch.bfloat16, {"num_key_value_heads": 2, "head_dim": 16, "rope_parameters": LLAMA3_ROPE}),
    "smollm2": ("Llama", torch.bfloat16, {"num_key_value_heads": 3, "tie_word_embeddings": True}),
    "biased": ("Llama", torch.float32, {"attention_bias": True, "rms_norm_eps": 1e-2}),
    "qwen2": ("Qwen2", torch.bfloat16, {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    "qwen3": ("Qwen3", torch.bfloat16, {"num_key_value_heads": 2, "head_dim": 40}),
    "smollm3": ("SmolLM3", torch.bfloat16, {"num_key_value_heads": 2, "no_rope_layers": [0, 1], "pad_token_id": 0}),
    "mistral": ("Mistral", torch.bfloat16, {"num_key_value_heads": 2, "sliding_window": None}),
    "granite3": ("Granite", torch.bfloat16, GRANITE | {"attention_bias": True}),
    "granite4": (
        "GraniteMoeHybrid",
        torch.bfloat16,
        GRANITE4 | {"num_key_value_heads": 2, "tie_word_embeddings": True},
    ),
}
TEMPLATE = "{% for m in messages %}\n{{ bos_token }}{{ m.role }}: {{ m.content }}\n{% endfor %}\n"
TEMPLATE += "{% if add_generation_prompt %}bot:{% endif %}"


def saved(variant="smollm2", **changes):
    """Writes a random model and its tokenizer to the folder `model`, in shards. Returns transformers' float32 copy."""
    family, dtype, options = VARIANTS[variant]
    options = SIZES | options | changes
    model = getattr(transformers, f"{family}ForCausalLM")(getattr(transformers, f"{family}Config")(**options))
    for name, weight in model.named_parameters():
        weight.data.normal_(1 if "norm" in name else 0, 0.2)
    model.to(dtype).save_pretrained("model", max_shard_size="20KB")
    named = {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>", "chat_template": TEMPLATE}
    inner = tokenizers.Tokenizer.from_str(byte_tokenizer().to_json())
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **named).save_pretrained("model")
    return transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)


def edit(file, **changes):
    path = Path("model", file)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_logits_equal(theirs, name="model"):
    tokens = torch.randint(257, (1, 9))
    torch.testing.assert_close(hub.load(name)[0].forward_trunk(tokens)[1], theirs(tokens).logits, atol=1e-4, rtol=0)
