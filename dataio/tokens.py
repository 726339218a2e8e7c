"""From documents to batches: hold out validation text, tokenise once into files, and read windows."""

import hashlib
import json
import math
import re
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import chain, groupby, islice, pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from config import DataConfig, require
from dataio import corpus, synthetic
from dataio.bpe import Tokenizer, train_tokenizer
from dataio.chat_template import CHAT_TEMPLATE, Messages
from dataio.conversations import has_targets, masked_tokens, packed_window, segment_edges
from dataio.files import find_files, format_of
from dataio.messages import is_learned
from dataio.records import FORMATS
from dataio.saving import replacing, writing
from support.console import note, progress_bar
from support.settings import printable

HELD_OUT = 0.1
MAX_HELD_OUT, MAX_HELD_OUT_CONVERSATIONS = 1_000_000, 300  # the first in characters
STRETCH = 100_000  # smaller files are pooled to this many characters before their end is held out
# The tokenizer learns from a sample, as more takes memory and hardly changes the merges. Text without
# spaces, such as Chinese, takes by far the most, and is known by its bytes beyond one a character.
SAMPLE_CHARACTERS, SAMPLE_EXTRA_BYTES = 12_000_000, 6_000_000
CACHE_VERSION = 2
SHOWN = 120  # tokens of the first example

Piece = str | Messages | None


