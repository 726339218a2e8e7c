"""The integer dot product of int8.py, in the best instructions that this CPU has. Skip it on a first reading.

Each of them multiplies four pairs of bytes and adds the products into 32 bits of a vector. All give the same sums.
The functions that take a `builder` run while a kernel is compiled, so their loops leave straight code.
"""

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
SCALE_BYTES = 2 * PANEL
BLOCK_BYTES = SCALE_BYTES + GROUP * PANEL
BYTE, SHORT = ir.IntType(8), ir.IntType(16)
BYTES, SHORTS, INTS = (ir.VectorType(ir.IntType(bits), LANES * 32 // bits) for bits in (8, 16, 32))
STEPS = GROUP // 4  # instructions that multiply a group


def vnni(builder: Any, sums: Any, w: Any, x: Any) -> Any:
    w, x = (builder.bitcast(side, INTS) for side in (w, x))
    return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INTS, sums, w, x)


def pmaddubsw(builder: Any, sums: Any, w: Any, x: Any) -> Any:
    """It keeps two sums of 16 bits in each lane. They may wrap around on the way, as long as the last one fits.

    The sum of a pair of products would saturate instead. rounding.py chooses the scales so that both kinds of sum fit.
    """
    name = "avx512.pmaddubs.w.512" if LANES == 16 else "avx2.pmadd.ub.sw"
    pairs = call(builder, f"llvm.x86.{name}", SHORTS, w, x)
    return in_order(builder, builder.bitcast(builder.add(builder.bitcast(sums, SHORTS), pairs), INTS))


def add_widened(builder: Any, totals: Any, sums: Any) -> Any:
    """Add `pmaddubsw`'s sums to totals of 32 bits. This takes a multiplier too, so it is done only once a RUN."""
    name = "avx512.pmaddw.d.512" if LANES == 16 else "avx2.pmadd.wd"
    wide = call(builder, f"llvm.x86.{name}", INTS, builder.bitcast(sums, SHORTS), SHORTS([1] * SHORTS.count))
    return in_order(builder, builder.add(totals, wide))


def in_order(builder: Any, sums: Any) -> Any:
    """An empty instruction keeps the compiler from reordering the additions, which would spill registers."""
    return builder.asm(ir.FunctionType(INTS, [INTS]), "", "=v,0", [sums], side_effect=False)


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
RUN = 4 if multiply_add is pmaddubsw else STEPS  # steps from a sum's start to its end
# Tokens that meet a panel together. `pmaddubsw` keeps four vectors for each, and AVX2 has sixteen registers.
TILE = 3 if multiply_add is pmaddubsw and LANES == 8 else 4
# Bytes of weights that are asked for before they are needed, and panels that are read by turns. This depends on the
# real CPU, whichever instructions are used. A Zen 3 reads a third faster if it is left to guess at three streams, but
# that makes a verify pass three times as slow on a Zen 5.
AHEAD, STREAMS = (0, 3) if binding.get_host_cpu_name() == "znver3" else (6144, 1)
LOCALITY = 2 if LANES == 16 else 3  # they go to the second-level cache, or the first, whichever was timed faster


def element(builder: Any, first: Any, kind: Any, i: int) -> Any:
    """The address of item i, if items of this kind begin at `first`."""
    return builder.gep(builder.bitcast(first, kind.as_pointer()), [INT(i)])


def read(builder: Any, first: Any, kind: Any, i: int) -> Any:
    return builder.load(element(builder, first, kind, i), align=1)


def row_of(context: Any, builder: Any, kind: Any, array: Any, row: Any) -> Any:
    indices = [row, row.type(0)][: kind.ndim]
    return cgutils.get_item_pointer(context, builder, kind, context.make_array(kind)(context, builder, array), indices)


def integer_sums(builder: Any, block: Any, whole: Any, starts: Any, tokens: int, prefetches: bool) -> list[list[Any]]:
    """For each token, the two vectors of its products with the block's rows."""
    weights = element(builder, block, BYTE, SCALE_BYTES)
    totals = [[INTS(None)] * 2 for _ in range(tokens)]
    sums = [[INTS(None)] * 2 for _ in range(tokens)]
    lines = range(AHEAD, AHEAD + BLOCK_BYTES, LINE) if prefetches else range(0)
    for step in range(STEPS):
        for line in lines[len(lines) * step // STEPS : len(lines) * (step + 1) // STEPS]:  # a burst would stall
            fetch(builder, element(builder, block, BYTE, line), LOCALITY)
        halves = [read(builder, weights, BYTES, 2 * step + half) for half in range(2)]
        for token in range(tokens):
            turn = token * STEPS + step
            if OFFSET and step % RUN == 0:
                sums[token] = [everywhere(builder, read(builder, starts, INT, turn // RUN))] * 2
            x = builder.bitcast(everywhere(builder, read(builder, whole, INT, turn)), BYTES)
            for half, w in enumerate(halves):
                sums[token][half] = multiply_add(builder, sums[token][half], w, x)
                if multiply_add is pmaddubsw and step % RUN == RUN - 1:
                    totals[token][half] = add_widened(builder, totals[token][half], sums[token][half])
    return totals if multiply_add is pmaddubsw else sums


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
        block = address(context, builder, signature, args)
        arrays = zip(x, cgutils.unpack_tuple(builder, args[3]), strict=True)
        whole, scales, starts = (row_of(context, builder, *each, args[4]) for each in arrays)
        first_sum = row_of(context, builder, sums, args[5], args[6])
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
