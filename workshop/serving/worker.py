"""The one thread that decodes. It admits waiting choices as there is room, and reports what each has written."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from config import MAX_DRAFTS
from dataio.prompts import ChatPrompt
from support.console import note
from support.settings import printable
from workshop.grammars.matching import GrammarFailure
from workshop.models.growing_cache import rows_for
from workshop.runtime.completion import Completion
from workshop.runtime.generator import BaseGenerator
from workshop.runtime.prefix_pool import PrefixPool
from workshop.runtime.request import Request
from workshop.runtime.scheduler import Scheduler
from workshop.runtime.thoughts import ThoughtSplitter, starts_in_thought
from workshop.serving.memory import can_all_finish
from workshop.serving.protocol import Refusal

MOST_WAITING = 256  # choices
MOST_KEPT = 64  # finished requests whose caches are kept
RESERVED_AHEAD = 64  # rows, so that the budget is not worked out anew for each token


class Progress(NamedTuple):
    """How far a choice has come. Its completion only ever grows, so another thread may read it up to here."""

    choice: "Choice"
    n_chunks: int
    n_thoughts: int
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
    request: Request | None = None  # while it runs
    rows: int = 0  # of the budget, which its caches may take
    reported: int = 0  # tokens
    cancelled: bool = False


class Worker(threading.Thread):
    def __init__(self, generator: BaseGenerator, parallel: int, most_rows: int) -> None:
        """`most_rows` is how many tokens all the caches together may have room for."""
        super().__init__(name="decoding")
        self.generator = generator
        self.parallel = parallel
        self.most_rows = most_rows
        self.scheduler = Scheduler(generator.target_engine)
        self.pool = PrefixPool(generator.target_engine, MOST_KEPT)
        self.waiting: deque[Choice] = deque()
        self.running: list[Choice] = []
        self.changed = threading.Condition()  # guards `waiting` and `closing`
        self.closing = False

    def capacity(self, choice: Choice) -> int:
        return min(self.generator.context, len(choice.prompt) + choice.options["max_new_tokens"])

    def submit(self, choices: list[Choice]) -> None:
        if max(map(self.capacity, choices)) > self.most_rows:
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
                has_room = self.let_caches_grow()
                while has_room and (choice := self.next_that_fits()):
                    self.start_choice(choice)
                self.scheduler.step()
                self.running = [choice for choice in self.running if self.goes_on(choice)]
                with self.changed:
                    self.changed.wait_for(lambda: self.running or self.waiting or self.closing)
        finally:
            self.close()
            for choice in (*self.running, *self.waiting):
                choice.report(Refusal(503, "the server is shutting down"))

    def reserve(self, choice: Choice) -> bool:
        """The rows that its next pass may take. They are refused if some running choice might then never finish."""
        length = len(choice.prompt) + (len(choice.completion.ids) if choice.completion else 0)
        if choice.rows >= rows_for(length + MAX_DRAFTS, self.capacity(choice)):
            return True
        rows = rows_for(length + MAX_DRAFTS + RESERVED_AHEAD, self.capacity(choice))
        others = [(other.rows, self.capacity(other)) for other in self.running if other is not choice]
        if not can_all_finish([*others, (rows, self.capacity(choice))], self.most_rows):
            return False
        choice.rows = rows
        self.pool.spare_rows = self.most_rows - rows - sum(held for held, _ in others)
        return True

    def let_caches_grow(self) -> bool:
        """Returns whether every running choice could."""
        requests = [(choice, choice.request) for choice in self.running if choice.request]
        for choice, request in requests:
            rows = choice.rows
            request.paused = not self.reserve(choice)
            if choice.rows > rows:
                self.pool.trim()
        return not any(request.paused for _, request in requests)

    def next_that_fits(self) -> Choice | None:
        with self.changed:
            while self.waiting and self.waiting[0].cancelled:
                self.waiting.popleft()
            if not self.waiting or len(self.running) >= self.parallel:
                return None
            return self.waiting.popleft() if self.reserve(self.waiting[0]) else None

    def start_choice(self, choice: Choice) -> None:
        try:
            request = self.generator.request(choice.prompt, choice.sample, prefix=self.pool, **choice.options)
            completion = request.completion
            if isinstance(choice.prompt, ChatPrompt):
                thinking = starts_in_thought(choice.prompt, completion.cfg, completion.tokenizer)
                completion.splitter = ThoughtSplitter(completion.cfg, thinking)
        except Exception as error:
            self.report_failure(choice, error)
            return
        choice.request = request
        choice.completion = completion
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
            counts = (len(completion.chunks), len(completion.thoughts), choice.reported)
            choice.report(Progress(choice, *counts, bool(completion.finish_reason)))
        if completion.finish_reason:
            choice.request = None  # a slow client must not keep its caches alive
        return not completion.finish_reason

    def report_failure(self, choice: Choice, error: Exception) -> None:
        """Unless the client's own schema is at fault, the cause may name the server's files, and goes to the log."""
        if isinstance(error, GrammarFailure):
            choice.report(Refusal(400, str(error)))
            return
        note(f"error: a request failed: {type(error).__name__}: {printable(str(error))}")
        choice.report(Refusal(500, "decoding failed; the server's log has the cause"))
