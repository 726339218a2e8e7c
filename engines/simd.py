"""A vector of floats for Numba, which has no such type. Skip this file on a first reading.

A compiler will vectorise one dot product by itself, but not keep twelve in registers at once.
These few operations let kernels.py say so. They emit plain LLVM vector code, which becomes AVX2 or
AVX-512 on x86, and pairs of NEON registers on Arm. Nothing here checks bounds.

NumPy has no bfloat16 and Numba no float16, so such weights travel as their bits: uint16 stands
for bfloat16, and int16 for float16. int8 has a product of its own, in int8.py.
"""

from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, models, register_model

FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 16 if "+avx512f" in FEATURES else 8
LINE = 64  # bytes that the cache fetches together
FLOAT, INT = ir.FloatType(), ir.IntType(32)
FLOATS = ir.VectorType(FLOAT, LANES)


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
    stored = ir.VectorType(
        {types.float32: FLOAT, types.int16: ir.HalfType()}.get(dtype, ir.IntType(dtype.bitwidth)), lanes
    )
    value = builder.load(builder.bitcast(pointer, stored.as_pointer()), align=1)
    if dtype == types.uint16:  # a bfloat16 is the upper half of a float32
        return builder.bitcast(builder.shl(builder.zext(value, integers), integers([16] * lanes)), floats)
    return builder.fpext(value, floats) if dtype == types.int16 else value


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
def load_bfloat16(typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    """The vector of bfloat16 whose bytes begin at matrix[row, column], as float32."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return widened(builder, address(context, builder, signature, args), types.uint16, LANES)

    return vector(matrix, row, column), emit


@intrinsic
def store(typing: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    """matrix[row, column : column + LANES] = value"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(
            args[3], builder.bitcast(address(context, builder, signature, args), FLOATS.as_pointer()), align=4
        )

    return types.void(matrix, row, column, vector), emit


@intrinsic
def prefetch(typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Start bringing matrix[row, column] into the cache. It is harmless past the matrix's end."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = builder.bitcast(address(context, builder, signature, args), cgutils.voidptr_t)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, INT(0), INT(3), INT(1))

    return types.void(matrix, row, column), emit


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
def times(typing: Any, a: Any, b: Any) -> Any:
    return vector(vector, vector), lambda context, builder, signature, args: builder.fmul(*args)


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
