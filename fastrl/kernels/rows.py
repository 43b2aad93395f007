"""Row kernels: one numba function that serves the CPU and the GPU.

A row kernel is `function(first, last, *arguments)`, and does the work of the rows from `first` up to `last`. The CPU
gives one call all the rows, and the GPU gives each row a thread. So that the order of the rows cannot matter:

- A row writes only its own cells, and reads none that another row writes.
- A sum over rows goes to `totals[first]`. `lanes` says how long that array is, and the caller adds it up.
- A cell that rows share changes only through `add_shared` and `max_shared`.

They allocate nothing, and keep to float32 where they can, as most cards compute float64 at 1/64 of their rate.
"""

from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from fastrl.cuda import launch
from fastrl.kernels import FAST_MATH
from fastrl.kernels.compiling import Function, Kernel
from fastrl.kernels.packed import pack

T = TypeVar("T", bound=tuple)


class RowKernel(Kernel):
    """Other kernels call it with a range of rows, and Python through `over`."""

    def over(self, count: int, *arguments: Any) -> None:
        """Does `count` rows on the arguments' device. They are contiguous tensors, numbers, and tuples of those."""
        if on_card(arguments):
            launch.rows(self, count, arguments)
        else:
            self(0, count, *map(as_arrays, arguments))


def row_kernel(function: Function) -> RowKernel:
    """Compiles a row kernel with IEEE arithmetic."""
    return RowKernel(function, fastmath=False, _nrt=False)


def fast_row_kernel(function: Function) -> RowKernel:
    """Compiles a row kernel whose sums may be reordered and fused."""
    return RowKernel(function, fastmath=FAST_MATH, _nrt=False)


def on_card(value: Any) -> bool:
    """Returns whether a tensor, or any in a tuple, is on a GPU."""
    return value.is_cuda if isinstance(value, Tensor) else isinstance(value, tuple) and any(map(on_card, value))


def lanes(like: Tensor, rows: int) -> int:
    """Returns how many calls share so many rows on a tensor's device."""
    return rows if like.is_cuda else 1


def as_arrays(value: Any) -> Any:
    """Returns a CPU tensor as an array of the same memory, and a tuple with each of its tensors as one."""
    if isinstance(value, Tensor):
        return value.numpy()
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(as_arrays, value))
    return value


def bind(fields: T) -> T:
    """Returns a named tuple of tensors and numbers in the form that kernels take fastest. It is read by name only."""
    return fields if on_card(fields) else pack(as_arrays(fields))


def copy_rows(target: Tensor, source: Tensor) -> None:
    """Does `target.copy_(source)` for as many numbers, except after a fault on a GPU."""
    if target.is_cuda:
        _copy.over(target.numel(), target.view(-1), source.view(-1))
    else:
        target.view(-1).copy_(source.view(-1))


@row_kernel
def _copy(first: int, last: int, target: Any, source: Any) -> None:
    for i in range(first, last):
        target[i] = source[i]


def take_rows(source: Tensor, rows: Tensor) -> Tensor:
    """Returns `source[rows]`. On a GPU, torch gives each row a whole block of threads, however short it is."""
    if not source.is_cuda or source[0].numel() > 64:
        return source[rows]
    out = source.new_empty(len(rows), *source.shape[1:])
    _take.over(out.numel(), out.view(-1), source.reshape(len(source), -1).contiguous(), rows)
    return out


@row_kernel
def _take(first: int, last: int, out: Any, source: Any, rows: Any) -> None:
    for i in range(first, last):
        out[i] = source[rows[i // source.shape[1]], i % source.shape[1]]


def _shared(operation: str) -> Any:
    """The change is a call, so that a GPU's program can replace the function by an atomic one."""

    @intrinsic
    def change(_: Any, array: Any, index: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            cell = builder.gep(context.make_array(array)(context, builder, arguments[0]).data, [arguments[1]])
            kind = ir.FunctionType(ir.VoidType(), [cell.type, arguments[2].type])
            function = cgutils.get_or_insert_function(builder.module, kind, f"fastrl_{operation}_{array.dtype}")
            if function.is_declaration:
                _define(function, operation, isinstance(array.dtype, types.Float))
            builder.call(function, [cell, arguments[2]])

        return types.none(array, types.intp, array.dtype), generate

    return change


def _define(function: Any, operation: str, floating: bool) -> None:
    function.linkage, body, (cell, value) = "linkonce_odr", ir.IRBuilder(function.append_basic_block()), function.args
    old = body.load(cell)
    if operation == "add":
        body.store((body.fadd if floating else body.add)(old, value), cell)
    else:
        body.store(
            body.select((body.fcmp_ordered if floating else body.icmp_signed)(">", value, old), value, old), cell
        )
    body.ret_void()


# `add_shared(vector, index, value)` takes whole numbers, whose sum is exact in any order, and `max_shared` takes
# numbers that are not negative.
add_shared, max_shared = _shared("add"), _shared("max")
