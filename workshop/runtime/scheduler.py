"""Many requests at once. Each has its own cache and its own rounds, and they share the pass over the weights."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from decoding.engine import Engine, Pass
from workshop.models.growing_cache import GrowingCache
from workshop.runtime.request import Request

MOST_TOKENS = 128  # in a pass, which bounds how long a request waits for its next token; the longest round has 65


@contextmanager
def failing_alone(request: Request) -> Iterator[None]:
    """An error ends this request, and is raised to whoever reads it. The others go on."""
    try:
        yield
    except Exception as error:
        request.completion.fail(error)


def with_room(wanted: Pass) -> Pass:
    assert isinstance(wanted.cache, GrowingCache)
    return wanted._replace(cache=wanted.cache.with_room(len(wanted.tokens)))


class Scheduler:
    def __init__(self, engine: Engine, most_tokens: int = MOST_TOKENS) -> None:
        self.engine = engine
        self.most_tokens = most_tokens
        self.running: list[Request] = []  # those that have waited longest come first

    def add(self, request: Request) -> None:
        request.completion.driver = self.step
        with failing_alone(request):
            request.end_if_nothing_is_wanted()
        self.running.append(request)

    def drop_finished(self) -> None:
        self.running = [request for request in self.running if not request.completion.finish_reason]

    def step(self) -> None:
        try:
            self.share_a_pass()
        except BaseException:  # Ctrl-C has left some request's round half done
            for request in self.running:
                request.completion.interrupt()
            raise

    def share_a_pass(self) -> None:
        """Rounds have the first claim on it, and chunks of prompts fill the rest."""
        began = time.perf_counter()
        self.drop_finished()
        passes: dict[Request, Pass] = {}
        room = self.most_tokens
        for request in sorted(self.running, key=lambda request: request.unread > 0):
            with failing_alone(request):
                if not request.paused and (wanted := request.next_pass(room)):
                    passes[request] = wanted
                    room -= len(wanted.tokens)
        if passes:
            self.run(passes)

        self.running.sort(key=lambda request: request in passes)
        for request in self.running:
            request.completion.seconds += time.perf_counter() - began
        self.drop_finished()

    def run(self, passes: dict[Request, Pass]) -> None:
        lengths = [wanted.cache.length for wanted in passes.values()]
        try:
            steps = self.engine.step_many([with_room(wanted) for wanted in passes.values()])
        except Exception as error:  # take them one by one, to find which is at fault
            for (request, wanted), length in zip(passes.items(), lengths, strict=True):
                wanted.cache.length = length
                if len(passes) > 1:
                    self.run({request: wanted})
                else:
                    request.completion.fail(error)
            return
        for (request, wanted), step in zip(passes.items(), steps, strict=True):
            with failing_alone(request):
                request.settle(wanted, step)
