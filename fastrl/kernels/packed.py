"""Named tuples that kernels take by reference.

numba passes a tuple by value, with seven or more words for each array. A large one takes microseconds to hand over,
and every line that mentions it is slow to compile.
"""

import functools
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import NativeValue, lower_getattr_generic, models, register_model, unbox
from numba.np.arrayobj import populate_array

from fastrl.kernels.fingerprint import fingerprint

T = TypeVar("T", bound=tuple)

_WORD = ir.IntType(64)
_ARRAY_KINDS: dict[tuple, Any] = {}


def pack(fields: T) -> T:
    """Returns a stand-in for a named tuple of numbers, arrays, tuples and packed tuples. It is read by name only."""
    return cast(T, _Packed(fields))


class _Packed:
    def __init__(self, fields: Any) -> None:
        vars(self).update(fields._asdict())
        self._words = np.array(_words(fields), np.int64)
        self._address = self._words.ctypes.data
        self._numba_type_ = _packed_type(fields._fields, tuple(map(_kind, fields)))


def _kind(value: Any) -> Any:
    """Returns `numba.typeof(value)`, which for an array would take most of the time of packing."""
    if not isinstance(value, np.ndarray):
        return numba.typeof(value)
    if (key := (value.dtype, value.ndim, value.flags.num)) not in _ARRAY_KINDS:
        _ARRAY_KINDS[key] = numba.typeof(value)
    return _ARRAY_KINDS[key]


def _words(value: Any) -> list[int]:
    if isinstance(value, tuple):
        return [word for item in value for word in _words(item)]
    if isinstance(value, np.ndarray):
        return [value.ctypes.data, *value.shape, *value.strides]
    if isinstance(value, _Packed):
        return [value._address]
    return [int(np.float64(value).view(np.int64) if isinstance(value, float) else value)]


def _size(kind: Any) -> int:
    """Returns how many words a value of this numba type takes."""
    if isinstance(kind, types.BaseTuple):
        return sum(map(_size, kind))
    return 1 + 2 * kind.ndim if isinstance(kind, types.Array) else 1


class _PackedType(types.Type):
    def __init__(self, names: tuple[str, ...], kinds: tuple[Any, ...]) -> None:
        self.names, self.kinds = names, kinds
        super().__init__(f"packed_{fingerprint(names, repr(kinds), _read_field)}")  # the name is part of a cache's key


_packed_type = functools.cache(_PackedType)


@register_model(_PackedType)
class _PackedModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _PackedType) -> None:
        super().__init__(manager, kind, _WORD)


@unbox(_PackedType)
def _unbox(kind: _PackedType, packed: Any, c: Any) -> NativeValue:
    address = c.pyapi.object_getattr_string(packed, "_address")
    word = c.pyapi.long_as_longlong(address)
    c.pyapi.decref(address)
    return NativeValue(word)


@infer_getattr
class _Fields(AttributeTemplate):
    key = _PackedType

    def generic_resolve(self, packed: _PackedType, name: str) -> Any:
        return packed.kinds[packed.names.index(name)] if name in packed.names else None


@lower_getattr_generic(_PackedType)
def _read_field(context: Any, builder: Any, packed: _PackedType, address: Any, name: str) -> Any:
    index = packed.names.index(name)
    words, at = builder.inttoptr(address, _WORD.as_pointer()), sum(map(_size, packed.kinds[:index]))

    def word() -> Any:
        nonlocal at
        value, at = builder.load(builder.gep(words, [_WORD(at)])), at + 1
        value.set_metadata("invariant.load", builder.module.add_metadata([]))  # so that it is hoisted out of loops
        return value

    def read(kind: Any) -> Any:
        if isinstance(kind, types.BaseTuple):
            return context.make_tuple(builder, kind, [read(item) for item in kind])
        if isinstance(kind, types.Array):
            array, item = context.make_array(kind)(context, builder), context.get_data_type(kind.dtype)
            data = builder.inttoptr(word(), item.as_pointer())
            shape, strides = ([word() for _ in range(kind.ndim)] for _ in range(2))
            populate_array(array, data, shape, strides, context.get_abi_sizeof(item), meminfo=None)
            return array._getvalue()
        if kind == types.float64:
            return builder.bitcast(word(), ir.DoubleType())
        return word() if isinstance(kind, _PackedType) else context.cast(builder, word(), types.int64, kind)

    return read(packed.kinds[index])
