"""The command line: flags derived from the dataclasses in config.py, and one-line errors."""

import _thread
import argparse
import io
import os
import signal
import sys
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from pathlib import Path
from threading import current_thread, main_thread
from typing import Any, NoReturn, TypeVar

from support.console import as_installed
from support.settings import Settings, UserError, flag, is_out_of_memory, printable

S = TypeVar("S", bound=Settings)
SCRIPTS = ("generate", "train", "check", "distill", "evaluate", "export", "serve")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


class Flags:
    """The flags that the user gave. Those left out are absent, so that presets can supply them."""

    def __init__(
        self, doc: str | None, *groups: type[Settings], argv: list[str] | None = None, defaults: Settings | None = None
    ) -> None:
        """`defaults` holds the values for --help to show, where they are not the fields' own."""
        description = as_installed(doc or "")
        parser = Parser(
            description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
        )
        added: set[str] = set()
        for settings in groups:
            title, _, remark = (settings.__doc__ or "").partition("\n")
            group = parser.add_argument_group(title.rstrip("."), remark.strip() or None)
            for spec in fields(settings):
                if spec.name not in added:  # an earlier group may give a flag a wider meaning
                    added.add(spec.name)
                    group.add_argument(
                        flag(spec.name),
                        default=argparse.SUPPRESS,
                        **argument_for(spec, getattr(defaults, spec.name, spec.default)),
                    )
        self.values: dict[str, Any] = vars(parser.parse_args(argv))

    def given(self, settings: type[Settings]) -> dict[str, Any]:
        return {spec.name: self.values[spec.name] for spec in fields(settings) if spec.name in self.values}

    def build(self, settings: type[S]) -> S:
        return settings(**self.given(settings))


def argument_for(spec: Any, default: Any) -> dict[str, Any]:
    kind = (typing.get_args(spec.type) or [spec.type])[0]  # int for `int | None`, str for tuple[str, ...]
    text = spec.metadata["help"].replace("%", "%%")
    if kind is bool:
        action = argparse.BooleanOptionalAction if spec.default is not False else "store_true"
        return {"action": action, "help": text}
    if default not in (None, ()):
        text += f" (default: {default})"
    choices = spec.metadata.get("choices")
    argument = {
        "type": kind,
        "help": text,
        "metavar": "|".join(choices) if choices else {int: "N", float: "X"}.get(kind),
    }
    if "text" in spec.metadata:
        argument["type"] = text_argument
    if isinstance(spec.default, tuple) or "repeatable" in spec.metadata:
        argument |= {"action": "extend", "nargs": "+"} if "nargs" in spec.metadata else {"action": "append"}
    return argument


def text_argument(value: str) -> str:
    """Under an ASCII locale Python leaves an argument's other bytes undecoded. Read them as UTF-8."""
    try:
        return value.encode("utf-8", "surrogateescape").decode("utf-8")
    except UnicodeError:
        raise argparse.ArgumentTypeError("is not UTF-8 text") from None


class Terminated(SystemExit):
    """SIGTERM's counterpart of KeyboardInterrupt, after which a chat would go on. asyncio swallows any other kind."""


def terminate(*_: object) -> NoReturn:
    raise Terminated


def signal_behind(error: BaseException | None) -> int | None:
    """The signal that led to an exception, if any did. Python and torch wrap some in errors of their own."""
    if isinstance(error, KeyboardInterrupt | Terminated):
        return signal.SIGTERM if isinstance(error, Terminated) else signal.SIGINT
    return signal_behind(error.__context__) if error else None


def signal_again(lost: Any) -> None:
    """Python drops what a destructor or a callback from C raises, and Numba's compiler runs many of those."""
    if number := signal_behind(lost.exc_value):
        _thread.start_new_thread(signal.raise_signal, (number,))  # sent from here, it would be dropped again
    else:
        sys.__unraisablehook__(lost)


def leave_at_once(*_: object) -> NoReturn:
    """Ctrl-C outside `run_script`. Nothing needs tidying up yet, and an exception inside `import torch` can abort."""
    os.write(2, b"\ninterrupted\n")
    os._exit(130)


# Our scripts import this module before torch. A program that imports them keeps its own Ctrl-C.
PROGRAM = Path(sys.argv[0]).resolve()
ROOT = Path(__file__).resolve().parent.parent
IS_OURS = PROGRAM.stem == "flashmini" or (PROGRAM.stem in SCRIPTS and PROGRAM.parent == ROOT)
if IS_OURS and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, leave_at_once)


@contextmanager
def signals_as_exceptions() -> Iterator[None]:
    """So that each `finally` runs, and tidies up. Only the main thread can handle signals."""
    on_sigint = signal.getsignal(signal.SIGINT)
    on_lost = sys.unraisablehook
    on_sigterm = signal.signal(signal.SIGTERM, terminate)
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler if on_sigint is leave_at_once else on_sigint)
        sys.unraisablehook = signal_again
        yield
    finally:
        signal.signal(signal.SIGINT, on_sigint)
        signal.signal(signal.SIGTERM, on_sigterm)
        sys.unraisablehook = on_lost


def run_script(main: Callable[[], None]) -> None:
    """Run a script, so that what is not a bug ends in one line and no traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a pipe on Windows cannot hold Chinese by default
            stream.reconfigure(encoding="utf-8", errors="replace")
    try:
        with signals_as_exceptions() if current_thread() is main_thread() else nullcontext():
            main()
            sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
        sys.exit("error: " + printable(" ".join(cause.splitlines())))
    except (Exception, KeyboardInterrupt, Terminated) as error:
        if number := signal_behind(error):
            print("\ninterrupted" if number == signal.SIGINT else "\nterminated", file=sys.stderr)
            sys.exit(128 + number)
        if is_out_of_memory(error):
            sys.exit("error: out of memory; use a smaller model, batch or --max-new-tokens")
        raise
