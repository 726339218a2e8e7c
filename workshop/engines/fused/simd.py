"""A vector of floats for Numba, which has no such type. Skip this file on a first reading.

A compiler will vectorise one dot product by itself, but not keep twelve in registers at once.
These few operations let kernels.py say so. They emit plain LLVM vector code, which becomes AVX2 or
AVX-512 on x86, and pairs of NEON registers on Arm. Nothing here checks bounds.

NumPy has no bfloat16 and Numba no float16, so such weights travel as their bits: uint16 stands
for bfloat16, and int16 for float16. int8 has a product of its own, in int8.py.
"""

import platform
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, models, register_model
from numpy._core._multiarray_umath import __cpu_features__ as NUMPY_FEATURES


def host_features() -> str:
    """LLVM does not report Arm's dot product on macOS or Linux, but NumPy asks the system for it."""
    return codegen.get_host_cpu_features() + ",+dotprod" * bool(NUMPY_FEATURES.get("ASIMDDP"))


FEATURES = host_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
WIDENS_FLOAT16 = "+f16c" in FEATURES or platform.machine().lower() in ("arm64", "aarch64")  # in one instruction
LANES = 16 if "+avx512f" in FEATURES else 8
LINE = 64  # bytes that the cache fetches together
FLOAT, INT = ir.FloatType(), ir.IntType(32)
FLOATS = ir.VectorType(FLOAT, LANES)


def as_weights(tensor: torch.Tensor) -> np.ndarray:
    """The same memory, in the types that are named above."""
    tensor = tensor.detach().contiguous()
    bits = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}.get(tensor.dtype)
    return (tensor.view(bits) if bits else tensor.float()).numpy()


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(f"float32x{LANES}")


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


vector = VectorType()


def address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Of matrix[row, column], for arguments that begin (matrix, row, column)."""
    kind = signature.args[0]
    index = [context.cast(builder, args[i], signature.args[i], types.intp) for i in (1, 2)]
    return cgutils.get_item_pointer(context, builder, kind, context.make_array(kind)(context, builder, args[0]), index)


def widened(builder: Any, pointer: Any, dtype: Any, lanes: int) -> Any:
    """Load `lanes` numbers of any float type as float32."""
    floats, integers = ir.VectorType(FLOAT, lanes), ir.VectorType(INT, lanes)
    stored = floats if dtype == types.float32 else ir.VectorType(ir.IntType(16), lanes)
    value = builder.load(builder.bitcast(pointer, stored.as_pointer()), align=1)
    if dtype == types.float32:
        return value
    if dtype == types.uint16:  # a bfloat16 is the upper half of a float32
        return builder.bitcast(builder.shl(builder.zext(value, integers), integers([16] * lanes)), floats)
    if WIDENS_FLOAT16:
        return builder.fpext(builder.bitcast(value, ir.VectorType(ir.HalfType(), lanes)), floats)
    # LLVM would call a library function that Numba lacks. So move the bits into place, and mend the exponent's bias.
    bits = builder.shl(builder.sext(value, integers), integers([13] * lanes))
    moved = builder.bitcast(builder.and_(bits, integers([-0x70002000] * lanes)), floats)
    # The fence keeps the compiler from moving this huge factor to where it could overflow.
    scaled = call(
        builder, f"llvm.arithmetic.fence.v{lanes}f32", floats, builder.fmul(moved, floats([2.0**112] * lanes))
    )
    exponent = builder.and_(bits, integers([0x0F800000] * lanes))
    is_finite = builder.icmp_signed("!=", exponent, integers([0x0F800000] * lanes))
    not_finite = builder.bitcast(builder.or_(bits, integers([0x7F800000] * lanes)), floats)
    return builder.select(is_finite, scaled, not_finite)


def shuffle(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(INT, len(lanes))(lanes))


def everywhere(builder: Any, number: Any, lanes: int = LANES) -> Any:
    first = builder.insert_element(ir.VectorType(number.type, lanes)(None), number, INT(0))
    return shuffle(builder, first, first, [0] * lanes)


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """One of LLVM's built-in functions."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


