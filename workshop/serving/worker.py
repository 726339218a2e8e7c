"""The one thread that decodes. It admits waiting choices as there is room, and reports what each has written."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from support.console import note
from support.settings import printable
from workshop.runtime.completion import Completion
from workshop.runtime.generator import BaseGenerator
from workshop.runtime.prefix_cache import room_to_grow
from workshop.runtime.prefix_pool import PrefixPool
from workshop.runtime.scheduler import Scheduler
from workshop.serving.protocol import Refusal

MOST_WAITING = 256  # choices
MOST_KEPT = 64  # finished requests whose caches are kept


class Progress(NamedTuple):
    """How far a choice has come. Its completion only ever grows, so another thread may read it up to here."""

    choice: "Choice"
    n_chunks: int
    n_tokens: int
    finished: bool


@dataclass(eq=False)
class Choice:
    """One completion that a client asked for."""

    index: int
    prompt: list[int]
    sample: int
    options: dict[str, Any]
    streams: bool
    report: Callable[[Progress | Refusal], object]
    completion: Completion | None = None
    reported: int = 0  # tokens
    cancelled: bool = False


def bytes_per_token(generator: BaseGenerator, speculative: bool) -> int:
    """In the caches of one request: the target's, any drafter's, and the states that are kept for a drafter."""
    cfg = generator.target_engine.cfg
    caches = [generator.target_engine.new_cache(1)]
    states = 0
    if speculative:
        caches += [model.new_cache(1) for model in generator.draft_models.values()]
        caches += [generator.target_engine.new_cache(1, mtp=True) for _ in range(cfg.n_mtp)]
        taps = [len(getattr(model, "taps", ())) for model in generator.draft_models.values()]
        states = 4 * cfg.dim * max([1, *taps])
    return states + sum(cache.rows.nbytes // cache.rows.shape[-2] for cache in caches)


class Worker(threading.Thread):
    def __init__(self, generator: BaseGenerator, parallel: int, most_rows: int) -> None:
        """`most_rows` is how many tokens all the caches together may have room for."""
        super().__init__(name="decoding")
        self.generator = generator
        self.parallel = parallel
        self.most_rows = most_rows
        self.scheduler = Scheduler(generator.target_engine)
        self.pool = PrefixPool(generator.target_engine)
        self.waiting: deque[Choice] = deque()
        self.running: list[Choice] = []
        self.changed = threading.Condition()  # guards `waiting` and `closing`
        self.closing = False

    def rows_for(self, choice: Choice) -> int:
        context = self.generator.context
        return room_to_grow(min(context, len(choice.prompt) + choice.options["max_new_tokens"]), context)

    def submit(self, choices: list[Choice]) -> None:
        if max(map(self.rows_for, choices)) > self.most_rows:
            message = "this request's cache would not fit the server's --cache-memory; shorten it or lower max_tokens"
            raise Refusal(400, message, "max_tokens", "context_length_exceeded")
        with self.changed:
            if self.closing:
                raise Refusal(503, "the server is shutting down")
            self.waiting = deque(choice for choice in self.waiting if not choice.cancelled)
            if len(self.waiting) + len(choices) > MOST_WAITING:
                raise Refusal(429, f"the queue of {MOST_WAITING} is full; try again later", code="rate_limit_exceeded")
            self.waiting.extend(choices)
            self.changed.notify()

    def close(self) -> None:
        with self.changed:
            self.closing = True
            self.changed.notify()

    def run(self) -> None:
        try:
            while not self.closing:
                while choice := self.next_that_fits():
                    self.start_choice(choice)
                self.scheduler.step()
                self.running = [choice for choice in self.running if self.goes_on(choice)]
                with self.changed:
                    self.changed.wait_for(lambda: self.running or self.waiting or self.closing)
        finally:
            self.close()
            for choice in (*self.running, *self.waiting):
                choice.report(Refusal(503, "the server is shutting down"))

    def next_that_fits(self) -> Choice | None:
        with self.changed:
            while self.waiting and self.waiting[0].cancelled:
                self.waiting.popleft()
            if not self.waiting or len(self.running) >= self.parallel:
                return None
            fits = self.pool.rows(idle=False) + self.rows_for(self.waiting[0]) <= self.most_rows
            return self.waiting.popleft() if fits else None

    def start_choice(self, choice: Choice) -> None:
        self.pool.trim(MOST_KEPT, self.most_rows - self.pool.rows(idle=False) - self.rows_for(choice))
        try:
            request = self.generator.request(choice.prompt, choice.sample, prefix=self.pool, **choice.options)
        except Exception as error:
            self.report_failure(choice, error)
            return
        choice.completion = request.completion
        self.scheduler.add(request)
        self.running.append(choice)

    def goes_on(self, choice: Choice) -> bool:
        completion = choice.completion
        assert completion
        if choice.cancelled:
            completion.interrupt()
        elif completion.error:
            self.report_failure(choice, completion.error)
        elif completion.finish_reason or (choice.streams and len(completion.ids) > choice.reported):
            choice.reported = len(completion.ids)
            choice.report(Progress(choice, len(completion.chunks), choice.reported, bool(completion.finish_reason)))
        return not completion.finish_reason

    def report_failure(self, choice: Choice, error: Exception) -> None:
        """The cause may name the server's files, so it goes to the log alone."""
        note(f"error: a request failed: {type(error).__name__}: {printable(str(error))}")
        choice.report(Refusal(500, "decoding failed; the server's log has the cause"))
