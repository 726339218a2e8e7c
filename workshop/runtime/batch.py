"""A list of requests, decoded several at a time and handed over in their order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from config import UserError
from decoding.engine import Engine
from workshop.runtime.completion import Completion
from workshop.runtime.prefix_pool import PrefixPool
from workshop.runtime.request import Request
from workshop.runtime.scheduler import Scheduler


class Order(NamedTuple):
    """The arguments of one call of `Generator.stream`."""

    prompt: Any
    sample: int
    options: dict[str, Any]


def in_order(
    engine: Engine, start: Callable[..., Request], orders: Iterable[Order], parallel: int
) -> Iterator[Completion]:
    """Reading any completion moves them all on, and each that ends makes way for the next order."""
    scheduler = Scheduler(engine)
    pool = PrefixPool(engine, most_idle=1)
    unstarted = iter(orders)
    started: deque[Completion | UserError] = deque()  # a refusal too waits for its turn, so no earlier answer is lost

    def admit() -> None:
        while len(scheduler.running) < parallel and (order := next(unstarted, None)):
            try:
                request = start(order.prompt, order.sample, prefix=pool, **order.options)
            except UserError as refusal:
                started.append(refusal)
                return
            scheduler.add(request)
            request.completion.driver = step
            started.append(request.completion)

    def step() -> None:
        scheduler.step()
        admit()

    admit()
    while started:
        first = started.popleft()
        if isinstance(first, UserError):
            raise first
        yield first
        first.finish()
        scheduler.drop_finished()
        admit()
