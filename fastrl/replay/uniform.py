"""Uniform sampling over the filled slots, which are kept packed in a list."""

import numpy as np

from fastrl.kernels import exact_kernel
from fastrl.replay.sampler import SIZE, Sampler


class UniformSampler(Sampler):
    """Every filled slot is as likely as any other, and every weight is 1."""

    _STATE = ("filled", "position")

    def __init__(self, capacity: int, seed: int = 0) -> None:
        super().__init__(capacity, 0.0, seed)
        self._filled = np.zeros(capacity, np.int32)
        self._position = np.full(capacity, -1, np.int32)  # of each slot in `_filled`

    def _set(self, slots: np.ndarray, errors: np.ndarray) -> None:
        self._counters[SIZE] = append(self._filled, self._position, len(self), slots)

    def _clear(self, slots: np.ndarray) -> None:
        self._counters[SIZE] = delete(self._filled, self._position, len(self), slots)

    def _draw(self, offsets: np.ndarray, beta: float, slots: np.ndarray, weights: np.ndarray) -> None:
        pick(self._filled, len(self), offsets, slots, weights)


@exact_kernel
def append(filled: np.ndarray, position: np.ndarray, size: int, slots: np.ndarray) -> int:
    for slot in slots:
        if position[slot] < 0:
            filled[size], position[slot] = slot, size
            size += 1
    return size


@exact_kernel
def delete(filled: np.ndarray, position: np.ndarray, size: int, slots: np.ndarray) -> int:
    for slot in slots:
        if position[slot] >= 0:
            size -= 1
            last, hole = filled[size], position[slot]
            filled[hole], position[last] = last, hole
            position[slot] = -1
    return size


@exact_kernel
def pick(filled: np.ndarray, size: int, offsets: np.ndarray, slots: np.ndarray, weights: np.ndarray) -> None:
    for i in range(len(slots)):
        slots[i] = filled[min(int((i + offsets[i]) / len(slots) * size), size - 1)]
        weights[i] = 1
