"""How kernels are compiled, where the result is kept, and how weights reach them cheaply.

Kernels are compiled once for each architecture and weight type. Numba keeps them in NUMBA_CACHE_DIR if that is set, or
else in this folder's __pycache__, or in the user's cache folder if that cannot be written.
"""

import gc
import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import cgutils, event
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.extending import NativeValue, intrinsic, models, register_model, unbox

from support.console import note
from workshop.engines.errors import NotCompiled

F = TypeVar("F", bound=Callable[..., Any])
# Sums may be reordered, which is what lets them be vectorised. NaN and infinity keep their meaning.
OPTIONS = {"fastmath": {"reassoc", "contract", "nsz", "arcp"}, "error_model": "numpy", "no_cfunc_wrapper": True}
HERE = Path(__file__).resolve().parent
# Numba would notice a change in an entry point's own file only, so each cached file is named after them all.
SOURCES = [file.read_bytes() for file in sorted(HERE.glob("*.py"))]
# Cached code names its modules, and an editable install runs these same files under other names.
VERSION = hashlib.sha256(b"".join([*SOURCES, __name__.encode()])).hexdigest()[:12]


def kernel(function: F, **options: Any) -> F:
    """Compiled as part of whichever entry point calls it. Python cannot call it."""
    compiled = numba.njit(function, **OPTIONS | {"no_cpython_wrapper": True} | options)
    # Left alone, Numba compiles a function anew for each constant that it is called with.
    specialise = compiled.get_call_template
    compiled.get_call_template = lambda args, named: specialise(tuple(map(numba.types.unliteral, args)), named)
    return cast(F, compiled)


def inlined(function: F) -> F:
    return kernel(function, forceinline=True)


def spliced(function: F) -> F:
    """Compiled only inside its caller. Numba compiles a kernel again for each caller above it, so this saves time."""
    return kernel(function, inline="always")


note_once = cache(note)


class VersionedFiles(CompileResultCacheImpl):
    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        return super().get_filename_base(f"kernels-{VERSION}-{fullname}", abiflags)


class KernelCache(FunctionCache):
    """Numba's cache on disk, but a file that cannot be read or written costs only the time to compile again."""

    _impl_class = VersionedFiles

    def load_overload(self, *key: Any) -> Any:
        try:
            return super().load_overload(*key)
        except Exception:  # a damaged pickle can raise anything
            # The index and its files go together, or a new index could name another signature's code.
            for file in Path(self.cache_path).glob(f"{self._impl.filename_base}.*"):
                with suppress(OSError):
                    file.unlink()

    def save_overload(self, *entry: Any) -> None:
        try:
            super().save_overload(*entry)
        except Exception as error:
            note_once(f"warning: the kernels cannot be kept in {self.cache_path} ({error}); set NUMBA_CACHE_DIR")


def entry_point(function: F) -> F:
    """Called from Python, and cached on disk together with all that it calls.

    It writes its results into arrays that it is given. Returning one would run Python code, where Ctrl-C cannot land.
    """
    compiled: Any = kernel(function, nogil=True, no_cpython_wrapper=False)
    with suppress(RuntimeError):  # nowhere to write: compile on every run
        compiled._cache = KernelCache(function)  # what `cache=True` does
    return cast(F, compiled)


class CompileListener(event.Listener):
    def __init__(self, allowed: bool) -> None:
        self.allowed = allowed

    def on_start(self, event: object) -> None:
        if not self.allowed:
            raise NotCompiled("the much faster default is not compiled yet; add --engine fused once to compile it")
        note_once("compiling the fused engine's kernels, which takes up to a minute; later runs reuse them")

    def on_end(self, event: object) -> None:
        pass


@contextmanager
def compiling(allowed: bool) -> Iterator[None]:
    """Around an engine's start, which loads its kernels from the cache, or else compiles them if that is allowed."""
    collecting = gc.isenabled()
    gc.disable()  # the compiler makes so many objects that Python would search all of torch's for garbage many times
    try:
        with event.install_listener("numba:compile", CompileListener(allowed)):
            yield
    finally:
        if collecting:
            gc.enable()


# ---- Passing many arrays ------------------------------------------------------------------------


def uncounted(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """The same array, or nested tuples of them, with no reference counts. Their owner must keep them alive.

    Numba counts every view that it takes of a weight, and cores that count together wait for each other.
    """
    if isinstance(kind, numba.types.BaseTuple):
        parts = zip(kind, cgutils.unpack_tuple(builder, value), strict=True)
        return context.make_tuple(builder, kind, [uncounted(context, builder, *part) for part in parts])
    if not isinstance(kind, numba.types.Array):
        return value
    array = context.make_array(kind)(context, builder, value)
    array.meminfo, array.parent = array.meminfo.type(None), array.parent.type(None)
    return array._getvalue()


@intrinsic
def pointer_at(typing: Any, address: Any, like: Any) -> Any:
    """To numbers of the array `like`'s type. Given a list of arrays, Numba would inspect each at every call."""
    pointer = numba.types.CPointer(like.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(pointer))

    return pointer(numba.int64, like), emit


class Held:
    """A tuple of weights that kernels get by its address, and read as `held[0]`.

    Numba would otherwise inspect each of its arrays at every call, which takes longer than a small layer.
    """

    def __init__(self, weights: tuple[Any, ...]) -> None:
        self.weights, self.memory = weights, np.empty(4096, np.int64)
        self.address, self._numba_type_ = self.memory.ctypes.data, HeldType(numba.typeof(weights))
        hold(self, weights)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy must point at its own weights."""
        return Held, (self.weights,)


class HeldType(numba.types.CPointer):
    pass


register_model(HeldType)(models.PointerModel)


@unbox(HeldType)
def unbox_held(kind: Any, held: Any, c: Any) -> Any:
    address = c.pyapi.object_getattr_string(held, "address")
    pointer = c.builder.bitcast(c.pyapi.long_as_voidptr(address), c.context.get_value_type(kind))
    c.pyapi.decref(address)
    return NativeValue(pointer)


@intrinsic
def write_uncounted(typing: Any, held: Any, weights: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(uncounted(context, builder, weights, args[1]), args[0])

    return numba.void(held, weights), emit


@entry_point
def hold(held: Any, weights: Any) -> None:
    write_uncounted(held, weights)
