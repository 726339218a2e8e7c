"""Which of decoding/pace.py's paces a request gets."""

from functools import cache

from config import require
from decoding.engine import Engine
from decoding.interfaces import Drafter
from decoding.pace import LONGEST, AutoPace, ConfidencePace, FixedPace
from support.console import note

LONGEST_IF_SURE = 16


def average_pace(target: Engine, drafter: Drafter, greedy: bool) -> AutoPace:
    # With sampling, an unsure drafter is often accepted all the same, as the target is unsure too.
    if greedy and drafter.stop_when_unsure():
        return ConfidencePace(target, drafter.cost, drafter.round_cost, LONGEST_IF_SURE)
    return AutoPace(target, drafter.cost, drafter.round_cost, drafter.longest or LONGEST)


def choose_pace(
    length: str | int | None, target: Engine, drafter: Drafter, greedy: bool = False
) -> AutoPace | FixedPace:
    own_pace = getattr(drafter, "own_pace", None)  # see guessing.py
    if length is None or length == "auto":
        pace = (own_pace and own_pace(target, greedy)) or average_pace(target, drafter, greedy)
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
