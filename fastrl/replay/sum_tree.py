"""Proportional prioritized sampling in an 8-way sum tree.

A node's children fill one cache line, and a batch moves through the tree level by level, so its cache misses overlap.
Parents are recomputed from their children, never adjusted, so the total cannot drift.
"""

import numpy as np

from fastrl.kernels import exact_kernel, inline
from fastrl.kernels.rows import row_kernel
from fastrl.kernels.simd import prefetch
from fastrl.replay.sampler import SIZE, Sampler, scale_by_least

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
        draw(self._tree, self._levels, offsets, slots, weights)
        weights **= beta


@inline
def _row_sum(tree: np.ndarray, at: int) -> float:
    row = np.uint64(at)  # an unsigned index needs no check for wrapping round
    left = (tree[row, 0] + tree[row, 1]) + (tree[row, 2] + tree[row, 3])
    return left + ((tree[row, 4] + tree[row, 5]) + (tree[row, 6] + tree[row, 7]))


@inline
def priority(error: float, alpha: float) -> float:
    return (abs(error) + _EPSILON) ** alpha


@inline
def _resum(tree: np.ndarray, below: int, above: int, node: int) -> None:
    """Recomputes a node's entry in its parent's row. `below` and `above` are the first rows of their levels."""
    tree[np.uint64(above + (node >> 3)), node & 7] = _row_sum(tree, below + node)


@row_kernel
def refresh(first: int, last: int, above: np.ndarray, level: np.ndarray, below: np.ndarray) -> None:
    """Recomputes some rows of a level from the one below, and then their own entries in any level above."""
    for node in range(first, last):
        for j in range(_FAN):
            child = _FAN * node + j
            level[node, j] = _row_sum(below, min(child, len(below) - 1)) * (child < len(below))
        if len(above):
            above[node >> 3, node & 7] = _row_sum(level, node)


@exact_kernel
def write(tree: np.ndarray, levels: np.ndarray, slots: np.ndarray, errors: np.ndarray, alpha: float) -> int:
    """Sets leaves from errors, or with no errors empties them. Returns the change in the number of filled ones."""
    grown = 0
    for i in range(len(slots)):
        row, child = levels[-1] + (slots[i] >> 3), slots[i] & 7
        leaf = priority(errors[i], alpha) if len(errors) else 0.0
        grown += int(leaf > 0) - int(tree[row, child] > 0)
        tree[row, child] = leaf
    end = len(tree)
    for level in range(len(levels) - 1, 0, -1):
        below, above, shift = levels[level], levels[level - 1], 3 * (len(levels) - level)
        rows, end = end - below, below
        for i in range(min(rows, len(slots))):  # near the root there are fewer rows than paths
            _resum(tree, below, above, i if rows <= len(slots) else slots[i] >> shift)
    return grown


@exact_kernel
def draw(tree: np.ndarray, levels: np.ndarray, offsets: np.ndarray, slots: np.ndarray, ratios: np.ndarray) -> None:
    """Does `descend` for a batch, and sets each one's P_min / P."""
    descend(0, len(slots), tree, levels, offsets, slots)
    scale_by_least(offsets, ratios)


@inline
def descend(first: int, last: int, tree: np.ndarray, levels: np.ndarray, mass: np.ndarray, slots: np.ndarray) -> None:
    """Turns some offsets within strata, in `mass`, into slots, and leaves their priorities there."""
    stratum = _row_sum(tree, 0) / len(slots)
    for i in range(first, last):
        mass[i], slots[i] = (i + mass[i]) * stratum, 0
    for level in range(len(levels)):
        below = levels[min(level + 1, len(levels) - 1)]
        for i in range(first, last):
            row, child, passed, prefix = np.uint64(levels[level] + slots[i]), 0, 0.0, 0.0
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
    for i in range(first, last):
        mass[i] = tree[levels[-1] + (slots[i] >> 3), slots[i] & 7]
