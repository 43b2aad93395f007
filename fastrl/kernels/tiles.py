"""Blocks of a matrix product and of a transposition that fit in the CPU's registers, written as LLVM IR.

Python loops unroll them here. That keeps their sizes free to follow the CPU, and compiles faster than numba would.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastrl.kernels.simd import NARROW, Emitter

_INDEX = types.intp


def product_tile(rows: int, lanes: int) -> Any:
    """Returns an intrinsic that sets `out[i : i + rows, j : j + count]` to that block of `base + a @ b`.

    `count` is at most `lanes`. Rows past the end of `out` repeat its last row. `base` has no rows (zero), one row or
    as many as `out`.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit = Emitter(context, builder)
        out, base, a, b = (emit.array(kind, value) for kind, value in zip(signature.args[:4], args, strict=False))
        i, j, count = args[4:]
        at = [emit.least(builder.add(i, i.type(row)), emit.last(out)) for row in range(rows)]
        base_count = builder.select(builder.icmp_signed("<", emit.last(base), i.type(0)), i.type(0), count)
        starts = [emit.load(base, emit.least(row, emit.last(base)), j, base_count, lanes) for row in at]
        sums = [cgutils.alloca_once_value(builder, start) for start in starts]
        with cgutils.for_range(builder, builder.extract_value(b.shape, 0)) as loop:
            line = emit.load(b, loop.index, j, count, lanes)
            for row, total in zip(at, sums, strict=True):
                factor = emit.broadcast(builder.load(emit.pointer(a, row, loop.index)), lanes)
                builder.store(emit.multiply_add(factor, line, builder.load(total)), total)
        for row, total in zip(at, sums, strict=True):
            emit.store(out, row, j, count, builder.load(total))

    @intrinsic
    def tile(_: Any, out: Any, base: Any, a: Any, b: Any, i: Any, j: Any, count: Any) -> Any:
        return types.none(out, base, a, b, _INDEX, _INDEX, _INDEX), generate

    return tile


@intrinsic
def transpose_tile(_: Any, out: Any, source: Any, i: Any, j: Any, rows: Any, columns: Any) -> Any:
    """Copies `source[i : i + rows, j : j + columns]`, of at most `NARROW` each way, to its place in the transpose."""
    half, lane = NARROW // 2, ir.IntType(32)
    zips = [[first + k // 2 + k % 2 * NARROW for k in range(NARROW)] for first in (0, half)]

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit = Emitter(context, builder)
        out, source = (emit.array(kind, value) for kind, value in zip(signature.args[:2], args, strict=False))
        i, j, rows, columns = args[2:]
        at = [emit.least(builder.add(i, i.type(k)), emit.last(source)) for k in range(NARROW)]
        lines = [emit.load(source, row, j, columns, NARROW) for row in at]
        masks = [ir.Constant(ir.VectorType(lane, NARROW), order) for order in zips]
        for _ in range(NARROW.bit_length() - 1):  # so many perfect shuffles make a transposition
            lines = [builder.shuffle_vector(lines[k], lines[k + half], mask) for k in range(half) for mask in masks]
        for k, line in enumerate(lines):
            with builder.if_then(builder.icmp_signed(">", columns, columns.type(k))):
                emit.store(out, builder.add(j, j.type(k)), i, rows, line)

    return types.none(out, source, _INDEX, _INDEX, _INDEX, _INDEX), generate
