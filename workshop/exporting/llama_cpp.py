"""A model as a GGUF file for llama.cpp."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor

from config import ModelConfig, require
from dataio.bpe import END_OF_TEXT, Tokenizer
from dataio.chat_template import ESCAPED_END
from support.console import need
from workshop.models.deepseek_hf import hf_name


def gguf_tensors(weights: dict[str, Tensor], cfg: ModelConfig, gguf: Any) -> dict[str, Tensor]:
    """The trunk only. llama.cpp runs the absorbed path, so U_K and U_V are stored apart."""
    tensors = {hf_name(name, cfg): weight for name, weight in weights.items() if not name.startswith("mtp.")}
    for i in range(cfg.n_layers):
        attn = f"model.layers.{i}.self_attn"
        kv_up = tensors.pop(f"{attn}.kv_b_proj.weight").unflatten(0, (cfg.n_heads, -1))
        u_k, u_v = kv_up.split([cfg.nope_dim, cfg.v_dim], 1)
        tensors |= {f"{attn}.k_b_proj.weight": u_k.mT, f"{attn}.v_b_proj.weight": u_v}
    # The library knows transformers' names, given that experts stay in one stack and a bias ends in ".bias".
    rename = gguf.get_tensor_name_map(gguf.MODEL_ARCH.DEEPSEEK2, cfg.n_layers).get_name
    tensors = {name.replace("{}.", "").replace("_bias", ".bias"): weight for name, weight in tensors.items()}
    return {rename(name, try_suffixes=(".weight", ".bias")): weight for name, weight in tensors.items()}


def write_gguf(
    weights: dict[str, Tensor], cfg: ModelConfig, tokenizer: Tokenizer, about: dict[str, str], out: Path
) -> None:
    gguf = need("gguf", "gguf", "--format gguf")
    require(cfg.q_rank, "llama.cpp needs a compressed query, and this model has --q-rank 0; use --format hf")
    require(
        cfg.norm_eps == 1e-6, "llama.cpp has one epsilon for all norms, so it needs --norm-eps 1e-6; use --format hf"
    )
    lite = cfg.n_layers in (26, 27) or (cfg.n_layers, cfg.vocab_size) == (48, 128256)
    require(not lite, f"llama.cpp takes a model of {cfg.n_layers} layers for DeepSeek-V2-Lite; use --format hf")
    require(
        cfg.n_layers <= 512 and cfg.n_experts <= 1024, "llama.cpp holds 512 layers of 1024 experts; use --format hf"
    )
    grouped = cfg.n_active_groups < cfg.n_groups  # otherwise groups change nothing, and llama.cpp rejects them
    description = json.loads(tokenizer.to_json())
    unescaping = {"type": "Replace", "pattern": {"String": ESCAPED_END}, "content": END_OF_TEXT}  # from `write_hf`
    splits_as_gpt2 = description["pre_tokenizer"].get("use_regex") and description["normalizer"] in (None, unescaping)
    require(splits_as_gpt2, "--format gguf needs a tokenizer that train.py made; use --format hf")
    tokens = [tokenizer.inner.id_to_token(i) or f"[PAD{i}]" for i in range(cfg.vocab_size)]
    merges = [" ".join(pair) for pair in description["model"]["merges"]]
    settings = {
        "name": "DeepSeek-Flash-Mini",
        "description": f"Trained on {about['trained_on']}",
        "vocab_size": cfg.vocab_size,
        "context_length": cfg.max_seq_len,
        "embedding_length": cfg.dim,
        "block_count": cfg.n_layers,
        "layer_norm_rms_eps": cfg.norm_eps,
        "head_count": cfg.n_heads,
        "head_count_kv": 1,
        "q_lora_rank": cfg.q_rank,
        "kv_lora_rank": cfg.kv_rank,
        "key_length": cfg.kv_rank + cfg.rope_dim,
        "value_length": cfg.kv_rank,
        "key_length_mla": cfg.nope_dim + cfg.rope_dim,
        "value_length_mla": cfg.v_dim,
        "rope_dimension_count": cfg.rope_dim,
        "rope_freq_base": cfg.rope_theta,
        "leading_dense_block_count": cfg.n_dense_layers,
        "feed_forward_length": cfg.dense_dim,
        "expert_count": cfg.n_experts,
        "expert_used_count": cfg.n_active,
        "expert_shared_count": cfg.n_shared,
        "expert_feed_forward_length": cfg.expert_dim,
        "expert_group_count": cfg.n_groups if grouped else 0,
        "expert_group_used_count": cfg.n_active_groups if grouped else 0,
        "expert_weights_scale": cfg.route_scale,
        "expert_weights_norm": True,
        "expert_gating_func": gguf.ExpertGatingFuncType.SIGMOID,
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "gpt-2",
        "token_list": tokens,
        "token_types": [
            gguf.TokenType.CONTROL if i in tokenizer.added else gguf.TokenType.NORMAL for i in range(len(tokens))
        ],
        "token_merges": merges or [f"{END_OF_TEXT} {END_OF_TEXT}"],  # llama.cpp needs one, and this never applies
        "bos_token_id": tokenizer.bos_id,
        "eos_token_id": tokenizer.eos_id,
        "add_bos_token": True,
        **({"chat_template": tokenizer.chat_template} if tokenizer.chat_template else {}),
    }
    writer = gguf.GGUFWriter(out, "deepseek2")
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    # Always float32: given 16-bit weights llama.cpp rounds activations too. llama-quantize can narrow it.
    for name, tensor in gguf_tensors(weights, cfg, gguf).items():
        writer.add_tensor(name, tensor.float().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
