"""Prioritized sampling with a thread for each row, for a storage on a GPU. It draws as the CPU's samplers do.

Threads cannot share a path up a tree or a heap. So each writes only its own slot's priority, and the rest is rebuilt:
the sum tree level by level before every draw, and the order of the ranks by a sort after every step of the envs.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from fastrl.kernels import inline
from fastrl.kernels.random import advance, random_uniform
from fastrl.kernels.rows import bind, max_shared, row_kernel
from fastrl.replay import rank_heap, storage_kernels, sum_tree
from fastrl.replay.sampler import Sampler
from fastrl.replay.sampler_kernels import SamplerArrays
from fastrl.replay.storage import Batch, Change, Storage, batch_arrays
from fastrl.replay.storage_kernels import DRAWABLE, StorageArrays

_LARGEST, _REFUSED = range(2)  # the largest error so far, and 1 once an error has not been finite


class Priorities(NamedTuple):
    """The arrays are those of `SamplerArrays`, with an empty heap or an empty tree."""

    alpha: float
    limit: float
    extremes: Any
    tree: Any
    levels: Any
    heap: Any  # sorted, with -1 for empty slots
    mass: Any
    entries: Any  # the heap's entries by slot, which are newer than it
    offsets: Any


class ParallelSampler:
    """Stands in for a `Sampler` of the CPU, which it keeps only to save and load in that one's form."""

    def __init__(self, plain: Sampler, storage: Storage, streams: Tensor, limit: float) -> None:
        self._plain, self._storage, self._streams = plain, storage, streams
        arrays = SamplerArrays.of(plain, np.empty(len(streams), np.int64))
        given = np.zeros(2), arrays.tree, arrays.levels, arrays.heap - 1, arrays.mass, arrays.heap - 1, arrays.offsets
        tensors = (torch.tensor(array, device=storage.device) for array in given)
        self._own = Priorities._make([plain.alpha, float(limit), *tensors])
        self._arrays, self._ranked = bind(self._own), len(arrays.heap) > 0
        self._levels = self._own.tree.tensor_split(arrays.levels.tolist())  # an empty one, the root, and so on

    def draw(self, batch: Batch, beta: Tensor) -> None:
        """Draws and gathers a batch, whose importance weights have the exponent `beta` [1]."""
        rows, flat = len(batch.slot), batch_arrays(batch)
        self._refresh_tree()
        _draw.over(rows, self._arrays, self._storage.arrays, self._streams, flat)
        _weigh.over(rows, self._arrays, self._own.offsets.amin(0, keepdim=True), beta, batch.weight)

    def update(self, slots: Tensor, errors: Tensor) -> None:
        """Sets the priorities of a batch that it drew, in which any repeats of a slot are neighbours."""
        _update.over(len(slots), self._arrays, slots, errors.reshape(len(slots)).float().contiguous())

    def register(self, change: Change, errors: Tensor | None) -> None:
        """Empties the slots that were evicted, and fills those that entered: at their `errors`, or at the largest."""
        errors = self._own.offsets.new_empty(0, 0, dtype=torch.float32) if errors is None else errors
        _register.over(len(change.final), self._arrays, change.evicted, change.entered, errors)
        self.sort()

    def _refresh_tree(self) -> None:
        for level in range(len(self._levels) - 2, 0, -2):
            sum_tree.refresh.over(len(self._levels[level]), *self._levels[level - 1 : level + 2])

    def sort(self) -> None:
        """Brings the ranks up to date."""
        if self._ranked:
            self._own.heap.copy_(self._own.entries.sort(descending=True).values)

    def check(self) -> None:
        """Raises FloatingPointError if it has been given an error that is not finite. It waits for the device."""
        if self._own.extremes[_REFUSED]:
            raise FloatingPointError("A TD error is NaN or infinite.")

    def state_dict(self) -> dict[str, Any]:
        own, size = self._own, int(self._storage.census[DRAWABLE])
        state: Any = self._plain.state_dict() | {"size": size, "largest": float(own.extremes[_LARGEST])}
        if not self._ranked:
            self._refresh_tree()
            return state | {"tree": own.tree}
        heap, position = own.entries.cpu().sort(descending=True).values, torch.full_like(state["position"], -1)
        position[heap[:size] & rank_heap.SLOT] = torch.arange(size, dtype=position.dtype)
        return state | {"heap": heap.clamp_(min=0), "position": position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own = self._own
        own.extremes[_LARGEST].fill_(state["largest"])
        if not self._ranked:
            own.tree.copy_(state["tree"])
            return
        filled = state["heap"][: state["size"]].to(own.entries.device)
        own.entries.fill_(-1)[filled & rank_heap.SLOT] = filled
        self.sort()


@row_kernel
def _draw(first: int, last: int, own: Priorities, storage: StorageArrays, streams: ndarray, batch: Any) -> None:
    size = storage.census[DRAWABLE]
    for i in range(first, last):
        own.offsets[i] = random_uniform(advance(streams, i), np.int64(0))
    if size and len(own.tree):
        sum_tree.descend(first, last, own.tree, own.levels, own.offsets, batch.slot)
    elif size:
        rank_heap.pick(first, last, own.heap, own.mass[:size], own.offsets, batch.slot)
    storage_kernels.gather(first, last, storage, batch)


@row_kernel
def _weigh(first: int, last: int, own: Priorities, least: ndarray, beta: ndarray, weights: ndarray) -> None:
    exponent = np.float32(beta[0] if len(own.tree) else own.alpha * beta[0])
    for i in range(first, last):
        weights[i] = np.float32(least[0] / own.offsets[i]) ** exponent


@inline
def _set(own: Priorities, slot: int, error: float) -> None:
    """A negative error empties the slot."""
    if len(own.tree):
        own.tree[own.levels[-1] + (slot >> 3), slot & 7] = sum_tree.priority(error, own.alpha) if error >= 0 else 0.0
    else:
        own.entries[slot] = rank_heap.entry_of(error, slot) if error >= 0 else -1


@inline
def _counted(own: Priorities, error: float) -> float:
    """Returns the size that an error counts for, and notes it. One that is not finite must not spoil the tree."""
    size = min(np.float64(abs(error)), own.limit) if math.isfinite(error) else 0.0
    max_shared(own.extremes, _LARGEST if math.isfinite(error) else _REFUSED, size if math.isfinite(error) else 1.0)
    return size


@row_kernel
def _update(first: int, last: int, own: Priorities, slots: ndarray, errors: ndarray) -> None:
    for i in range(first, last):
        size = _counted(own, errors[i])
        if i + 1 == len(slots) or slots[i + 1] != slots[i]:
            _set(own, slots[i], size)


@row_kernel
def _register(first: int, last: int, own: Priorities, evicted: ndarray, entered: ndarray, errors: ndarray) -> None:
    for env in range(first, last):
        for turn in range(2):
            if evicted[turn, env] >= 0:
                _set(own, evicted[turn, env], -1.0)
        for turn in range(2):
            if entered[turn, env] >= 0:
                size = _counted(own, errors[turn, env]) if len(errors) else own.extremes[_LARGEST] or 1.0
                _set(own, entered[turn, env], size)
