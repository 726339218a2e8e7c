"""The integer dot product of int8.py, in the best instructions that this CPU has. Skip it on a first reading.

Each of them multiplies four pairs of bytes and adds the products into one 32-bit lane. All give the same sums.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from workshop.engines.fused.simd import (
    FEATURES,
    FLOAT,
    FLOATS,
    INT,
    LANES,
    address,
    call,
    everywhere,
    shuffle,
    vector,
    widened,
)

GROUP = 64  # weights of a row, or activations of a token, that share a scale
BYTES, SHORTS, INTS = (ir.VectorType(ir.IntType(bits), LANES * 32 // bits) for bits in (8, 16, 32))
GROUP_BYTES, GROUP_INTS = (ir.VectorType(ir.IntType(bits), GROUP) for bits in (8, 32))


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
    """Arm's registers hold half a vector each. It is assembly, as LLVM may not know that this CPU has it."""
    binding.initialize_native_asmparser()

    def half(value: Any, which: int) -> Any:
        count = value.type.count // 2
        return shuffle(builder, value, value, [*range(which * count, (which + 1) * count)])

    four, sixteen = ir.VectorType(INT, 4), ir.VectorType(BYTES.element, 16)
    kind = ir.FunctionType(four, [four, sixteen, sixteen])
    text = ".arch_extension dotprod\nsdot $0.4s, $2.16b, $3.16b"
    low, high = (
        builder.asm(kind, text, "=w,0,w,w", [half(sums, i), half(w, i), half(x, i)], side_effect=False) for i in (0, 1)
    )
    return shuffle(builder, low, high, [*range(LANES)])


