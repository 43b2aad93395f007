"""A CUDA device that is emulated on the CPU, so that the code for a GPU can be checked and counted without one.

The data stays on the CPU, and a mark on a tensor's storage says that it is on the device. Operators pass the mark on,
and refuse what CUDA would. A graph replays the recorded operators on the same memory, with none of the Python.
Row kernels run as `threads.py` has it, and Triton's in its interpreter. It cannot show a race between streams, an
operator that CUDA lacks, a fault of NVIDIA's or Triton's compiler, or any speed.
"""

import collections
import contextlib
import functools
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fastrl.cuda import checked, driver, ptx
from tests.gpu import threads

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
_MEMORY = 16 * 10**9
_MEANS = ("backend/transfer.py", "kernels/rows.py", "cuda/launch.py")
_NOT_THE_CALLER = (str(Path(torch.__file__).parent), __file__, *map(os.path.normpath, _MEANS))
_COPIES = {aten.copy_, aten._foreach_copy_}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_NO_KERNEL = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view, aten.lift_fresh}


class MixedDevices(RuntimeError):
    """An operator got tensors from both the host and the device."""


class HiddenReadBack(RuntimeError):
    """The host waited for the device in a function that is not known to do so."""


class ForbiddenInCapture(RuntimeError):
    """CUDA would refuse to capture this, or would replay it wrongly."""


def on_device(tensor):
    return getattr(tensor.untyped_storage(), "on_device", False)


def _tensors(*nested):
    found = []
    for item in nested:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, list | tuple | dict):
            found += _tensors(*(item.values() if isinstance(item, dict) else item))
    return found


@functools.cache
def _tags(operator):
    return frozenset(operator.tags)


@functools.cache
def _is_plumbing(file):
    return any(part in file for part in _NOT_THE_CALLER)


def _calling_frame():
    """Returns the innermost frame that is neither torch's nor a mere means of transfer or of launching."""
    frame = sys._getframe()
    while _is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def _caller():
    return _calling_frame().f_code.co_qualname.partition(".<locals>")[0]


@contextlib.contextmanager
def _unwatched():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


class Gpu:
    """The state of the emulated device, and what it has been sent.

    Attributes:
        operators, read_backs: Counts by the calling function. A kernel's launch is an operator, and views and bare
            allocations are none.
        replays: How many graphs were launched. Their operators are not counted.
        may_read_back: The names of the functions that may wait for the device, or None for all.
        specializes: Whether each shape gets a program of its own, as on a card. That takes longer.
        programs, triton_calls: The row kernels and the envs that were launched, and the calls of Triton's kernels.
    """

    def __init__(self, shuffled):
        self.order, self.sync_mode = np.random.default_rng(0) if shuffled else None, 0
        self.programs, self.triton_calls = set(), []
        self.operators, self.read_backs, self.replays = collections.Counter(), collections.Counter(), 0
        self.may_read_back, self.specializes = None, False
        self.tape = None  # the operators of the graph that is being captured
        self.target = None  # whether the present call asks for its results on the device, if it says
        self.near_device = False  # whether any of the present call's arguments is there

    def clear(self):
        self.operators.clear()
        self.read_backs.clear()
        self.replays = 0

    def refuse_in_capture(self, what):
        if self.tape is not None:
            raise ForbiddenInCapture(f"{_caller()} {what} during a capture")

    def read_back(self, *_):
        self.refuse_in_capture("reads back")
        if self.may_read_back is not None and _caller() not in self.may_read_back:
            raise HiddenReadBack(_caller())
        self.read_backs[_caller()] += 1
        self.note_wait()

    def note_wait(self):
        if self.sync_mode == "warn":
            frame = _calling_frame()
            warnings.warn_explicit(
                "called a synchronizing CUDA operation", UserWarning, frame.f_code.co_filename, frame.f_lineno
            )

    def send(self, work, tensors):
        """Counts, records and runs a kernel. The tape keeps its tensors alive, as a graph's pool does."""
        if not all(map(on_device, tensors)):
            raise MixedDevices(f"{_caller()} gives a kernel a tensor from the host")
        self.operators[_caller()] += 1
        if self.tape is not None:
            self.tape.append(work)
        with _unwatched():
            work()

    def load(self, source, known=()):
        return threads.Program(ptx.specialized(source, known) if self.specializes else source)

    def launch_rows(self, program, words):
        self.programs.add(program)
        self.send(
            lambda: program.run([x.data_ptr() if isinstance(x, Tensor) else x for x in words], self.order),
            _tensors(words),
        )

    def launch_triton(self, real, name, grid, *arguments, **constants):
        self.triton_calls.append((name, [x.dtype if isinstance(x, Tensor) else x for x in arguments], constants))
        self.send(lambda: real(name, grid, *arguments, **constants), _tensors(arguments))


