"""Describes objects whose attributes are one row of some numpy arrays."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fastrl.envs.compiler.meaning.kinds import NONE, Shape, flat, of_value
from fastrl.errors import suggest


def zeros(*shape: int, dtype: Any) -> np.ndarray:
    """Returns an array that starts on a cache line, as torch's do."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return torch.zeros(size + 8, dtype=torch.uint8).numpy()[:size].view(dtype).reshape(shape)


@dataclasses.dataclass(frozen=True)
class Column:
    """An attribute that is a number or an array. It is `array[row]`, or all of `array` if it is `shared`."""

    array: np.ndarray = dataclasses.field(repr=False)
    entry: int  # where the table has its address, then its stride and its shape
    offset: int  # in bytes from that address
    dtype: np.dtype
    shape: tuple[int | None, ...]  # None for a side that the table gives, so that a new size needs no compiling
    stride: int | None
    shared: bool = False
    as_tuple: bool = False
    kinds: Shape = dataclasses.field(default=NONE, repr=False)  # of the numbers that the env's code reads from it

    def get(self, row: int) -> Any:
        value = self.array if self.shared else self.array[row]
        return tuple(value.tolist()) if self.as_tuple else value if self.shape else value.item()

    def set(self, row: int, value: Any) -> None:
        self.array[row] = value


@dataclasses.dataclass(frozen=True)
class Gathered:
    """An attribute that is a tuple of some columns' values as floats, and a last 0 so that it is never empty."""

    columns: tuple[Column, ...]


@dataclasses.dataclass(frozen=True)
class Method:
    function: Callable[..., Any]
    is_property: bool = False
    setter: Callable[..., Any] | None = None


@dataclasses.dataclass(frozen=True)
class Constant:
    value: Any


@dataclasses.dataclass(frozen=True)
class Layout:
    """The attributes of an object. Each is one of the classes here, or the layout of another object of that row."""

    name: str
    members: dict[str, Any]
    hint: str = ""  # for a user who names another attribute
    suggests: bool = True  # whether that user is also offered the nearest name

    def unknown(self, name: str) -> str:
        return f"{self.name} has no attribute {name!r}.{suggest(name, self.members, 1) * self.suggests} {self.hint}"


@dataclasses.dataclass(frozen=True)
class Several:
    """An attribute that is a tuple of other objects of the row."""

    layouts: tuple[Layout, ...]


def item_name(key: str) -> str:
    """Returns the name of the member that an object gives for `[key]`, and which no attribute can have."""
    return f"[{key!r}]"


class Table:
    """Collects the addresses of arrays, and keeps the arrays alive."""

    def __init__(self) -> None:
        self.words: list[int] = []
        self.arrays: dict[int, np.ndarray] = {}  # by the word that has their address

    def _add(self, array: np.ndarray, stride: int, shape: tuple[int, ...]) -> int:
        entry = len(self.words)
        self.words += [array.ctypes.data, stride, *shape]
        self.arrays[entry] = array
        return entry

    def column(self, array: np.ndarray, any_size: bool = False) -> Column:
        """Returns the attribute that is `array[row]`."""
        shape, stride = array.shape[1:], array.itemsize * int(np.prod(array.shape[1:]))
        entry = self._add(array, stride, shape)
        return Column(array, entry, 0, array.dtype, *([(None,) * len(shape), None] if any_size else [shape, stride]))

    def within(self, whole: np.ndarray, view: np.ndarray) -> Column:
        """Returns the attribute that is `view[row]`, which lies without gaps in `whole[row]`."""
        entry, offset = self._add(whole, whole[0].nbytes, ()), view.ctypes.data - whole.ctypes.data
        return Column(view, entry, offset, view.dtype, view.shape[1:], whole[0].nbytes)

    def shared(self, value: Any, any_size: bool = True) -> Column:
        """Returns a read-only attribute that is the same in every row. `value` is one that `as_numbers` takes."""
        array: Any = as_numbers(value)
        as_tuple = type(value) is tuple and array.ndim == 1 and 0 < len(array) <= 32
        shape = (None,) * array.ndim if any_size and not as_tuple else array.shape
        kinds = of_value(value) if as_tuple else flat(of_value(value))
        return Column(array, self._add(array, 0, array.shape), 0, array.dtype, shape, 0, True, as_tuple, kinds)

    def fields(self, records: np.ndarray) -> dict[str, Column]:
        """Returns an attribute for each field of a structured array. A single number reads as one of Python's."""
        entry, found = self._add(records, records.itemsize, ()), {}
        for name, (dtype, offset, *_) in (records.dtype.fields or {}).items():
            kinds = of_value(np.zeros(1, dtype.base) if dtype.shape else np.zeros(1, dtype).item())
            found[name] = Column(records[name], entry, offset, dtype.base, dtype.shape, records.itemsize, kinds=kinds)
        return found


def read_only(name: str) -> str:
    """Returns the message for an assignment to something that all envs share."""
    return f"self.{name} is shared by all envs and cannot change. Declare it in `state` if it should."


def as_numbers(value: Any) -> np.ndarray | None:
    """Returns a number, an array or nested lists of numbers as a read-only array for numba, or else None."""
    if type(value) not in (bool, int, float, list, tuple) and not isinstance(value, np.ndarray | np.generic):
        return None
    try:
        array = np.asarray(value)
    except ValueError:  # rows of different lengths
        return None
    if array.dtype.kind not in "biuf":
        return None
    array = np.asarray(array, np.float64 if array.dtype.char in "eg" else array.dtype.newbyteorder("="), "C").view()
    array.flags.writeable = False
    return array
