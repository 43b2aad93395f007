"""Vector operations on blocks of 4x4 pixels, for numba.

An image is a contiguous uint32 array, with four pixels in a word. A position counts words from the array's start, and
`width` is the words in a line.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fastrl.kernels.simd import Emitter, Vector

BLOCKS = 8  # compared at a time

_WORD = ir.IntType(32)


def _lines(context: Any, builder: Any, signature: Any, args: Any) -> list[list[Any]]:
    """Returns the addresses of a block's four lines, in each of two images."""
    emit, offsets = Emitter(context, builder), [builder.mul(args[4], args[4].type(line)) for line in range(4)]
    tops = [builder.gep(emit.array(signature.args[i], args[i]).data, [args[i + 1]]) for i in (0, 2)]
    return [[builder.gep(top, [offset]) for offset in offsets] for top in tops]


@intrinsic
def differing_blocks(_: Any, a: Any, a_at: Any, b: Any, b_at: Any, width: Any) -> Any:
    """Compares `BLOCKS` blocks that lie side by side. Returns an integer with a bit set for each that differs."""
    words = ir.VectorType(_WORD, BLOCKS)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        changes = zeros = ir.Constant(words, None)
        for line in zip(*_lines(context, builder, signature, args), strict=True):
            both = (builder.load(builder.bitcast(address, words.as_pointer()), align=1) for address in line)
            changes = builder.or_(changes, builder.xor(*both))
        bits = builder.bitcast(builder.icmp_unsigned("!=", changes, zeros), ir.IntType(BLOCKS))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(a, types.intp, b, types.intp, types.intp), generate


@intrinsic
def block_difference(_: Any, a: Any, a_at: Any, b: Any, b_at: Any, width: Any) -> Any:
    """Returns the 16 pixels of a block of `a`, less those of a block of `b`, over 256."""
    floats = ir.VectorType(ir.FloatType(), 16)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        blocks = []
        for lines in _lines(context, builder, signature, args):
            words = ir.Constant(ir.VectorType(_WORD, 4), None)
            for line, address in enumerate(lines):
                words = builder.insert_element(words, builder.load(address, align=1), _WORD(line))
            pixels = builder.bitcast(words, ir.VectorType(ir.IntType(8), 16))
            blocks.append(builder.zext(pixels, ir.VectorType(_WORD, 16)))
        return builder.fmul(builder.sitofp(builder.sub(*blocks), floats), ir.Constant(floats, [1 / 256] * 16))

    return Vector(16)(a, types.intp, b, types.intp, types.intp), generate
