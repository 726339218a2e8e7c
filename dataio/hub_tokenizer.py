"""A Hugging Face model's tokenizer, with its start token, all its end tokens and its chat template.

Tokens come from tokenizer.json. For Llama 2 and TinyLlama, transformers 5 departs from that file by a space after a
special token, and we do not. A special token that a plain prompt spells counts as that token, as in transformers. In a
chat message it stays text. In a tool's result or description, so does an added tag that is not special, as
`<tool_call>` seldom is. A model may have more rows than tokens; those only pad it, and are never sampled.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import accumulate
from typing import Any

import tokenizers

from config import require
from dataio.bpe import Tokenizer, parse_tokenizer
from dataio.chat_template import Messages
from dataio.hub_files import Repository, reading_json

ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
MARK = "\ud801"  # half of a surrogate pair, which no text that has been read holds


def add_listed_tokens(inner: tokenizers.Tokenizer, options: dict[str, Any], named: list[str], rows: int | None) -> None:
    """Add the tokens that only tokenizer_config.json lists, in transformers' order, while the model has rows."""
    listed = sorted((options.get("added_tokens_decoder") or {}).items(), key=lambda entry: int(entry[0]))
    tokens = {entry["content"]: tokenizers.AddedToken(**entry) for _, entry in listed}
    known = {token.content for token in inner.get_added_tokens_decoder().values()} | tokens.keys()
    extra = options.get("extra_special_tokens") or options.get("additional_special_tokens") or []
    for name in (*named, *map(content_of, extra.values() if isinstance(extra, dict) else extra)):
        if name not in known:
            tokens[name] = tokenizers.AddedToken(name, special=True)
    new = [name for name in tokens if inner.token_to_id(name) is None]
    beyond = new[max(0, rows - inner.get_vocab_size()) :] if new and rows else []
    inner.add_tokens([token for name, token in tokens.items() if name not in beyond])


def content_of(token: str | dict[str, str]) -> str:
    return token["content"] if isinstance(token, dict) else token


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest first."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(spellings, key=len, reverse=True))) or '(?!)'})")


class Marked(str):
    """SmolLM3's template prints a tool as Python does, which would spell each mark out."""

    def __repr__(self) -> str:
        return re.sub(r"(\\\\)|\\ud801", lambda found: found[1] or MARK, super().__repr__())


def in_hex(value: Any, spellings: re.Pattern[str]) -> Any:
    """Each of the spellings, in any string here, is put in hex between two marks."""
    if isinstance(value, str):
        text = spellings.sub(lambda found: MARK + found[0].encode().hex() + MARK, value)
        return Marked(text) if MARK in text else text
    if isinstance(value, Mapping):
        return {in_hex(key, spellings): in_hex(each, spellings) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [in_hex(each, spellings) for each in value]
    return value


class HubTokenizer(Tokenizer):
    def __init__(self, text: str, options: dict[str, Any], configs: list[dict[str, Any]], source: str) -> None:
        """`options` is tokenizer_config.json; `configs` are config.json and generation_config.json."""
        inner = parse_tokenizer(text, source)
        named = {f"{role}_token": options.get(f"{role}_token") for role in ROLES}
        self.named = {name: content_of(token) for name, token in named.items() if token}
        add_listed_tokens(inner, options, list(self.named.values()), configs[0].get("vocab_size") if configs else None)
        super().__init__(inner)
        decoder = json.dumps(json.loads(text).get("decoder"), ensure_ascii=False)
        require(self.byte_level or "▁" in decoder, "its tokenizer is neither byte-level nor SentencePiece")
        self.inner.encode_special_tokens = options.get("split_special_tokens", False)  # as transformers does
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

    @cached_property
    def special(self) -> re.Pattern[str]:
        return any_of(token.content for token in self.added.values() if token.special)

    @cached_property
    def tags(self) -> re.Pattern[str]:
        return any_of(token.content for token in self.added.values() if token.content.startswith("<"))

    def escaped(self, value: Any) -> Any:
        """Only the template may write a special token."""
        return in_hex(value, self.special)

    def encode_chat(self, messages: Messages, **template_options: object) -> list[int]:
        """What tools say may come from anywhere, so it gets to write no tag at all."""
        messages = [in_hex(message, self.tags) if message.get("role") == "tool" else message for message in messages]
        if "tools" in template_options:
            template_options["tools"] = in_hex(template_options["tools"], self.tags)
        return super().encode_chat(messages, **template_options)

    @cached_property
    def literal(self) -> tokenizers.Tokenizer:
        """A copy that knows no special token. It is a copy since another thread may be using the first."""
        literal = tokenizers.Tokenizer.from_str(self.inner.to_str())
        literal.encode_special_tokens = True
        return literal

    def encode_parts(self, parts: list[str]) -> list[list[int]]:
        """They are encoded as one text, as transformers does. A token that spans two parts goes to the later."""
        text = "".join(parts)
        if MARK in text:
            return super().encode_parts(parts)
        encoding = self.inner.encode(text, add_special_tokens=False)
        ends = list(accumulate(map(len, parts)))
        tokens: list[list[int]] = [[] for _ in parts]
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            tokens[min(bisect_left(ends, max(end, start + 1)), len(parts) - 1)].append(token)
        return tokens

    def encode_rendered(self, text: str) -> list[int]:
        if MARK not in text:
            return self.encode(text)
        by_spelling = {added.content: token for token, added in self.added.items()}
        ids = []
        for number, part in enumerate(self.special.split(text)):
            if number % 2:  # one of the template's own
                ids.append(by_spelling[part])
                continue
            for piece in re.sub(f"{MARK}((?:[0-9a-f]{{2}})+){MARK}", self.typed, part).split(MARK):
                ids += self.literal.encode(piece, add_special_tokens=False).ids
        return ids

    def typed(self, found: re.Match[str]) -> str:
        """What was put in hex. `literal` knows the tags that are not special, so a mark cuts such a one in two."""
        text = bytes.fromhex(found[1]).decode()
        return text if self.special.fullmatch(text) else text[0] + MARK + text[1:]


def hub_tokenizer(repository: Repository) -> HubTokenizer:
    configs = [repository.json(file, required=False) for file in ("config.json", "generation_config.json")]
    options = repository.json("tokenizer_config.json", required=False)
    if "added_tokens_decoder" not in options:  # older folders name their special tokens apart
        options |= repository.json("special_tokens_map.json", required=False)
    if template := repository.find("chat_template.jinja", required=False):
        options["chat_template"] = template.read_text("utf-8-sig")
    text = json.dumps(repository.json("tokenizer.json"))
    with reading_json("tokenizer_config.json", repository.name):
        return HubTokenizer(text, options, configs, "tokenizer.json")
