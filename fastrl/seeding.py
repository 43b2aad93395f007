"""Independent random streams from one seed."""

import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl import kernels
from fastrl.backend import Backend
from fastrl.kernels import normal
from fastrl.kernels.portable import mix, portable, random_bits

_SUCCESSOR = -2  # the counter that yields a stream's next state; draws count from 0


def seeds(seed: int, purpose: str, count: int) -> np.ndarray:
    """Returns `count` seeds below 2**31 (envpool's limit). Nearby seeds and other purposes give unrelated ones."""
    words = np.random.SeedSequence([seed, zlib.crc32(purpose.encode())]).generate_state(count)
    return (words >> 1).astype(np.int64)


def derive(seed: int, purpose: str) -> int:
    return int(seeds(seed, purpose, 1)[0])


class Stream:
    """Random tensors from a state that is itself a tensor.

    So the numbers stay fresh under graph replay, and a saved run goes on with the same ones on any device. On a kernel
    backend, other kernels draw the very same numbers by passing `array` to the `fill_` functions of this module.
    """

    def __init__(self, seed: int, backend: Backend) -> None:
        self._state, self._kernels = mix(torch.tensor([seed])).to(backend.device), backend.kernels
        if backend.kernels:
            self.array = self._state.numpy()

    def _next(self) -> Tensor:
        return self._state.copy_(random_bits(self._state, _SUCCESSOR))

    def _filled(self, fill: Callable[..., None], dtype: type, shape: tuple[int, ...], *arguments: int) -> Tensor:
        out: np.ndarray = np.empty(math.prod(shape), dtype)
        fill(self.array, out, *arguments)
        return torch.from_numpy(out.reshape(shape))

    def branch(self, index: int) -> None:
        """Leaves this stream for one of many that are unrelated to it and to each other."""
        self._state.copy_(random_bits(self._state, _SUCCESSOR - 1 - index))

    def integers(self, high: int, count: int) -> Tensor:
        """Returns `count` int64 values in [0, high), for `high` up to 2**31."""
        if self._kernels:
            return self._filled(fill_integers, np.int64, (count,), high)
        return _below(self._next(), torch.arange(count, device=self._state.device), high)

    def uniform(self, *shape: int) -> Tensor:
        """Returns float32 values in [0, 1)."""
        if self._kernels:
            return self._filled(fill_uniform, np.float32, shape)
        return (self.integers(2**24, math.prod(shape)) * 2.0**-24).view(shape)

    def normal(self, *shape: int) -> Tensor:
        """Returns standard Gaussian float32 values."""
        if self._kernels:
            return self._filled(fill_normal, np.float32, shape)
        return normal.on_tensors(self._next(), 0, math.prod(shape)).view(shape)

    def permutation(self, count: int) -> Tensor:
        """Returns the numbers below `count` in a random order."""
        if not self._kernels:
            return self.integers(2**31, count).argsort(stable=True)
        keys, order = np.empty((2, count), np.int64)
        fill_integers(self.array, keys, 2**31)
        _argsort_uniform(keys, np.zeros(count + 1, np.int64), order)
        return torch.from_numpy(order)

    def state_dict(self) -> dict[str, Tensor]:
        return {"state": self._state}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._state.copy_(state["state"])


@portable
def _below(key: Any, counter: Any, high: int) -> Any:
    return (random_bits(key, counter) & 0xFFFFFFFF) * high >> 32


@kernels.exact_kernel
def fill_integers(state: np.ndarray, out: np.ndarray, high: int) -> None:
    state[0] = key = random_bits(state[0], _SUCCESSOR)
    for i in range(len(out)):
        out[i] = _below(key, i, high)


@kernels.exact_kernel
def _argsort_uniform(keys: np.ndarray, ends: np.ndarray, order: np.ndarray) -> None:
    """Sorts keys that are spread evenly below 2**31, in linear time: by bucket, and then by insertion."""
    count = len(keys)
    for i in range(count):
        ends[np.uint64((keys[i] * count >> 31) + 1)] += 1
    for bucket in range(count):
        ends[bucket + 1] += ends[bucket]
    for i in range(count):
        home = np.uint64(keys[i] * count >> 31)
        order[np.uint64(ends[home])] = keys[i] << 32 | i
        ends[home] += 1
    for i in range(1, count):
        item, at = order[i], i
        while at and order[at - 1] > item:
            order[at] = order[at - 1]
            at -= 1
        order[at] = item
    for i in range(count):
        order[i] &= 0xFFFFFFFF


@kernels.exact_kernel
def fill_uniform(state: np.ndarray, out: np.ndarray) -> None:
    state[0] = key = random_bits(state[0], _SUCCESSOR)
    for i in range(len(out)):
        out[i] = _below(key, i, 2**24) * 2.0**-24


@kernels.kernel
def fill_normal(state: np.ndarray, out: np.ndarray) -> None:
    state[0] = key = random_bits(state[0], _SUCCESSOR)
    normal.fill(out, key, 0)
