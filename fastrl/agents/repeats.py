"""Recognises observations that repeat exactly, as they do in a maze or a puzzle."""

import torch
from torch import Tensor

from fastrl.kernels.portable import random_bits

_MOST_SURPRISES = 0.1  # as a share of the actions that were tried again


def hash_factors(size: int, device: torch.device) -> Tensor:
    """Returns what `hash_rows` needs for rows of `size` numbers."""
    return random_bits(0, torch.arange(size, device=device)) | 1


def hash_rows(rows: Tensor, factors: Tensor) -> Tensor:
    """Returns 64 bits [B] for each row of [B, ...], which are the same on every device."""
    return random_bits((rows.flatten(1).float().view(torch.int32) * factors).sum(1), 0)


def repeats(codes: Tensor) -> int:
    """Returns how many of the codes [B] equal an earlier one."""
    return len(codes) - len(codes.unique())


def has_sure_outcomes(tries: Tensor, results: Tensor) -> bool:
    """Returns whether an action that is tried again nearly always leads to the same observation.

    It takes the hashes [B] of each step's observation and action, and of where the step led. Where chance decides, as
    on ice, the best policy tries the same thing until it works, so a loop is no fault.
    """
    tried_again = repeats(tries)
    return tried_again - repeats(random_bits(tries, results)) <= _MOST_SURPRISES * tried_again
