"""Independent random streams from one seed."""

import math
import zlib

import numpy as np
import torch
from torch import Tensor

from fastrl import kernels
from fastrl.backend import Backend
from fastrl.kernels import normal
from fastrl.kernels.portable import mix, random_bits

_SUCCESSOR = -2  # the counter that yields a stream's next state; draws count from 0


def seeds(seed: int, purpose: str, count: int) -> np.ndarray:
    """`count` seeds below 2**31 (envpool's limit). Nearby seeds and other purposes give unrelated ones."""
    words = np.random.SeedSequence([seed, zlib.crc32(purpose.encode())]).generate_state(count)
    return (words >> 1).astype(np.int64)


def derive(seed: int, purpose: str) -> int:
    return int(seeds(seed, purpose, 1)[0])


class Stream:
    """Random tensors from a state that is itself a tensor.

    So the numbers stay fresh under graph replay, and a saved run goes on with the same ones on any device.
    """

    def __init__(self, seed: int, backend: Backend) -> None:
        self._state = mix(torch.tensor([seed])).to(backend.device)
        self._array = self._state.numpy() if backend.kernels else None

    def _next(self) -> Tensor:
        return self._state.copy_(random_bits(self._state, _SUCCESSOR))

    def branch(self, index: int) -> None:
        """Leaves this stream for one of many that are unrelated to it and to each other."""
        self._state.copy_(random_bits(self._state, _SUCCESSOR - 1 - index))

    def integers(self, high: int, count: int) -> Tensor:
        """int64 in [0, high), for `high` up to 2**31."""
        if self._array is not None:
            return torch.from_numpy(_integers(self._array, high, count))
        return (random_bits(self._next(), torch.arange(count, device=self._state.device)) & 0xFFFFFFFF) * high >> 32

    def uniform(self, *shape: int) -> Tensor:
        """float32 in [0, 1)."""
        if self._array is not None:
            return torch.from_numpy(_uniform(self._array, math.prod(shape)).reshape(shape))
        return (self.integers(2**24, math.prod(shape)) * 2.0**-24).view(shape)

    def normal(self, *shape: int) -> Tensor:
        if self._array is None:
            return normal.on_tensors(self._next(), 0, math.prod(shape)).view(shape)
        out = np.empty(math.prod(shape), np.float32)
        normal.fill(out, int(self._next()), 0)
        return torch.from_numpy(out.reshape(shape))

    def permutation(self, count: int) -> Tensor:
        keys = self.integers(2**31, count) << 32 | torch.arange(count, device=self._state.device)
        return (keys.sort().values if self._array is None else torch.from_numpy(np.sort(keys.numpy()))) & 0xFFFFFFFF

    def state_dict(self) -> dict[str, Tensor]:
        return {"state": self._state}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._state.copy_(state["state"])


@kernels.kernel
def _integers(state: np.ndarray, high: int, count: int) -> np.ndarray:
    state[0] = stream = random_bits(state[0], _SUCCESSOR)
    out = np.empty(count, np.int64)
    for i in range(count):
        out[i] = (random_bits(stream, i) & 0xFFFFFFFF) * high >> 32
    return out


@kernels.kernel
def _uniform(state: np.ndarray, count: int) -> np.ndarray:
    whole, out = _integers(state, 2**24, count), np.empty(count, np.float32)
    for i in range(count):
        out[i] = whole[i] * 2.0**-24
    return out
