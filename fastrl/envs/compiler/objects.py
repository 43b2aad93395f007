"""The objects of a `Layout` in numba.

Such an object is the address of a table that locates the arrays, and the row. So the compiled code holds no address
itself, can be cached, and serves batches of any size and parameters of any value. A third word points to the `Bindings`
of a method that assigns to array fields.
"""

import contextlib
import functools
import operator
import uuid
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, errors, types
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global
from numba.extending import intrinsic, lower_builtin, lower_getattr_generic, lower_setattr_generic, models, overload
from numba.np.arrayobj import populate_array

from fastrl.envs.compiler.layout import Column, Constant, Gathered, Layout, Method, Several, item_name
from fastrl.envs.compiler.meaning import kinds
from fastrl.envs.compiler.meaning.arithmetic import Arithmetic, Number
from fastrl.envs.compiler.meaning.fields import Bindings, bound_type
from fastrl.envs.compiler.messages import unreadable

_WORD, _BYTES = ir.IntType(64), ir.IntType(8).as_pointer()


class ObjectType(types.Type):
    """The numba type of the objects with one layout. `translate` is the `Translator` of its methods.

    The array fields in `rebound` are read from the object's `Bindings`.
    """

    def __init__(self, layout: Layout, translate: Any, rebound: tuple[str, ...] = ()) -> None:
        super().__init__(f"{layout.name} {uuid.uuid4().hex}")
        self.layout, self.translate, self.rebound = layout, translate, rebound
        members = layout.members.items()
        self.parts = {name: _part_type(x, translate) for name, x in members if isinstance(x, Layout | Several)}
        self._bound: dict[str, types.Type] = {}
        self._variants = {rebound: self}

    def __deepcopy__(self, memo: Any) -> "ObjectType":
        return self  # numba copies the body of a loop to unroll it, and a copy would be another type

    def within(self, name: str) -> "ObjectType":
        """Returns the type that `self` has in a method that is called on this one."""
        rebound = self.rebound or (self.translate.rebound(name) if self.layout is self.translate.env else ())
        if rebound not in self._variants:
            self._variants[rebound] = ObjectType(self.layout, self.translate, rebound)
        return self._variants[rebound]

    def method(self, name: str) -> types.Dispatcher:
        return types.Dispatcher(self.translate(self.layout.members[name].function))

    def attribute_type(self, context: Any, name: str) -> types.Type:
        match self.layout.members.get(name):
            case Column() as column:
                return bound_type(column) if name in self.rebound else _read_type(column)
            case Layout() | Several():
                return self.parts[name]
            case Gathered(columns):
                return types.UniTuple(types.float64, len(columns) + 1)
            case Method(is_property=True):
                return self.method(name).get_call_type(context, (self,), {}).return_type
            case Method():
                return self._bound.setdefault(name, types.BoundFunction(_method_template(name), self))
            case Constant(value):
                if not (isinstance(value, np.ndarray) and value.dtype.hasobject):
                    with contextlib.suppress(ValueError):
                        return numba.typeof(self.translate(value))
                raise errors.TypingError(unreadable(f"self.{name}", value))
        raise errors.TypingError(self.layout.unknown(name))


def _part_type(part: Layout | Several, translate: Any) -> Any:
    if isinstance(part, Several):
        return types.Tuple([ObjectType(layout, translate) for layout in part.layouts])
    return ObjectType(part, translate)


@numba.extending.register_model(ObjectType)
class _ObjectModel(models.StructModel):
    def __init__(self, manager: Any, object_type: ObjectType) -> None:
        super().__init__(
            manager, object_type, [("table", types.int64), ("row", types.int64), ("bindings", types.voidptr)]
        )


