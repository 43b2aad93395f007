"""Adam and RMSprop over one flat vector, with gradient clipping in the same pass."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import float32 as f32
from torch import Tensor

from fastrl.kernels import inline, lean_kernel
from fastrl.kernels.rows import as_arrays, fast_row_kernel
from fastrl.kernels.team import Task, Team, shared

_DECAYS = {"adam": (0.9, 0.999), "rmsprop": (0.0, 0.95)}
LR, STEPS, SKIPPED = range(3)
_SLICE = 4096  # parameters that one task moves
_WORK = 30  # multiply-adds that take as long as moving one


class Rule(NamedTuple):
    decay: float  # of the gradient's running mean
    square_decay: float
    debias: float  # 1 to correct the running means for starting at zero, else 0
    eps: float
    clip_norm: float
    clip_value: float


class OptimizerArrays(NamedTuple):
    """An optimizer as kernels take it."""

    params: Any
    grad: Any
    mean: Any
    square: Any
    scalars: Any  # the learning rate, the steps taken and the steps skipped
    rule: Rule


class Optimizer:
    """A gradient that is not finite is counted in `skipped` and leaves everything else as it was.

    The rate and the counters are tensors, so they stay live in a captured graph. A clip of 0 is off.
    """

    order: Tensor | slice = slice(None)  # in which the moments are saved; see `Model.saved_order`

    def __init__(
        self,
        kind: str,
        params: Tensor,
        grad: Tensor,
        lr: float,
        eps: float = 1e-8,
        clip_norm: float = 0.0,
        clip_value: float = 0.0,
        team: Team | None = None,
    ) -> None:
        self.params, self.grad, self.team = params, grad, team or Team(1)
        self.mean, self.square = torch.zeros_like(params), torch.zeros_like(params)
        self._scalars = torch.tensor([lr, 0, 0], dtype=torch.float64, device=params.device)
        self.lr, self.steps, self.skipped = self._scalars
        rule = Rule._make(
            map(float, (*_DECAYS[kind], kind == "adam", eps, clip_norm or math.inf, clip_value or math.inf))
        )
        self.arrays = OptimizerArrays(params, grad, self.mean, self.square, self._scalars, rule)
        if not params.is_cuda:
            self.arrays = as_arrays(self.arrays)
        # On a GPU each parameter counts the steps for itself, as no thread may read what another writes.
        self.taken = params.new_zeros(len(params) * params.is_cuda, dtype=torch.int32)

    def step(self) -> None:
        step_together([self])

    def state_dict(self) -> dict[str, Any]:
        return {"mean": self.mean[self.order], "square": self.square[self.order], "scalars": self._scalars}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, tensor in (("mean", self.mean), ("square", self.square)):
            tensor[self.order] = state[name].to(tensor)
        self._scalars.copy_(state["scalars"])
        self.taken.copy_(self.steps)


def step_together(optimizers: Sequence[Optimizer], norms: Sequence[Tensor] = (), lr: Tensor | None = None) -> None:
    """Steps one or two optimizers, on a GPU in one launch.

    Args:
        norms: If they are known, each gradient's norm, or the norms of its parts.
        lr: [1] float64, in place of their own rates.
    """
    if not optimizers[0].params.is_cuda:
        for optimizer in optimizers:
            if lr is not None:
                optimizer.lr.copy_(lr[0])
            size = len(optimizer.params)
            step(optimizer.team.muster(size // _SLICE, _WORK * size), optimizer.arrays)
        return
    norms = norms or [torch.linalg.vector_norm(optimizer.grad)[None] for optimizer in optimizers]
    rates = [optimizer.lr[None] if lr is None else lr for optimizer in optimizers]
    jobs = [(x.arrays, x.taken, *more) for x, *more in zip(optimizers, norms, rates, strict=True)]
    _step_rows.over(sum(len(optimizer.params) for optimizer in optimizers), tuple(jobs))


@inline
def _move(first: int, last: int, optimizer: OptimizerArrays, squared_norm: f32, steps: f32, lr: f32) -> None:
    """Takes the step number `steps` in a range of the parameters."""
    params, grad, mean, square, _, rule = optimizer
    scale, limit = min(f32(1), f32(rule.clip_norm) / (np.sqrt(squared_norm) + f32(1e-6))), f32(rule.clip_value)
    pull, square_pull, tiny = f32(1 - rule.decay), f32(1 - rule.square_decay), f32(1e-30)
    correction = np.sqrt(-math.expm1(steps * math.log1p(-square_pull))) if rule.debias else f32(1)
    rate = lr * correction / (-math.expm1(steps * math.log1p(-pull)) if rule.debias else f32(1))
    floor = f32(rule.eps) * correction
    for i in range(np.uint64(first), np.uint64(last)):
        g = min(max(grad[i] * scale, -limit), limit)
        m, v = mean[i] + pull * (g - mean[i]), square[i] + square_pull * (g * g - square[i])
        # The moments of a dead unit decay into denormals, which are many times slower.
        mean[i], square[i] = m if abs(m) > tiny else f32(0), v if v > tiny else f32(0)
        params[i] -= rate * m / (np.sqrt(v) + floor)


@inline
def _squared_norm(vector: np.ndarray) -> f32:
    total = f32(0)
    for i in range(len(vector)):
        total += vector[i] * vector[i]
    return total


@lean_kernel
def step(board: np.ndarray, optimizer: OptimizerArrays) -> None:
    """Takes a step on the CPU, with the team of this board."""
    total, scalars = _squared_norm(optimizer.grad), optimizer.scalars
    scalars[STEPS if np.isfinite(total) else SKIPPED] += 1
    if np.isfinite(total):
        size = len(optimizer.params)
        _move_slices(board, size, np.int64(_SLICE) if size >= 4 * _SLICE else size, optimizer, total)


@shared
def _move_slices(task: Task, optimizer: OptimizerArrays, squared_norm: f32) -> None:
    _move(task.first, task.last, optimizer, squared_norm, f32(optimizer.scalars[STEPS]), f32(optimizer.scalars[LR]))


@fast_row_kernel
def _step_rows(first: int, last: int, jobs: tuple) -> None:
    """A row is a parameter, of each optimizer in turn."""
    for i in range(first, last):
        for optimizer, taken, norms, lr in jobs:
            if 0 <= i < len(taken):
                total, steps, rate = _squared_norm(norms), taken[i] + 1, f32(lr[0])
                if np.isfinite(total):
                    taken[i] = steps
                    _move(i, i + 1, optimizer, total, f32(steps), rate)
                if not i:
                    optimizer.scalars[STEPS if np.isfinite(total) else SKIPPED] += 1
            i -= len(taken)