class _Calls(TorchFunctionMode):
    """Answers questions about a tensor's device, and turns requests for the device into a `target`."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        gpu, kwargs = self.gpu, dict(kwargs or {})
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        first_is_there = bool(args) and isinstance(args[0], Tensor) and self._is_there(args[0])
        if first_is_there and name in ("device", "is_cuda", "is_cpu"):
            return {"device": CUDA, "is_cuda": True, "is_cpu": False}[name]
        if first_is_there and name in ("numpy", "__array__", "pin_memory"):
            raise MixedDevices(f"{_caller()} calls {name} on a tensor that is on the device")
        if function.__name__ == "__get__" or name in ("_parse_to", "device"):
            return function(*args, **kwargs)
        if name == "pin_memory":
            return args[0].clone()
        if name == "tolist" and first_is_there:
            gpu.read_back()
        if name in ("to", "cpu", "cuda"):
            return self._move(args[0], *(args[1:] if name == "to" else [name]), **kwargs)

        target = None if kwargs.get("device") is None else torch.device(kwargs["device"]).type == "cuda"
        kwargs |= {"device": "cpu"} if target else {}
        near_device = any(map(self._is_there, _tensors(args, kwargs)))
        if name in ("tensor", "as_tensor", "new_tensor") and (target or (target is None and near_device)):
            with self._placing(None, near_device):
                made = function(*args, **kwargs)
            return self._move(made, "cuda")
        with self._placing(target, near_device):
            return function(*args, **kwargs)

    @staticmethod
    def _is_there(tensor):
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # as inside torch.vmap
            tensor = torch._C._functorch.get_unwrapped(tensor)
        return on_device(tensor)

    @contextlib.contextmanager
    def _placing(self, target, near_device):
        self.gpu.target, self.gpu.near_device = target, near_device
        try:
            yield
        finally:
            self.gpu.target, self.gpu.near_device = None, False

    def _move(self, tensor, *args, copy=False, **kwargs):
        args = [arg.device if isinstance(arg, Tensor) and not self._is_there(arg) else arg for arg in args]
        args = [part for arg in args for part in ((CUDA, arg.dtype) if isinstance(arg, Tensor) else [arg])]
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        there = self._is_there(tensor)
        target = there if device is None else device.type == "cuda"
        with self._placing(target, there):
            return tensor.to(dtype=dtype, copy=copy or target != there, memory_format=layout)


class _Operators(TorchDispatchMode):
    """Checks, counts and records each operator, and marks its results."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        gpu, kwargs, kind = self.gpu, kwargs or {}, operator.overloadpacket
        if operator.is_view or torch.Tag.inplace_view in _tags(operator):
            return operator(*args, **kwargs)
        inputs = _tensors(args, kwargs)
        reads_device = any(map(on_device, inputs))
        if kind in _COPIES:
            writes_device = all(map(on_device, _tensors(args[0])))
        elif gpu.target is not None:
            writes_device = gpu.target
        else:  # a tensor that torch makes for its own use is on the device of the call's arguments
            writes_device = reads_device or (gpu.near_device and not inputs)
        if reads_device or writes_device:
            self._check(operator, args, inputs, writes_device)
            gpu.operators[_caller()] += kind not in _NO_KERNEL
        elif any(tensor.dim() for tensor in inputs):
            gpu.refuse_in_capture(f"runs {operator} on the host")

        result = operator(*args, **kwargs)
        if writes_device:
            for tensor in _tensors(result):
                tensor.untyped_storage().on_device = True
            if gpu.tape is not None and kind not in _NO_KERNEL:
                gpu.tape.append(
                    functools.partial(_repeat, operator, *tree_map_only(Tensor, torch.detach, (args, kwargs, result)))
                )
        return result

    def _check(self, operator, args, inputs, writes_device):
        gpu, kind = self.gpu, operator.overloadpacket
        on_host = [tensor for tensor in inputs if not on_device(tensor)]
        if kind in _INDEXING:
            indices = _tensors(args[1])
            waits = any(index.dtype == torch.bool for index in indices)
            uploads = [tensor for tensor in on_host if any(tensor is index for index in indices) or not tensor.dim()]
        else:
            waits = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & _tags(operator))
            uploads = on_host if kind in _COPIES or kind is aten._to_copy else []
            if torch.Tag.pointwise in _tags(operator) or kind in (aten.fill_, aten.masked_fill_):  # they take numbers
                written = args[0] if operator._schema.is_mutable else None
                on_host = [tensor for tensor in on_host if tensor.dim() or tensor is written]
        if waits or (not writes_device and kind not in _NO_KERNEL):
            gpu.read_back()
        if len(on_host) > len(uploads) and writes_device:
            raise MixedDevices(f"{_caller()} gives {operator} tensors from both the host and the device")
        if uploads:
            gpu.refuse_in_capture("copies from the host")
            gpu.note_wait()
        if torch.Tag.nondeterministic_seeded in _tags(operator):
            gpu.refuse_in_capture("draws from torch's generator, which no checkpoint holds,")


