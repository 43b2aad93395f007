"""The maths of TRPO as pure functions."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fastrl import kernels
from fastrl.backend import Backend
from fastrl.backend.distributed import Average, local_mean


def advantages(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    done: Tensor,
    gamma: float,
    lam: float,
    backend: Backend,
) -> Tensor:
    """GAE over time-major [T, N] inputs. With zero values and lambda 1, the discounted returns.

    Only a termination drops `next_value`. A timeout and the batch's edge keep it, and end the sum.
    """
    errors = reward + gamma * torch.where(terminated, 0, next_value) - value
    return discounted_sums(errors, ~(terminated | done) * (gamma * lam), backend)


def discounted_sums(terms: Tensor, carry: Tensor, backend: Backend) -> Tensor:
    """In place: terms[t] += carry[t] * terms[t + 1], from the last step back."""
    if backend.kernels:
        _discounted_sums(terms.numpy(), carry.numpy())
    else:
        for t in reversed(range(len(terms) - 1)):
            terms[t].addcmul_(carry[t], terms[t + 1])
    return terms


@kernels.kernel
def _discounted_sums(terms: np.ndarray, carry: np.ndarray) -> None:
    for t in range(len(terms) - 2, -1, -1):
        for env in range(terms.shape[1]):
            terms[t, env] += carry[t, env] * terms[t + 1, env]


def in_finished_episode(done: Tensor) -> Tensor:
    """[T, N]: whether a step's episode ends inside the batch."""
    return done.flip(0).cumsum(0).flip(0) > 0


def var_mean(x: Tensor, average: Average = local_mean) -> tuple[Tensor, Tensor]:
    """Over the samples of all ranks."""
    variance, own_mean = torch.var_mean(x, correction=0)
    mean = average(own_mean)
    return average(variance + (own_mean - mean).square()), mean


def standardize(x: Tensor, average: Average = local_mean) -> Tensor:
    """Mean 0 and deviation 1. Values that differ only by rounding become exact zeros."""
    variance, mean = var_mean(x.double(), average)
    deviation = variance.sqrt()
    return torch.where(deviation > 1e-7 * mean.abs(), (x - mean) / deviation, 0).float()


def explained_variance(prediction: Tensor, target: Tensor, average: Average = local_mean) -> Tensor:
    return 1 - var_mean(target - prediction, average)[0] / var_mean(target, average)[0]


def conjugate_gradient(
    product: Callable[[Tensor], Tensor], b: Tensor, iterations: int, tolerance: float, backend: Backend
) -> Tensor:
    """Solves product(x) = b. Once the squared residual is within `tolerance` x stops moving; a GPU never reads back."""
    x, residual, direction = torch.zeros_like(b), b.clone(), b.clone()
    size = residual @ residual
    for _ in range(iterations):
        if not backend.static_shapes and size <= tolerance:
            break
        image = product(direction)
        curvature = direction @ image
        going = (size > tolerance) & (curvature > 0)
        step = torch.where(going, size / curvature, 0)
        x.addcmul_(direction, step)
        residual.addcmul_(image, step, value=-1)
        size, before = residual @ residual, size
        direction = torch.addcmul(residual, direction, torch.where(going, size / before, 0))
    return x
