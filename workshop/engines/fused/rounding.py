"""Rounding a group of weights or activations for integer_simd.py's product. Skip this file on a first reading.

The scales keep every sum of `pmaddubsw` within 16 bits. All CPUs use the same scales, and so get the same results.
"""

from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from workshop.engines.fused.integer_simd import (
    GROUP,
    OFFSET,
    PANEL,
    SHORT,
    STEPS,
    element,
    multiply_add,
    pmaddubsw,
    row_of,
)
from workshop.engines.fused.simd import FLOAT, INT, address, call, everywhere, shuffle, widened

GROUP_BYTES, GROUP_INTS = (ir.VectorType(ir.IntType(bits), GROUP) for bits in (8, 32))
# Sets of a group's columns, named by the bits in which their numbers differ.
PAIR = (1,)  # the two that `pmaddubsw` adds in one step
STRAND = (1, 4, 8)  # the eight that it adds in a run of four steps
WHOLE_GROUP = (1, 2, 4, 8, 16, 32)
# A dot product is at most the product of the two vectors' lengths, so strands are kept this short. A weight's scale
# may err by a 257th, and rounding may add √2 to each length. Even then, 201.3 · 162.5 is below 2¹⁵.
WEIGHT_LENGTH, TOKEN_LENGTH = 199, 161


def neighbours(builder: Any, x: Any, gap: int) -> Any:
    return shuffle(builder, x, x, [lane ^ gap for lane in range(GROUP)])


def transformed(builder: Any, pointer: Any, dtype: Any) -> Any:
    """The group at `pointer` times int8.py's matrix H, in six steps."""
    x = widened(builder, pointer, dtype, GROUP)
    for gap in WHOLE_GROUP:
        signs = x.type([-1.0 if lane & gap else 1.0 for lane in range(GROUP)])
        x = builder.fadd(builder.fmul(x, signs), neighbours(builder, x, gap))
    return x


def sums_over(builder: Any, x: Any, gaps: tuple[int, ...]) -> Any:
    """In each lane, the sum of the lanes whose numbers differ from its own only in these bits."""
    add = builder.fadd if x.type.element == FLOAT else builder.add
    for gap in gaps:
        x = add(x, neighbours(builder, x, gap))
    return x


def scale_for(builder: Any, x: Any, length: int, *others: Any) -> Any:
    """The least scale that brings x and the others within ±127, and each strand of x within this length."""
    squares = [builder.fmul(each, each) for each in (x, *others)]
    squares.append(builder.fmul(sums_over(builder, squares[0], STRAND), x.type([(127 / length) ** 2] * GROUP)))
    # Squares order as their bits do. A NaN is then the largest, and reaches the product through the scale.
    bits = [builder.bitcast(square, GROUP_INTS) for square in squares]
    larger = reduce(partial(call, builder, f"llvm.umax.v{GROUP}i32", GROUP_INTS), bits)
    top = builder.bitcast(call(builder, f"llvm.vector.reduce.umax.v{GROUP}i32", INT, larger), FLOAT)
    scale = builder.fmul(call(builder, "llvm.sqrt.f32", FLOAT, top), FLOAT(1 / 127))
    return builder.fadd(scale, FLOAT(1e-18))  # which rounds to 0 whatever is too small to be squared


def rounded(builder: Any, x: Any, scale: Any) -> Any:
    scaled = builder.fmul(x, everywhere(builder, builder.fdiv(FLOAT(1), scale), GROUP))
    return builder.fptosi(call(builder, f"llvm.rint.v{GROUP}f32", x.type, scaled), GROUP_INTS)


def starts_for(builder: Any, numbers: Any) -> Any:
    """-OFFSET Σx for each of a group's sums, as wide as the sum itself."""
    summed = STRAND if multiply_add is pmaddubsw else WHOLE_GROUP
    firsts = [lane for lane in range(GROUP) if not lane & sum(summed)]
    totals = sums_over(builder, numbers, summed)
    totals = shuffle(builder, totals, totals, firsts)
    starts = builder.mul(totals, totals.type([-OFFSET] * len(firsts)))
    return builder.trunc(starts, ir.VectorType(SHORT, len(firsts))) if multiply_add is pmaddubsw else starts


@intrinsic
def round_group(typing: Any, floats: Any, row: Any, column: Any, out: Any, index: Any) -> Any:
    """Transform and round the group at floats[row, column], into row `index` of each array of `out`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        x = transformed(builder, address(context, builder, signature, args), floats.dtype)
        scale = scale_for(builder, x, TOKEN_LENGTH, sums_over(builder, x, PAIR))  # 255 · 128 is below 2¹⁵
        numbers = rounded(builder, x, scale)
        values = builder.trunc(numbers, GROUP_BYTES), scale, starts_for(builder, numbers)
        for kind, array, value in zip(out, cgutils.unpack_tuple(builder, args[3]), values, strict=True):
            place = row_of(context, builder, kind, array, args[4])
            builder.store(value, element(builder, place, value.type, 0), align=1)

    return types.void(floats, row, column, out, types.intp), emit


@intrinsic
def round_weights(typing: Any, matrix: Any, row: Any, column: Any, panel: Any, scale_at: Any, at: Any) -> Any:
    """Likewise for weights. They go to every PANEL-th four bytes from panel[at], and their scale to panel[scale_at]."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        x = transformed(builder, address(context, builder, signature, args), matrix.dtype)
        exact = scale_for(builder, x, WEIGHT_LENGTH)
        # The nearest bfloat16 is at most a 257th lower, so the largest weight still rounds to 127.
        is_nan = builder.fcmp_unordered("uno", exact, exact)
        nearest = builder.and_(builder.add(builder.bitcast(exact, INT), INT(0x8000)), INT(-0x10000))
        scale = builder.select(is_nan, exact, builder.bitcast(nearest, FLOAT))
        bytes_at = context.make_array(panel)(context, builder, args[3]).data
        kept = builder.lshr(builder.bitcast(builder.fmul(scale, FLOAT(1 / GROUP)), INT), INT(16))
        builder.store(builder.trunc(kept, SHORT), element(builder, builder.gep(bytes_at, [args[4]]), SHORT, 0))
        numbers = builder.add(rounded(builder, x, scale), GROUP_INTS([OFFSET] * GROUP))
        fours = builder.bitcast(builder.trunc(numbers, GROUP_BYTES), ir.VectorType(INT, STEPS))
        first = builder.bitcast(builder.gep(bytes_at, [args[5]]), INT.as_pointer())
        for i in range(STEPS):
            builder.store(builder.extract_element(fours, INT(i)), builder.gep(first, [INT(i * PANEL)]), align=1)

    return types.void(matrix, row, column, panel, types.intp, types.intp), emit
