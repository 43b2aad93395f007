"""Adam and RMSprop over one flat vector, with gradient clipping in the same pass."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import float32 as f32
from torch import Tensor

from fastrl.backend import Backend
from fastrl.kernels import lean_kernel

_DECAYS = {"adam": (0.9, 0.999), "rmsprop": (0.0, 0.95)}
LR, STEPS, SKIPPED = range(3)


class Rule(NamedTuple):
    decay: float  # of the gradient's running mean
    square_decay: float
    debias: float  # 1 to correct the running means for starting at zero, else 0
    eps: float
    clip_norm: float
    clip_value: float


class OptimizerArrays(NamedTuple):
    """An optimizer as kernels take it."""

    params: np.ndarray
    grad: np.ndarray
    mean: np.ndarray
    square: np.ndarray
    scalars: np.ndarray  # the learning rate, the steps taken and the steps skipped
    rule: Rule


class Optimizer:
    """A gradient that is not finite is counted in `skipped` and leaves everything else as it was.

    The rate and the counters are tensors, so they stay live in a captured graph. A clip of 0 is off.
    """

    def __init__(
        self,
        kind: str,
        params: Tensor,
        grad: Tensor,
        backend: Backend,
        lr: float,
        eps: float = 1e-8,
        clip_norm: float = 0.0,
        clip_value: float = 0.0,
    ) -> None:
        self.params, self.grad = params, grad
        self.mean, self.square = torch.zeros_like(params), torch.zeros_like(params)
        counting = torch.float64 if backend.kernels else torch.float32  # torch's fused step takes no other
        self._scalars = torch.tensor([lr, 0, 0], dtype=counting, device=params.device)
        self.lr, self.steps, self.skipped = self._scalars
        rule = (*_DECAYS[kind], kind == "adam", eps, clip_norm or math.inf, clip_value or math.inf)
        self._rule, self._kernels = Rule(*map(float, rule)), backend.kernels
        if backend.kernels:
            tensors = (params, grad, self.mean, self.square, self._scalars)
            self.arrays = OptimizerArrays._make([*(tensor.numpy() for tensor in tensors), self._rule])
        else:
            self._verdict = torch.zeros_like(self._scalars)  # what the latest step adds to the scalars
            self._endless = torch.full_like(self.steps, 1e9)  # after so many steps Adam's corrections are 1

    def step(self) -> None:
        if self._kernels:
            step(self.arrays)
            return
        rule, grad, norm = self._rule, self.grad, torch.linalg.vector_norm(self.grad)
        _, taken, refused = self._verdict.unbind()
        torch.logical_not(torch.lt(norm, math.inf, out=taken), out=refused)
        self._scalars.add_(self._verdict)
        if rule.clip_norm < math.inf:
            grad = grad / (norm / rule.clip_norm).clamp_(min=1)
        if rule.clip_value < math.inf:
            grad = grad.clamp(-rule.clip_value, rule.clip_value)
        torch._fused_adam_(  # the one operator behind torch.optim.Adam(fused=True)
            [self.params],
            [grad],
            [self.mean],
            [self.square],
            [],
            [self.steps if rule.debias else self._endless],
            lr=self.lr,
            beta1=rule.decay,
            beta2=rule.square_decay,
            weight_decay=0.0,
            eps=rule.eps,
            amsgrad=False,
            maximize=False,
            found_inf=refused,
        )

    def state_dict(self) -> dict[str, Any]:
        return {"mean": self.mean, "square": self.square, "scalars": self._scalars.double()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, tensor in (("mean", self.mean), ("square", self.square), ("scalars", self._scalars)):
            tensor.copy_(state[name])


@lean_kernel
def step(optimizer: OptimizerArrays) -> None:
    """The kernel of `Optimizer.step`."""
    params, grad, mean, square, scalars, rule = optimizer
    decay, square_decay, debias, eps, clip_norm, clip_value = rule
    total = f32(0)
    for i in range(len(grad)):
        total += grad[i] * grad[i]
    if not np.isfinite(total):
        scalars[SKIPPED] += 1
        return
    scalars[STEPS] += 1
    scale, limit = f32(min(1.0, clip_norm / (math.sqrt(total) + 1e-6))), f32(clip_value)
    correction = math.sqrt(1 - debias * square_decay ** scalars[STEPS])
    rate, floor = f32(scalars[LR] * correction / (1 - debias * decay ** scalars[STEPS])), f32(eps * correction)
    pull, square_pull, tiny = f32(1 - decay), f32(1 - square_decay), f32(1e-30)
    for i in range(len(params)):
        g = min(max(grad[i] * scale, -limit), limit)
        m, v = mean[i] + pull * (g - mean[i]), square[i] + square_pull * (g * g - square[i])
        # The moments of a dead unit decay into denormals, which are many times slower.
        mean[i], square[i] = m if abs(m) > tiny else f32(0), v if v > tiny else f32(0)
        params[i] -= rate * m / (np.sqrt(v) + floor)
