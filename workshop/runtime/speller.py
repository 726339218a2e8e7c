"""From tokens to text, one token at a time."""

import codecs
from collections.abc import Collection

from dataio.bpe import Tokenizer


class Speller:
    """`starts` holds where in the text each token begins. The tokens of one character all begin where it does."""

    def __init__(self, tokenizer: Tokenizer, opens_the_text: bool, shown: Collection[int] = ()) -> None:
        """A special token adds nothing to the text, unless it is among the `shown`."""
        self.tokenizer = tokenizer
        self.shown = shown
        self.utf8 = codecs.getincrementaldecoder("utf-8")("replace")  # waits for a character's last byte
        # SentencePiece spells a text's first word with a space that is not part of the text.
        self.drop_space = opens_the_text and not tokenizer.byte_level
        self.length = 0
        self.starts: list[int] = []

    def add(self, token: int) -> str:
        spelt = self.tokenizer.spelling(token) if token in self.shown else self.tokenizer.visible(token)
        breaks_a_character = bool(self.utf8.getstate()[0] and spelt) and spelt[0] & 0xC0 != 0x80
        self.starts.append(self.length + breaks_a_character)  # which then leaves a replacement character
        text = self.utf8.decode(spelt)
        if self.drop_space and text:
            text = text.removeprefix(" ")
            self.drop_space = False
        self.length += len(text)
        return text
