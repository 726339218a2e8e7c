"""Writing files so that a kill, a full disk or a second run leaves something usable.

There are two ways. A file or folder appears whole or not at all by `replacing`. A log grows by `append_line`, and
`recover_lines` drops a last line that was cut short.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from config import UserError, require

RUN_FILES = ("best.pt", "last.pt", "step-[0-9]*.pt", "log.jsonl", "loss.png")  # what a training run writes


@contextmanager
def locked(path: Path, refusal: str = "") -> Iterator[None]:
    """Admits one process at a time. Another gets the `refusal`, or waits if there is none.

    The lock dies with its process, so a killed run blocks nothing. It makes its folders, and removes those left empty.
    """
    made = [folder for folder in path.parents if not folder.exists()]
    try:
        held = FileLock(path).acquire(timeout=0 if refusal else -1)
    except Timeout:
        raise UserError(f"{refusal}; wait for it to end, or choose another --out") from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows refuses, and there the library removes the file
                path.unlink()
                for folder in made:
                    folder.rmdir()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """A failed write names no file, NumPy also drops its cause, and torch buries it under an error of its own."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError) or cause.filename:
            raise
        reason = f"cannot be written ({cause.strerror or cause}); if the disk is full, make room and try again"
        raise OSError(cause.errno, reason, str(path)) from None


@contextmanager
def replacing(path: Path, partial: Path | None = None) -> Iterator[Path]:
    """Yields a path to write a file or a folder at, which then takes the place of `path` whole or not at all."""
    partial = partial or path.with_name(path.name + ".partial")
    try:
        with writing(path):
            yield partial
            for written in filter(Path.is_file, [partial, *partial.glob("*")]):
                with open(written, "r+b") as file:
                    os.fsync(file.fileno())
        if partial.is_dir() and path.is_dir():  # Windows does not replace even an empty folder
            path.rmdir()
        os.replace(partial, path)
    finally:
        if partial.is_file():
            partial.unlink()


@contextmanager
def creating(path: Path) -> Iterator[Path]:
    """As `replacing`, but only for a `path` that is free, and for one process at a time. Exports are written so."""
    scratch = path.parent / f".{path.name}.export"  # libraries put files of their own beside the one that they write
    with locked(path.parent / f".{path.name}.lock", f"another export is writing {path}"):
        free = not path.exists() or path.is_dir() and not any(path.iterdir())
        require(free, f"{path} exists already; remove it or choose another --out")
        shutil.rmtree(scratch, ignore_errors=True)  # a killed process's
        scratch.mkdir()
        try:
            with replacing(path, scratch / path.name) as partial:
                yield partial
        finally:
            shutil.rmtree(scratch)


def append_line(path: Path, record: object) -> None:
    with writing(path), open(path, "a", encoding="utf-8") as file:
        print(json.dumps(record), file=file)


def recover_lines(path: Path, most: int | None = None) -> list[dict[str, Any]]:
    """The first `most` records of a JSON Lines file, up to any line that is unfinished or damaged. The rest is cut."""
    records = []
    size = 0
    with open(path, "a+b") as file:
        file.seek(0)
        with suppress(ValueError):
            for line in [line for line in file if line.endswith(b"\n")][:most]:
                records.append(json.loads(line))
                size += len(line)
        file.truncate(size)
    return records
