"""Writing files so that a kill at any moment leaves something usable."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

RUN_FILES = ("best.pt", "last.pt", "step-[0-9]*.pt", "log.jsonl", "loss.png")  # what a training run writes


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which then takes the place of `path` whole or not at all."""
    partial = path.with_name(path.name + ".partial")
    try:
        yield partial
        with open(partial, "r+b") as file:
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def append_line(path: Path, record: object) -> None:
    with open(path, "a", encoding="utf-8") as file:
        print(json.dumps(record), file=file)


def recover_lines(path: Path, most: int | None = None) -> list[dict[str, Any]]:
    """The first `most` records of a JSON Lines file. The rest is cut off, as is half a line that a kill left."""
    with open(path, "a+b") as file:
        file.seek(0)
        lines = [line for line in file if line.endswith(b"\n")][:most]
        file.truncate(sum(map(len, lines)))
    return [json.loads(line) for line in lines]
