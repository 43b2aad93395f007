"""The arithmetic of a dense layer: matrix products in registers, and activations that vectorize."""

import numba
import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import float32 as f32
from torch import Tensor

from fastrl.backend import Backend
from fastrl.kernels import fast_kernel, helper, inline, lean_kernel
from fastrl.kernels.simd import NARROW, WIDE, add_scaled, load, nonzero_lanes, store, sum_lanes, view
from fastrl.kernels.tiles import product_tile, transpose_tile

ACTIVATIONS = ("relu", "tanh", "selu")  # kernels take an index into this, or -1 for none
RELU, TANH, SELU = range(3)
NORMED_RELU, NORM_EPSILON = 3, 1e-5  # a ReLU after layer norm without weights, which has kernels of its own
_SELU_SCALE, _SELU_FLOOR = f32(1.0507009873554805), f32(-1.7580993408473766)

_WIDE_ROWS = 4 if WIDE == 64 else 6  # so that a tile's sums fill most of the registers
_NARROW_ROWS = 8  # enough independent sums to hide the latency of an addition
_wide_tile, _narrow_tile = product_tile(_WIDE_ROWS, WIDE), product_tile(_NARROW_ROWS, NARROW)
_row_tile = product_tile(1, WIDE)


@inline
def matrix_at(array: np.ndarray, offset: int, rows: int, columns: int) -> np.ndarray:
    """Returns the matrix whose rows lie one after the other in an array's memory, from an offset."""
    return view(array, offset, rows, columns, columns, 1)


