"""How numba kernels are compiled, cached and spread over threads.

A kernel replaces one step of an algorithm on the CPU. The same step written in torch serves every other device, and
is the twin that the kernel is tested against.
"""

import contextlib
import functools
import gc
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numba
from numba.core import event
from numba.core.caching import FunctionCache

from fastrl.kernels.fingerprint import fingerprint

Function = Callable[..., Any]

_FAST_MATH = {"reassoc", "contract", "nsz", "arcp"}


class _Cache(FunctionCache):
    def _index_key(self, sig: Any, codegen: Any) -> tuple:
        return sig, codegen.magic_tuple(), fingerprint(self._py_func)


class _PauseCollector(event.Listener):
    """Compiling makes millions of objects, and collecting among those and torch's would add a tenth to its time."""

    def __init__(self) -> None:
        self._was_enabled: list[bool] = []

    def on_start(self, _: Any) -> None:
        self._was_enabled.append(gc.isenabled())
        gc.disable()

    def on_end(self, _: Any) -> None:
        if self._was_enabled.pop():
            gc.enable()


event.register("numba:compile", _PauseCollector())


def _compile(function: Function, **options: Any) -> Function:
    compiled = numba.njit(function, nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)
    with contextlib.suppress(RuntimeError):  # no folder is writable, so every process compiles afresh
        compiled._cache = _Cache(function)
    return compiled


def kernel(function: Function) -> Function:
    """Compiles a function on first use, with IEEE arithmetic, free of the GIL and cached on disk."""
    return _compile(function, fastmath=False)


def fast_kernel(function: Function) -> Function:
    """Compiles a kernel whose sums may be reordered and fused, so that reductions vectorize. NaN still propagates."""
    return _compile(function, fastmath=_FAST_MATH)


def lean_kernel(function: Function) -> Function:
    """Compiles a fast kernel that allocates nothing, which spares it reference counts on the arrays it passes on."""
    return _compile(function, fastmath=_FAST_MATH, _nrt=False)


def exact_kernel(function: Function) -> Function:
    """Compiles a kernel that allocates nothing and keeps IEEE arithmetic."""
    return _compile(function, fastmath=False, _nrt=False)


def helper(function: Function) -> Function:
    """Compiles a lean kernel that only other kernels call. Having no Python entry point, it compiles sooner."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(function, error_model="numpy", fastmath=_FAST_MATH, **options)


def inline(function: Function) -> Function:
    """Marks a small helper that is copied into its callers, and so takes on their arithmetic."""
    return numba.njit(function, inline="always", error_model="numpy")


@functools.cache
def _workers(pid: int) -> ThreadPoolExecutor:
    """Threads do not survive a fork, so each process has its own pool. It starts them on demand, so calls may nest."""
    return ThreadPoolExecutor(4096, thread_name_prefix="fastrl")


def parallel(work: Callable[[int], Any], parts: int) -> None:
    """Runs `work(0)` to `work(parts - 1)` at once, the first on this thread.

    numba's own `parallel=True` is avoided: it loads a second OpenMP, resets torch's thread count and breaks forks.
    """
    others = [_workers(os.getpid()).submit(work, part) for part in range(1, parts)]
    try:
        work(0)
    finally:
        wait(others)
    for other in others:
        other.result()
