"""Explicit float32 vectors and memory operations for numba. LLVM splits a wide vector over the CPU's registers."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, models, register_model
from numba.np.arrayobj import populate_array

_AVX512 = "+avx512f" in (codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES)
NARROW = 16 if _AVX512 else 8  # one register
WIDE = 64 if _AVX512 else 16  # four such vectors fill half of the register file

_I32 = ir.IntType(32)


def aligned(*shape: int) -> np.ndarray:
    """Returns float32 zeros that start on a cache line. A vector load that straddles two lines costs double."""
    return torch.zeros(shape, dtype=torch.float32, device="cpu").numpy()


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(name=f"float32x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(ir.FloatType(), vector.lanes))


class Emitter:
    """Writes vector instructions for intrinsics. A row of a matrix must be contiguous where it is loaded or stored."""

    def __init__(self, context: Any, builder: Any) -> None:
        self._context, self._builder = context, builder

    def array(self, kind: Any, value: Any) -> Any:
        return self._context.make_array(kind)(self._context, self._builder, value)

    def last(self, array: Any) -> Any:
        """Returns the index of the last row."""
        rows = self._builder.extract_value(array.shape, 0)
        return self._builder.sub(rows, rows.type(1))

    def least(self, a: Any, b: Any) -> Any:
        return self._builder.select(self._builder.icmp_signed("<", a, b), a, b)

    def pointer(self, array: Any, *index: Any) -> Any:
        return cgutils.get_item_pointer(self._context, self._builder, array._fe_type, array, index)

    def call(self, name: str, result: Any, *args: Any, fastmath: tuple[str, ...] = ()) -> Any:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        function = cgutils.get_or_insert_function(self._builder.module, signature, name)
        return self._builder.call(function, args, fastmath=fastmath)

    def broadcast(self, scalar: Any, lanes: int) -> Any:
        empty = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
        first = self._builder.insert_element(empty, scalar, _I32(0))
        return self._builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_I32, lanes), None))

    def multiply_add(self, a: Any, b: Any, total: Any) -> Any:
        return self.call(f"llvm.fmuladd.v{total.type.count}f32", total.type, a, b, total)

    def load(self, matrix: Any, row: Any, column: Any, count: Any, lanes: int) -> Any:
        zeros = ir.Constant(ir.VectorType(ir.FloatType(), lanes), None)
        window = self._window(matrix, row, column, count, lanes)
        return self.call(f"llvm.masked.load.v{lanes}f32.p0", zeros.type, *window, zeros)

    def store(self, matrix: Any, row: Any, column: Any, count: Any, vector: Any) -> None:
        builder, lanes = self._builder, vector.type.count
        window = self._window(matrix, row, column, count, lanes)
        # Without AVX-512 a masked store takes many times as long as a plain one, most of all on AMD's CPUs.
        whole = cgutils.false_bit if _AVX512 else builder.icmp_signed(">=", count, count.type(lanes))
        with builder.if_else(whole) as (plain, masked):
            with plain:
                builder.store(vector, window[0], align=4)
            with masked:
                self.call(f"llvm.masked.store.v{lanes}f32.p0", ir.VoidType(), vector, *window)

    def _window(self, matrix: Any, row: Any, column: Any, count: Any, lanes: int) -> tuple[Any, Any, Any]:
        """Returns the address of `matrix[row, column]`, its alignment, and the mask of the first `count` lanes."""
        builder, positions = self._builder, ir.Constant(ir.VectorType(_I32, lanes), list(range(lanes)))
        mask = builder.icmp_signed("<", positions, self.broadcast(builder.trunc(count, _I32), lanes))
        vectors = ir.VectorType(ir.FloatType(), lanes).as_pointer()
        return builder.bitcast(self.pointer(matrix, row, column), vectors), _I32(4), mask


@intrinsic(prefer_literal=True)
def load(_: Any, matrix: Any, row: Any, column: Any, count: Any, lanes: Any) -> Any:
    """Returns `matrix[row, column : column + count]`, padded with zeros to a constant number of lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit = Emitter(context, builder)
        return emit.load(emit.array(matrix, args[0]), args[1], args[2], args[3], lanes.literal_value)

    return Vector(lanes.literal_value)(matrix, types.intp, types.intp, types.intp, lanes), generate


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, count: Any, vector: Any) -> Any:
    """Sets `matrix[row, column : column + count]` to `vector[:count]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit = Emitter(context, builder)
        emit.store(emit.array(matrix, args[0]), *args[1:])

    return types.none(matrix, types.intp, types.intp, types.intp, vector), generate


@intrinsic
def add_scaled(_: Any, total: Any, factor: Any, vector: Any) -> Any:
    """Returns `total + factor * vector`, where the factor is a number or a vector."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit = Emitter(context, builder)
        factors = args[1] if factor == vector else emit.broadcast(args[1], vector.lanes)
        return emit.multiply_add(factors, args[2], args[0])

    return vector(total, vector if factor == vector else types.float32, vector), generate


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name, zero = f"llvm.vector.reduce.fadd.v{vector.lanes}f32", ir.FloatType()(-0.0)
        return Emitter(context, builder).call(name, zero.type, zero, args[0], fastmath=("reassoc",))

    return types.float32(vector), generate


