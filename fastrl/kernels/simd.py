"""Explicit float32 vectors and memory operations for numba. LLVM splits a wide vector over the CPU's registers."""

from typing import Any

import llvmlite.binding
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

_AVX512 = llvmlite.binding.get_host_cpu_features().get("avx512f", False)
NARROW = 16 if _AVX512 else 8  # one register
WIDE = 64 if _AVX512 else 16  # four such vectors fill half of the register file

_I32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(name=f"float32x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(ir.FloatType(), vector.lanes))


def _broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    first = builder.insert_element(empty, scalar, _I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_I32, lanes), None))


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _window(context: Any, builder: Any, matrix_type: Any, args: Any, lanes: int) -> tuple[Any, Any]:
    """The address of `matrix[row, column]`, and the mask of the first `count` lanes."""
    matrix, row, column, count = args[:4]
    array = context.make_array(matrix_type)(context, builder, matrix)
    pointer = cgutils.get_item_pointer(context, builder, matrix_type, array, [row, column])
    positions = ir.Constant(ir.VectorType(_I32, lanes), list(range(lanes)))
    mask = builder.icmp_signed("<", positions, _broadcast(builder, builder.trunc(count, _I32), lanes))
    return builder.bitcast(pointer, ir.VectorType(ir.FloatType(), lanes).as_pointer()), mask


@intrinsic(prefer_literal=True)
def load(_: Any, matrix: Any, row: Any, column: Any, count: Any, lanes: Any) -> Any:
    """`matrix[row, column : column + count]`, padded with zeros to a constant number of lanes."""
    width = lanes.literal_value

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, mask = _window(context, builder, matrix, args, width)
        zeros = ir.Constant(ir.VectorType(ir.FloatType(), width), None)
        return _call(builder, f"llvm.masked.load.v{width}f32.p0", zeros.type, pointer, _I32(4), mask, zeros)

    return Vector(width)(matrix, types.intp, types.intp, types.intp, lanes), generate


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, count: Any, vector: Any) -> Any:
    """`matrix[row, column : column + count] = vector[:count]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, mask = _window(context, builder, matrix, args, vector.lanes)
        _call(builder, f"llvm.masked.store.v{vector.lanes}f32.p0", ir.VoidType(), args[4], pointer, _I32(4), mask)

    return types.none(matrix, types.intp, types.intp, types.intp, vector), generate


@intrinsic
def add_scaled(_: Any, total: Any, scalar: Any, vector: Any) -> Any:
    """`total + scalar * vector`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        factor = _broadcast(builder, args[1], vector.lanes)
        return _call(builder, f"llvm.fmuladd.v{vector.lanes}f32", args[0].type, factor, args[2], args[0])

    return vector(total, types.float32, vector), generate


@intrinsic
def gate(_: Any, vector: Any, key: Any) -> Any:
    """`vector`, with zeros in the lanes where `key <= 0`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zeros = ir.Constant(args[0].type, None)
        return builder.select(builder.fcmp_ordered("<=", args[1], zeros), zeros, args[0])

    return vector(vector, vector), generate


@intrinsic
def copy(_: Any, target: Any, source: Any) -> Any:
    """`target[:] = source` for contiguous arrays, as one memcpy. numba's slice assignment goes item by item."""
    if target.layout != "C" or source.layout != "C" or target.dtype != source.dtype:
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to = context.make_array(target)(context, builder, args[0])
        of = context.make_array(source)(context, builder, args[1])
        cgutils.raw_memcpy(builder, to.data, of.data, to.nitems, to.itemsize)

    return types.none(target, source), generate


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Starts to bring `array[index]` into cache. An index out of range does no harm."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        items = context.make_array(array)(context, builder, args[0])
        index = [args[1], *[args[1].type(0)] * (array.ndim - 1)]
        pointer = cgutils.get_item_pointer(context, builder, array, items, index)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(3), _I32(1))  # read, keep, data

    return types.none(array, types.intp), generate
