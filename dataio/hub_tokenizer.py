"""A Hugging Face model's tokenizer, with its start token, all its end tokens and its chat template."""

import json
from typing import Any

from config import require
from dataio.bpe import Tokenizer, parse_tokenizer


class HubTokenizer(Tokenizer):
    def __init__(self, text: str, options: dict[str, Any], configs: list[dict[str, Any]], source: str) -> None:
        """`options` is tokenizer_config.json; `configs` are config.json and generation_config.json."""
        super().__init__(parse_tokenizer(text, source))
        decoder = json.dumps(json.loads(text).get("decoder"), ensure_ascii=False)
        require(self.byte_level or "▁" in decoder, f"the tokenizer of {source} is neither byte-level nor SentencePiece")
        self.inner.encode_special_tokens = options.get("split_special_tokens", False)  # as transformers does
        named = {name: options.get(name) for name in ("bos_token", "eos_token", "unk_token", "pad_token")}
        self.named = {name: t["content"] if isinstance(t, dict) else t for name, t in named.items() if t}
        self.bos_id, self.eos_id = (
            self.inner.token_to_id(self.named.get(f"{end}_token", "")) for end in ("bos", "eos")
        )

        # A chat model often has one token that ends a turn and another that ends a document.
        listed = [self.eos_id, *(config.get("eos_token_id") for config in configs)]
        ends = [token for entry in listed for token in (entry if isinstance(entry, list) else [entry])]
        self.eos_ids = frozenset(token for token in ends if isinstance(token, int) and 0 <= token < self.vocab_size)

        template = options.get("chat_template")
        if isinstance(template, list):
            template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
        self.chat_template = template

    def encode(self, text: str, bos: bool = False) -> list[int]:
        """`bos` adds what the model was trained to find at the start, which for some is nothing."""
        return self.inner.encode(text, add_special_tokens=bos).ids

    def encode_rendered(self, text: str) -> list[int]:
        return self.encode(text)
