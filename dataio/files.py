"""Finding people's files, and opening them as bytes or as text."""

import bz2
import codecs
import fnmatch
import glob
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from config import UserError, require
from dataio.saving import RUN_FILES
from support.console import need, note

NAME_THE_ENCODING = "name its --encoding (such as gbk) or save it as UTF-8"
BOMS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32",
        codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}  # fmt: skip
RUN_OUTPUT = re.compile("|".join([r"tokens|earlier-\d+|.*\.partial", *map(fnmatch.translate, RUN_FILES)]))


def open_zstd(path: Path) -> io.BufferedReader:
    return io.BufferedReader(need("pyarrow", "data", f"reading {path}").input_stream(str(path), compression="zstd"))


DECOMPRESSORS: dict[str, Callable[[Path], io.BufferedIOBase]] = {
    ".gz": gzip.GzipFile, ".bz2": bz2.BZ2File, ".xz": lzma.LZMAFile, ".zst": open_zstd, ".zstd": open_zstd
}  # fmt: skip


def format_of(path: Path) -> str:
    """The suffix before that of any compression."""
    return (path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()


def find_files(patterns: Iterable[str], encoding: str | None = None, raw: bool = False) -> list[Path]:
    """Expand files, folders and globs, in order and without repeats. With `raw`, only text and gzip can be read."""

    def readable(file: Path) -> bool:
        if raw and file.suffix.lower() in {*DECOMPRESSORS, ".parquet"} - {".gz"}:
            return False
        return format_of(file) == ".parquet" or is_text(file, encoding)

    files: dict[Path, Path] = {}
    for pattern in map(os.path.expanduser, patterns):
        if os.path.isfile(pattern):
            found = [Path(pattern)]
            is_named_as_text = format_of(found[0]) in (".txt", ".md", ".json", ".jsonl", ".csv", ".tsv")
            remedy = "if it is text, name its --encoding" if is_named_as_text else "unpack it or convert it to text"
            require(readable(found[0]), f"{pattern} is binary; {remedy}")
        else:
            matches = [pattern] if os.path.isdir(pattern) else sorted(glob.glob(pattern, recursive=True))
            require(matches, f"{pattern} matches no file or folder")
            wanted = [path for path in map(Path, matches) if not any(map(is_run_output, (path, *path.parents)))]
            candidates = [file for path in wanted for file in walk(path)]
            found = list(filter(readable, candidates))
            require(found, f"{pattern} holds no text files; unpack archives, and convert other files to text")
            if skipped := sorted(set(candidates) - set(found)):
                note(f"skipped {len(skipped)} binary file(s) in {pattern}, such as {skipped[0]}")
        for file in found:
            files.setdefault(file.resolve(), file)
    return list(files.values())


def is_run_output(path: Path) -> bool:
    return bool(RUN_OUTPUT.fullmatch(path.name)) and (path.parent / "tokens" / "corpus.json").exists()


def walk(path: Path) -> Iterator[Path]:
    """Every file below a folder, except hidden ones and the output of training runs."""
    if path.is_file():
        yield path
    elif path.is_dir():
        for child in sorted(path.iterdir()):
            if child.name.startswith(".") or is_run_output(child):
                continue
            if child.is_symlink() and not child.is_file():  # it may lead in a circle
                note(f"skipped the link {child}; to read a linked folder, name it in --data")
            else:
                yield from walk(child)


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    decompressor = DECOMPRESSORS.get(path.suffix.lower())
    try:
        with decompressor(path) if decompressor else open(path, "rb") as stream:
            yield cast(IO[bytes], stream)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):  # the system's own error names its cause
            raise
        raise UserError(f"{path} is cut short or is not a {path.suffix} file") from None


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


def begins_as_utf8(path: Path) -> bool:
    with open_bytes(path) as stream:
        return "\ufffd" not in stream.read(8192).decode(errors="replace")[:-1]  # the cut may split a character