@lean_kernel
def _matmul(out: np.ndarray, base: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    rows, columns = out.shape
    whole = columns - columns % WIDE
    for j in range(0, whole, WIDE):
        if rows == 1:
            _row_tile(out, base, a, b, 0, j, WIDE)
            continue
        for i in range(0, rows, _WIDE_ROWS):
            _wide_tile(out, base, a, b, i, j, WIDE)
    for j in range(whole, columns, NARROW):
        for i in range(0, rows, _NARROW_ROWS):
            _narrow_tile(out, base, a, b, i, j, min(NARROW, columns - j))


@lean_kernel
def transpose(out: np.ndarray, source: np.ndarray) -> None:
    """Sets `out` to the transpose of `source`. The rows of both are contiguous."""
    rows, columns = source.shape
    for i in range(0, rows, NARROW):
        for j in range(0, columns, NARROW):
            transpose_tile(out, source, i, j, min(NARROW, rows - i), min(NARROW, columns - j))


@lean_kernel
def add_dots(out: np.ndarray, base: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    """Sets `out` to `base + a @ b.T`, where `base` has one row or all. With few columns this beats `matmul`."""
    inner = a.shape[1]
    for i in range(len(out)):
        for j in range(len(b)):
            total, k = load(a, i, 0, 0, NARROW), 0
            while k + NARROW <= inner:
                total = add_scaled(total, load(a, i, k, NARROW, NARROW), load(b, j, k, NARROW, NARROW))
                k += NARROW
            if k < inner:
                total = add_scaled(total, load(a, i, k, inner - k, NARROW), load(b, j, k, inner - k, NARROW))
            out[i, j] = base[np.uint64(min(i, len(base) - 1)), j] + sum_lanes(total)


@numba.extending.intrinsic
def _strided(_: object, matrix: numba.types.Array) -> tuple:
    """Forgets a matrix's layout, so that one compiled product serves them all."""
    loose = numba.types.Array(numba.float32, 2, "A")

    def generate(context, builder, signature, args):  # type: ignore[no-untyped-def]
        if context.enable_nrt:
            context.nrt.incref(builder, loose, args[0])
        return args[0]

    return loose(loose), generate


@inline
def matmul(out: np.ndarray, base: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    """`out = base + a @ b`, where `base` is no rows (zero), one row (a bias) or `out` itself.

    `a` may have any strides; the rows of the others are contiguous.
    """
    _matmul(_strided(out), _strided(base), _strided(a), _strided(b))


@helper
def is_sparse(a: np.ndarray) -> bool:
    """Returns whether a matrix is mostly zeros, as one-hot observations are. It judges by the first row."""
    if a.shape[1] < 32 or not len(a):
        return False
    count = 0
    for k in range(0, a.shape[1], NARROW):
        lanes = nonzero_lanes(load(a, 0, k, min(NARROW, a.shape[1] - k), NARROW))
        while lanes:
            lanes, count = lanes & (lanes - 1), count + 1
    return 8 * count <= a.shape[1]


@helper
def sparse_matmul(out: np.ndarray, base: np.ndarray, a: np.ndarray, b: np.ndarray, transposed: int) -> None:
    """Gives the bits of `matmul` on `a`, or on its transpose, but skips its zeros. The rows of `a` are contiguous."""
    width = out.shape[1]
    for i in range(len(out)):
        for j in range(0, width, NARROW):
            count = min(NARROW, width - j)
            store(out, i, j, count, load(base, min(i, len(base) - 1), j, count if len(base) else 0, NARROW))
    for i in range(len(a)):
        for first in range(0, a.shape[1], NARROW):
            lanes = nonzero_lanes(load(a, i, first, min(NARROW, a.shape[1] - first), NARROW))
            while lanes:
                k, lanes = first + trailing_zeros(lanes), lanes & (lanes - 1)
                to, of, factor = (k, i, a[i, k]) if transposed else (i, k, a[i, k])
                for j in range(0, width, NARROW):
                    count = min(NARROW, width - j)
                    total = add_scaled(load(out, to, j, count, NARROW), factor, load(b, of, j, count, NARROW))
                    store(out, to, j, count, total)


@fast_kernel
def _add_product(out: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    matmul(out, out, a, b)


def add_product(out: Tensor, a: Tensor, b: Tensor, backend: Backend) -> None:
    """`out += a @ b`. The CPU adds the terms in order, so a product cut along its inner axis gives the same bits."""
    if backend.kernels:
        _add_product(out.numpy(), a.contiguous().numpy(), b.numpy())
    else:
        out.addmm_(a, b)


@helper
def rms(vector: np.ndarray) -> float:
    """Returns the root mean square. Its norm counts as at least 1e-12, so that it can be divided by."""
    total = 0.0
    for i in range(len(vector)):
        total += np.float64(vector[i]) ** 2
    return np.sqrt((1e-24 if total < 1e-24 else total) / len(vector))


@helper
def blend(target: np.ndarray, keep: float, vector: np.ndarray, factor: float) -> None:
    """`target = keep * target + factor * vector`."""
    for i in range(len(target)):
        target[i] = f32(keep) * target[i] + f32(factor) * vector[i]


@inline
def horner(x: f32, coefficients: tuple) -> f32:
    """Returns the polynomial with these coefficients, highest power first."""
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


_EXP_SERIES = tuple(f32(1 / factorial) for factorial in (720, 120, 24, 6, 2, 1, 1))


@inline
def exp(x: f32) -> f32:
    """Returns e**x as 2**n times a short series. Unlike libm's, it vectorizes."""
    x = f32(-80) if x < f32(-80) else f32(80) if x > f32(80) else x
    n = np.floor(x * f32(1.4426950408889634) + f32(0.5))
    power = np.int32((np.int32(n) + 127) << 23).view(f32)
    return power * horner(x - n * f32(0.6931471805599453), _EXP_SERIES)


_ATANH_SERIES = tuple(f32(1 / n) for n in (9, 7, 5, 3, 1))


@inline
def log(x: f32) -> f32:
    """Returns ln(x) as an exponent plus the atanh series of a mantissa in [0.71, 1.41)."""
    bits = f32(x).view(np.int32)
    exponent = np.int32(np.int32(bits - 0x3F3504F3) >> 23)
    mantissa = np.int32(bits - (exponent << 23)).view(f32)
    z = (mantissa - f32(1)) / (mantissa + f32(1))
    return f32(exponent) * f32(0.6931471805599453) + (z + z) * horner(z * z, _ATANH_SERIES)


# A minimax fit of tanh(x) / x on [0, 9] by a ratio of polynomials in x squared.
_TANH_ABOVE = tuple(map(f32, (1.3419887e-08, 2.0661319e-05, 0.0034989999, 0.13383983, 1.0)))
_TANH_BELOW = tuple(map(f32, (7.804759e-07, 0.00032910443, 0.025890222, 0.46717304, 1.0)))


@inline
def tanh(x: f32) -> f32:
    """Returns tanh(x) to within a few roundings, in half the operations that a form with `exp` takes."""
    x = f32(-9) if x < f32(-9) else x
    x = f32(9) if x > f32(9) else x
    return x * horner(x * x, _TANH_ABOVE) / horner(x * x, _TANH_BELOW)


@lean_kernel
def activate(x: np.ndarray, kind: int) -> None:
    """Applies an activation to a flat array, in place."""
    if kind == RELU:
        for i in range(len(x)):
            x[i] *= f32(x[i] > 0)  # LLVM would turn a choice into a masked store, which is slow without AVX-512
    elif kind == TANH:
        for i in range(len(x)):
            x[i] = tanh(x[i])
    elif kind == SELU:
        for i in range(len(x)):
            negative = _SELU_FLOOR * (f32(1) - exp(x[i]))
            x[i] = _SELU_SCALE * x[i] if x[i] > 0 else negative


@lean_kernel
def scale_by_slope(upstream: np.ndarray, y: np.ndarray, kind: int) -> None:
    """Multiplies a flat array by an activation's derivative, found from its outputs `y`."""
    if kind == RELU:
        for i in range(len(y)):
            upstream[i] *= f32(y[i] > 0)
    elif kind == TANH:
        for i in range(len(y)):
            upstream[i] *= f32(1) - y[i] * y[i]
    elif kind == SELU:
        for i in range(len(y)):
            upstream[i] *= _SELU_SCALE if y[i] > 0 else y[i] - _SELU_FLOOR


@helper
def normed_relu(x: np.ndarray, centred: np.ndarray, rows: int) -> None:
    """Applies layer norm and a ReLU to the rows of a flat array, in place. `centred` gets each row less its mean."""
    width = np.uint64(len(x) // rows)
    share = f32(1) / f32(width)
    for row in range(np.uint64(rows)):
        total = f32(0)
        for j in range(width):
            total += x[row * width + j]
        for j in range(width):
            centred[row * width + j] = x[row * width + j] - share * total
    for row in range(np.uint64(rows)):
        squares = f32(0)
        for j in range(width):
            squares += centred[row * width + j] * centred[row * width + j]
        scale = f32(1) / np.sqrt(share * squares + f32(NORM_EPSILON))
        for j in range(width):
            x[row * width + j] = scale * centred[row * width + j] * f32(centred[row * width + j] > 0)


@helper
def normed_relu_backward(upstream: np.ndarray, centred: np.ndarray, rows: int) -> None:
    """Turns the gradient of the outputs of `normed_relu` into that of its inputs, in place."""
    width = np.uint64(len(upstream) // rows)
    share = f32(1) / f32(width)
    for row in range(np.uint64(rows)):
        total = along = squares = f32(0)
        for j in range(width):
            c = centred[row * width + j]
            passed = upstream[row * width + j] * f32(c > 0)
            total, along, squares = total + passed, along + passed * c, squares + c * c
        scale = f32(1) / np.sqrt(share * squares + f32(NORM_EPSILON))
        mean, slope = share * total, share * along * scale * scale
        for j in range(width):
            c = centred[row * width + j]
            upstream[row * width + j] = scale * (upstream[row * width + j] * f32(c > 0) - mean - slope * c)
