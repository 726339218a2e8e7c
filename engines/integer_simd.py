"""The integer dot product of int8.py, in the best instructions that this CPU has. Skip it on a first reading.

Each of them multiplies four pairs of bytes and adds the products into one 32-bit lane. All give the same sums.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from engines.simd import FEATURES, FLOAT, FLOATS, INT, LANES, address, call, everywhere, shuffle, vector, widened

GROUP = 64  # weights of a row, or activations of a token, that share a scale
BYTES, SHORTS, INTS = (ir.VectorType(ir.IntType(bits), LANES * 32 // bits) for bits in (8, 16, 32))


def vnni(builder: Any, sums: Any, w: Any, x: Any) -> Any:
    """vpdpbusd wants one side unsigned, so it is given w + 128. `dot` takes 128 Σx off again."""
    unsigned = builder.xor(w, BYTES([-128] * BYTES.count))
    w, x = (builder.bitcast(side, INTS) for side in (unsigned, x))
    return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INTS, sums, w, x)


def pmaddubsw(builder: Any, sums: Any, w: Any, x: Any) -> Any:
    """Here w + 128 would overflow the 16-bit sums of pairs, so the sign of w moves over to x."""
    negative = builder.icmp_signed("<", w, BYTES(None))
    magnitude = builder.select(negative, builder.neg(w), w)
    if LANES == 16:
        x, names = builder.select(negative, builder.neg(x), x), ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")
    else:
        x, names = call(builder, "llvm.x86.avx2.psign.b", BYTES, x, w), ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
    pairs = call(builder, f"llvm.x86.{names[0]}", SHORTS, magnitude, x)
    return builder.add(sums, call(builder, f"llvm.x86.{names[1]}", INTS, pairs, SHORTS([1] * SHORTS.count)))


def sdot(builder: Any, sums: Any, w: Any, x: Any) -> Any:
    """Arm's registers hold half a vector each."""

    def half(value: Any, which: int) -> Any:
        count = value.type.count // 2
        return shuffle(builder, value, value, [*range(which * count, (which + 1) * count)])

    name, result = "llvm.aarch64.neon.sdot.v4i32.v16i8", ir.VectorType(INT, 4)
    low, high = (call(builder, name, result, half(sums, i), half(w, i), half(x, i)) for i in (0, 1))
    return shuffle(builder, low, high, [*range(LANES)])


def portable(builder: Any, sums: Any, w: Any, x: Any) -> Any:
    wide = ir.VectorType(INT, BYTES.count)
    products = builder.mul(builder.sext(w, wide), builder.sext(x, wide))
    for first in range(4):
        sums = builder.add(sums, shuffle(builder, products, products, [*range(first, BYTES.count, 4)]))
    return sums


def best_instruction(features: str) -> Any:
    wanted = {"avx512vnni": vnni, "avx512bw": pmaddubsw} if LANES == 16 else {"avxvnni": vnni, "avx2": pmaddubsw}
    wanted["dotprod"] = sdot
    return next((way for name, way in wanted.items() if f"+{name}" in features.split(",")), portable)


multiply_add = best_instruction(FEATURES)
# AVX2 has too few registers for a group of weights, so there each vector of them serves several tokens at once.
TILED, TILE = multiply_add is pmaddubsw and LANES == 8, 4


class BytesType(types.Type):
    def __init__(self) -> None:
        super().__init__(f"int8x{BYTES.count}")


@register_model(BytesType)
class BytesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, BYTES)


