"""Talking to the user. Results go to standard output; all that is here goes to standard error."""

import importlib
import os
import re
import shlex
import sys
from types import ModuleType
from typing import Any

from tqdm import tqdm

from support.settings import UserError

quiet = False  # set on all but one process of a distributed run


def quoted(word: str) -> str:
    """For pasting into a shell, which reads $'\\xe9' as that byte."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + repr(b'"' + os.fsencode(word))[3:]  # the double quote makes `repr` use, and escape, single ones


def note(message: str) -> None:
    if not quiet:
        message = re.sub(r"\x1b(?!\[[\d;]*m)", r"\\x1b", message)  # of a terminal's commands, only colours are ours
        tqdm.write(message, file=sys.stderr)  # which steps around a progress bar


def progress_bar(iterable: Any = None, disable: bool = False, **options: Any) -> tqdm:
    """Redraws seldom when standard error is a file, where each redraw stays."""
    interval = 0.1 if sys.stderr.isatty() else 15
    return tqdm(iterable, dynamic_ncols=True, mininterval=interval, maxinterval=30, disable=disable or quiet, **options)


def as_installed(text: str) -> str:
    """Once the project is installed, `python generate.py` is `flashmini generate`, and likewise the other scripts."""
    if not __name__.startswith("flashmini."):
        return text
    return re.sub(r"\bpython (\w+)\.py\b", r"flashmini \1", text)


def install_line(extra: str) -> str:
    return f'pip install ".[{extra}]"'


def need(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional package, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(f"{purpose} needs {module}; in the project's folder, run: {install_line(extra)}") from None
