"""From the returns of a generation to each pair's weight in the gradient."""

import math

import torch
from torch import Tensor


def utilities(returns: Tensor, shaping: str) -> Tensor:
    """Rank-based utilities [n] that sum to 0. Tied returns share the mean of theirs."""
    n = len(returns)
    rank = torch.arange(n, 0, -1, dtype=torch.float64, device=returns.device)  # from the worst, n, to the best, 1
    if shaping == "centred":
        table = (n - rank) / (n - 1) - 0.5
    else:
        table = (math.log(n / 2 + 1) - rank.log()).clamp(min=0)
        table = table / table.sum() - 1 / n
    ordered, running = returns.sort().values, torch.cat([table.new_zeros(1), table.cumsum(0)])
    first, last = torch.searchsorted(ordered, returns), torch.searchsorted(ordered, returns, right=True)
    return (running[last] - running[first]) / (last - first)


def pair_weights(utility: Tensor, sigma: float) -> Tensor:
    """Weights [n / 2] such that sum(weight * noise) is sum(utility * sign * noise) / (n * sigma)."""
    return ((utility[0::2] - utility[1::2]) / (len(utility) * sigma)).float()


def member_scales(population: int, sigma: float, device: torch.device) -> Tensor:
    """Each member's factor on its pair's noise: +sigma, -sigma, ..., and 0 for the unperturbed policy at the end."""
    signs = torch.tensor([sigma, -sigma], device=device).repeat(population // 2)
    return torch.cat([signs, signs.new_zeros(1)])
