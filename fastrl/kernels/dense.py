"""The arithmetic of a dense layer: matrix products in registers, and activations that vectorize."""

from collections.abc import Callable

import numba
import numpy as np
from numpy import float32 as f32
from torch import Tensor

from fastrl.backend import Backend
from fastrl.kernels import fast_kernel, inline, lean_kernel
from fastrl.kernels.simd import NARROW, WIDE, add_scaled, load, store

ACTIVATIONS = ("relu", "tanh", "selu")  # kernels take an index into this
RELU, TANH, SELU = range(3)
_SELU_SCALE, _SELU_FLOOR = f32(1.0507009873554805), f32(-1.7580993408473766)


def _strip(lanes: int) -> Callable[..., None]:
    @inline
    def strip(out: np.ndarray, base: np.ndarray, a: np.ndarray, b: np.ndarray, j: int, count: int) -> None:
        """Columns `j` to `j + count` of the product, four rows at a time. A short last tile repeats its last row."""
        last, base_last = len(out) - 1, len(base) - 1
        for i0 in range(0, len(out), 4):
            i1, i2, i3 = min(i0 + 1, last), min(i0 + 2, last), min(i0 + 3, last)
            sum0 = load(base, min(i0, base_last), j, count if len(base) else 0, lanes)
            sum1 = load(base, min(i1, base_last), j, count if len(base) else 0, lanes)
            sum2 = load(base, min(i2, base_last), j, count if len(base) else 0, lanes)
            sum3 = load(base, min(i3, base_last), j, count if len(base) else 0, lanes)
            for k in range(len(b)):
                row = load(b, k, j, count, lanes)
                sum0 = add_scaled(sum0, a[i0, k], row)
                sum1 = add_scaled(sum1, a[i1, k], row)
                sum2 = add_scaled(sum2, a[i2, k], row)
                sum3 = add_scaled(sum3, a[i3, k], row)
            store(out, i0, j, count, sum0)
            store(out, i1, j, count, sum1)
            store(out, i2, j, count, sum2)
            store(out, i3, j, count, sum3)

    return strip


_wide_strip, _narrow_strip = _strip(WIDE), _strip(NARROW)


