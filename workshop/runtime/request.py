"""A request that is ready to decode. It runs alone in one of generate.py's loops, or shares its passes with others."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from decoding.engine import Engine, Pass, States, Step
from decoding.history import History
from decoding.interfaces import Distribution, Drafter, Pace, Rule
from decoding.pace import FixedPace
from decoding.randomness import Randomness
from decoding.rules import match_rule
from workshop.runtime.completion import Completion
from workshop.runtime.prefix_cache import PrefixCache
from workshop.runtime.record import Recorder
from workshop.runtime.resting import TwoLoops
from workshop.runtime.stand_in import StandIn

DrafterClass = Callable[[Engine, int], Drafter]


class Lesson(NamedTuple):
    """What generate.py defines. Importing it from here would make a circle."""

    plain_tokens: Callable[..., Iterator[int]]
    speculative_tokens: Callable[..., Iterator[int]]
    speculation: Callable[..., Any]
    mtp_drafter: DrafterClass
    rules: Mapping[str, Rule]
    drafters: Mapping[str, DrafterClass]


class Drafting(NamedTuple):
    drafter: Drafter
    rule: Rule
    pace: Pace


class NoDrafter(Drafter):
    cost = 0.0

    def observe(self, hidden: States) -> None:
        pass

    def propose(self, history: History, rng: Randomness) -> Iterator[tuple[int, Distribution]]:
        return iter(())


# A round with no drafts is a plain step, and the match rule makes plain decoding's own draw.
NO_DRAFTING = Drafting(NoDrafter(), match_rule, FixedPace(0))


@dataclass(eq=False)
class Request:
    lesson: Lesson
    completion: Completion
    history: History
    rng: Randomness
    drafting: Drafting | None
    recorder: Recorder  # the engine, as a loop sees it
    prefix: PrefixCache | None
    may_rest: bool = False  # whether a plain step may stand for a round with no drafts
    drafted: Pass | None = None  # a round that waits for room in a shared pass
    paused: bool = False  # by a server, until there is memory for its caches to grow

    def alone(self) -> Completion:
        recorder = self.recorder
        if not self.drafting:
            tokens = self.plain(recorder)
        elif self.may_rest:
            shared = TwoLoops(cast(Engine, recorder), self.history, self.drafting.drafter, self.drafting.pace)
            tokens = shared.tokens(self.speculative(shared, self.drafting), self.plain(shared))
        else:
            tokens = self.speculative(recorder, self.drafting)
        self.completion.tokens = recorder.following(self.prefix.following(tokens) if self.prefix else tokens)
        return self.completion

    def plain(self, engine: StandIn) -> Iterator[int]:
        return self.lesson.plain_tokens(engine, self.history, self.rng)

    def speculative(self, engine: StandIn, drafting: Drafting) -> Iterator[int]:
        return self.lesson.speculative_tokens(engine, self.history, self.rng, *drafting, [self.recorder.watch])

    # Among others, scheduler.py makes the pass between the two halves of each round.

    @cached_property
    def speculation(self) -> Any:
        watchers = [self.recorder.watch] if self.drafting else []
        return self.lesson.speculation(self.recorder, self.history, self.rng, *self.drafting or NO_DRAFTING, watchers)

    @property
    def unread(self) -> int:
        """Tokens of the prompt that must be read before the first round, which reads the last one."""
        return max(0, self.history.n_prompt - 1 - self.speculation.cache.length)

    def end_if_nothing_is_wanted(self) -> None:
        if not self.completion.limit and not (self.unread and self.completion.prompt_scores):
            self.completion.take(None)

    def next_pass(self, room: int) -> Pass | None:
        """A chunk of the prompt or a round, if it fits. A round is never cut, so no draft depends on the load."""
        cache = self.speculation.cache
        taps = self.speculation.drafter.taps
        if self.unread:
            chunk = self.history.tokens[cache.length : cache.length + min(room, self.unread)]
            return Pass(chunk, cache, len(chunk) if self.completion.prompt_scores else 0, taps) if chunk else None
        if not self.drafted:
            tokens = self.speculation.draft()
            self.drafted = Pass(tokens, cache, len(tokens), taps, None if self.completion.scores else self.history.top)
        return self.drafted if len(self.drafted.tokens) <= room else None

    def settle(self, done: Pass, step: Step) -> None:
        completion = self.completion
        if self.prefix:
            self.prefix.note(done, step)
        if self.drafted:
            self.drafted = None
            self.recorder.note(done, step)
            tokens = self.speculation.verify(*step)
            self.recorder.report()
            for token in tokens:
                if not completion.finish_reason:
                    completion.take(token)
        else:
            self.speculation.drafter.observe(step.hidden)
            if completion.prompt_scores:
                following = self.history.tokens[done.cache.length - len(done.tokens) + 1 :]
                for token, logits in zip(following, step.logits, strict=False):
                    completion.prompt_scores.add(token, np.asarray(logits))
            self.end_if_nothing_is_wanted()
        if self.prefix:
            self.prefix.trust()
