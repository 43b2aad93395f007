"""The three calls to NVIDIA's driver that load and launch a program, in torch's context and on torch's stream."""

import ctypes
import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl.cuda import ptx


class DriverError(RuntimeError):
    """The driver refused a call. An earlier kernel's crash shows in this way too."""


@functools.cache
def _library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, ctypes.byref(text))
        raise DriverError(f"{name} failed with CUDA error {status}: {(text.value or b'unknown').decode()}")


def load(source: str, known: tuple[int | str | None, ...] = ()) -> Any:
    """Returns the kernel of a `ptx.source` on the current device, `ptx.specialized` for what is `known`."""
    major, minor = torch.cuda.get_device_capability()
    text = ptx.kept(lambda: ptx.emit(ptx.specialized(source, known), 10 * major + minor), source, known, major, minor)
    torch.cuda.synchronize()  # which makes torch's context the current one on this thread
    module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuModuleLoadData", ctypes.byref(module), text.encode())
    _call("cuModuleGetFunction", ctypes.byref(kernel), module, b"rows")
    return kernel


def launch(kernel: Any, words: Sequence[int | Tensor]) -> None:
    """Starts a kernel. Each parameter is 64 bits, or a tensor for its address. The first counts the rows."""
    values = np.array([x.data_ptr() if isinstance(x, Tensor) else x for x in words], np.int64)
    addresses = values.ctypes.data + values.itemsize * np.arange(len(values), dtype=np.int64)
    grid, block = (-(-int(values[0]) // ptx.THREADS), 1, 1), (ptx.THREADS, 1, 1)
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    _call("cuLaunchKernel", kernel, *grid, *block, 0, stream, ctypes.c_void_p(addresses.ctypes.data), None)
