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
    if backend.kernels:
        arrays = (x.numpy() for x in (reward, value, next_value, terminated, done))
        return torch.from_numpy(_advantages(*arrays, np.float32(gamma), np.float32(gamma * lam)))
    sums = reward + gamma * torch.where(terminated, 0, next_value) - value
    carry = ~(terminated | done) * (gamma * lam)
    for t in reversed(range(len(sums) - 1)):
        sums[t].addcmul_(carry[t], sums[t + 1])
    return sums


@kernels.kernel
def _advantages(
    reward: np.ndarray,
    value: np.ndarray,
    next_value: np.ndarray,
    terminated: np.ndarray,
    done: np.ndarray,
    gamma: np.float32,
    carry: np.float32,
) -> np.ndarray:
    sums = np.empty(reward.shape, np.float32)
    for t in range(len(sums) - 1, -1, -1):
        for env in range(sums.shape[1]):
            ended = terminated[t, env]
            sums[t, env] = reward[t, env] + (np.float32(0) if ended else gamma * next_value[t, env]) - value[t, env]
            if t + 1 < len(sums) and not (ended or done[t, env]):
                sums[t, env] += carry * sums[t + 1, env]
    return sums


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
