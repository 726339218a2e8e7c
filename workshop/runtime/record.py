"""The one way to watch a loop. Counting, tracing, timing and log-probabilities all read each pass's `Record`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from decoding.engine import Engine, Pass, Rows, Step, TopK
from decoding.interfaces import Distribution, Round
from decoding.randomness import Randomness
from model import Cache
from workshop.runtime.stand_in import StandIn

Flip = tuple[float, float]  # the uniform number u, and the chance that it had to fall below


@dataclass(slots=True)
class Record:
    """A pass of the target, and what came of it. The pass that only reads the prompt has no logits."""

    position: int  # of the token that the first row of logits is for
    logits: Rows
    flips: list[Flip]  # the rule's, if the request notes them
    verify_seconds: float  # of the pass itself
    rest_seconds: float
    draft_seconds: float = 0.0
    round: Round | None = None  # plain decoding has none

    @property
    def seconds(self) -> float:
        return self.draft_seconds + self.verify_seconds + self.rest_seconds

    def row(self, position: int) -> np.ndarray:
        """The logits for the token at this position. The recorder must have been asked for whole rows."""
        return np.asarray(self.logits[position - self.position])


class Recorder(StandIn):
    """Give it to a loop as the engine, with `watch` as a watcher, and take the loop's tokens through `following`."""

    def __init__(self, engine: Engine, read: Callable[[Record], None], whole_rows: bool = False) -> None:
        """`whole_rows` keeps the engine from narrowing the logits, as a log-probability needs them all."""
        super().__init__(engine)
        self.read = read
        self.whole_rows = whole_rows
        self.unread: list[Record] = []
        self.flips: list[Flip] = []
        self.clock = 0.0

    def lap(self) -> float:
        began = self.clock
        self.clock = perf_counter()
        return self.clock - began

    def step(
        self, tokens: list[int], cache: Cache, n_logits: int, taps: tuple[int, ...] = (), top: TopK | None = None
    ) -> Step:
        before = self.lap()
        wanted = Pass(tokens, cache, n_logits, taps, None if self.whole_rows else top)
        step = self.engine.step(*wanted)
        self.note(wanted, step, before)
        return step

    def note(self, done: Pass, step: Step, seconds_before: float = 0.0) -> None:
        """A pass that was shared with other requests is noted from outside, and its times then mean nothing."""
        self.flips = []
        position = done.cache.length - done.n_logits + 1
        self.unread.append(Record(position, step.logits, self.flips, self.lap(), rest_seconds=seconds_before))

    def watch(self, round: Round) -> None:
        record = self.unread[-1]
        record.round = round
        record.draft_seconds = record.rest_seconds  # in a round, the time before the pass went on drafting
        record.rest_seconds = self.lap()

    def following(self, tokens: Iterator[int]) -> Iterator[int]:
        """A record is read just before the first token that its pass gave. The clock stops between tokens."""
        self.lap()
        for token in tokens:
            if self.unread:
                self.report()
            yield token
            self.lap()

    def report(self) -> None:
        newest = self.unread[-1]
        if newest.round:  # since the verdict, the drafter has been observing
            newest.draft_seconds += self.lap()
        else:
            newest.rest_seconds += self.lap()
        for record in self.unread:
            self.read(record)
        self.unread.clear()

    def noting_flips(self, rng: Randomness) -> Randomness:
        return NotedFlips(rng, self)


class NotedFlips(Randomness):
    """Makes the very draws of `rng`, and adds each coin flip to the newest record."""

    def __init__(self, rng: Randomness, recorder: Recorder) -> None:
        self.rng = rng
        self.recorder = recorder

    def uniform(self) -> float:
        return self.rng.uniform()

    def flip(self, chance: float) -> bool:
        u = self.uniform()
        self.recorder.flips.append((u, chance))
        return bool(u < chance)

    def choose(self, weights: Distribution, position: int) -> int:
        return self.rng.choose(weights, position)
