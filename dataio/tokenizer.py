"""The public names for tokenizers. The class itself is in bpe.py, which knows nothing of checkpoints."""

from dataio.bpe import BYTE_OF, END_OF_TEXT, MIN_VOCAB, Tokenizer, parse_tokenizer, train_tokenizer
from dataio.loading import open_tokenizer

__all__ = ["BYTE_OF", "END_OF_TEXT", "MIN_VOCAB", "Tokenizer", "load_tokenizer", "parse_tokenizer", "train_tokenizer"]


def load_tokenizer(path: object) -> Tokenizer:
    """From a tokenizer.json, or from anything that --ckpt may name."""
    return open_tokenizer(path)
