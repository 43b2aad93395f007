"""How numba kernels are compiled and spread over threads.

A kernel replaces one step of an algorithm on the CPU. The same step written in torch serves every other device, and
is the twin that the kernel is tested against.
"""

import contextlib
import functools
import os
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache

Function = Callable[..., Any]

# numba checks cached code against the kernel's own file alone. These files hold helpers that others compile in.
_PACKAGE = Path(__file__).parent.parent
_HELPERS = [*sorted(_PACKAGE.glob("kernels/*.py")), _PACKAGE / "envs/tasks.py", _PACKAGE / "envs/native.py"]
_HELPERS_DIGEST = zlib.crc32(b"".join(path.read_bytes() for path in _HELPERS))

_FAST_MATH = {"reassoc", "contract", "nsz", "arcp"}


class _Cache(FunctionCache):
    def _index_key(self, sig: Any, codegen: Any) -> tuple:
        return (*super()._index_key(sig, codegen), _HELPERS_DIGEST)


def _compile(function: Function, **options: Any) -> Function:
    compiled = numba.njit(function, nogil=True, error_model="numpy", **options)
    with contextlib.suppress(RuntimeError):  # no folder is writable, so every process compiles afresh
        compiled._cache = _Cache(function)
    return compiled


def kernel(function: Function) -> Function:
    """Compiles a function on first use, with IEEE arithmetic, free of the GIL and cached on disk."""
    return _compile(function, fastmath=False)


def fast_kernel(function: Function) -> Function:
    """A kernel whose sums may be reordered and fused, so that reductions vectorize. NaN still propagates."""
    return _compile(function, fastmath=_FAST_MATH)


def lean_kernel(function: Function) -> Function:
    """A fast kernel that allocates nothing, and so is spared atomic reference counts on the arrays it passes on."""
    return _compile(function, fastmath=_FAST_MATH, _nrt=False)


def inline(function: Function) -> Function:
    """A helper that is compiled into its callers."""
    return numba.njit(function, inline="always", error_model="numpy")


@functools.cache
def _workers(pid: int) -> ThreadPoolExecutor:
    """One pool for each process: threads do not survive a fork. It starts them on demand, so calls may nest."""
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
