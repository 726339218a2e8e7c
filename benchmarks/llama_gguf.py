"""A Llama model as a GGUF file, so that llama.cpp can race on the same weights."""

import json
from pathlib import Path

import gguf
from torch import Tensor

from config import require
from dataio.bpe import Tokenizer
from workshop.models.llama import Llama

NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


def can_write(model: Llama, tokenizer: Tokenizer) -> bool:
    cfg = model.cfg
    known_rope = cfg.unrotated in ((), tuple(range(3, cfg.n_layers, 4)))  # llama.cpp's SmolLM3 skips each fourth layer
    plain_rope = known_rope and cfg.rope["rope_type"] == "default"
    return tokenizer.byte_level and not (cfg.biased or cfg.qk_norm) and plain_rope


def interleaved(weight: Tensor, head_dim: int) -> Tensor:
    """llama.cpp rotates adjacent numbers, where these checkpoints pair one from each half."""
    return weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


def write_f16(model: Llama, tokenizer: Tokenizer, out: Path) -> Path:
    require(can_write(model, tokenizer), "only plain Llama models with a byte-level tokenizer, such as SmolLM2 or 3")
    cfg, merges = model.cfg, json.loads(tokenizer.to_json())["model"]["merges"]
    architecture, pre_tokenizer = ("smollm3", "smaug-bpe") if cfg.unrotated else ("llama", "smollm")
    settings = {
        "context_length": cfg.max_seq_len,
        "embedding_length": cfg.dim,
        "block_count": cfg.n_layers,
        "feed_forward_length": cfg.mlp_dim,
        "head_count": cfg.n_heads,
        "head_count_kv": cfg.n_kv_heads,
        "key_length": cfg.head_dim,
        "value_length": cfg.head_dim,
        "layer_norm_rms_eps": cfg.norm_eps,
        "rope_dimension_count": cfg.head_dim,
        "rope_freq_base": cfg.rope["rope_theta"],
        "tokenizer_model": "gpt2",
        "tokenizer_pre": pre_tokenizer,
        "token_list": [tokenizer.inner.id_to_token(i) or f"[PAD{i}]" for i in range(cfg.vocab_size)],
        "token_types": [
            gguf.TokenType.CONTROL if i in tokenizer.added else gguf.TokenType.NORMAL for i in range(cfg.vocab_size)
        ],
        "add_bos_token": False,
        "token_merges": [" ".join(pair) for pair in merges],
        "eos_token_id": tokenizer.eos_id,
    }
    tensors = {"token_embd": model.embed, "output_norm": model.final_norm} | (
        {} if cfg.tied else {"output": model.head}
    )
    for i, layer in enumerate(model.layers):
        for ours, theirs in NAMES.items():
            weight = layer[f"{ours}.weight"]
            tensors[f"blk.{i}.{theirs}"] = (
                interleaved(weight, cfg.head_dim) if theirs in ("attn_q", "attn_k") else weight
            )

    writer = gguf.GGUFWriter(out, architecture)
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", (tensor.half() if tensor.ndim > 1 else tensor.float()).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out
