"""How kernels are compiled, and where the result is kept."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import torch
from numba.core import cgutils, event
from numba.extending import intrinsic

from console import note

F = TypeVar("F", bound=Callable[..., Any])
HERE = Path(__file__).resolve().parent
# Sums may be reordered, which is what lets them be vectorised. NaN and infinity keep their meaning.
OPTIONS = {"fastmath": {"reassoc", "contract", "nsz", "arcp"}, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: F, **options: Any) -> F:
    """Compiled as part of whichever entry point calls it."""
    compiled = numba.njit(function, **OPTIONS, **options)
    # Left alone, Numba compiles a function anew for each constant that it is called with.
    specialise = compiled.get_call_template
    compiled.get_call_template = lambda args, named: specialise(tuple(map(numba.types.unliteral, args)), named)
    return cast(F, compiled)


def inlined(function: F) -> F:
    return kernel(function, forceinline=True, no_cpython_wrapper=True)


def threaded(function: F) -> F:
    """Its `prange` loop is shared among the cores."""
    return kernel(function, parallel=True)


def entry_point(function: F) -> F:
    """Called from Python, and cached on disk together with all that it calls.

    Numba would notice a change in the entry point's own file only, so the folder is named after them all.
    """
    texts = (file.read_bytes() for file in sorted(HERE.glob("*.py")))
    sources = hashlib.sha256(b"".join(text for text in texts if b"numba" in text or b"engines.jit" in text)).hexdigest()
    config: Any = numba.config
    chosen = config.CACHE_DIR
    config.CACHE_DIR = os.path.join(chosen or HERE / "__pycache__", f"kernels-{sources[:12]}")
    try:
        return kernel(function, cache=True)  # falls back on the user's cache folder
    except RuntimeError:  # nowhere to write: compile on every run
        return kernel(function)
    finally:
        config.CACHE_DIR = chosen


@intrinsic
def borrowed(typing: Any, arrays: Any) -> Any:
    """The same array, or nested tuples of them, with no reference counts. The caller must keep them alive.

    Numba counts every view that it takes of a weight, and cores that count together wait for each other.
    """

    def strip(context: Any, builder: Any, kind: Any, value: Any) -> Any:
        if isinstance(kind, numba.types.BaseTuple):
            parts = zip(kind, cgutils.unpack_tuple(builder, value), strict=True)
            return context.make_tuple(builder, kind, [strip(context, builder, *part) for part in parts])
        if not isinstance(kind, numba.types.Array):
            return value
        array = context.make_array(kind)(context, builder, value)
        array.meminfo, array.parent = array.meminfo.type(None), array.parent.type(None)
        return array._getvalue()

    return arrays(arrays), lambda context, builder, signature, args: strip(context, builder, arrays, args[0])


@intrinsic
def bump(typing: Any, counters: Any, index: Any, amount: Any) -> Any:
    """Add to counters[index] and return what it held. A core that sees the change sees all writes before it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = context.make_array(counters)(context, builder, args[0]).data
        return builder.atomic_rmw("add", builder.gep(first, [args[1]]), args[2], "acq_rel")

    return numba.int64(counters, numba.int64, numba.int64), emit


class CompileNotice(event.Listener):
    shown = False

    def on_start(self, event: object) -> None:
        if not self.shown:
            CompileNotice.shown = True
            note("compiling the fused engine's kernels, which takes about a minute; later runs reuse them")

    def on_end(self, event: object) -> None:
        pass


@contextmanager
def warming_up() -> Iterator[None]:
    """Around an engine's first step, which compiles its kernels or loads them."""
    threads = torch.get_num_threads()  # follows OMP_NUM_THREADS, and leaves hyperthreads out
    numba.set_num_threads(min(threads, cast(Any, numba.config).NUMBA_NUM_THREADS))
    torch.set_num_threads(threads)  # starting Numba's pool resets the OpenMP count that torch shares
    with event.install_listener("numba:compile", CompileNotice()):
        yield
