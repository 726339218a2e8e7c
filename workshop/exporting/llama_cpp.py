"""A model as a GGUF file for llama.cpp: float32, without the MTP modules, and with the chat template.

llama-server uses the template unasked, and llama-completion needs --jinja.
"""

import json
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from config import ModelConfig, require
from dataio.bpe import END_OF_TEXT, Tokenizer
from dataio.chat_template import ESCAPED_END, portable
from support.console import need, quoted
from workshop.models.deepseek_hf import hf_name

BLOCK = 32  # weights of a row that share a scale in Q8_0
need_gguf = partial(need, "gguf", "gguf", "--format gguf")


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


def splits_as_gpt2(description: dict[str, Any]) -> bool:
    """Whether llama.cpp's "gpt-2" tokenizer gives the tokens of this tokenizer.json."""
    splitting = description["pre_tokenizer"] or {}
    unescaping = {"type": "Replace", "pattern": {"String": ESCAPED_END}, "content": END_OF_TEXT}  # from `write_hf`
    return (
        bool(splitting.get("use_regex"))
        and not splitting.get("add_prefix_space")
        and not description["model"].get("ignore_merges")
        and description["normalizer"] in (None, unescaping)
    )


def token_type(tokenizer: Tokenizer, token: int) -> str:
    if token not in tokenizer.added:
        return "NORMAL"
    return "CONTROL" if tokenizer.added[token].special else "USER_DEFINED"


def quantize_command(file: Path) -> str:
    """llama-quantize stops at a matrix whose rows are not whole blocks, so the command keeps those in float16."""
    matrices = [each for each in need_gguf().GGUFReader(file).tensors if len(each.shape) > 1]
    uneven = {each.name.split(".")[-2] for each in matrices if each.shape[0] % BLOCK}
    kind, flags = "Q8_0", [f"--tensor-type {name}.weight=f16" for name in sorted(uneven)]
    if "token_embd" in uneven:  # the model's width, which nearly every matrix has
        kind, flags = "F16", []
    smaller = file.with_name(f"{file.stem}-{kind.lower()}.gguf")
    return " ".join(["llama-quantize", *flags, quoted(str(file)), quoted(str(smaller)), kind])


def write_gguf(
    weights: dict[str, Tensor], cfg: ModelConfig, tokenizer: Tokenizer, about: dict[str, str], out: Path
) -> None:
    gguf = need_gguf()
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
    require(splits_as_gpt2(description), "--format gguf needs a tokenizer that train.py made; use --format hf")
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
        "token_types": [gguf.TokenType[token_type(tokenizer, i)] for i in range(len(tokens))],
        "token_merges": merges or [f"{END_OF_TEXT} {END_OF_TEXT}"],  # llama.cpp needs one, and this never applies
        "bos_token_id": tokenizer.bos_id,
        "eos_token_id": tokenizer.eos_id,
        "add_bos_token": bool(tokenizer.encode("", bos=True)),
        "chat_template": tokenizer.chat_template and portable(tokenizer.chat_template),
    }
    writer = gguf.GGUFWriter(out, "deepseek2")
    for name, value in settings.items():
        if value is not None:
            getattr(writer, f"add_{name}")(value)
    # Always float32: given 16-bit weights llama.cpp rounds activations too. llama-quantize can narrow it.
    for name, tensor in gguf_tensors(weights, cfg, gguf).items():
        writer.add_tensor(name, tensor.float().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
