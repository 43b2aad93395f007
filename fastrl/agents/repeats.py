"""Recognises observations that repeat exactly, and rewards that are rare, as in a maze or a puzzle."""

import math

import torch
from torch import Tensor

from fastrl.kernels.portable import random_bits

_USUAL = 0.8  # a step that costs less than this quantile of the first ones counts as paid
_RARE = 0.02  # of all steps
_MOST_SURPRISES = 0.1  # as a share of the actions that were tried again


def hash_factors(size: int, device: torch.device) -> Tensor:
    """Returns what `hash_rows` needs for rows of `size` numbers."""
    return random_bits(0, torch.arange(size, device=device)) | 1


def hash_rows(rows: Tensor, factors: Tensor) -> Tensor:
    """Returns 64 bits [B] for each row of [B, ...], which are the same on every device."""
    return random_bits((rows.flatten(1).float().view(torch.int32) * factors).sum(1), 0)


def count(codes: Tensor) -> int:
    """Returns how many of the codes [B] equal an earlier one."""
    return len(codes) - len(codes.unique())


def has_sure_outcomes(tries: Tensor, results: Tensor) -> bool:
    """Returns whether an action that is tried again nearly always leads to the same observation.

    It takes the hashes [B] of each step's observation and action, and of where the step led. Where chance decides, as
    on ice, the best policy tries the same thing until it works, so a loop is no fault.
    """
    kinds, kind = tries.unique(return_inverse=True)
    _, outcome, times = random_bits(tries, results).unique(return_inverse=True, return_counts=True)
    as_expected = torch.zeros_like(kinds).scatter_reduce_(0, kind, times[outcome], "amax").sum()
    return len(tries) - int(as_expected) <= _MOST_SURPRISES * (len(tries) - len(kinds))


def usual_reward(rewards: Tensor) -> float:
    """Returns what an uneventful step earns, given the first rewards [B] of a run: 0, or the cost of a step."""
    return min(0.0, float(rewards.kthvalue(math.ceil(_USUAL * len(rewards))).values)) if len(rewards) else 0.0


def is_paid(reward: Tensor, terminated: Tensor, usual: float) -> Tensor:
    """Returns which steps earned more than the `usual` reward, or ended an episode in which each step has a cost."""
    return (reward > usual) | (terminated & (reward == usual) & (usual < 0))


def is_seldom_paid(reward: Tensor, terminated: Tensor, usual: float) -> bool:
    """Returns whether hardly any of these steps [B] was paid."""
    return int(is_paid(reward, terminated, usual).sum()) < _RARE * len(reward)
