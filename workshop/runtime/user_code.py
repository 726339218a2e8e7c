"""`--draft my_drafter.py` and `--verify my_rule.py`. Nothing else runs a file, and these are the user's own."""

import inspect
import operator
import reprlib
import runpy
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, cast

from config import UserError, require
from decoding.engine import Engine
from decoding.interfaces import Distribution, Drafter, Rule
from decoding.randomness import Randomness

SIGNATURE = "rule(drafts, q, p, rng, position)"


def names_in(name: str, flag: str, what: str) -> dict[str, Any]:
    path = Path(name).expanduser()
    require(path.is_file(), f"{flag} {name} is not a file; give the path of a Python file that defines a {what}")
    return runpy.run_path(str(path))


def takes(function: Any, count: int) -> bool:
    """Whether it can be called with this many arguments."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


def drafter_class(name: str) -> Callable[[Engine, int], Drafter]:
    names = names_in(name, "--draft", "drafter")
    defined = {kind for kind in names.values() if isinstance(kind, type) and kind.__module__ == names["__name__"]}
    found = [kind for kind in defined if hasattr(kind, "observe") and hasattr(kind, "propose")]
    public = [kind for kind in found if not kind.__name__.startswith("_")]
    require(public, f"{name} defines no drafter; give it a public class with the methods observe and propose")
    require(len(public) == 1, f"{name} defines {len(public)} drafters; start the names of all but one with _")
    require(takes(public[0], 2), f"the drafter in {name} needs the method __init__(self, target, capacity)")
    return public[0]


def require_rule(name: object, rules: Collection[str]) -> None:
    """It needs no model, so a misspelt name is refused before one is loaded."""
    if callable(name):
        require(takes(name, 5), f"the function given as verify must be {SIGNATURE}")
    elif name is not None:
        known = isinstance(name, str) and (name in rules or name.endswith(".py"))
        require(known, f"--verify is {name!r} but must be one of {', '.join(rules)}, or your own .py file")


def rule_function(name: str) -> Rule:
    rule = names_in(name, "--verify", "rule").get("rule")
    require(takes(rule, 5), f"{name} must define the function {SIGNATURE}")
    return cast(Rule, rule)


def guarded(rule: Rule, vocab_size: int) -> Rule:
    """The loop trusts a rule's answer, and a wrong one would corrupt its caches."""

    def checked(
        drafts: list[int], q: list[Distribution], p: Sequence[Distribution], rng: Randomness, position: int
    ) -> tuple[int, int]:
        answer = rule(drafts, q, p, rng, position)
        try:
            accepted, token = map(operator.index, answer)
        except (TypeError, ValueError):
            accepted = token = -1
        if not (0 <= accepted <= len(drafts) and 0 <= token < vocab_size):
            expected = f"how many of the {len(drafts)} draft(s) to keep, and a token below {vocab_size}"
            raise UserError(f"the rule returned {reprlib.repr(answer)} but must return two integers: {expected}")
        return accepted, token

    return checked
