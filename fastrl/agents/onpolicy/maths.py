"""Advantages and their statistics, as pure functions."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrl import kernels
from fastrl.backend import Backend
from fastrl.backend.distributed import Average, local_mean

_TINY = 1e-30  # float32 cannot hold the inverse of much less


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
    carry, reach = torch.where((terminated | done)[:-1], 0.0, gamma * lam), 1
    while reach < len(sums):  # each pass doubles the number of steps that a sum covers
        sums[:-reach].add_(carry * sums[reach:])
        carry, reach = carry[:-reach] * carry[reach:], 2 * reach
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
        for env in range(reward.shape[1]):
            ended = terminated[t, env]
            sums[t, env] = reward[t, env] + (np.float32(0) if ended else gamma * next_value[t, env]) - value[t, env]
            if t + 1 < len(sums) and not (ended or done[t, env]):
                sums[t, env] += carry * sums[t + 1, env]
    return sums


def decaying_sums(gain: Tensor, ends: Tensor, decay: float, backend: Backend) -> Tensor:
    """Returns the decaying sum of the gains [T, N] from each step to the next of the `ends`."""
    none = torch.zeros_like(gain)
    return advantages(gain, none, none, ends, ends, 1.0, decay, backend)


def bound_advantage(mean: Tensor, action: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Returns advantages [B] whose policy gradient pulls Gaussian means [B, A] that lie beyond their bounds back in.

    Out there the env clips every sample to the same action, so the rewards give no gradient. The expected gradient of
    these advantages is that of minus half the squared distance from the bounds.
    """
    return ((mean.clamp(low, high) - mean) * (action - mean)).sum(1)


def in_finished_episode(done: Tensor) -> Tensor:
    """Returns whether each step [T, N] belongs to an episode that ends inside the batch."""
    return done.flip(0).cumsum(0).flip(0) > 0


class Moments(NamedTuple):
    """The mean and the variance of some samples."""

    mean: float
    variance: float

    def standardize(self, x: Tensor) -> Tensor:
        """Returns the samples with mean 0 and deviation 1. Values that differ only by rounding become exact zeros."""
        deviation = math.sqrt(self.variance)
        return (x - self.mean) * (1 / deviation if deviation > max(1e-7 * abs(self.mean), _TINY) else 0.0)


def moments(*samples: Tensor, average: Average = local_mean) -> list[Moments]:
    """Returns the moments of each of some vectors of one length, over all ranks. It reads back from a device once."""
    x = torch.stack(samples).double()
    means, squares = average(torch.stack([x, x * x]).mean(2)).tolist()
    return [Moments(mean, max(square - mean * mean, 0.0)) for mean, square in zip(means, squares, strict=True)]
