"""From documents to batches: tokenise once into files, and read windows."""

import hashlib
import json
import re
from array import array
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from config import DataConfig, flag, require
from dataio import synthetic
from dataio.bpe import Tokenizer, train_tokenizer
from dataio.chat_template import CHAT_TEMPLATE
from dataio.conversations import Segments, find_segments, lost_targets, masked_tokens, packed_window
from dataio.files import find_files, format_of
from dataio.messages import BARE_PROMPT, is_learned
from dataio.records import FORMATS
from dataio.saving import replacing, writing
from dataio.split import Piece, Split
from support.console import note, progress_bar
from support.settings import printable

CACHE_VERSION = 2
STREAMS, OFFSETS = ("train.bin", "valid.bin"), ("train.npy", "valid.npy")
SHOWN = 120  # tokens of the first example
FOR_ANSWERS = ("question_template", "answer_template", "no_chat")  # of DataConfig
NAMES = ("training", "validation")


@dataclass
class Corpus:
    tokenizer: Tokenizer
    train: np.ndarray  # memory-mapped token ids
    valid: np.ndarray
    valid_bytes: int
    prompt: str
    description: str
    fingerprint: str  # of the text, to notice when it changes
    starts: tuple[np.ndarray, ...] = ()  # with masked tokens: where the documents of `train` and `valid` start
    has_conversations: bool = False  # whether any is laid out by a chat template
    window: int = 0  # the tokens that the model reads at once
    cuts_conversations: bool = True  # an earlier version's run goes on with the windows that it began with

    def set_window(self, window: int, remedy: str = "add text") -> None:
        require(
            len(self.train) > window,
            f"the training text is too short: {len(self.train) - 1} tokens once validation text is set aside, and one "
            f"window needs {window}; {remedy}",
        )
        require(self.valid_bytes, "the validation text is empty; give --valid some text, or leave it out")
        self.window = window
        if self.starts:
            self.count_what_is_cut()

    def count_what_is_cut(self) -> None:
        for name, tokens, segments in zip(NAMES, (self.train, self.valid), self.segments, strict=True):
            longer = f"longer than the window of {self.window:,} tokens"
            remedy = f"a --max-seq-len of {max(each.longest for each in self.segments):,} would hold them all"
            require(len(segments.spans), f"every {name} question is {longer}; {remedy}")
            if segments.n_cut:
                lost = sum(map(len, lost_targets(tokens, segments)))
                note(
                    f"{segments.n_cut:,} {name} conversation(s) are {longer}: {lost:,} token(s) of their answers are "
                    f"cut off, and {segments.n_dropped:,} of them keep no answer; {remedy}"
                )
        for lost_tokens in lost_targets(self.valid, self.segments[1]):
            self.valid_bytes -= sum(len(self.tokenizer.visible(token)) for token in lost_tokens.tolist())

    def first_example(self) -> str:
        """As the model will see it, with the learned parts in ⟦brackets⟧. A long one loses its middle."""
        start, end = self.segments[0].spans[0] if self.starts else (0, SHOWN - 1)
        tokens = np.array(self.train[start : end + 1], np.int64)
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
    def segments(self) -> list[Segments]:
        """Of `train` and of `valid`."""
        streams = zip((self.train, self.valid), self.starts, strict=True)
        return [find_segments(tokens, starts, self.window, self.cuts_conversations) for tokens, starts in streams]

    def train_batch(self, seed: int, first: int, count: int) -> Tensor:
        """Windows `first` onwards of an endless fixed order, [count, window + 1]. There is no state to save."""
        cut = partial(packed_window, self.train, self.segments[0]) if self.starts else partial(text_window, self.train)
        return as_batch([cut(self.window, seed, index) for index in range(first, first + count)])

    def valid_batches(self) -> Iterator[Tensor]:
        """A conversation is scored by itself, as it would be answered."""
        if not self.starts:
            return valid_batches(self.valid, self.window, batch_size=2)
        return (as_batch([self.valid[start : end + 1]]) for start, end in self.segments[1].spans)

    def valid_sample(self, most: int, batch_size: int) -> list[Tensor]:
        """Batches of about `most` held-out tokens in all, in windows like those of training."""
        if not (self.starts and self.cuts_conversations):
            return list(valid_batches(thinned(self.valid, most, self.window), self.window, batch_size))
        segments = self.segments[1]
        count = max(1, min(most, segments.size) // self.window)
        windows = [packed_window(self.valid, segments, self.window, 0, index) for index in range(count)]
        return list(as_batch(windows).split(batch_size))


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
            return next(message["content"] for message in piece if message["role"] in ("user", BARE_PROMPT))[:200]
    text = next(split.sample(), "").lstrip()
    clause = re.match(r".{3,40}?[,，:：。\n]|.{1,32}(?=\s)|.{1,12}", text)
    return clause.group().rstrip() if clause else ""


def checksum(folder: Path, masks: bool) -> bytes:
    digest = hashlib.sha256()
    for name in ("corpus.json", *STREAMS, *(OFFSETS if masks else ())):
        with open(folder / name, "rb") as file:
            while chunk := file.read(2**20):
                digest.update(chunk)
    return digest.hexdigest().encode()


def has_masks(index: dict[str, Any]) -> bool:
    return len(index["key"]) > 2  # which then holds the chat template too


def read_index(folder: Path) -> dict[str, Any]:
    """What the folder's tokens were made from. It is empty if any file is missing or damaged."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        index = json.loads((folder / "corpus.json").read_text("utf-8"))
        if (folder / "checksum").read_bytes() == checksum(folder, has_masks(index)):
            return index
    return {}


def open_corpus(folder: Path, index: dict[str, Any], tokenizer: Tokenizer) -> Corpus:
    masks = has_masks(index)
    train, valid = (np.memmap(folder / name, token_type(tokenizer, masks), "r") for name in STREAMS)
    starts = tuple(np.load(folder / name) for name in OFFSETS if masks)
    return Corpus(tokenizer, train, valid, index["valid_bytes"], "", "", index["key"][1], starts, masks)


def prepare(
    cfg: DataConfig,
    out: Path,
    vocabulary: Tokenizer | int,
    fit_vocab: bool = False,
    template_options: Mapping[str, object] | None = None,
    strict: bool = True,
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
    split = Split(cfg, train_files, valid_files, strict)
    for name in FOR_ANSWERS:
        unused = f"{flag(name)} is for records with a question and an answer, and --data has none; leave it out"
        require(split.n_conversations or not getattr(cfg, name), unused)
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
    unused = "--template-option is for conversations, and --data has none; leave it out"
    require(split.needs_template or not template_options, unused)
    index, streams = folder / "corpus.json", [folder / name for name in STREAMS]
    saved = read_index(folder)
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
        with replacing(folder / "checksum") as unfinished:
            unfinished.write_bytes(checksum(folder, chat))

    tokenizer = Tokenizer.from_json(saved["tokenizer"], index) if isinstance(vocabulary, int) else vocabulary
    data = open_corpus(folder, saved, tokenizer)
    data.has_conversations = split.needs_template
    data.prompt = opening_words(split) if cfg.data else synthetic.PROMPT
    data.description = names if cfg.data else synthetic.DESCRIPTION
    return data


def has_records(cfg: DataConfig) -> bool:
    return any(format_of(file) in FORMATS for file in find_files(cfg.data + cfg.valid, cfg.encoding, cfg.raw))


def as_tokenised(out: Path, fingerprint: str, tokenizer: Tokenizer) -> Corpus | None:
    """The very tokens that a run began with, if its folder still holds them."""
    saved = read_index(out / "tokens")
    is_same = saved and saved["key"][:2] == [CACHE_VERSION, fingerprint] and saved["tokenizer"] == tokenizer.to_json()
    return open_corpus(out / "tokens", saved, tokenizer) if is_same else None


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
