"""Proportional prioritized sampling in an 8-way sum tree.

A node's children fill one cache line, and a batch moves through the tree level by level, so its cache misses overlap.
Parents are recomputed from their children, never adjusted, so the total cannot drift.
"""

import numpy as np

from fastrl.kernels import exact_kernel, inline
from fastrl.kernels.simd import prefetch
from fastrl.replay.sampler import SIZE, Sampler

_FAN = 8
_EPSILON = 1e-6


class ProportionalSampler(Sampler):
    """P(i) is proportional to (|td_i| + 1e-6) ** alpha, among `capacity` slots. `seed` fixes the draws."""

    _STATE = ("tree",)

    def __init__(self, capacity: int, alpha: float = 0.6, seed: int = 0) -> None:
        super().__init__(capacity, alpha, seed)
        rows = [-(-self.capacity // _FAN)]
        while rows[0] > 1:
            rows.insert(0, -(-rows[0] // _FAN))
        self._levels = np.cumsum([0, *rows[:-1]])  # the first row of each level, from the root to the leaves
        memory = np.zeros((sum(rows) + 1) * _FAN)
        aligned = -memory.ctypes.data % 64 // memory.itemsize
        self._tree = memory[aligned : aligned + sum(rows) * _FAN].reshape(-1, _FAN)

    @property
    def total(self) -> float:
        """The sum of all priorities."""
        return float(self._tree[0].sum())

    @property
    def priorities(self) -> np.ndarray:
        """A copy of the leaves: alpha has been applied, and empty slots are 0."""
        return self._tree[self._levels[-1] :].ravel()[: self.capacity].copy()

    def _set(self, slots: np.ndarray, errors: np.ndarray) -> None:
        self._counters[SIZE] += write(self._tree, self._levels, slots, errors, self.alpha)

    def _clear(self, slots: np.ndarray) -> None:
        self._counters[SIZE] += write(self._tree, self._levels, slots, np.empty(0), self.alpha)

    def _draw(self, offsets: np.ndarray, beta: float, slots: np.ndarray, weights: np.ndarray) -> None:
        descend(self._tree, self._levels, offsets, slots, weights)
        weights **= beta


@inline
def _row_sum(tree: np.ndarray, at: int) -> float:
    row = np.uint64(at)  # an unsigned index needs no check for wrapping round
    left = (tree[row, 0] + tree[row, 1]) + (tree[row, 2] + tree[row, 3])
    return left + ((tree[row, 4] + tree[row, 5]) + (tree[row, 6] + tree[row, 7]))


@exact_kernel
def write(tree: np.ndarray, levels: np.ndarray, slots: np.ndarray, errors: np.ndarray, alpha: float) -> int:
    """Sets leaves from errors, or with no errors empties them. Returns the change in the number of filled ones."""
    grown = 0
    for i in range(len(slots)):
        row, child = levels[-1] + (slots[i] >> 3), slots[i] & 7
        leaf = (abs(errors[i]) + _EPSILON) ** alpha if len(errors) else 0.0
        grown += int(leaf > 0) - int(tree[row, child] > 0)
        tree[row, child] = leaf
    end = len(tree)
    for level in range(len(levels) - 1, 0, -1):
        below, above, shift = levels[level], levels[level - 1], 3 * (len(levels) - level)
        rows, end = end - below, below
        for i in range(min(rows, len(slots))):  # near the root there are fewer rows than paths
            node = i if rows <= len(slots) else slots[i] >> shift
            tree[np.uint64(above + (node >> 3)), node & 7] = _row_sum(tree, below + node)
    return grown


@exact_kernel
def descend(tree: np.ndarray, levels: np.ndarray, mass: np.ndarray, slots: np.ndarray, ratios: np.ndarray) -> None:
    """Turns offsets within strata (in `mass`, which is used up) into slots, and each one's P_min / P."""
    stratum = _row_sum(tree, 0) / len(slots)
    for i in range(len(slots)):
        mass[i], slots[i] = (i + mass[i]) * stratum, 0
    for level, first in enumerate(levels):
        below = levels[min(level + 1, len(levels) - 1)]
        for i in range(len(slots)):
            row, child, passed, prefix = np.uint64(first + slots[i]), 0, 0.0, 0.0
            for j in range(_FAN - 1):  # without branches: they could not be predicted
                prefix += tree[row, j]
                beyond = prefix <= mass[i]
                child += beyond
                passed = prefix if beyond else passed
            while tree[row, child] == 0:  # rounding took the draw past the last filled child
                child -= 1
            mass[i] -= passed
            slots[i] = slots[i] * _FAN + child
            prefetch(tree, below + slots[i])
    smallest = np.inf
    for i in range(len(slots)):
        mass[i] = tree[levels[-1] + (slots[i] >> 3), slots[i] & 7]
        smallest = min(smallest, mass[i])
    for i in range(len(slots)):
        ratios[i] = smallest / mass[i]
