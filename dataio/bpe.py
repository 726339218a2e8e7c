"""Text to tokens and back, on top of the `tokenizers` library."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from config import UserError, require
from dataio.chat_template import ESCAPED_END, Messages, render

END_OF_TEXT = "<|endoftext|>"
MIN_VOCAB = 257  # every byte, and END_OF_TEXT

# A byte-level vocabulary spells a printable byte as itself, and the others as U+0100 onwards.
PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(PRINTABLE)))
}


def parse_tokenizer(text: str, source: object) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{source} does not hold a tokenizer: {error}") from None


class Tokenizer:
    """A byte-level BPE in which one special token both starts and ends a document."""

    chat_template: str | None = None
    named = {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT}  # what a chat template may call special tokens

    def __init__(self, inner: tokenizers.Tokenizer) -> None:
        self.inner = inner
        self.inner.encode_special_tokens = True  # a prompt that spells a special token is still text
        self.inner.no_truncation()
        self.inner.no_padding()
        self.vocab_size: int = inner.get_vocab_size()
        self.bos_id: int | None = inner.token_to_id(END_OF_TEXT)
        self.eos_id: int | None = self.bos_id
        self.eos_ids: frozenset[int] = frozenset(() if self.eos_id is None else (self.eos_id,))
        self.added = inner.get_added_tokens_decoder()
        self.byte_level = isinstance(inner.decoder, decoders.ByteLevel)

    @staticmethod
    def from_json(text: str, source: object) -> "Tokenizer":
        tokenizer = Tokenizer(parse_tokenizer(text, source))
        require(
            tokenizer.byte_level and tokenizer.eos_id is not None,
            f"{source} is not a byte-level tokenizer with the token {END_OF_TEXT}",
        )
        return tokenizer

    def to_json(self) -> str:
        return self.inner.to_str()

    def encode(self, text: str, bos: bool = False) -> list[int]:
        start = [self.bos_id] if bos and self.bos_id is not None else []
        return start + self.inner.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.inner.decode(list(ids))

    def encode_chat(self, messages: Messages, **template_options: object) -> list[int]:
        """The prompt for the assistant's next turn. The options, such as `enable_thinking`, go to the template."""
        if not self.chat_template:
            raise UserError("--chat needs a model with a chat template; this one only continues text")
        text = render(self.chat_template, self.escaped(messages), self.named, **self.escaped(template_options))
        return self.encode_rendered(text)

    def encode_rendered(self, text: str) -> list[int]:
        """A template's output, in which a special token's name means that token."""
        first, *turns = (part.replace(ESCAPED_END, END_OF_TEXT) for part in text.split(END_OF_TEXT))
        return self.encode(first) + [token for turn in turns for token in self.encode(turn, bos=True)]

    def escaped(self, value: Any) -> Any:
        """Messages or template options, made ready for the template. Ours does the escaping by itself."""
        return value

    def encode_parts(self, parts: list[str]) -> list[list[int]]:
        """The tokens of each part of a template's output. An answer's are then those that follow its very prompt."""
        return [self.encode_rendered(part) for part in parts]

    def spelling(self, token: int) -> bytes:
        """The bytes that a token stands for, which may be part of a character."""
        piece = self.inner.id_to_token(token)
        if piece is None:  # a row that only pads the model's vocabulary
            return b""
        if token in self.added:
            return piece.encode()
        if self.byte_level:  # a token with a character that spells no byte stands for itself, as the library reads it
            return bytes(BYTE_OF[char] for char in piece) if BYTE_OF.keys() >= set(piece) else piece.encode()
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):  # SentencePiece's spelling of a lone byte
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()

    def visible(self, token: int) -> bytes:
        """What a token adds to the output: its spelling, or nothing for a special token."""
        return b"" if token in self.added and self.added[token].special else self.spelling(token)

    @cached_property
    def spellings(self) -> list[bytes]:
        return [self.spelling(token) for token in range(self.vocab_size)]

    def same_vocabulary(self, other: "Tokenizer") -> bool:
        """Models of one family may name their special tokens differently, which does no harm."""
        return self.inner.get_vocab(with_added_tokens=False) == other.inner.get_vocab(with_added_tokens=False)


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Starts from all 256 bytes, so that any text can be encoded, seen in training or not."""
    require(vocab_size >= MIN_VOCAB, f"--vocab-size must be at least {MIN_VOCAB}, to hold every byte")
    inner = tokenizers.Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)  # GPT-2's split
    inner.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=24,  # or a repetitive text turns into a few tokens that are whole sentences
        show_progress=False,
    )
    inner.train_from_iterator(texts, trainer)
    return Tokenizer(inner)
