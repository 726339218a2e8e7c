"""Write a model or a drafter for other runtimes, or a LoRA-Inject drafter with its adapters merged.

python export.py --format hf      # a folder for transformers, which --ckpt also reads
python export.py --format gguf    # a file for llama.cpp
python export.py --format hf --draft checkpoints/dflash-published   # a folder like those of DFlash's authors
python export.py --format merged --draft checkpoints/lora-inject    # a drafter that needs no merging on load
"""

import json
from pathlib import Path
from typing import Any

from support.cli import Flags, run_script

import tokenizers
import torch
from torch import Tensor

from config import ExportConfig, ModelConfig, UserError, require
from dataio import checkpoint, drafter_file
from dataio.chat_template import ESCAPED_END
from dataio.loading import default_model, open_model
from dataio.saving import creating
from dataio.tokenizer import END_OF_TEXT, Tokenizer
from model import DeepSeekFlashMini
from support.console import need, note, printable
from zoo.deepseek_hf import hf_config, hf_name, to_hf
from zoo.stock import changed_arithmetic, changed_weights


def write_hf(
    weights: dict[str, Tensor], cfg: ModelConfig, tokenizer: Tokenizer, about: dict[str, str], out: Path
) -> None:
    safetensors = need("safetensors.torch", "hub", "--format hf")
    out.mkdir()
    tensors = {name: weight.clone() for name, weight in to_hf(weights, cfg).items()}  # experts share a stack
    (out / "model.safetensors").write_bytes(safetensors.save(tensors, metadata={"format": "pt"}))

    ends = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
    files: dict[str, dict[str, Any]] = {
        # float32 is what this project computes in, whatever the weights are stored in.
        "config.json": hf_config(cfg) | ends | {"dtype": "float32", "flashmini": about},
        "generation_config.json": ends | {"pad_token_id": tokenizer.eos_id},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": END_OF_TEXT,
            "eos_token": END_OF_TEXT,
            "pad_token": END_OF_TEXT,
            "split_special_tokens": not tokenizer.chat_template,  # a template spells out its special tokens
            "chat_template": tokenizer.chat_template,
            "model_max_length": cfg.max_seq_len,
        },
    }
    for name, contents in files.items():
        (out / name).write_text(json.dumps(contents, indent=2, ensure_ascii=False), "utf-8")
    inner = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{END_OF_TEXT} $A", special_tokens=[(END_OF_TEXT, tokenizer.bos_id or 0)]
    )
    if tokenizer.chat_template:
        inner.normalizer = tokenizers.normalizers.Replace(ESCAPED_END, END_OF_TEXT)
    (out / "tokenizer.json").write_text(inner.to_str(pretty=True), "utf-8")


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


def export(ckpt: str, format: str, out: Path) -> None:
    model, tokenizer, contents = open_model(ckpt)
    if not isinstance(model, DeepSeekFlashMini):
        raise UserError(f"{ckpt} is not a DeepSeek-Flash-Mini model; only those can be exported")
    edit = changed_weights(model) or changed_arithmetic(model.cfg, with_mtp=format == "hf" and model.cfg.n_mtp > 0)
    require(not edit, f"{edit}, and --format {format} can describe only the unedited architecture")
    if any(weight.dtype == torch.bfloat16 for weight in contents["model"].values()):
        model.bfloat16()  # back to how it was stored
    about = {"prompt": contents["prompt"], "trained_on": printable(contents["trained_on"])}
    with creating(out) as partial:
        {"hf": write_hf, "gguf": write_gguf}[format](model.state_dict(), model.cfg, tokenizer, about, partial)


def publish(ckpt: str | None, draft: str, out: Path) -> None:
    """Nothing of the target's is written, and no code: servers know the architecture by its name."""
    safetensors = need("safetensors.torch", "hub", "--format hf")
    path, baseline = drafter_file.split_name(draft)
    require(not baseline, f"a baseline cannot be exported; give --draft {path}")
    contents = checkpoint.read_any(path)
    remedy = "for a LoRA-Inject drafter give --format merged, or train one with distill.py --drafter dflash-published"
    require("layout" in contents, f"{draft} does not have the published architecture; {remedy}")
    network = drafter_file.unpack(contents, draft, open_model(ckpt or contents["target"], resident=False)[0])
    layout = {key: value for key, value in contents["layout"].items() if key not in ("auto_map", "torch_dtype")}
    with creating(out) as partial:
        partial.mkdir()
        (partial / "model.safetensors").write_bytes(safetensors.save(network.stored(), metadata={"format": "pt"}))
        (partial / "config.json").write_text(json.dumps(layout | {"dtype": "float32"}, indent=2), "utf-8")


def merge(ckpt: str | None, draft: str, out: Path) -> None:
    path, baseline = drafter_file.split_name(draft)
    require(not baseline, f"a baseline cannot be merged; give --draft {path}")
    contents = checkpoint.read_any(path)
    has_adapters = contents.get("drafter", {}).get("drafter") == "lora-inject"
    require(has_adapters, f"{draft} is not a LoRA-Inject drafter, so it has no adapters to merge")
    network = drafter_file.unpack(contents, draft, open_model(ckpt or contents["target"])[0]).for_decoding()
    with creating(out) as partial:
        checkpoint.write(drafter_file.pack(network, contents["target"], contents.get("trained_on", "")), partial)


def main(argv: list[str] | None = None) -> None:
    cfg = Flags(__doc__, ExportConfig, argv=argv).build(ExportConfig)
    require(cfg.draft or cfg.format != "merged", "--format merged and --draft go together; give both")
    require(not cfg.draft or cfg.format != "gguf", "--format gguf is for models; with --draft, use hf or merged")
    name = {"hf": "drafter" if cfg.draft else "hf", "gguf": "model.gguf", "merged": "merged.pt"}[cfg.format]
    out = Path(cfg.out or f"exported/{name}").expanduser().absolute()
    if cfg.format != "hf" and out.is_dir():
        out /= name
    if cfg.draft:
        (merge if cfg.format == "merged" else publish)(cfg.ckpt, cfg.draft, out)
    else:
        export(cfg.ckpt or default_model(), cfg.format, out)
    note(f"wrote {cfg.draft or cfg.ckpt or default_model()} to {out}")


if __name__ == "__main__":
    run_script(main)
