"""A model as a folder for transformers."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from torch import Tensor

from config import ModelConfig
from dataio.bpe import END_OF_TEXT, Tokenizer
from dataio.chat_template import ESCAPED_END
from support.console import need
from workshop.models.deepseek_hf import hf_config, to_hf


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
