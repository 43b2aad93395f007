"""Array operations that numba lacks, compiles slowly, or leaves to SciPy's BLAS, which suits only large matrices."""

from typing import Any

import numba
import numpy as np
from numba.extending import overload


def assign(array: np.ndarray, value: Any) -> None:
    """Copies a number, a sequence or an array into an array."""
    array[...] = value


@overload(assign, strict=False)
def _compiled_assign(array: Any, value: Any) -> Any:
    """numba's own `array[...] = value` takes seconds to compile."""

    def fill(array: Any, value: Any) -> None:
        array.fill(value)

    def copy(array: Any, value: Any) -> None:
        given = np.asarray(value)
        if given.shape != array.shape:
            raise ValueError("the shapes differ")
        # A reversed view of `array` would overwrite itself.
        source = given if given.flags.c_contiguous else given.copy()
        for index in np.ndindex(array.shape):
            array[index] = source[index]

    return fill if isinstance(value, numba.types.Number | numba.types.Boolean) else copy


@overload(np.clip, strict=False)
def _clip_a_number(a: Any, a_min: Any, a_max: Any) -> Any:
    """numba's own `np.clip` takes only arrays."""
    if not all(isinstance(x, numba.types.Number | numba.types.NoneType) for x in (a, a_min, a_max)):
        return None
    if isinstance(a_min, numba.types.NoneType):
        return lambda a, a_min, a_max: np.minimum(a, a_max)
    if isinstance(a_max, numba.types.NoneType):
        return lambda a, a_min, a_max: np.maximum(a, a_min)
    return lambda a, a_min, a_max: np.minimum(np.maximum(a, a_min), a_max)


def dot(a: Any, b: Any) -> Any:
    """Returns the product of two vectors or matrices."""
    return np.dot(a, b)


@overload(dot, strict=False)
def _compiled_dot(a: Any, b: Any) -> Any:
    def vectors(a: Any, b: Any) -> Any:
        if len(a) != len(b):
            raise ValueError("the shapes are not aligned")
        total = zero
        for i in range(len(a)):
            total += a[i] * b[i]
        return total

    def by_rows(a: Any, b: Any) -> Any:
        product = np.empty((len(a), *b.shape[1:]), dtype)
        for i in range(len(a)):
            product[i] = dot(a[i], b)
        return product

    if not all(isinstance(x, numba.types.Array) and x.ndim in (1, 2) for x in (a, b)):
        return lambda a, b: np.dot(a, b)
    dtype = np.result_type(str(a.dtype), str(b.dtype)).type
    zero = dtype(0)
    return by_rows if a.ndim == 2 else vectors if b.ndim == 1 else lambda a, b: dot(b.T, a)


def norm(x: Any) -> Any:
    """Returns the Euclidean length of an array."""
    return np.linalg.norm(x)


@overload(norm, strict=False)
def _compiled_norm(x: Any) -> Any:
    def length(x: Any) -> Any:
        total = 0.0
        for value in np.asarray(x).flat:
            total += value * value
        return np.sqrt(total)

    return length
