"""Which documents are for training, and which are held out for validation."""

import hashlib
import math
from array import array
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from config import DataConfig
from dataio import corpus
from dataio.chat_template import Messages
from support.console import note

HELD_OUT = 0.1
MAX_HELD_OUT, MAX_HELD_OUT_CONVERSATIONS = 1_000_000, 300  # the first in characters
STRETCH = 100_000  # smaller files are pooled to this many characters before their end is held out
# The tokenizer learns from a sample, as more takes memory and hardly changes the merges. Text without
# spaces, such as Chinese, takes by far the most, and is known by its bytes beyond one a character.
SAMPLE_CHARACTERS, SAMPLE_EXTRA_BYTES = 12_000_000, 6_000_000

Piece = str | Messages | None


class Split:
    """Decides, for each document, how many of its characters are for training and for validation.

    Without validation files, the end of each file is held out, so that every source has a part in
    it. All copies of a document are cut at the same place, so no copy gives held-out text away.
    Near-copies are not detected.
    Conversations are held out whole, and from all over a file, as files of them are often sorted by topic.
    """

    def __init__(self, cfg: DataConfig, train_files: list[Path], valid_files: list[Path], strict: bool = True) -> None:
        self.files = valid_files + train_files
        self.reader = corpus.Reader(self.files, cfg, strict)
        digests, sizes, chats, file_ends = array("Q"), array("q"), array("b"), []
        self.n_bytes = 0
        self.n_reasonings = 0
        self.needs_template = False
        extras = hashlib.sha256()  # of reasoning and weights, which do not tell one conversation from another
        for file in self.files:
            for document in self.reader.documents(file):
                chats.append(isinstance(document, list))
                digest, size = hashlib.blake2b(digest_size=8, person=b"chat" * chats[-1]), 0
                for piece in corpus.pieces_of(document):
                    digest.update(data := piece.encode())
                    size, self.n_bytes = size + len(piece), self.n_bytes + len(data)
                for number, message in enumerate(document if isinstance(document, list) else ()):
                    self.n_reasonings += "reasoning_content" in message
                    self.needs_template |= message["role"] == "user"
                    if len(message) > 2:
                        extras.update(repr((len(sizes), number, message)).encode())
                digests.append(int.from_bytes(digest.digest(), "little"))
                sizes.append(size)
            file_ends.append(len(sizes))
        summary = digests.tobytes() + str((file_ends, len(valid_files))).encode()
        if extras.digest() != hashlib.sha256().digest():
            summary += extras.digest()
        self.fingerprint = hashlib.sha256(summary).hexdigest()
        self.n_conversations = sum(chats)
        counts = f"{len(sizes) - self.n_conversations:,} document(s) and {self.n_conversations:,} conversation(s)"
        note(f"read {len(self.files) - len(self.reader.left_out):,} file(s): {counts}{self.reader.records.notes()}")

        _, firsts, kinds = np.unique(np.array(digests), return_index=True, return_inverse=True)
        original = firsts[kinds]  # each document's first copy
        self.is_first = original == np.arange(len(sizes))
        cuts, self.n_characters = np.array(sizes), sum(sizes)
        if valid_files:
            cuts[: file_ends[len(valid_files) - 1]] = 0
        else:
            is_chat = np.array(chats, bool)
            cuts = np.where(is_chat, cuts, cut_ends(cuts * (self.is_first & ~is_chat), file_ends))
            by_digest = firsts[is_chat[firsts]]  # which is a random order
            cuts[by_digest[: min(math.ceil(HELD_OUT * len(by_digest)), MAX_HELD_OUT_CONVERSATIONS)]] = 0
        self.cuts = cuts[original]

    def pieces(self, held_out: bool) -> Iterator[Piece]:
        """One side's conversations and text, with None before each document of text."""
        documents = (document for file in self.files for document in self.reader.documents(file))
        for document, cut, is_first in zip(documents, self.cuts, self.is_first, strict=False):
            if isinstance(document, list):
                if (cut == 0 and is_first) if held_out else cut > 0:
                    yield document
                continue
            started = False
            for piece in document if is_first or not held_out else ():
                part = piece[cut:] if held_out else piece[:cut]
                cut = max(0, cut - len(piece))
                if part and not started:
                    started = True
                    yield None
                if part:
                    yield part

    def sample(self) -> Iterator[str]:
        """Training text for the tokenizer, spread evenly over the corpus."""
        stride = 1 + max(
            self.n_characters // SAMPLE_CHARACTERS, (self.n_bytes - self.n_characters) // SAMPLE_EXTRA_BYTES
        )
        for piece in islice(filter(None, self.pieces(held_out=False)), 0, None, stride):
            yield from [piece] if isinstance(piece, str) else corpus.pieces_of(piece)


def cut_ends(sizes: np.ndarray, file_ends: list[int]) -> np.ndarray:
    """The characters that each document keeps for training once the end of each file is held out."""
    share = min(HELD_OUT, MAX_HELD_OUT / max(1, sizes.sum()))
    offsets = np.concatenate([[0], sizes.cumsum()])
    cuts, first = sizes.copy(), 0
    for end in file_ends:
        stretch = offsets[end] - offsets[first]
        if stretch >= STRETCH or end == len(sizes):
            boundary = offsets[end] - round(stretch * share)
            cuts[first:end] = np.clip(boundary - offsets[first:end], 0, sizes[first:end])
            first = end
    return cuts
