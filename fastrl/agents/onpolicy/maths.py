"""Advantages and their statistics, as pure functions."""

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
    """Returns GAE for time-major [T, N] inputs. With zero values and lambda 1, these are the discounted returns.

    Only a termination drops `next_value`. A timeout and the end of the batch keep it, and end the sum.
    """
    errors = reward + gamma * torch.where(terminated, 0, next_value) - value
    return discounted_sums(errors, ~(terminated | done) * (gamma * lam), backend)


def discounted_sums(terms: Tensor, carry: Tensor, backend: Backend) -> Tensor:
    """Does `terms[t] += carry[t] * terms[t + 1]` from the last step back, in place, and returns `terms`."""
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
    """Returns whether each step [T, N] belongs to an episode that ends inside the batch."""
    return done.flip(0).cumsum(0).flip(0) > 0


def var_mean(x: Tensor, average: Average = local_mean) -> tuple[Tensor, Tensor]:
    """Returns the variance and the mean of the samples of all ranks."""
    mean = average(x.mean())
    return average((x - mean).square().mean()), mean


def standardize(x: Tensor, average: Average = local_mean) -> Tensor:
    """Returns `x` with mean 0 and deviation 1. Values that differ only by rounding become exact zeros."""
    variance, mean = var_mean(x.double(), average)
    deviation = variance.sqrt()
    return torch.where(deviation > 1e-7 * mean.abs(), (x - mean) / deviation, 0).float()
