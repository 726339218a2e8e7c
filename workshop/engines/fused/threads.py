"""Sharing a kernel's work among the cores. Skip this file on a first reading.

The calling thread posts a task that is cut into parts, and every thread that is awake takes parts until none is
left. The caller then waits only for parts that were begun. Numba's own `prange` waits for every thread, so
it stalls whenever another program has one of the cores; it also takes several times as long to compile.
"""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from workshop.engines.fused.jit import entry_point, inlined, kernel, uncounted

# The task's board, in 64-bit words. Words that different threads write lie on different cache lines.
UNCLAIMED, FUNCTION, ARGUMENTS, PARTS, BACK, DONE, FAILED, OWNED, THREADS, SHIFT = 8, 9, 10, 11, 12, 24, 25, 40, 41, 56
BOARD = np.zeros(72, np.int64)
binding.add_symbol("flashmini_board", BOARD.ctypes.data)  # cached code finds it by this name
SPINS = 8000  # times that a waiting thread looks, before it offers its core to others
IDLE_YIELDS = 1000  # a few milliseconds, after which an idle worker goes back to sleep

INT64 = ir.IntType(64)
PART_FUNCTION = ir.FunctionType(INT64, [INT64] * 3)  # (address of the arguments, part, parts) -> whether it failed


@intrinsic
def board(typing: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(signature.return_type)(context, builder)
        words = context.get_c_value(builder, INT64, "flashmini_board")
        return populate_array(array, words, [INT64(len(BOARD))], [INT64(8)], 8, None)._getvalue()

    return types.int64[::1](), emit


def atomic(operation: Callable[..., Any]) -> Any:
    """An operation on words[index]. A thread that sees its effect also sees all the writes before it."""

    def define(typing: Any, words: Any, index: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            first = context.make_array(words)(context, builder, args[0]).data
            return operation(builder, builder.gep(first, [args[1]]), args[2])

        return types.int64(words, types.int64, types.int64), emit

    return intrinsic(define)


fetch_add = atomic(lambda builder, word, value: builder.atomic_rmw("add", word, value, "acq_rel"))
exchange = atomic(lambda builder, word, value: builder.atomic_rmw("xchg", word, value, "acq_rel"))
publish = atomic(lambda builder, word, value: builder.store_atomic(value, word, "release", 8) and value)
distance_to = atomic(lambda builder, word, value: builder.sub(value, builder.load_atomic(word, "acquire", 8)))
yield_core = types.ExternalFunction("SwitchToThread" if os.name == "nt" else "sched_yield", types.int32())


@inlined
def wait_for(words: Any, index: int, value: int, most_yields: int) -> bool:
    """Whether words[index] reached `value` in time. A negative `most_yields` waits for ever."""
    while most_yields:
        for _ in range(SPINS):
            if distance_to(words, index, value) <= 0:
                return True
        yield_core()
        most_yields -= 1
    return False


@inlined
def share_of(part: int, parts: int, count: int) -> range:
    return range(count * part // parts, count * (part + 1) // parts)


def overload_of(function: Any, kinds: tuple[Any, ...]) -> Any:
    function.compile(kinds)
    return function.overloads[kinds]


def task(function: Callable[..., None]) -> Any:
    """Turns a kernel `function(part, parts, *arguments)` into `function(parts, arguments)`, which runs every part."""
    compiled: Any = kernel(function)

    def define(typing: Any, parts: Any, arguments: Any) -> Any:
        kinds = (types.int64, types.int64, *map(types.unliteral, arguments))
        result, sharing = overload_of(compiled, kinds), overload_of(share, (types.int64,) * 3)

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            """`share` gets the addresses of a C function that runs one part, and of the arguments on the stack."""
            stored = cgutils.alloca_once_value(builder, uncounted(context, builder, signature.args[1], args[1]))
            one_part = ir.Function(builder.module, PART_FUNCTION, builder.module.get_unique_name("one_part"))
            one_part.linkage, (address, part, parts) = "internal", one_part.args
            inner = ir.IRBuilder(one_part.append_basic_block())
            values = [part, parts, *cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(address, stored.type)))]
            status, _ = context.call_internal_no_propagate(inner, result.fndesc, result.signature, values)
            inner.ret(inner.zext(status.is_error, INT64))
            context.add_linking_libs([result.library, sharing.library])
            addresses = [builder.ptrtoint(pointer, INT64) for pointer in (one_part, stored)]
            return context.call_internal(builder, sharing.fndesc, sharing.signature, [*addresses, args[0]])

        return types.void(types.int64, types.BaseTuple.from_types(kinds[2:])), emit

    return intrinsic(define)


@intrinsic
def run_part(typing: Any, function: Any, arguments: Any, part: Any, parts: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.call(builder.inttoptr(args[0], PART_FUNCTION.as_pointer()), args[1:])

    return types.int64(*[types.int64] * 4), emit


@inlined
def take_parts(words: Any, is_caller: bool) -> None:
    """A claim keeps the task on the board until that part is done.

    The caller takes parts from the front, so a part may wait for an earlier one. Workers take them from the back,
    and so tend to get the same weights each time, which their caches may still hold.
    """
    part = -1
    while fetch_add(words, UNCLAIMED, -1) > 0:
        part = part + 1 if is_caller else fetch_add(words, BACK, -1)
        if run_part(words[FUNCTION], words[ARGUMENTS], part, words[PARTS]):
            words[FAILED] = 1
        fetch_add(words, DONE, 1)


@kernel
def share(function: int, arguments: int, parts: int) -> None:
    """Run a task in this many parts, or whole if the board is in use, as it is inside another task."""
    words = board()
    if parts < 2 or words[THREADS] < 2 or exchange(words, OWNED, 1):
        failed = run_part(function, arguments, 0, 1)
    else:
        words[FUNCTION], words[ARGUMENTS], words[PARTS] = function, arguments, parts
        words[BACK], words[DONE], words[FAILED] = parts - 1, 0, 0
        publish(words, UNCLAIMED, parts)
        take_parts(words, True)
        wait_for(words, DONE, parts, -1)
        failed = words[FAILED]
        publish(words, OWNED, 0)
    if failed:  # allocating is all that can fail in a task
        raise MemoryError


@entry_point
def serve(shift: int, most_yields: int) -> None:
    words = board()
    while words[SHIFT] == shift and wait_for(words, UNCLAIMED, 1, most_yields):
        take_parts(words, False)


WORKERS = ThreadPoolExecutor(os.cpu_count(), "flashmini")
AWAKE: set[Future[None]] = set()


def wake_workers() -> None:
    """Before each step. Workers stay awake between steps that follow each other closely.

    They are replaced once a second. Python waits for them at exit, and a daemon thread could keep them busy for ever.
    """
    if (shift := int(time.monotonic())) != BOARD.item(SHIFT):
        BOARD[SHIFT] = shift
        AWAKE.clear()
    if AWAKE and len(AWAKE) + 1 >= BOARD.item(THREADS):
        return
    BOARD[THREADS] = threads = torch.get_num_threads()  # which follows OMP_NUM_THREADS, and leaves hyperthreads out
    for _ in range(threads - 1 - len(AWAKE)):
        with suppress(RuntimeError):  # once the main thread has ended no worker can start, and the caller works alone
            AWAKE.add(worker := WORKERS.submit(serve, shift, IDLE_YIELDS))
            worker.add_done_callback(AWAKE.discard)
