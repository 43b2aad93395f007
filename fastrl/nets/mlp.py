"""Dense layers for one network or several side by side, and the fast path that every small MLP shares."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastrl import kernels
from fastrl.backend import Backend
from fastrl.backend.machine import CPU, require_memory
from fastrl.kernels.dense import ACTIVATIONS
from fastrl.nets import mlp_passes
from fastrl.nets.model import Model
from fastrl.nets.optim import Optimizer

_WORK_PER_THREAD = 8_000_000  # multiply-adds; fewer do not repay waking a thread


class Dense(nn.Module):
    """`groups` linear layers in one product, [B, inputs] to [B, groups * outputs].

    With `split`, the input is [B, groups * inputs] and each group reads its own part.
    """

    def __init__(self, inputs: int, outputs: int, groups: int = 1, split: bool = False, gain: float = 1.0) -> None:
        super().__init__()
        if (size := inputs * groups * outputs) > 10**7:  # training holds about eight float32 copies
            require_memory(32 * size, CPU, f"A layer of {size:,} weights", "Use a smaller network.")
        self.splits = groups if split else 1
        bound = gain * math.sqrt(3 / inputs)
        self.weight = nn.Parameter(torch.empty(inputs, groups * outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(groups * outputs))

    def forward(self, x: Tensor) -> Tensor:
        if self.splits == 1:
            return torch.addmm(self.bias, x, self.weight)
        x, weight = (t.unflatten(1, (self.splits, -1)).transpose(0, 1) for t in (x, self.weight))
        return torch.baddbmm(self.bias.view(self.splits, 1, -1), x, weight).transpose(0, 1).flatten(1)


Apply = Callable[[Any, Tensor], Tensor]  # how a network runs one of its Dense layers


class Mlp(nn.Module):
    """[B, ...] to [B, heads * sizes[-1]]. The heads share the hidden layers unless they are `separate`."""

    def __init__(
        self, sizes: Sequence[int], activation: str, heads: int = 1, separate: bool = False, last_gain: float = 1.0
    ) -> None:
        super().__init__()
        self.activation, self.layers = activation, nn.ModuleList()
        for index, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
            last = index == len(sizes) - 2
            groups = heads if separate or last else 1
            self.layers.append(Dense(inputs, outputs, groups, separate and index > 0, last_gain if last else 1.0))

    def forward(self, x: Tensor, apply: Apply = Dense.forward) -> Tensor:
        x = x.flatten(1)
        for index, layer in enumerate(self.layers):
            x = apply(layer, getattr(torch, self.activation)(x) if index else x)
        return x

    def table(self) -> np.ndarray:
        """The layers as kernels take them: [L, 4] of parameter offset, inputs per split, splits and width."""
        rows, offset = [], 0
        for layer in self.layers:
            assert isinstance(layer, Dense)
            inputs, width = layer.weight.shape
            rows.append((offset, inputs, layer.splits, width))
            offset += (inputs + 1) * width
        return np.array(rows)


class MlpModel(Model):
    """Explicit derivatives from cached activations, each pass in one kernel. A large batch is spread over threads."""

    def __init__(self, module: Mlp, backend: Backend, extra: int = 0) -> None:
        super().__init__(module, backend, extra=extra)
        table = module.table()
        self.net = (self.params.numpy(), table, ACTIVATIONS.index(module.activation))
        self._hidden, self._outputs = int(table[:-1, 3].sum()), int(table[-1, 3])
        self._no_tape = self._tape = np.empty((0, self._hidden), np.float32)
        self._grad = self.grad.numpy()[: self.size]

    def _parts(self, rows: int) -> int:
        return 1 if rows * self.size < 2 * _WORK_PER_THREAD else self.backend.threads

    def _over_rows(self, pass_: Callable[..., None], shared: Sequence[np.ndarray], *by_row: np.ndarray) -> None:
        """Runs a pass with the rows cut into one range for each entry of `shared`."""
        if len(shared) == 1:
            return pass_(*self.net, shared[0], *by_row)
        size = -(-len(by_row[0]) // (len(shared) * mlp_passes.BLOCK)) * mlp_passes.BLOCK
        cuts = [[array[part * size : (part + 1) * size] for array in by_row] for part in range(len(shared))]
        kernels.parallel(lambda part: pass_(*self.net, shared[part], *cuts[part]), len(shared))

    def _run(self, x: np.ndarray, tape: np.ndarray) -> Tensor:
        out = np.empty((len(x), self._outputs), np.float32)
        self._over_rows(mlp_passes.forward, [self._no_tape] * self._parts(len(x)), x, tape, out)
        return torch.from_numpy(out)

    def __call__(self, x: Tensor) -> Tensor:
        return self._run(_rows(x), self._no_tape)

    def forward(self, x: Tensor) -> Tensor:
        self._x = _rows(x)
        if len(self._tape) != len(self._x):
            self._tape = np.empty((len(self._x), self._hidden), np.float32)
        return self._run(self._x, self._tape)

    def backward(self, grad_out: Tensor) -> None:
        others = [np.empty_like(self._grad) for _ in range(1, self._parts(len(self._x)))]
        self._over_rows(mlp_passes.backward, [self._grad, *others], self._x, self._tape, _rows(grad_out))
        for other in others:
            self._grad += other

    def jvp(self, direction: Tensor) -> Tensor:
        out = np.empty((len(self._x), self._outputs), np.float32)
        self._over_rows(mlp_passes.jvp, [direction.numpy()] * self._parts(len(out)), self._x, self._tape, out)
        return torch.from_numpy(out)

    def forget(self) -> None:
        """The tape is a buffer that the next `forward` reuses."""

    def regress(self, x: Tensor, targets: Tensor, batch: int, optimizer: Optimizer) -> None:
        """Stays in numpy between kernels, which keeps the GIL free for another thread."""
        inputs, wanted = _rows(x), _rows(targets)
        tape, out = (np.empty((min(batch, len(inputs)), n), np.float32) for n in (self._hidden, self._outputs))
        for first in range(0, len(inputs), batch):
            rows = inputs[first : first + batch]
            error = out[: len(rows)]
            mlp_passes.forward(*self.net, self._no_tape, rows, tape, error)
            error -= wanted[first : first + batch]
            error /= len(rows)
            mlp_passes.backward(*self.net, self._grad, rows, tape, error)
            optimizer.step()


def _rows(x: Tensor) -> np.ndarray:
    array = np.ascontiguousarray(x.numpy())
    return array if array.ndim == 2 else array.reshape(len(array), -1)


def make_model(module: nn.Module, backend: Backend, half: nn.Module | None = None, extra: int = 0) -> Model:
    """The fastest model there is for this module on this backend."""
    if isinstance(module, Mlp) and backend.kernels:
        return MlpModel(module, backend, extra)
    return Model(module, backend, half, extra)
