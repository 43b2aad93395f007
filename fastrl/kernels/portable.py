"""Functions that take whole tensors in Python and single numbers inside a kernel.

Code built from these and from arithmetic operators is written once and serves both paths.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba.extending import overload, register_jitable

portable = register_jitable  # marks such a function; Python still sees the function itself


def _pair(on_tensors: Callable[..., Any], on_numbers: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any) -> Any:
        return on_tensors(*args)

    function.__wrapped__ = on_numbers  # type: ignore[attr-defined]  # so that it enters kernels' fingerprints
    overload(function, strict=False)(lambda *args: on_numbers)
    return function


where = _pair(torch.where, lambda condition, yes, no: yes if condition else no)
clip = _pair(torch.clamp, lambda x, low, high: min(max(x, low), high))
floor = _pair(torch.floor, lambda x: np.floor(x))
sin = _pair(torch.sin, lambda x: math.sin(x))
cos = _pair(torch.cos, lambda x: math.cos(x))
real = _pair(torch.Tensor.double, lambda x: np.float64(x))
whole = _pair(torch.Tensor.long, lambda x: np.int64(x))
# Each of these is one operator on a GPU, where plain arithmetic would launch two or three. `factor` is a number.
add_scaled = _pair(lambda x, factor, y: torch.add(x, y, alpha=factor), lambda x, factor, y: x + factor * y)
add_product = _pair(
    lambda x, factor, y, z: torch.addcmul(x, y, z, value=factor), lambda x, factor, y, z: x + factor * y * z
)

# SplitMix64's constants, as the signed integers that torch has.
_GOLDEN, _MIX_1, _MIX_2 = (c - 2**64 for c in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def _stride(counter: Any) -> Any:
    """Python's integers do not wrap around as tensors do."""
    product = (counter + 1) * _GOLDEN
    return product if isinstance(product, torch.Tensor) else (int(product) + 2**63) % 2**64 - 2**63


_wrapping_stride = _pair(_stride, lambda counter: (np.int64(counter) + 1) * _GOLDEN)


@portable
def mix(x: Any) -> Any:
    """Scrambles an int64 one to one. The masks make the signed shifts logical."""
    x = (x ^ ((x >> 30) & 0x3FFFFFFFF)) * _MIX_1
    x = (x ^ ((x >> 27) & 0x1FFFFFFFFF)) * _MIX_2
    return x ^ ((x >> 31) & 0x1FFFFFFFF)


@portable
def random_bits(stream: Any, counter: Any) -> Any:
    """64 random bits that depend on `(stream, counter)` alone. A stream is a mixed key, or other random bits."""
    return mix(stream ^ _wrapping_stride(counter))


@portable
def random_uniform(stream: Any, counter: Any) -> Any:
    """A float64 in [0, 1)."""
    return real(random_bits(stream, counter) & 0x1FFFFFFFFFFFFF) * 2.0**-53