@intrinsic
def item_size(typing: Any, matrix: Any) -> Any:
    """matrix.itemsize, as a constant that the compiler can reason from."""
    return types.intp(matrix), lambda context, *_: context.get_constant(types.intp, matrix.dtype.bitwidth // 8)


@intrinsic
def load(typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    """matrix[row, column : column + LANES], as float32."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return widened(builder, address(context, builder, signature, args), matrix.dtype, LANES)

    return vector(matrix, row, column), emit


@intrinsic
def load_one(typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    """matrix[row, column], as float32."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = widened(builder, address(context, builder, signature, args), matrix.dtype, 1)
        return builder.extract_element(value, INT(0))

    return types.float32(matrix, row, column), emit


@intrinsic
def load_float(typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    """The float32 whose bytes begin at matrix[row, column]."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.bitcast(address(context, builder, signature, args), FLOAT.as_pointer()), align=1)

    return types.float32(matrix, row, column), emit


@intrinsic
def store(typing: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    """matrix[row, column : column + LANES] = value"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(
            args[3], builder.bitcast(address(context, builder, signature, args), FLOATS.as_pointer()), align=4
        )

    return types.void(matrix, row, column, vector), emit


@intrinsic
def transpose(typing: Any, matrix: Any, row: Any, column: Any, out: Any, out_row: Any, out_column: Any) -> Any:
    """The square of LANES rows and columns at matrix[row, column], transposed and as float32, into `out`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def row_address(first: int, i: int) -> Any:
            below = builder.add(args[first + 1], args[first + 1].type(i))
            part = types.void(*signature.args[first:])
            return address(context, builder, part, (args[first], below, args[first + 2]))

        rows = [widened(builder, row_address(0, i), matrix.dtype, LANES) for i in range(LANES)]
        zipped = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]
        for _ in range(LANES.bit_length() - 1):  # so many perfect shuffles of the square transpose it
            pairs = zip(rows[: LANES // 2], rows[LANES // 2 :], strict=True)
            rows = [shuffle(builder, a, b, half) for a, b in pairs for half in (zipped[:LANES], zipped[LANES:])]
        for i, values in enumerate(rows):
            builder.store(values, builder.bitcast(row_address(3, i), FLOATS.as_pointer()), align=4)

    return types.void(matrix, types.intp, types.intp, out, types.intp, types.intp), emit


def fetch(builder: Any, pointer: Any, locality: int) -> None:
    first_byte = builder.bitcast(pointer, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), first_byte, INT(0), INT(locality), INT(1))


def prefetching(locality: int) -> Any:
    def define(typing: Any, matrix: Any, row: Any, column: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            fetch(builder, address(context, builder, signature, args), locality)

        return types.void(matrix, row, column), emit

    return intrinsic(define)


# Start bringing matrix[row, column] into the cache. It is harmless past the matrix's end. The far one stops at the
# second level, which can wait for more lines at once, so that memory and arithmetic overlap better.
prefetch = prefetching(locality=3)
prefetch_far = prefetching(locality=2)


@intrinsic
def splat(typing: Any, number: Any) -> Any:
    """A number in every lane."""
    return vector(types.float32), lambda context, builder, signature, args: everywhere(builder, args[0])


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, *args)

    return vector(vector, vector, vector), emit


@intrinsic
def all_below(typing: Any, a: Any, b: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call(builder, f"llvm.vector.reduce.and.v{LANES}i1", ir.IntType(1), builder.fcmp_ordered("<", *args))

    return types.boolean(vector, vector), emit


@intrinsic
def totals(typing: Any, three: Any) -> Any:
    """The sum of each of three vectors. Adding them pairwise together takes half the steps."""
    result = types.UniTuple(types.float32, 3)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def fold(a: Any, b: Any, left: list[int], gap: int) -> Any:
            return builder.fadd(shuffle(builder, a, b, left), shuffle(builder, a, b, [lane + gap for lane in left]))

        a, b, c = (fold(v, v, [*range(8)], 8) if LANES == 16 else v for v in cgutils.unpack_tuple(builder, args[0]))
        evens = [0, 2, 8, 10, 4, 6, 12, 14]
        halves = fold(fold(a, b, evens, 1), fold(c, c, evens, 1), evens, 1)
        sums = fold(halves, halves, [0, 1, 2, 3], 4)
        return context.make_tuple(builder, result, [builder.extract_element(sums, INT(i)) for i in range(3)])

    return result(three), emit
