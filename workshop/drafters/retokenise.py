"""Tokenising the end of a text as it changes, at a cost that ignores the text's length."""

from bisect import bisect_left
from codecs import utf_8_decode
from itertools import accumulate

from dataio.bpe import Tokenizer


def whole_characters(data: bytes) -> tuple[bytes, bytes]:
    """The valid UTF-8 in `data`, and the bytes at its end that still wait for the rest of their character."""
    text, used = utf_8_decode(data, "ignore", False)
    return text.encode(), data[used:]


def placed_tokens(tokenizer: Tokenizer, text: bytes, end: int) -> tuple[list[int], list[int]]:
    """The tokens of a text that ends at the offset `end`, and the offset at which each starts.

    Offsets are counted back from the end, because SentencePiece puts a space of its own before the text.
    """
    tokens = tokenizer.encode(text.decode(errors="ignore"))
    lengths = [len(tokenizer.spelling(token)) for token in reversed(tokens)]
    return tokens, [end - distance for distance in accumulate(lengths)][::-1]


class Transcript:
    """A prompt and the text after it, both as bytes and as one tokenizer's tokens."""

    WINDOW = 8  # tokens before a change that are encoded again, as more text can change how they split

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self.tokenizer, self.tokens = tokenizer, list(prompt)
        spellings = [tokenizer.spelling(token) for token in prompt]
        self.text = bytearray().join(spellings)
        self.starts = [*accumulate(map(len, spellings), initial=0)][:-1]
        # The prompt's special tokens stay as they are, since their names might be encoded as text.
        self.fixed = max((i + 1 for i, token in enumerate(prompt) if token in tokenizer.added), default=0)

    def rewrite(self, kept: int, more: bytes) -> int:
        """Put `more` after the first `kept` bytes. Returns how many tokens are sure to be unchanged."""
        first = max(self.fixed, bisect_left(self.starts, kept) - self.WINDOW)
        while first > self.fixed and self.text[self.starts[first]] & 0xC0 == 0x80:  # inside a character
            first -= 1
        boundaries = [*self.starts[first:], len(self.text)]
        start = boundaries[0]
        self.text[kept:] = more
        tokens, starts = placed_tokens(self.tokenizer, bytes(self.text[start:]), len(self.text))
        # The new tokens take over at the first boundary that they share with the old ones.
        old = {offset: i for i, offset in enumerate(boundaries, start=first) if offset <= kept}
        joint, skipped = next(((old[at], i) for i, at in enumerate(starts) if at in old), (first, 0))
        self.tokens[joint:] = tokens[skipped:]
        self.starts[joint:] = [max(start, offset) for offset in starts[skipped:]]
        return joint
