"""CUDA graphs and torch.compile for the functions that run again and again on a GPU.

Such a function takes tensors or None, and has static shapes and no read-back. Everything else that it reads must be a
tensor that is only ever changed in place: a replay repeats the kernels, not the Python. What it returns is valid until
its next call.
"""

import functools
import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]

_WARM_UP_CALLS = 3  # real work, during which the libraries choose their kernels and allocate their workspaces


class Graphs:
    """Wraps functions. With both options off, as on the CPU, it hands them back as they are."""

    def __init__(self, capture: bool = False, compile: bool = False) -> None:
        self.capture, self.compile = capture, compile

    def __call__(self, function: Function, trains: bool = False) -> Function:
        """One that `trains` is never compiled: torch.compile loses writes through the views of a flat gradient."""
        function = torch.compile(function, dynamic=False) if self.compile and not trains else function
        return _Captured(function, self) if self.capture else function

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        """One for warm-up and capture alike, because autograd remembers where each of its nodes first ran."""
        return torch.cuda.Stream()

    def run(self, call: Callable[[], Any]) -> Any:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            outputs = call()
        torch.cuda.current_stream().wait_stream(self._stream)
        return outputs

    def record(self, call: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        """Captures a call and runs it once. Returns its outputs, and a function that runs it again."""
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # collecting an earlier run's graph would break this capture
        try:
            with torch.cuda.graph(graph, stream=self._stream):
                outputs = call()
        finally:
            if collecting:
                gc.enable()
        graph.replay()
        return outputs, graph.replay


class _Captured:
    """Captures at the shapes that it has seen several times running. Calls with any other shapes run eagerly.

    The warm-up runs on the graph's own inputs. On others, such as one tensor that is passed twice, torch.compile would
    build other code than the capture needs, and CUDA forbids compiling during a capture.
    """

    def __init__(self, function: Function, graphs: Graphs) -> None:
        self._function, self._graphs = function, graphs
        self._shapes: list[torch.Size | None] = []
        self._calls = 0
        self._replay: Callable[[], None] | None = None

    def __call__(self, *args: Tensor | None) -> Any:
        shapes = [None if arg is None else arg.shape for arg in args]
        if self._replay is None:
            self._shapes, self._calls = shapes, self._calls + 1 if shapes == self._shapes else 1
        if shapes != self._shapes:
            return self._graphs.run(lambda: self._function(*args))
        if self._calls == 1:
            self._inputs = [None if arg is None else torch.empty_like(arg) for arg in args]
        for static, arg in zip(self._inputs, args, strict=True):
            if static is not None and arg is not None:
                static.copy_(arg)
        if self._calls <= _WARM_UP_CALLS:
            return self._graphs.run(lambda: self._function(*self._inputs))
        if self._replay is None:
            self._outputs, self._replay = self._graphs.record(lambda: self._function(*self._inputs))
        else:
            self._replay()
        return self._outputs