@lean_kernel
def _matmul(out: np.ndarray, base: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    columns, j = out.shape[1], 0
    while columns - j >= WIDE:
        _wide_strip(out, base, a, b, j, WIDE)
        j += WIDE
    while j < columns:
        _narrow_strip(out, base, a, b, j, min(NARROW, columns - j))
        j += NARROW


@numba.extending.intrinsic
def _strided(_: object, matrix: numba.types.Array) -> tuple:
    """Forgets a matrix's layout, so that one compiled product serves them all."""
    loose = numba.types.Array(numba.float32, 2, "A")

    def generate(context, builder, signature, args):  # type: ignore[no-untyped-def]
        context.nrt.incref(builder, loose, args[0])
        return args[0]

    return loose(loose), generate


@inline
def matmul(out: np.ndarray, base: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    """`out = base + a @ b`, where `base` is no rows (zero), one row (a bias) or `out` itself.

    `a` may have any strides; the rows of the others are contiguous.
    """
    _matmul(_strided(out), _strided(base), _strided(a), _strided(b))


@fast_kernel
def _add_product(out: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    matmul(out, out, a, b)


def add_product(out: Tensor, a: Tensor, b: Tensor, backend: Backend) -> None:
    """`out += a @ b`. The CPU adds the terms in order, so a product cut along its inner axis gives the same bits."""
    if backend.kernels:
        _add_product(out.numpy(), a.contiguous().numpy(), b.numpy())
    else:
        out.addmm_(a, b)


def _vector_strip(lanes: int) -> Callable[..., None]:
    @inline
    def strip(
        h: np.ndarray,
        to: int,
        add: bool,
        scale: f32,
        of: int,
        size: int,
        flat: np.ndarray,
        row: int,
        at: int,
        width: int,
        j: int,
        count: int,
    ) -> None:
        """Four sums run side by side, because each must wait for its last addition."""
        sum0 = sum1 = sum2 = sum3 = load(h, to, j, 0, lanes)
        at, whole, x = at + j, size & ~3, np.uint64(of)
        for k in range(0, whole, 4):
            i = np.uint64(k)
            sum0 = add_scaled(sum0, h[x, i], load(flat, row, at + k * width, count, lanes))
            sum1 = add_scaled(sum1, h[x, i + np.uint64(1)], load(flat, row, at + (k + 1) * width, count, lanes))
            sum2 = add_scaled(sum2, h[x, i + np.uint64(2)], load(flat, row, at + (k + 2) * width, count, lanes))
            sum3 = add_scaled(sum3, h[x, i + np.uint64(3)], load(flat, row, at + (k + 3) * width, count, lanes))
        for k in range(whole, size):
            sum0 = add_scaled(sum0, h[x, np.uint64(k)], load(flat, row, at + k * width, count, lanes))
        total = add_scaled(add_scaled(sum0, f32(1), sum1), f32(1), add_scaled(sum2, f32(1), sum3))
        store(h, to, j, count, add_scaled(load(h, to, j, count if add else 0, lanes), scale, total))

    return strip


_wide_vector_strip, _narrow_vector_strip = _vector_strip(WIDE), _vector_strip(NARROW)


@lean_kernel
def add_matvec(
    h: np.ndarray, to: int, add: bool, scale: f32, of: int, size: int, flat: np.ndarray, row: int, at: int, width: int
) -> None:
    """Sets `h[to, :width]` to `scale * h[of, :size] @ M`, or adds that. M [size, width] starts at `flat[row, at]`.

    It takes offsets because making array views would cost as much as a small product.
    """
    j = 0
    while width - j >= WIDE:
        _wide_vector_strip(h, to, add, scale, of, size, flat, row, at, width, j, WIDE)
        j += WIDE
    while j < width:
        _narrow_vector_strip(h, to, add, scale, of, size, flat, row, at, width, j, min(NARROW, width - j))
        j += NARROW


@inline
def horner(x: f32, coefficients: tuple) -> f32:
    """The polynomial with these coefficients, highest power first."""
    total = f32(0)
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


_EXP_SERIES = tuple(f32(1 / factorial) for factorial in (720, 120, 24, 6, 2, 1, 1))


@inline
def exp(x: f32) -> f32:
    """e**x as 2**n times a short series. Unlike libm's, it vectorizes."""
    x = f32(-80) if x < f32(-80) else f32(80) if x > f32(80) else x
    n = np.floor(x * f32(1.4426950408889634) + f32(0.5))
    power = np.int32((np.int32(n) + 127) << 23).view(f32)
    return power * horner(x - n * f32(0.6931471805599453), _EXP_SERIES)


@lean_kernel
def activate(x: np.ndarray, kind: int) -> None:
    """Applies an activation to a flat array, in place."""
    if kind == RELU:
        for i in range(len(x)):
            x[i] = f32(0) if x[i] < 0 else x[i]
    elif kind == TANH:
        for i in range(len(x)):
            x[i] = f32(1) - f32(2) / (exp(x[i] + x[i]) + f32(1))
    else:
        for i in range(len(x)):
            negative = _SELU_FLOOR * (f32(1) - exp(x[i]))
            x[i] = _SELU_SCALE * x[i] if x[i] > 0 else negative


@lean_kernel
def scale_by_slope(signal: np.ndarray, y: np.ndarray, kind: int) -> None:
    """Multiplies a flat array by an activation's derivative, found from its outputs `y`."""
    if kind == RELU:
        for i in range(len(y)):
            signal[i] = signal[i] if y[i] > 0 else f32(0)
    elif kind == TANH:
        for i in range(len(y)):
            signal[i] *= f32(1) - y[i] * y[i]
    else:
        for i in range(len(y)):
            signal[i] *= _SELU_SCALE if y[i] > 0 else y[i] - _SELU_FLOOR
