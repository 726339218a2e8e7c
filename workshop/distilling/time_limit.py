"""distill.py's --minutes covers the whole command. Here it is shared among writing, training and judging."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from support.console import note
from training.run import Run
from training.start import Start
from workshop.models.graft import Graft

WRITING, ENDING, LEAST_TRAINING = 0.3, 0.15, 0.25  # shares of the time; the ending is a validation and the verdict
LONG_WRITING, WIDE = 0.5, 1024  # a grafted head of this width has many weights to fit, and needs more text
SHORT_ENDING = 0.07  # for a grafted head, whose validation has the target's states already
LONGEST_ENDING = 300  # seconds
JUDGING = 0.1  # of the time that training took
TRAINED_PER_VALIDATED = 8  # tokens


@contextmanager
def time_to_write(start: Start, minutes: float | None, graft_width: int = 0) -> Iterator[float]:
    """Gives the deadline, by `time.perf_counter`. A resumed run must have the text that it had, so it gets none."""
    now = time.perf_counter()
    if not minutes or start.last:
        yield math.inf
    elif "own_tokens" in start.flags.values:
        note("--own-tokens wins over --minutes, so the time to write that text comes on top")
        yield math.inf
        start.began += time.perf_counter() - now
    else:
        share = LONG_WRITING if graft_width >= WIDE else WRITING
        yield now + share * (60 * minutes - (now - start.began))


def reserve_time(start: Start, run: Run) -> None:
    """Take what has been spent, and what the ending will need, off the time for training."""
    if start.last or not run.cfg.minutes:
        return
    seconds = 60 * run.cfg.minutes
    ending = SHORT_ENDING if isinstance(run.model, Graft) else ENDING
    reserved = time.perf_counter() - start.began + min(ending * seconds, LONGEST_ENDING)
    if reserved > (1 - LEAST_TRAINING) * seconds:
        note("starting took most of --minutes, so the command will run over")
    run.task["reserved_seconds"] = min(reserved, (1 - LEAST_TRAINING) * seconds)


def seconds_to_judge(run: Run) -> float:
    return min(JUDGING * run.at.seconds, LONGEST_ENDING / 2)


def affordable(run: Run, most_tokens: int) -> int:
    """The held-out tokens that the run has time to validate on. The first validation decides for all."""
    if run.cfg.minutes:
        return run.task.setdefault("valid_tokens", min(most_tokens, run.tokens // TRAINED_PER_VALIDATED))
    return most_tokens
