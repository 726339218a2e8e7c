"""The integer dot product of int8.py, in the best instructions that this CPU has. Skip it on a first reading.

Each of them multiplies four pairs of bytes and adds the products into one 32-bit lane. All give the same sums.
The functions that take a `builder` run while a kernel is compiled, so their loops leave straight code.
"""

from functools import partial, reduce
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from workshop.engines.fused.simd import (
    FEATURES,
    FLOAT,
    FLOATS,
    INT,
    LANES,
    LINE,
    address,
    call,
    everywhere,
    fetch,
    shuffle,
    widened,
)

GROUP = 64  # weights of a row, or activations of a token, that share a scale
PANEL = 2 * LANES  # rows of weights that are multiplied together
TILE = 4  # tokens that meet them together. Eight running sums leave AVX2 enough registers for the rest.
SCALE_BYTES = 2 * PANEL
BLOCK_BYTES = SCALE_BYTES + GROUP * PANEL
BYTE, SHORT = ir.IntType(8), ir.IntType(16)
BYTES, SHORTS, INTS = (ir.VectorType(ir.IntType(bits), LANES * 32 // bits) for bits in (8, 16, 32))
GROUP_BYTES, GROUP_INTS = (ir.VectorType(ir.IntType(bits), GROUP) for bits in (8, 32))


def vnni(builder: Any, sums: Any, w: Any, x: Any) -> Any:
    w, x = (builder.bitcast(side, INTS) for side in (w, x))
    return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INTS, sums, w, x)


def pmaddubsw(builder: Any, sums: Any, w: Any, x: Any) -> Any:
    """It adds pairs of products in 16 bits. They fit, as `round_group` keeps the sum of a pair of x within ±128."""
    names = ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512") if LANES == 16 else ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
    pairs = call(builder, f"llvm.x86.{names[0]}", SHORTS, w, x)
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
# x86 wants one side unsigned, so there a weight is stored as w + 128, and each sum starts from -128 Σx.
OFFSET = 128 if multiply_add in (vnni, pmaddubsw) else 0
# Bytes of weights that are asked for before they are needed. That pays on the CPUs with VNNI or AVX-512 that have been
# timed. A Zen 3 reads a third faster if it is left to guess, and is given several streams.
AHEAD = 6144 if LANES == 16 or multiply_add is vnni else 0


def in_order(builder: Any, sums: Any) -> Any:
    """An empty instruction keeps the compiler from reordering the additions, which would spill registers."""
    if multiply_add is not pmaddubsw:
        return sums
    return builder.asm(ir.FunctionType(INTS, [INTS]), "", "=v,0", [sums], side_effect=False)


def element(builder: Any, first: Any, kind: Any, i: int) -> Any:
    """The address of item i, if items of this kind begin at `first`."""
    return builder.gep(builder.bitcast(first, kind.as_pointer()), [INT(i)])


def read(builder: Any, first: Any, kind: Any, i: int) -> Any:
    return builder.load(element(builder, first, kind, i), align=1)


def integer_sums(builder: Any, block: Any, whole: Any, starts: Any, tokens: int, prefetches: bool) -> list[list[Any]]:
    """For each token, the two vectors of its products with the block's rows."""
    weights = element(builder, block, BYTE, SCALE_BYTES)
    firsts = [
        everywhere(builder, read(builder, starts, INT, token)) if OFFSET else INTS(None) for token in range(tokens)
    ]
    sums = [[first, first] for first in firsts]
    steps = GROUP // 4
    lines = range(AHEAD, AHEAD + BLOCK_BYTES, LINE) if prefetches else range(0)
    for step in range(steps):
        for line in lines[len(lines) * step // steps : len(lines) * (step + 1) // steps]:  # a burst would stall
            fetch(builder, element(builder, block, BYTE, line), locality=2)
        halves = [read(builder, weights, BYTES, 2 * step + half) for half in range(2)]
        for token in range(tokens):
            x = builder.bitcast(everywhere(builder, read(builder, whole, INT, token * steps + step)), BYTES)
            for half, w in enumerate(halves):
                sums[token][half] = in_order(builder, multiply_add(builder, sums[token][half], w, x))
    return sums


def add_scaled(builder: Any, products: list[list[Any]], block: Any, token_scales: Any, sums: Any) -> None:
    """sums[token, row] += products[token][row] · the row's scale · the token's scale"""
    row_scales = [widened(builder, element(builder, block, SHORT, at), types.uint16, LANES) for at in (0, LANES)]
    for token, halves in enumerate(products):
        token_scale = everywhere(builder, read(builder, token_scales, FLOAT, token))
        for half, product in enumerate(halves):
            place = element(builder, sums, FLOATS, 2 * token + half)
            scale = builder.fmul(row_scales[half], token_scale)
            terms = builder.sitofp(product, FLOATS), scale, builder.load(place, align=4)
            builder.store(call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, *terms), place, align=4)


@intrinsic
def add_tile(typing: Any, w: Any, panel: Any, at: Any, x: Any, index: Any, sums: Any, line: Any, left: Any) -> Any:
    """Add to sums[line:] the products of the block at w[panel, at] and up to TILE of x's `left` groups from `index`.

    Each size of tile has its own code. A block's last tile also asks for the weights that come AHEAD bytes later.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def row_of(kind: Any, array: Any, row: Any) -> Any:
            indices = [row, row.type(0)][: kind.ndim]
            return cgutils.get_item_pointer(
                context, builder, kind, context.make_array(kind)(context, builder, array), indices
            )

        block = address(context, builder, signature, args)
        whole, scales, starts = (
            row_of(*each, args[4]) for each in zip(x, cgutils.unpack_tuple(builder, args[3]), strict=True)
        )
        first_sum = row_of(sums, args[5], args[6])
        end = builder.append_basic_block()

        def case(tokens: int, prefetches: bool) -> Any:
            with builder.goto_block(label := builder.append_basic_block()):
                products = integer_sums(builder, block, whole, starts, tokens, prefetches)
                add_scaled(builder, products, block, scales, first_sum)
                builder.branch(end)
            return label

        switch = builder.switch(args[7], case(TILE, prefetches=False))
        for tokens in range(1, TILE + 1 if AHEAD else TILE):
            switch.add_case(tokens, case(tokens, prefetches=AHEAD > 0))
        builder.position_at_end(end)

    return types.void(w, panel, at, x, types.intp, sums, types.intp, types.intp), emit


def neighbours(builder: Any, x: Any, gap: int) -> Any:
    return shuffle(builder, x, x, [lane ^ gap for lane in range(GROUP)])


def transformed(builder: Any, pointer: Any, dtype: Any) -> Any:
    """The group at `pointer` times int8.py's matrix H, in six steps."""
    x = widened(builder, pointer, dtype, GROUP)
    for gap in (2**stage for stage in range(GROUP.bit_length() - 1)):
        signs = x.type([-1.0 if lane & gap else 1.0 for lane in range(GROUP)])
        x = builder.fadd(builder.fmul(x, signs), neighbours(builder, x, gap))
    return x


def scale_for(builder: Any, *groups: Any) -> Any:
    """A 127th of their largest magnitude."""
    # Magnitudes order as their bits do. A NaN is then the largest, and reaches the product through the scale.
    magnitudes = [builder.and_(builder.bitcast(x, GROUP_INTS), GROUP_INTS([0x7FFFFFFF] * GROUP)) for x in groups]
    larger = reduce(partial(call, builder, f"llvm.umax.v{GROUP}i32", GROUP_INTS), magnitudes)
    top = builder.bitcast(call(builder, f"llvm.vector.reduce.umax.v{GROUP}i32", INT, larger), FLOAT)
    return builder.fadd(builder.fmul(top, FLOAT(1 / 127)), FLOAT(1e-30))


def rounded(builder: Any, x: Any, scale: Any) -> Any:
    scaled = builder.fmul(x, everywhere(builder, builder.fdiv(FLOAT(1), scale), GROUP))
    return builder.fptosi(call(builder, f"llvm.rint.v{GROUP}f32", x.type, scaled), GROUP_INTS)


@intrinsic
def round_group(typing: Any, floats: Any, row: Any, column: Any, whole: Any, at: Any) -> Any:
    """Transform and round the group at floats[row, column] into whole.flat[at]. Returns its scale and -OFFSET Σx."""
    result = types.Tuple((types.float32, types.int32))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x = transformed(builder, address(context, builder, signature, args), floats.dtype)
        scale = scale_for(builder, x, builder.fadd(x, neighbours(builder, x, 1)))  # see `pmaddubsw`
        numbers = rounded(builder, x, scale)
        first = builder.gep(context.make_array(whole)(context, builder, args[3]).data, [args[4]])
        builder.store(builder.trunc(numbers, GROUP_BYTES), builder.bitcast(first, GROUP_BYTES.as_pointer()), align=1)
        total = call(builder, f"llvm.vector.reduce.add.v{GROUP}i32", INT, numbers)
        return context.make_tuple(builder, result, [scale, builder.mul(total, INT(-OFFSET))])

    return result(floats, row, column, whole, types.intp), emit


@intrinsic
def round_weights(typing: Any, matrix: Any, row: Any, column: Any, panel: Any, scale_at: Any, at: Any) -> Any:
    """Likewise for weights. They go to every PANEL-th four bytes from panel[at], and their scale to panel[scale_at]."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        x = transformed(builder, address(context, builder, signature, args), matrix.dtype)
        exact = scale_for(builder, x)
        # The nearest bfloat16 is at most a 257th lower, so the largest weight still rounds to 127.
        is_nan = builder.fcmp_unordered("uno", exact, exact)
        nearest = builder.and_(builder.add(builder.bitcast(exact, INT), INT(0x8000)), INT(-0x10000))
        scale = builder.select(is_nan, exact, builder.bitcast(nearest, FLOAT))
        bytes_at = context.make_array(panel)(context, builder, args[3]).data
        kept = builder.lshr(builder.bitcast(builder.fmul(scale, FLOAT(1 / GROUP)), INT), INT(16))
        short = ir.IntType(16)
        builder.store(builder.trunc(kept, short), builder.bitcast(builder.gep(bytes_at, [args[4]]), short.as_pointer()))
        numbers = builder.add(rounded(builder, x, scale), GROUP_INTS([OFFSET] * GROUP))
        fours = builder.bitcast(builder.trunc(numbers, GROUP_BYTES), ir.VectorType(INT, GROUP // 4))
        first = builder.bitcast(builder.gep(bytes_at, [args[5]]), INT.as_pointer())
        for i in range(GROUP // 4):
            builder.store(builder.extract_element(fours, INT(i)), builder.gep(first, [INT(i * PANEL)]), align=1)

    return types.void(matrix, row, column, panel, types.intp, types.intp), emit