def _repeat(operator, args, kwargs, result):
    for then, now in zip(_tensors(result), _tensors(operator(*args, **kwargs)), strict=True):
        if then.data_ptr() != now.data_ptr():
            then.copy_(now)


class _Graph:
    def __init__(self, gpu):
        self.gpu, self.tape, self.ahead = gpu, [], False

    @contextlib.contextmanager
    def capture(self, **_):
        self.gpu.tape = self.tape
        try:
            yield
        finally:
            self.gpu.tape, self.ahead = None, True

    @torch.no_grad()
    def replay(self):
        """Unlike CUDA's, this capture also ran the operators, which leaves the first replay nothing to do."""
        self.gpu.refuse_in_capture("launches a graph")
        self.gpu.replays += 1
        tape, self.ahead = [] if self.ahead else self.tape, False
        with _unwatched():
            for work in tape:
                work()


class _Stream:
    """Work is done as it is sent, so streams and events have nothing to wait for."""

    def __init__(self, gpu):
        self.gpu = gpu

    def wait_stream(self, other):
        pass

    def record_event(self):
        return self

    def synchronize(self):
        self.gpu.refuse_in_capture("waits for the device")


@contextlib.contextmanager
def emulated_gpu(shuffled=True):
    """Gives a `Gpu`. Inside, and on this thread, `torch.cuda` has one device with bf16."""
    gpu = Gpu(shuffled)
    stream = _Stream(gpu)
    answers = {
        "is_available": True,
        "device_count": 1,
        "get_device_name": "An emulated GPU",
        "is_bf16_supported": True,
        "mem_get_info": (_MEMORY, _MEMORY),
        "memory_reserved": 0,
        "memory_allocated": 0,
        "get_per_process_memory_fraction": 1.0,
        "set_device": None,
        "current_device": -1,  # so that nothing that is kept for it passes for a real card's
        "Stream": stream,
        "current_stream": stream,
        "stream": contextlib.nullcontext(),
        "device": contextlib.nullcontext(),
    }
    functions = {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}
    functions |= {"CUDAGraph": functools.partial(_Graph, gpu), "graph": _Graph.capture, "synchronize": gpu.read_back}
    functions["get_sync_debug_mode"] = lambda: gpu.sync_mode
    functions["set_sync_debug_mode"] = functools.partial(setattr, gpu, "sync_mode")
    with (
        mock.patch.multiple(torch.cuda, **functions),
        mock.patch.multiple(driver, load=gpu.load, launch=gpu.launch_rows),
        mock.patch.object(checked, "launch", functools.partial(gpu.launch_triton, checked.launch)),
        _Calls(gpu),
        _Operators(gpu),
    ):
        yield gpu