def portable(builder: Any, sums: Any, w: Any, x: Any) -> Any:
    """Every CPU can shift vectors, so shifts part the bytes. No byte is -128, so a pair's sum fits 16 bits."""

    def halves(value: Any, kind: Any) -> tuple[Any, Any]:
        value = builder.bitcast(value, kind)
        bits = kind([kind.element.width // 2] * kind.count)
        return builder.ashr(builder.shl(value, bits), bits), builder.ashr(value, bits)

    pairs = builder.add(*map(builder.mul, halves(w, SHORTS), halves(x, SHORTS)))
    return builder.add(sums, builder.add(*halves(pairs, INTS)))


def best_instruction(features: str) -> Any:
    wanted = {"avx512vnni": vnni, "avx512bw": pmaddubsw} if LANES == 16 else {"avxvnni": vnni, "avx2": pmaddubsw}
    wanted["dotprod"] = sdot
    return next((way for name, way in wanted.items() if f"+{name}" in features.split(",")), portable)


multiply_add = best_instruction(FEATURES)
# Tokens that each vector of weights serves at once. Their sums do not wait for each other, which keeps x86 busy.
TILE = 1 if multiply_add in (sdot, portable) else LANES // 2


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


def first_sums(builder: Any, total: Any) -> Any:
    """They start from what `vnni` adds in excess, negated."""
    return everywhere(builder, total) if multiply_add is vnni else INTS(None)


@intrinsic
def dot(typing: Any, matrix: Any, row: Any, column: Any, total: Any, group: Any) -> Any:
    """The products of each row in `group` with the GROUP bytes at matrix[row, column], whose `total` is -128 Σx."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        fours = builder.bitcast(address(context, builder, signature, args), INT.as_pointer())
        sums = [first_sums(builder, args[3]), INTS(None)]  # two of them, as each step must wait for the one before it
        for i, w in enumerate(cgutils.unpack_tuple(builder, args[4])):
            x = everywhere(builder, builder.load(builder.gep(fours, [INT(i)]), align=1))
            sums[i % 2] = multiply_add(builder, sums[i % 2], w, builder.bitcast(x, BYTES))
        return builder.sitofp(builder.add(*sums), FLOATS)

    return vector(matrix, row, column, types.int32, group), emit


@intrinsic
def dot_tile(typing: Any, matrix: Any, row: Any, column: Any, totals: Any, token: Any, group: Any) -> Any:
    """`dot` for TILE tokens that follow each other in `matrix`, and whose totals begin at totals[row, token]."""
    result = types.UniTuple(vector, TILE)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        fours = builder.bitcast(address(context, builder, signature, args), INT.as_pointer())
        first_total = address(context, builder, types.void(totals, row, token), (args[3], args[1], args[4]))
        sums = [first_sums(builder, builder.load(builder.gep(first_total, [INT(i)]))) for i in range(TILE)]
        for i, w in enumerate(cgutils.unpack_tuple(builder, args[5]) if TILE > 1 else ()):
            for j in range(TILE):
                x = everywhere(builder, builder.load(builder.gep(fours, [INT(j * GROUP // 4 + i)]), align=1))
                added = multiply_add(builder, sums[j], w, builder.bitcast(x, BYTES))
                # An empty instruction keeps the compiler from reordering the sums, which would spill registers.
                sums[j] = builder.asm(ir.FunctionType(INTS, [INTS]), "", "=v,0", [added], side_effect=False)
        return context.make_tuple(builder, result, [builder.sitofp(total, FLOATS) for total in sums])

    return result(matrix, row, column, totals, token, group), emit


def transformed(builder: Any, pointer: Any, dtype: Any) -> tuple[Any, Any]:
    """The group at `pointer` times int8.py's matrix H, in six steps, and a 127th of its largest magnitude."""
    x = widened(builder, pointer, dtype, GROUP)
    for gap in (2**stage for stage in range(GROUP.bit_length() - 1)):
        signs = x.type([-1.0 if lane & gap else 1.0 for lane in range(GROUP)])
        x = builder.fadd(builder.fmul(x, signs), shuffle(builder, x, x, [lane ^ gap for lane in range(GROUP)]))
    # Magnitudes order as their bits do. A NaN is then the largest, and reaches the product through the scale.
    magnitudes = builder.and_(builder.bitcast(x, GROUP_INTS), GROUP_INTS([0x7FFFFFFF] * GROUP))
    top = builder.bitcast(call(builder, f"llvm.vector.reduce.umax.v{GROUP}i32", INT, magnitudes), FLOAT)
    return x, builder.fadd(builder.fmul(top, FLOAT(1 / 127)), FLOAT(1e-30))


def rounded(builder: Any, x: Any, scale: Any) -> Any:
    scaled = builder.fmul(x, everywhere(builder, builder.fdiv(FLOAT(1), scale), GROUP))
    return builder.fptosi(call(builder, f"llvm.rint.v{GROUP}f32", x.type, scaled), GROUP_INTS)


@intrinsic
def round_group(typing: Any, floats: Any, row: Any, column: Any, whole: Any, at: Any) -> Any:
    """Transform and round the group at floats[row, column] into whole.flat[at]. Returns its scale and -128 Σx."""
    result = types.Tuple((types.float32, types.int32))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x, scale = transformed(builder, address(context, builder, signature, args), floats.dtype)
        numbers = rounded(builder, x, scale)
        first = builder.gep(context.make_array(whole)(context, builder, args[3]).data, [args[4]])
        builder.store(builder.trunc(numbers, GROUP_BYTES), builder.bitcast(first, GROUP_BYTES.as_pointer()), align=1)
        total = call(builder, f"llvm.vector.reduce.add.v{GROUP}i32", INT, numbers)
        return context.make_tuple(builder, result, [scale, builder.mul(total, INT(-128))])

    return result(floats, row, column, whole, types.intp), emit


@intrinsic
def round_weights(typing: Any, matrix: Any, row: Any, column: Any, panel: Any, scale_at: Any, at: Any) -> Any:
    """Likewise for weights. They go to every LANES-th four bytes from panel[at], and their scale to panel[scale_at]."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        x, exact = transformed(builder, address(context, builder, signature, args), matrix.dtype)
        # The nearest bfloat16 is at most a 257th lower, so the largest weight still rounds to 127.
        is_nan = builder.fcmp_unordered("uno", exact, exact)
        nearest = builder.and_(builder.add(builder.bitcast(exact, INT), INT(0x8000)), INT(-0x10000))
        scale = builder.select(is_nan, exact, builder.bitcast(nearest, FLOAT))
        bytes_at = context.make_array(panel)(context, builder, args[3]).data
        kept = builder.lshr(builder.bitcast(builder.fmul(scale, FLOAT(1 / GROUP)), INT), INT(16))
        short = ir.IntType(16)
        builder.store(builder.trunc(kept, short), builder.bitcast(builder.gep(bytes_at, [args[4]]), short.as_pointer()))
        fours = builder.bitcast(builder.trunc(rounded(builder, x, scale), GROUP_BYTES), ir.VectorType(INT, GROUP // 4))
        first = builder.bitcast(builder.gep(bytes_at, [args[5]]), INT.as_pointer())
        for i in range(GROUP // 4):
            builder.store(builder.extract_element(fours, INT(i)), builder.gep(first, [INT(i * LANES)]), align=1)

    return types.void(matrix, row, column, panel, types.intp, types.intp), emit
