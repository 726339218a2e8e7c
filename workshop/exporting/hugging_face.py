"""A model as a folder for transformers, which runs it as `DeepseekV3ForCausalLM` with no custom code.

The weights keep their stored type. The MTP modules are included, though transformers neither runs nor saves them.
If there is a chat template, a plain prompt that spells the end-of-text token gets that token; a message never does.
"""

import json
from pathlib import Path
from typing import Any

import tokenizers
from torch import Tensor

from config import ModelConfig, require
from dataio.bpe import END_OF_TEXT, Tokenizer
from dataio.chat_template import ESCAPED_END, portable
from support.console import need
from workshop.models.deepseek_hf import hf_config, to_hf


def write_hf(
    weights: dict[str, Tensor], cfg: ModelConfig, tokenizer: Tokenizer, about: dict[str, str], out: Path
) -> None:
    safetensors = need("safetensors.torch", "hub", "--format hf")
    can_route = cfg.n_experts > 1 or cfg.n_dense_layers == cfg.n_layers
    require(can_route, "transformers needs two experts or more, and this model has --n-experts 1; use --format gguf")
    end = tokenizer.inner.token_to_id(END_OF_TEXT)
    has_our_ends = tokenizer.encode("", bos=True) == [end] and tokenizer.eos_ids == {end}
    require(has_our_ends, "this is a Hugging Face model already, with start or end tokens of its own; use it as it is")
    out.mkdir()
    tensors = {name: weight.clone() for name, weight in to_hf(weights, cfg).items()}  # experts share a stack
    (out / "model.safetensors").write_bytes(safetensors.save(tensors, metadata={"format": "pt"}))

    ends = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
    arithmetic = {"dtype": "float32"}  # which this project computes in, whatever the weights are stored in
    if cfg.dim % 4 or cfg.expert_dim % 4:  # the default multiplies only rows of whole 16 bytes
        arithmetic["experts_implementation"] = "eager"
    files: dict[str, dict[str, Any]] = {
        "config.json": hf_config(cfg) | ends | arithmetic | {"flashmini": about},
        "generation_config.json": ends | {"pad_token_id": tokenizer.eos_id},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": END_OF_TEXT,
            "eos_token": END_OF_TEXT,
            "pad_token": END_OF_TEXT,
            "split_special_tokens": not tokenizer.chat_template,  # a template spells out its special tokens
            "chat_template": tokenizer.chat_template and portable(tokenizer.chat_template),
            "model_max_length": cfg.max_seq_len,
        },
    }
    for name, contents in files.items():
        (out / name).write_text(json.dumps(contents, indent=2, ensure_ascii=False), "utf-8")
    inner = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{END_OF_TEXT} $A", special_tokens=[(END_OF_TEXT, tokenizer.bos_id or 0)]
    )
    own = inner.normalizer  # of a --tokenizer, or of an earlier export
    if tokenizer.chat_template and not (own and own.normalize_str(ESCAPED_END) == END_OF_TEXT):
        unescaping = tokenizers.normalizers.Replace(ESCAPED_END, END_OF_TEXT)
        inner.normalizer = tokenizers.normalizers.Sequence([unescaping, own]) if own else unescaping
    (out / "tokenizer.json").write_text(inner.to_str(pretty=True), "utf-8")