@dataclass
class Corpus:
    tokenizer: Tokenizer
    train: np.ndarray  # memory-mapped token ids
    valid: np.ndarray
    valid_bytes: int
    prompt: str
    description: str
    fingerprint: str  # of the text, to notice when it changes
    starts: tuple[np.ndarray, ...] = ()  # with conversations: where the documents of `train` and `valid` start
    has_records: bool = False  # whether any of its files is a data set
    window: int = 0  # the tokens that the model reads at once

    @property
    def has_conversations(self) -> bool:
        return bool(self.starts)

    def set_window(self, window: int, remedy: str = "add text") -> None:
        require(
            len(self.train) > window,
            f"the training text is too short: {len(self.train) - 1} tokens once validation text is set aside, and one "
            f"window needs {window}; {remedy}",
        )
        require(self.valid_bytes, "the validation text is empty; give --valid some text, or leave it out")
        self.window = window
        if self.starts:
            firsts = np.isin(self.edges[0][:-1], self.starts[0])
            if count := (firsts & ~has_targets(self.train, self.edges[0])).sum():
                note(
                    f"warning: {count:,} conversation(s) have a question longer than the window of {window} tokens, so "
                    "their answers are learned without its beginning; raise --max-seq-len"
                )

    def first_example(self) -> str:
        """As the model will see it, with the learned parts in ⟦brackets⟧. A long one loses its middle."""
        end = self.starts[0][1] if self.starts else SHOWN - 1
        tokens = np.array(self.train[: end + 1], np.int64)
        tokens[0] = ~max(tokens[0], ~tokens[0])  # nothing predicts the first
        parts = [tokens] if len(tokens) <= SHOWN else [tokens[: SHOWN // 2], tokens[-SHOWN // 2 :]]
        return " … ".join(map(self.marked, parts))

    def marked(self, tokens: np.ndarray) -> str:
        text = ""
        for is_target, run in groupby(tokens.tolist(), lambda token: token >= 0):
            spelt = b"".join(self.tokenizer.spelling(max(token, ~token)) for token in run).decode(errors="replace")
            text += f"⟦{spelt}⟧" if is_target else spelt
        return printable(text)

    @cached_property
    def edges(self) -> list[np.ndarray]:
        return [segment_edges(starts, self.window) for starts in self.starts]

    @cached_property
    def segments(self) -> tuple[np.ndarray, int]:
        """The start and end of each training segment that has something to learn, and the tokens in them all."""
        edges = self.edges[0]
        segments = np.stack([edges[:-1], edges[1:]], axis=1)[has_targets(self.train, edges)]
        return segments, int(np.diff(segments).sum()) + 1

    def train_batch(self, seed: int, first: int, count: int) -> Tensor:
        """Windows `first` onwards of an endless fixed order, [count, window + 1]. There is no state to save."""
        cut = partial(packed_window, self.train, *self.segments) if self.starts else partial(text_window, self.train)
        return as_batch([cut(self.window, seed, index) for index in range(first, first + count)])

    def valid_batches(self) -> Iterator[Tensor]:
        """A conversation is scored by itself, as it would be answered."""
        if not self.starts:
            return valid_batches(self.valid, self.window, batch_size=2)
        return (as_batch([self.valid[start : end + 1]]) for start, end in pairwise(self.edges[1]))


class Split:
    """Decides, for each document, how many of its characters are for training and for validation.

    Without validation files, the end of each file is held out, so that every source has a part in
    it. All copies of a document are cut at the same place, so no copy gives held-out text away.
    Conversations are held out whole, and from all over a file, as files of them are often sorted by topic.
    """

    def __init__(self, cfg: DataConfig, train_files: list[Path], valid_files: list[Path]) -> None:
        self.files = valid_files + train_files
        self.reader = corpus.Reader(self.files, cfg)
        digests, sizes, chats, file_ends = array("Q"), array("q"), array("b"), []
        self.n_bytes = 0
        self.n_reasonings = 0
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


def suitable_vocab(n_bytes: int) -> int:
    """Grows with the root of the corpus, as a token that is seldom seen is never learnt."""
    return max(512, round(1.5 * n_bytes**0.5 / 256) * 256)


def write_tokens(
    pieces: Iterator[Piece],
    tokenizer: Tokenizer,
    path: Path,
    dtype: str,
    template_options: Mapping[str, object] | None = None,
) -> int:
    """Documents with the end-of-text token before, between and after them. Returns the bytes that are predicted.

    Where each document starts goes into a second file, for packing conversations.
    """
    n_bytes, n_tokens, starts = 0, 0, array("q")
    require(tokenizer.eos_ids, "this model names no end token to put between documents; use another")
    end = min(tokenizer.eos_ids) if tokenizer.eos_id is None else tokenizer.eos_id
    between = list(dict.fromkeys([end, *tokenizer.encode("", bos=True)]))  # a start token may be another
    with replacing(path) as unfinished, open(unfinished, "wb") as file:
        with progress_bar(desc=f"tokenising {path.stem}", unit="B", unit_scale=True, delay=2) as bar:
            while batch := list(islice(pieces, 512)):
                texts, ids = [piece for piece in batch if isinstance(piece, str)], list[int]()
                encoded = iter(tokenizer.inner.encode_batch_fast(texts, add_special_tokens=False))
                for piece in batch:
                    if isinstance(piece, str):
                        ids += next(encoded).ids
                    else:
                        starts.append(n_tokens + len(ids))
                        ids += masked_tokens(piece, tokenizer, end, template_options) if piece else between
                        texts += [message["content"] for message in piece or () if is_learned(message)]
                file.write(np.array(ids, dtype).tobytes())
                size = sum(len(text.encode()) for text in texts)
                n_bytes, n_tokens = n_bytes + size, n_tokens + len(ids)
                bar.update(size)
        file.write(np.array([end], dtype).tobytes())
    with replacing(path.with_suffix(".npy")) as unfinished, open(unfinished, "wb") as file:
        np.save(file, np.append(starts, n_tokens))
    return n_bytes


def token_type(tokenizer: Tokenizer, masks: bool) -> str:
    return "<i4" if masks else "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"


def opening_words(split: Split) -> str:
    """The checkpoint's example prompt: a held-out question, or else the start of the training text."""
    for piece in chain(split.pieces(held_out=True), split.pieces(held_out=False)) if split.n_conversations else ():
        if isinstance(piece, list):
            return next(message["content"] for message in piece if message["role"] == "user")[:200]
    text = next(split.sample(), "").lstrip()
    clause = re.match(r".{3,40}?[,，:：。\n]|.{1,32}(?=\s)|.{1,12}", text)
    return clause.group().rstrip() if clause else ""


def checksum(paths: tuple[Path, ...]) -> bytes:
    digest = hashlib.sha256()
    for path in filter(Path.exists, paths):
        with open(path, "rb") as file:
            while chunk := file.read(2**20):
                digest.update(chunk)
    return digest.hexdigest().encode()


def prepare(
    cfg: DataConfig,
    out: Path,
    vocabulary: Tokenizer | int,
    fit_vocab: bool = False,
    template_options: Mapping[str, object] | None = None,
) -> Corpus:
    """Tokenise into `out`/tokens, unless that holds this very text already, undamaged.

    `vocabulary` is a tokenizer, or the size of one to train; `fit_vocab` lowers it for a small corpus.
    """
    folder = out / "tokens"
    train_files, valid_files = (find_files(paths, cfg.encoding, cfg.raw) for paths in (cfg.data, cfg.valid))
    names = ", ".join(printable(file.name) for file in train_files[:3]) + (" and more" if len(train_files) > 3 else "")
    if not train_files:
        folder.mkdir(parents=True, exist_ok=True)
        with writing(folder / "synthetic.txt"):
            train_files = [synthetic.write_stories(folder / "synthetic.txt")]
    split = Split(cfg, train_files, valid_files)
    if isinstance(vocabulary, int) and fit_vocab:
        vocabulary = min(vocabulary, suitable_vocab(split.n_bytes))

    chat = split.n_conversations > 0
    key: list[object] = [CACHE_VERSION, split.fingerprint]
    if chat:
        template = (isinstance(vocabulary, Tokenizer) and vocabulary.chat_template) or CHAT_TEMPLATE
        key += [template, dict(template_options or {})]
        if split.n_reasonings and "reasoning_content" not in template:
            note(
                f"left out the reasoning of {split.n_reasonings:,} answer(s), as the chat template has no place for it"
            )
    require(chat or not template_options, "--template-option is for conversations, and --data has none; leave it out")
    index, streams = folder / "corpus.json", (folder / "train.bin", folder / "valid.bin")
    offsets = [path.with_suffix(".npy") for path in streams if chat]
    files, seal = (index, *streams, *offsets), folder / "checksum"
    saved = json.loads(index.read_text("utf-8")) if seal.exists() and seal.read_bytes() == checksum(files) else {}
    same_tokens = (
        saved.get("vocab_size") == vocabulary
        if isinstance(vocabulary, int)
        else saved.get("tokenizer") == vocabulary.to_json()
    )
    if not same_tokens or saved.get("key") != key:
        folder.mkdir(parents=True, exist_ok=True)
        index.touch()  # which marks `out` as a run's, so that --data passes over its files
        note(f"tokenising {split.n_bytes / 1e6:.2f} MB of text")
        tokenizer = train_tokenizer(split.sample(), vocabulary) if isinstance(vocabulary, int) else vocabulary
        write = partial(write_tokens, dtype=token_type(tokenizer, chat), template_options=template_options)
        write(split.pieces(held_out=False), tokenizer, streams[0])
        saved = {
            "key": key,
            "vocab_size": vocabulary if isinstance(vocabulary, int) else None,
            "tokenizer": tokenizer.to_json(),
            "valid_bytes": write(split.pieces(held_out=True), tokenizer, streams[1]),
        }
        with replacing(index) as unfinished:
            unfinished.write_text(json.dumps(saved), "utf-8")
        with replacing(seal) as unfinished:
            unfinished.write_bytes(checksum(files))

    tokenizer = Tokenizer.from_json(saved["tokenizer"], index) if isinstance(vocabulary, int) else vocabulary
    train, valid = (np.memmap(path, token_type(tokenizer, chat), "r") for path in streams)
    starts = tuple(map(np.load, offsets))
    prompt, description = (opening_words(split), names) if cfg.data else (synthetic.PROMPT, synthetic.DESCRIPTION)
    has_records = any(format_of(file) in FORMATS for file in split.files)
    return Corpus(
        tokenizer, train, valid, saved["valid_bytes"], prompt, description, split.fingerprint, starts, has_records
    )


@lru_cache(maxsize=2)
def epoch_starts(n_tokens: int, window: int, seed: int, epoch: int) -> np.ndarray:
    """Where one pass's windows start: shuffled, and shifted so that each pass cuts the text anew."""
    rng = np.random.default_rng([seed, epoch])
    spare = n_tokens - 1 - window * windows_per_epoch(n_tokens, window)
    return rng.permutation(windows_per_epoch(n_tokens, window)) * window + rng.integers(spare + 1)


def windows_per_epoch(n_tokens: int, window: int) -> int:
    return max(1, (n_tokens - 1) // window - 1)  # one is left over, as room for the shift


def text_window(tokens: np.ndarray, window: int, seed: int, index: int) -> np.ndarray:
    epoch, place = divmod(index, windows_per_epoch(len(tokens), window))
    return tokens[epoch_starts(len(tokens), window, seed, epoch)[place] :][: window + 1]


def as_batch(windows: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(windows).astype(np.int64))


def thinned(tokens: np.ndarray, most: int, window: int) -> np.ndarray:
    """About `most` tokens, in whole windows from all over the text, so that every source has a part."""
    count = max(1, most // window)
    if len(tokens) <= count * window + 1:
        return tokens
    starts = np.linspace(0, len(tokens) - window - 1, count).astype(int)
    return np.concatenate([*(tokens[start : start + window] for start in starts), tokens[-1:]])


def valid_batches(tokens: np.ndarray, window: int, batch_size: int) -> Iterator[Tensor]:
    """Windows that predict every token but the first exactly once."""
    whole = (len(tokens) - 1) // window
    for first in range(0, whole, batch_size):
        rows = [tokens[i * window : (i + 1) * window + 1] for i in range(first, min(first + batch_size, whole))]
        yield as_batch(rows)
    if len(tokens) - whole * window > 1:
        yield as_batch([tokens[whole * window :]])
