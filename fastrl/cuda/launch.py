"""Launches row kernels on a GPU, and keeps the flags with which a fault stops them all."""

import functools
import itertools
import math
import threading
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from fastrl.cuda import driver, ptx
from fastrl.kernels.cache import describe_types
from fastrl.kernels.compiling import Kernel

_SMALL = 256


class Faults(threading.local):
    """Two flags on the card, for the run of each thread. After a fault, every row kernel does nothing.

    An env that fails sets the first flag. The agents' kernels stop at that one and set the second, at which envs stop.
    So no launch reads a flag that it writes, and every row finishes the step in which the first one failed.
    """

    def __init__(self) -> None:
        self._by_device: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def flags(self) -> tuple[Tensor, Tensor]:
        """The two flags on the current device, each [1]."""
        if (device := torch.cuda.current_device()) not in self._by_device:
            with torch.inference_mode(False):
                first, second = torch.zeros(2, 1, dtype=torch.int64, device="cuda")
            self._by_device[device] = first, second
        return self._by_device[device]

    def clear(self) -> None:
        for flag in self.flags:
            flag.zero_()


FAULTS = Faults()


def rows(kernel: Kernel, count: int, arguments: tuple) -> None:
    """Launches a row kernel with a thread for each of `count` rows, on the card that holds its tensors."""
    call = _Call(count)
    kinds = call.add(arguments)
    with torch.cuda.device(next((word.device for word in call.words if isinstance(word, Tensor)), None)):
        program = _program(kernel, kinds, call.known(), torch.cuda.current_device())
        if count:
            driver.launch(program, [count, *FAULTS.flags, 0, 0, *call.words])


class _Call:
    """The words in which numba passes some arguments, and what a program for them may take as known.

    That is the small sizes, and the small whole numbers in named tuples, which hold settings. A length that could
    follow the count of rows is left open, so that a batch that shrinks needs no further programs.
    """

    def __init__(self, count: int) -> None:
        self.words: list[Any] = []
        self._count, self._fixed = count, list[bool]()

    def add(self, value: Any, is_setting: bool = False) -> Any:
        """Appends a value. Returns all that its numba type depends on."""
        if isinstance(value, Tensor):
            return self._add_tensor(value)
        if isinstance(value, tuple):
            return type(value), *(self.add(item, hasattr(value, "_fields")) for item in value)
        self.words.append(int(np.float64(value).view(np.int64) if isinstance(value, float) else value))
        self._fixed.append(is_setting and type(value) is int and abs(value) <= _SMALL)
        return (type(value),)

    def _add_tensor(self, tensor: Tensor) -> Any:
        shape, size, items = tensor.shape, tensor.element_size(), tensor.numel()
        if items and not (tensor.is_cuda and tensor.is_contiguous()):
            raise ValueError("a row kernel on a GPU takes contiguous tensors that are on it")
        small = [side <= (_SMALL if axis else min(_SMALL, self._count - 1)) for axis, side in enumerate(shape)]
        later = [slice(axis + 1, None) for axis in range(len(shape))]
        strides = [size * math.prod(shape[axes]) for axes in later]
        self.words += [0, 0, items, size, tensor if items else 0, *shape, *strides]
        self._fixed += [False, False, all(small) or not items, True, False, *small, *(all(small[x]) for x in later)]
        return Tensor, tensor.dtype, len(shape)

    def known(self) -> tuple[int | str | None, ...]:
        """Returns a fact for each word, as `ptx.specialized` takes them."""
        facts: list[Any] = [word if fixed else None for word, fixed in zip(self.words, self._fixed, strict=True)]
        spans = sorted((x.data_ptr(), x.nbytes, i) for i, x in enumerate(self.words) if isinstance(x, Tensor))
        reached = 0
        for (start, size, index), (following, *_) in itertools.pairwise([*spans, (2**64, 0, 0)]):
            facts[index] = ptx.ALONE if reached <= start and start + size <= following else None
            reached = max(reached, start + size)
        return tuple(facts)


def _example(kind: type, *parts: Any) -> Any:
    """Returns a value on the host of the kind that `_Call.add` described."""
    if kind is Tensor:
        return np.empty((0,) * parts[1], str(parts[0]).removeprefix("torch."))
    return getattr(kind, "_make", tuple)(_example(*part) for part in parts) if issubclass(kind, tuple) else kind()


@functools.cache
def _program(kernel: Kernel, kinds: tuple, known: tuple, device: int) -> Any:
    signature = numba.int64, numba.int64, *map(numba.typeof, _example(*kinds))
    key = kernel.identify(), describe_types(signature)
    source = ptx.kept(lambda: ptx.source(*kernel.llvm(*signature), exact=False), key)
    return driver.load(source, known)
