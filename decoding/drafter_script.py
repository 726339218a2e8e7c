"""`--draft my_drafter.py`. This is the only place that runs a file, and the file is one that the user named."""

import inspect
import runpy
from collections.abc import Callable
from pathlib import Path

from config import UserError, require
from decoding.interfaces import Drafter, Model


def drafter_class(name: str) -> Callable[[Model, int], Drafter]:
    path = Path(name).expanduser()
    require(path.is_file(), f"--draft {name} is not a file; give the path of a Python file that defines a drafter")
    names = runpy.run_path(str(path))
    defined = {kind for kind in names.values() if isinstance(kind, type) and kind.__module__ == names["__name__"]}
    found = [kind for kind in defined if hasattr(kind, "observe") and hasattr(kind, "propose")]
    public = [kind for kind in found if not kind.__name__.startswith("_")]
    require(public, f"{name} defines no drafter; give it a public class with the methods observe and propose")
    require(len(public) == 1, f"{name} defines {len(public)} drafters; start the names of all but one with _")
    try:
        inspect.signature(public[0]).bind("target", "capacity")
    except TypeError:
        raise UserError(f"the drafter in {name} needs the method __init__(self, target, capacity)") from None
    return public[0]
