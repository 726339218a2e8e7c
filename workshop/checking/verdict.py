"""What a check comes to, and the time that it may take."""

import time
import traceback
from dataclasses import dataclass
from pathlib import Path

from support.settings import printable

PASS = "PASS"
FAIL = "FAIL"
INCONCLUSIVE = "INCONCLUSIVE"
MORE_TIME = "raise --seconds"


@dataclass(frozen=True)
class Verdict:
    status: str
    figure: str
    cause: str | None = None  # of a failure, or what would settle an inconclusive check
    chapter: str | None = None
    example: tuple[str, ...] = ()  # a counter-example, a line at a time

    def lines(self, name: str) -> list[str]:
        details = list(self.example)
        if self.cause:
            details.append(f"{'likely cause' if self.status == FAIL else 'why'}: {self.cause}")
        if self.chapter:
            details.append(f"read {self.chapter}")
        return [f"{self.status:<13}{name:<12}{self.figure}", *(" " * 25 + line for line in details)]


def described(error: Exception) -> str:
    """In one line, with the innermost place outside the libraries."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((each for each in reversed(frames) if "-packages" not in each.filename), frames[-1])
    message = printable(str(error).partition("\n")[0][:200])
    return f"{type(error).__name__} at {printable(Path(frame.filename).name)}:{frame.lineno}: {message}"


class Budget:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.end = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return self.end - time.monotonic()
