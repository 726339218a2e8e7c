"""Which of decoding/pace.py's paces a request gets."""

from functools import cache

from config import require
from decoding.engine import Engine
from decoding.interfaces import Drafter
from decoding.pace import LONGEST, AutoPace, FixedPace
from support.console import note


def choose_pace(
    length: str | int | None, target: Engine, drafter: Drafter, greedy: bool = False
) -> AutoPace | FixedPace:
    own_pace = getattr(drafter, "own_pace", None)  # see workshop/drafters/guessing.py
    if length is None or length == "auto":
        pace = own_pace and own_pace(target, greedy)
        pace = pace or AutoPace(target, drafter.cost, drafter.round_cost, drafter.longest or LONGEST)
        if pace.speedup(pace.PRIOR) < 1 + pace.TOLERANCE:
            say_it_cannot_pay(target.name, pace.costs[1] / pace.costs[0])
        return pace
    require(
        int(length) <= (drafter.longest or int(length)),
        f"{length} drafts were asked for and this drafter's block holds {drafter.longest}; lower --draft-length",
    )
    return FixedPace(int(length))


@cache  # once is enough
def say_it_cannot_pay(engine: str, steps: float) -> None:
    note(
        f"expect no speed-up: on the {engine} engine, a round with one draft from this drafter costs about {steps:.1f} "
        "plain steps; try a cheaper --draft or another --engine"
    )