def constructor(object_type: ObjectType) -> Any:
    """Returns a function for compiled code that makes an object from the table's address and a row."""

    @intrinsic
    def construct(typing_context: Any, table: Any, row: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return cgutils.make_anonymous_struct(builder, [*arguments, _BYTES(None)])

        return object_type(types.int64, types.int64), generate

    return construct


@infer_getattr
class _Attributes(AttributeTemplate):
    key = ObjectType

    def generic_resolve(self, object_type: ObjectType, name: str) -> types.Type:
        return object_type.attribute_type(self.context, name)


@functools.cache
def _method_template(name: str) -> type:
    """Types and lowers a call of the method `name` as a call of its function, with the object first."""

    class Call(AbstractTemplate):
        key = (ObjectType, name)

        def generic(self, arguments: tuple, keywords: dict) -> Any:
            plain = {word: types.unliteral(value) for word, value in keywords.items()}  # or each constant compiles anew
            arguments = (self.this.within(name), *map(types.unliteral, arguments))
            signature = self.this.method(name).get_call_type(self.context, arguments, plain)
            return signature.as_method().replace(recvr=self.this)

    @lower_builtin(Call.key, ObjectType, types.VarArg(types.Any))
    def call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (outer, *others), value = signature.args, arguments[0]
        if (inner := outer.within(name)) is outer:
            return _call(context, builder, signature.args, name, arguments)
        arrays = {word: x for word, x in outer.layout.members.items() if isinstance(x, Column) and not x.shared}
        homes = {
            word: Number(_load(context, builder, value, x), _column_type(x)) for word, x in arrays.items() if x.shape
        }
        bindings = Bindings.opened(Arithmetic(context, builder), inner, homes)
        value = builder.insert_value(value, builder.bitcast(bindings.pointer, _BYTES), 2)
        result = _call(context, builder, (inner, *others), name, (value, *arguments[1:]))
        bindings.close(homes)
        return result

    return Call


def _call(context: Any, builder: Any, argument_types: Any, name: str, arguments: Any) -> Any:
    dispatcher = argument_types[0].method(name).dispatcher
    compiled = dispatcher.overloads[tuple(argument_types)]
    context.add_linking_libs([compiled.library])
    return context.call_internal(builder, compiled.fndesc, compiled.signature, arguments)


def _column_type(column: Column) -> types.Type:
    number = numba.from_dtype(column.dtype)
    if column.as_tuple:
        return types.UniTuple(number, column.shape[0])
    return types.Array(number, len(column.shape), "C", readonly=column.shared) if column.shape else number


def _read_type(column: Column) -> types.Type:
    """A single number of the state reads as one of Python's. A uint64 keeps its type, as no other holds it."""
    widens = column.kinds and not column.shape and not column.shared and column.dtype != "uint64"
    return kinds.holder(kinds.flat(column.kinds)) if widens else _column_type(column)


def _word(builder: Any, value: Any, index: int, known: int | None = None) -> Any:
    """Reads a word of an object's table, unless it is `known` while compiling."""
    if known is not None:
        return _WORD(known)
    table = builder.inttoptr(builder.extract_value(value, 0), _WORD.as_pointer())
    word = builder.load(builder.gep(table, [_WORD(index)]))
    word.set_metadata("invariant.load", builder.module.add_metadata([]))
    return word


def _pointer(context: Any, builder: Any, value: Any, column: Column) -> Any:
    skip = builder.mul(builder.extract_value(value, 1), _word(builder, value, column.entry + 1, column.stride))
    row = builder.gep(builder.inttoptr(_word(builder, value, column.entry), _BYTES), [skip])
    number = context.get_data_type(numba.from_dtype(column.dtype))
    return builder.bitcast(builder.gep(row, [_WORD(column.offset)]), number.as_pointer())


def _load(context: Any, builder: Any, value: Any, column: Column) -> Any:
    result, pointer = _column_type(column), _pointer(context, builder, value, column)
    if column.as_tuple:
        items = [builder.gep(pointer, [_WORD(i)]) for i in range(len(result))]
        return context.make_tuple(builder, result, [context.unpack_value(builder, result.dtype, x) for x in items])
    if not column.shape:
        return context.unpack_value(builder, result, pointer)
    shape = [_word(builder, value, column.entry + 2 + axis, side) for axis, side in enumerate(column.shape)]
    strides = [_WORD(column.dtype.itemsize)]
    for side in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], side))
    array = context.make_array(result)(context, builder)
    return populate_array(array, pointer, shape, strides, strides[-1], meminfo=None)._getvalue()


@lower_getattr_generic(ObjectType)
def _get(context: Any, builder: Any, object_type: ObjectType, value: Any, name: str) -> Any:
    match object_type.layout.members[name]:
        case Column() if name in object_type.rebound:
            return Bindings.of(Arithmetic(context, builder), Number(value, object_type)).read(name)
        case Column() as column:
            return context.cast(
                builder, _load(context, builder, value, column), _column_type(column), _read_type(column)
            )
        case Gathered(columns):
            items = [(_load(context, builder, value, column), _column_type(column)) for column in columns]
            floats = [context.cast(builder, item, number, types.float64) for item, number in items]
            return cgutils.pack_array(builder, [*floats, ir.DoubleType()(0)])
        case Method():
            return _call(context, builder, (object_type,), name, (value,))
        case Constant(constant):
            constant = object_type.translate(constant)
            return context.get_constant_generic(builder, numba.typeof(constant), constant)
        case Several(layouts):
            return context.make_tuple(builder, object_type.parts[name], [value] * len(layouts))
    return value  # another object of the same row


def _item(object_type: ObjectType, key: Any) -> str:
    """Returns the name of the member that a key's type stands for."""
    layout = object_type.layout
    if not isinstance(key, types.StringLiteral):
        raise errors.TypingError(f"a key of {layout.name} must be written out as a string. {layout.hint}")
    if item_name(key.literal_value) not in layout.members:
        raise errors.TypingError(f"{layout.name} has no part {key.literal_value!r}. {layout.hint}")
    return item_name(key.literal_value)


@infer_global(operator.getitem)
class _GetItem(AbstractTemplate):
    """Types `obs["key"]`."""

    prefer_literal = True

    def generic(self, arguments: tuple, keywords: dict) -> Any:
        if isinstance(owner := arguments[0], ObjectType):
            return owner.attribute_type(self.context, _item(*arguments))(*arguments)
        return None


@lower_builtin(operator.getitem, ObjectType, types.StringLiteral)
def _get_item(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return _get(context, builder, signature.args[0], arguments[0], _item(*signature.args))


@overload(operator.setitem, prefer_literal=True, strict=False)
def _set_item(owner: Any, key: Any, value: Any) -> Any:
    """`obs["key"] = value` fills that part, with the checks of any store in the env's code."""
    if not isinstance(owner, ObjectType):
        return None
    _item(owner, key)
    fill, word = owner.translate(_fill), key.literal_value
    return lambda owner, key, value: fill(owner[word], value)


def _fill(array: Any, value: Any) -> None:
    array[:] = value


@lower_setattr_generic(ObjectType)
def _set(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    (object_type, given), (value, number) = signature.args, arguments
    column = object_type.layout.members[name]
    if name in object_type.rebound:
        Bindings.of(Arithmetic(context, builder), Number(value, object_type)).bind(name, Number(number, given))
    elif not column.shape:  # Otherwise it ends a statement such as `self.array += 1`, which has changed the array.
        number = context.cast(builder, number, given, _column_type(column))
        context.pack_value(builder, _column_type(column), number, _pointer(context, builder, value, column))
