"""Where a request's time goes, measured from outside the decoding loop."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from time import perf_counter
from typing import ParamSpec, TypeVar

from decoding.interfaces import Drafter, UserDrafter

P = ParamSpec("P")
T = TypeVar("T")


class Stopwatch(ExitStack):
    """Times methods in place until its block ends. A wrapper object would send the loop down a slower path."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds = {"first_token_seconds": 0.0, "draft_seconds": 0.0, "verify_seconds": 0.0}
        self.running = False

    def replace(self, owner: object, name: str, method: object) -> None:
        vars(owner)[name] = method
        self.callback(vars(owner).pop, name)

    def timed(self, part: str, function: Callable[P, T]) -> Callable[P, T]:
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            if self.running:  # a drafter that calls the target is still drafting
                return function(*args, **kwargs)
            self.running, began = True, perf_counter()
            result = function(*args, **kwargs)
            self.seconds[part] += perf_counter() - began
            self.running = False
            return result

        return call

    def drafting(self, drafter: Drafter) -> Drafter:
        if not hasattr(drafter, "__dict__"):  # a class with slots takes no new methods
            drafter = UserDrafter(drafter)
        timed = partial(self.timed, "draft_seconds")
        propose = timed(drafter.propose)
        self.replace(drafter, "observe", timed(drafter.observe))
        # Drafts are made one at a time as the loop asks for them, so each call of `next` is timed too.
        self.replace(drafter, "propose", lambda *args: iter(timed(partial(next, iter(propose(*args)), None)), None))
        return drafter

    def after_prefill(self, tokens: Iterator[int]) -> Iterator[int]:
        """The first round is set apart whole, as a drafter reads the prompt while it makes its first draft."""
        began = perf_counter()
        first = next(tokens)
        self.seconds.update(first_token_seconds=perf_counter() - began, draft_seconds=0.0, verify_seconds=0.0)
        yield first
        yield from tokens
