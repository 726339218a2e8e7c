"""What the settings in config.py are built from: fields with help and limits, and the error for a bad value."""

import math
import re
from dataclasses import dataclass, field, fields
from typing import Any


class UserError(ValueError):
    """A mistake that the user can mend. The scripts print it as one line, with no traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def is_out_of_memory(error: Exception) -> bool:
    """Torch raises a RuntimeError, in other words on each device."""
    return isinstance(error, MemoryError) or bool(re.search("(allocate|out of|not enough) memory", str(error)))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def option(default: Any, help: str, **limits: Any) -> Any:
    """A field with its help text and its limits: `min`, `above`, `max` or `choices`.

    For the command line, `nargs` lets a flag take several values, and `text` marks one as free text.
    A flag can be given many times if its default is a tuple, or if it is `repeatable`.
    """
    return field(default=default, metadata={"help": help, **limits})


@dataclass(frozen=True)
class Settings:
    """Holds each field to the limits that `option` gave it."""

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, limits = getattr(self, spec.name), spec.metadata
            if isinstance(spec.default, tuple):  # accept one string or a list as well
                object.__setattr__(self, spec.name, (value,) if isinstance(value, str) else tuple(value))
            if value is None:
                continue
            must = f"{flag(spec.name)} is {value!r} but must be"
            if "choices" in limits:
                require(value in limits["choices"], f"{must} one of {', '.join(limits['choices'])}")
            elif "min" in limits or "above" in limits:
                require(isinstance(value, spec.type | int), f"{must} a number of the right kind")
                require(isinstance(value, int) or math.isfinite(value), f"{must} a finite number")
                require(value >= limits.get("min", value), f"{must} at least {limits.get('min')}")
                require(value > limits.get("above", -math.inf), f"{must} above {limits.get('above')}")
                require(value <= limits.get("max", value), f"{must} at most {limits.get('max')}")
