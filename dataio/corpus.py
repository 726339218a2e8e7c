"""People's files as a stream of documents, each in short pieces, so that no file is held whole."""

import codecs
import fnmatch
import glob
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import IO, Any, cast

from config import UserError, require
from console import note
from dataio.bpe import END_OF_TEXT
from dataio.saving import RUN_FILES

PIECE = 2048  # characters; this also bounds the longest "word" that BPE must merge
MAX_JSON_LINE = 250_000_000  # characters
NAME_THE_ENCODING = "name its --encoding (such as gbk) or save it as UTF-8"
BOMS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32",
        codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}  # fmt: skip
# GPT-2's split never joins a word to the white space after it, so a cut there changes no token.
LAST_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)
HIDDEN = re.compile(r"\..*")
RUN_OUTPUT = re.compile("|".join([r"\..*|tokens|earlier-\d+|.*\.partial", *map(fnmatch.translate, RUN_FILES)]))
LEADING_BLANK_LINES = re.compile(r"\A\s*\n")


def find_files(patterns: Iterable[str], encoding: str | None = None) -> list[Path]:
    """Expand files, folders and globs, in order and without repeats."""
    files: dict[Path, Path] = {}
    for pattern in map(os.path.expanduser, patterns):
        if os.path.isfile(pattern):
            require(is_text(Path(pattern), encoding), f"{pattern} is binary; if it is text, name its --encoding")
            found = [Path(pattern)]
        else:
            matches = [pattern] if os.path.isdir(pattern) else sorted(glob.glob(pattern, recursive=True))
            require(matches, f"{pattern} matches no file or folder")
            candidates = [file for match in matches for file in walk(Path(match))]
            found = [file for file in candidates if is_text(file, encoding)]
            require(found, f"{pattern} holds no text files")
            if skipped := sorted(set(candidates) - set(found)):
                note(f"skipped {len(skipped)} binary file(s) in {pattern}, such as {skipped[0]}")
        for file in found:
            files.setdefault(file.resolve(), file)
    return list(files.values())


def walk(path: Path) -> Iterator[Path]:
    """Every file below a folder, except hidden ones and the output of training runs."""
    if path.is_file():
        yield path
    elif path.is_dir():
        unwanted = RUN_OUTPUT if (path / "tokens" / "corpus.json").exists() else HIDDEN
        for child in sorted(path.iterdir()):
            if not unwanted.fullmatch(child.name) and not (child.is_symlink() and child.is_dir()):
                yield from walk(child)


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else open(path, "rb") as stream:
            yield cast(IO[bytes], stream)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise UserError(f"{path} is cut short or is not a gzip file") from None


def encoding_of(head: bytes, encoding: str | None) -> str:
    """A byte order mark settles the matter, so a folder may mix such files with `encoding`."""
    name = next((name for bom, name in BOMS.items() if head.startswith(bom)), encoding or "utf-8")
    try:
        "".encode(name)
    except LookupError:
        raise UserError(f"--encoding {name} is not a text encoding; try gbk, big5 or cp1252") from None
    return name


def is_text(path: Path, encoding: str | None) -> bool:
    with open_bytes(path) as stream:
        head = stream.read(8192)
    text = head.decode(encoding_of(head, encoding), errors="replace")
    controls = len(re.findall(r"[\x01-\x08\x0e-\x19]", text))
    return "\0" not in text and not text.startswith("%PDF-") and controls <= len(text) / 50


@contextmanager
def open_text(path: Path, encoding: str | None = None, remedy: str = NAME_THE_ENCODING) -> Iterator[IO[str]]:
    """Decoded, with every kind of line end read as a newline."""
    with open_bytes(path) as stream:
        name = encoding_of(cast(io.BufferedReader, stream).peek(4), encoding)
        try:
            yield io.TextIOWrapper(stream, name)
        except UnicodeError:
            raise UserError(f"{path} is not {name} text; {remedy}") from None


def is_json_lines(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson"))


def read_json_lines(
    path: Path, encoding: str | None = None, remedy: str = NAME_THE_ENCODING
) -> Iterator[tuple[str, Any]]:
    """Each record, after a "file, line N" for error messages."""
    with open_text(path, encoding, remedy) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_JSON_LINE), ""), start=1):
            where = f"{path}, line {number}"
            require(len(line) < MAX_JSON_LINE, f"{where} has over {MAX_JSON_LINE:,} characters; split it")
            if line.isspace():
                continue
            try:
                record = json.loads(line.lstrip("\ufeff"), strict=False)  # joined files keep their BOMs
            except (ValueError, RecursionError) as error:
                raise UserError(f"{where} is not valid JSON: {getattr(error, 'msg', error)}") from None
            yield where, record


def read_chunks(path: Path, text_field: str, encoding: str | None) -> Iterator[str]:
    """The file's text in short chunks, with END_OF_TEXT between JSON records."""
    if not is_json_lines(path):
        with open_text(path, encoding) as stream:
            yield from iter(lambda: stream.read(PIECE), "")
        return
    for where, record in read_json_lines(path, encoding):
        text = record.get(text_field) if isinstance(record, dict) else None
        if not isinstance(text, str):
            raise UserError(f'{where} has no text in a field "{text_field}"; name the field with --text-field')
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        for start in range(0, len(text), PIECE):
            # JSON can spell half of a surrogate pair, which is no character.
            yield re.sub("[\ud800-\udfff]", "\ufffd", text[start : start + PIECE])
        yield END_OF_TEXT


def numbered_pieces(chunks: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Cut text into (document number, piece), dropping blank lines around each document."""
    number, text, fresh = 0, "", True
    for chunk in chunks:
        *finished, text = (text + chunk).split(END_OF_TEXT)
        for ending in finished:
            yield number, (LEADING_BLANK_LINES.sub("", ending) if fresh else ending).rstrip()
            number, fresh = number + 1, True
        if fresh:
            text = LEADING_BLANK_LINES.sub("", text)
        while len(text) > PIECE + len(END_OF_TEXT):  # the margin may hold half a separator
            word_end = LAST_WORD_END.match(text, 0, PIECE)
            cut = word_end.end() if word_end else PIECE
            yield number, text[:cut]
            text, fresh = text[cut:], False
    yield number, (LEADING_BLANK_LINES.sub("", text) if fresh else text).rstrip()


def read_documents(path: Path, text_field: str = "text", encoding: str | None = None) -> Iterator[Iterator[str]]:
    pieces = (pair for pair in numbered_pieces(read_chunks(path, text_field, encoding)) if pair[1])
    for _, document in groupby(pieces, key=lambda pair: pair[0]):
        yield (piece for _, piece in document)