@intrinsic
def load_group(typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    """One group of LANES weight rows, as vectors that each hold four weights of every row."""
    group = types.UniTuple(BytesType(), GROUP // 4)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.bitcast(address(context, builder, signature, args), BYTES.as_pointer())
        vectors = [builder.load(builder.gep(first, [INT(i)]), align=1) for i in range(group.count)]
        return context.make_tuple(builder, group, vectors)

    return group(matrix, row, column), emit


@intrinsic
def dot(typing: Any, matrix: Any, row: Any, column: Any, total: Any, group: Any) -> Any:
    """The products of each row in `group` with the GROUP bytes at matrix[row, column], which add up to `total`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        fours = builder.bitcast(address(context, builder, signature, args), INT.as_pointer())
        offset = builder.mul(args[3], INT(-128 if multiply_add is vnni else 0))
        sums = [everywhere(builder, offset), INTS(None)]  # two of them, as each step must wait for the one before it
        for i, w in enumerate(cgutils.unpack_tuple(builder, args[4])):
            x = everywhere(builder, builder.load(builder.gep(fours, [INT(i)]), align=1))
            sums[i % 2] = multiply_add(builder, sums[i % 2], w, builder.bitcast(x, BYTES))
        return builder.sitofp(builder.add(*sums), FLOATS)

    return vector(matrix, row, column, types.int32, group), emit


@intrinsic
def dot_tile(typing: Any, matrix: Any, row: Any, column: Any, group: Any) -> Any:
    """`dot` for TILE tokens that follow each other in `matrix`. Only where TILED holds."""
    result = types.UniTuple(vector, TILE)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        fours = builder.bitcast(address(context, builder, signature, args), INT.as_pointer())
        sums = [INTS(None)] * TILE
        for i, w in enumerate(cgutils.unpack_tuple(builder, args[3]) if TILED else ()):
            for token in range(TILE):
                x = everywhere(builder, builder.load(builder.gep(fours, [INT(token * GROUP // 4 + i)]), align=1))
                added = multiply_add(builder, sums[token], w, builder.bitcast(x, BYTES))
                # An empty instruction keeps the compiler from reordering the sums, which would spill registers.
                sums[token] = builder.asm(ir.FunctionType(INTS, [INTS]), "", "=x,0", [added], side_effect=True)
        return context.make_tuple(builder, result, [builder.sitofp(total, FLOATS) for total in sums])

    return result(matrix, row, column, group), emit


@intrinsic
def round_group(typing: Any, floats: Any, row: Any, column: Any, whole: Any, at: Any) -> Any:
    """Transform and round the group at floats[row, column] into whole.flat[at]. Returns its scale and its sum."""
    result = types.Tuple((types.float32, types.int32))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        as_floats, as_ints, as_bytes = (ir.VectorType(kind, GROUP) for kind in (FLOAT, INT, ir.IntType(8)))
        x = widened(builder, address(context, builder, signature, args), types.float32, GROUP)
        for gap in (2**stage for stage in range(GROUP.bit_length() - 1)):  # x times int8.HADAMARD, in six steps
            signs = as_floats([-1.0 if lane & gap else 1.0 for lane in range(GROUP)])
            x = builder.fadd(builder.fmul(x, signs), shuffle(builder, x, x, [lane ^ gap for lane in range(GROUP)]))
        # Magnitudes order as their bits do. A NaN is then the largest, and reaches the product through the scale.
        magnitudes = builder.and_(builder.bitcast(x, as_ints), as_ints([0x7FFFFFFF] * GROUP))
        top = builder.bitcast(call(builder, f"llvm.vector.reduce.umax.v{GROUP}i32", INT, magnitudes), FLOAT)
        scale = builder.fadd(builder.fmul(top, FLOAT(1 / 127)), FLOAT(1e-30))
        scaled = builder.fmul(x, everywhere(builder, builder.fdiv(FLOAT(1), scale), GROUP))
        numbers = builder.fptosi(call(builder, f"llvm.rint.v{GROUP}f32", as_floats, scaled), as_ints)
        first = builder.gep(context.make_array(whole)(context, builder, args[3]).data, [args[4]])
        builder.store(builder.trunc(numbers, as_bytes), builder.bitcast(first, as_bytes.as_pointer()), align=1)
        total = call(builder, f"llvm.vector.reduce.add.v{GROUP}i32", INT, numbers)
        return context.make_tuple(builder, result, [scale, total])

    return result(floats, row, column, whole, types.intp), emit
