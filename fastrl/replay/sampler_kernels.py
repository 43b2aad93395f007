"""Any of the three samplers as other kernels see it. The work is done by the kernels that the samplers call."""

import ctypes
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy import ndarray

from fastrl.kernels import helper
from fastrl.replay import rank_heap, sum_tree, uniform
from fastrl.replay.sampler import LARGEST, SIZE, UNSORTED, Sampler

_UNIFORM, _PROPORTIONAL, _RANK = range(3)


class SamplerArrays(NamedTuple):
    """It has one type for all kinds, so that one compiled loop serves them. Each leaves the others' arrays empty."""

    kind: int
    alpha: float
    auto_sort: bool
    counters: ndarray
    generator: tuple[int, int]  # the addresses of the random generator's function for doubles, and of its state
    position: ndarray = np.empty(0, np.int32)
    filled: ndarray = np.empty(0, np.int32)
    tree: ndarray = np.empty((0, 0))
    levels: ndarray = np.empty(0, np.int64)
    heap: ndarray = np.empty(0, np.int64)
    mass: ndarray = np.empty(0)

    @classmethod
    def of(cls, sampler: Sampler) -> "SamplerArrays":
        """The result is live, and valid for as long as the sampler is."""
        kinds = {uniform.UniformSampler: _UNIFORM, sum_tree.ProportionalSampler: _PROPORTIONAL}
        interface: Any = sampler._rng.bit_generator.ctypes
        generator = (ctypes.cast(interface.next_double, ctypes.c_void_p).value or 0, interface.state_address)
        arrays = {name: vars(sampler)[f"_{name}"] for name in cls._field_defaults if f"_{name}" in vars(sampler)}
        auto_sort = getattr(sampler, "_auto_sort", False)
        return cls(kinds.get(type(sampler), _RANK), sampler.alpha, auto_sort, sampler._counters, generator, **arrays)


@intrinsic
def _next_double(_: Any, function: Any, state: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.DoubleType(), [args[1].type])
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), [args[1]])

    return types.float64(types.intp, types.intp), generate


@helper
def draw(sampler: SamplerArrays, beta: float, offsets: ndarray, slots: ndarray, weights: ndarray) -> None:
    """The kernel of `Sampler.sample`. `offsets` is scratch. Sorting is left to the caller."""
    size = int(sampler.counters[SIZE])
    for i in range(len(slots)):
        offsets[i] = _next_double(sampler.generator[0], sampler.generator[1])
    if sampler.kind == _UNIFORM:
        uniform.pick(sampler.filled, size, offsets, slots, weights)
        return
    if sampler.kind == _PROPORTIONAL:
        sum_tree.descend(sampler.tree, sampler.levels, offsets, slots, weights)
    else:
        rank_heap.pick(sampler.heap, sampler.mass[:size], offsets, slots, weights)
    exponent = np.float32(beta if sampler.kind == _PROPORTIONAL else sampler.alpha * beta)
    for i in range(len(weights)):
        weights[i] **= exponent


@helper
def update(sampler: SamplerArrays, slots: ndarray, errors: ndarray, at_largest: int) -> None:
    """The kernel of `Sampler.update`, for errors that are finite and not negative. With `at_largest`, of `insert`."""
    counters, size = sampler.counters, int(sampler.counters[SIZE])
    for i in range(len(errors)):
        if at_largest:
            errors[i] = counters[LARGEST] or 1.0
        else:
            counters[LARGEST] = max(counters[LARGEST], errors[i])
    if sampler.kind == _UNIFORM:
        counters[SIZE] = uniform.append(sampler.filled, sampler.position, size, slots)
    elif sampler.kind == _PROPORTIONAL:
        counters[SIZE] += sum_tree.write(sampler.tree, sampler.levels, slots, errors, sampler.alpha)
    else:
        counters[SIZE] = rank_heap.put(sampler.heap, sampler.position, size, slots, errors)
        counters[UNSORTED] += len(slots)


@helper
def remove(sampler: SamplerArrays, slots: ndarray) -> None:
    """The kernel of `Sampler.remove`."""
    counters, size = sampler.counters, int(sampler.counters[SIZE])
    if sampler.kind == _UNIFORM:
        counters[SIZE] = uniform.delete(sampler.filled, sampler.position, size, slots)
    elif sampler.kind == _PROPORTIONAL:
        counters[SIZE] += sum_tree.write(sampler.tree, sampler.levels, slots, sampler.mass[:0], sampler.alpha)
    else:
        counters[SIZE] = rank_heap.delete(sampler.heap, sampler.position, size, slots)
