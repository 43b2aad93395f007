"""From the returns of a generation to each pair's weight in the gradient."""

import functools
import math

import torch
from torch import Tensor


@functools.cache
def _running_utility(n: int, shaping: str, device: torch.device) -> Tensor:
    """[n + 1]: the summed utility of the worst 0, 1, ..., n members."""
    rank = torch.arange(n, 0, -1, dtype=torch.float64, device=device)  # from the worst, n, to the best, 1
    if shaping == "centred":
        table = (n - rank) / (n - 1) - 0.5
    else:
        table = (math.log(n / 2 + 1) - rank.log()).clamp(min=0)
        table = table / table.sum() - 1 / n
    return torch.cat([table.new_zeros(1), table.cumsum(0)])


def utilities(returns: Tensor, shaping: str) -> Tensor:
    """Rank-based utilities [n] that sum to 0. Tied returns share the mean of theirs."""
    ordered, running = returns.sort().values, _running_utility(len(returns), shaping, returns.device)
    first, last = torch.searchsorted(ordered, returns), torch.searchsorted(ordered, returns, right=True)
    return (running[last] - running[first]) / (last - first)


def pair_weights(utility: Tensor, sigma: float) -> Tensor:
    """Weights [n / 2] such that sum(weight * noise) is sum(utility * sign * noise) / (n * sigma)."""
    return ((utility[0::2] - utility[1::2]) / (len(utility) * sigma)).float()


def member_scales(population: int, sigma: float, device: torch.device) -> Tensor:
    """Each member's factor on its pair's noise: +sigma, -sigma, ..., and 0 for the unperturbed policy at the end."""
    signs = torch.tensor([sigma, -sigma], device=device).repeat(population // 2)
    return torch.cat([signs, signs.new_zeros(1)])