@intrinsic
def nonzero_lanes(_: Any, vector: Any) -> Any:
    """Returns an integer with a bit set for each lane that is not 0."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        differ = builder.fcmp_unordered("!=", args[0], ir.Constant(args[0].type, None))
        return builder.zext(builder.bitcast(differ, ir.IntType(vector.lanes)), ir.IntType(64))

    return types.int64(vector), generate


@intrinsic
def view(_: Any, array: Any, offset: Any, rows: Any, columns: Any, row_stride: Any, column_stride: Any) -> Any:
    """Returns a matrix in the memory of a float32 array, at no cost. The offset and the strides count items."""
    matrix = types.Array(types.float32, 2, "A")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source, result = Emitter(context, builder).array(array, args[0]), context.make_array(matrix)(context, builder)
        strides = [builder.mul(stride, stride.type(4)) for stride in args[4:]]
        populate_array(result, builder.gep(source.data, [args[1]]), args[2:4], strides, 4, meminfo=None)
        return result._getvalue()

    return matrix(array, *[types.intp] * 5), generate


@intrinsic
def flat(_: Any, array: Any) -> Any:
    """Returns the items of an array that has no gaps as a vector, at no cost."""
    vector = types.Array(array.dtype, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source, result = Emitter(context, builder).array(array, args[0]), context.make_array(vector)(context, builder)
        populate_array(result, source.data, [source.nitems], [source.itemsize], source.itemsize, meminfo=None)
        return result._getvalue()

    return vector(array), generate


@intrinsic
def copy(_: Any, target: Any, source: Any) -> Any:
    """Copies one contiguous array to another with one memcpy. numba's slice assignment goes item by item."""
    if target.layout != "C" or source.layout != "C" or target.dtype != source.dtype:
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to = context.make_array(target)(context, builder, args[0])
        of = context.make_array(source)(context, builder, args[1])
        cgutils.raw_memcpy(builder, to.data, of.data, to.nitems, to.itemsize)

    return types.none(target, source), generate


@intrinsic
def copy_items(_: Any, target: Any, at: Any, source: Any, start: Any, count: Any) -> Any:
    """Copies `count` items between contiguous arrays, from and to positions that count items from the start."""
    if target.layout != "C" or source.layout != "C" or target.dtype != source.dtype:
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit = Emitter(context, builder)
        to, of = emit.array(target, args[0]), emit.array(source, args[2])
        places = builder.gep(to.data, [args[1]]), builder.gep(of.data, [args[3]])
        cgutils.raw_memcpy(builder, *places, args[4], to.itemsize)

    return types.none(target, types.intp, source, types.intp, types.intp), generate


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Starts to bring `array[index]` into cache. An index out of range does no harm."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        items = context.make_array(array)(context, builder, args[0])
        index = [args[1], *[args[1].type(0)] * (array.ndim - 1)]
        pointer = cgutils.get_item_pointer(context, builder, array, items, index)
        hints = _I32(0), _I32(3), _I32(1)  # for reading, to be kept, as data
        Emitter(context, builder).call("llvm.prefetch.p0", ir.VoidType(), pointer, *hints)

    return types.none(array, types.intp), generate
