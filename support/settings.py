"""What the settings in config.py are built from: fields with help and limits, and the error for a bad value."""

import inspect
import math
import re
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any

signature = cache(inspect.signature)  # every request makes settings


class UserError(ValueError):
    """A mistake that the user can mend. The scripts print it as one line, with no traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def is_out_of_memory(error: BaseException) -> bool:
    """Torch raises a RuntimeError, in other words on each device."""
    from_torch = isinstance(error, RuntimeError) and re.search("(allocate|out of|not enough) memory", str(error))
    return bool(from_torch) or isinstance(error, MemoryError)


def printable(name: str) -> str:
    """A file's name may hold terminal commands, or bytes that are no text."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in name)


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

    def __new__(cls, *_: Any, **values: Any) -> Any:
        parameters = signature(cls.__init__).parameters  # a subclass may take more than its fields
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        unknown = sorted(values.keys() - parameters.keys())
        require(
            takes_any or not unknown, f"unknown settings: {', '.join(unknown)}; config.py lists those that there are"
        )
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, limits = getattr(self, spec.name), spec.metadata
            if getattr(value, "ndim", None) == 0:  # a number from NumPy or torch
                value = value.item()
            must = f"{flag(spec.name)} is {value!r} but must be"
            if isinstance(spec.default, tuple):  # accept None, one value or a list as well
                value = () if value is None else (value,) if isinstance(value, str | int | float) else tuple(value)
                require("text" not in limits or all(isinstance(each, str) for each in value), f"{must} text")
            object.__setattr__(self, spec.name, value)
            if value is None:
                continue
            if "choices" in limits:
                require(value in limits["choices"], f"{must} one of {', '.join(limits['choices'])}")
            elif "min" in limits or "above" in limits:
                require(isinstance(value, spec.type | int), f"{must} a number of the right kind")
                require(isinstance(value, int) or math.isfinite(value), f"{must} a finite number")
                require(value >= limits.get("min", value), f"{must} at least {limits.get('min')}")
                require(value > limits.get("above", -math.inf), f"{must} above {limits.get('above')}")
                require(value <= limits.get("max", value), f"{must} at most {limits.get('max')}")
                object.__setattr__(self, spec.name, +value)  # True becomes 1, as NumPy takes no bool for a size
