"""From a generation's outcome to each pair's weight in the gradient, and to the length of the next episodes."""

import functools
import math

import torch
from torch import Tensor

_SHORTEST_HORIZON = 64


@functools.lru_cache(maxsize=16)
def _cumulative_utility(n: int, shaping: str, device: torch.device) -> Tensor:
    """Returns [n + 1]: the summed utility of the worst 0, 1, ..., n members."""
    place = torch.arange(n, 0, -1, dtype=torch.float64, device=device)  # from the worst, n, to the best, 1
    if shaping == "centred":
        table = (n - place) / (n - 1) - 0.5
    else:
        table = (math.log(n / 2 + 1) - place.log()).clamp(min=0)
        table = table / table.sum() - 1 / n
    return torch.cat([table.new_zeros(1), table.cumsum(0)])


def utilities(fitness: Tensor, shaping: str) -> Tensor:
    """Returns utilities [n] that depend only on the order of `fitness` [n] and sum to 0. Ties share their mean."""
    ordered = fitness.sort().values
    worse = torch.searchsorted(ordered, fitness)
    not_better = torch.searchsorted(ordered, fitness, right=True)
    cumulative = _cumulative_utility(len(fitness), shaping, fitness.device)
    return (cumulative[not_better] - cumulative[worse]) / (not_better - worse)


def pair_weights(utility: Tensor, sigma: float) -> Tensor:
    """Returns weights [n / 2] such that sum(weight * noise) is sum(utility * sign * noise) / (n * sigma)."""
    return ((utility[0::2] - utility[1::2]) / (len(utility) * sigma)).float()


def success_rate(fitness: Tensor, unperturbed: Tensor) -> Tensor:
    """Returns the share of the members that beat the unperturbed one. A tie counts as half."""
    return ((fitness - unperturbed).sign().mean() + 1) / 2


def variety(sums: Tensor, lengths: Tensor, scale: Tensor) -> Tensor:
    """Returns [members]: the deviation of each standardised feature within a member's episode, summed over features.

    A feature that has seldom varied has a large `scale`, so an episode gains most by changing what others leave alone.
    """
    mean, square = (sums.flatten(2) / lengths[:, None, None]).unbind(1)
    return square.addcmul_(mean, mean, value=-1).clamp_(min=0).sqrt_().mul_(scale.flatten()).sum(1)


def nothing_earned(returns: Tensor) -> bool:
    """Returns whether all the returns are the same, and 0 or less."""
    lowest, highest = torch.stack(returns.aminmax()).tolist()
    return lowest == highest <= 0


def horizon(lengths: Tensor, last_rewarded: Tensor, cap: int, longest: int, generation: int) -> int:
    """Returns the next cap: 1.5 times the median time of the last reward, or else `longest`.

    Once a pole has fallen, the rest of a long episode tells the members apart no further. An episode asks for all of
    `longest` if it ended by itself with a reward in its second half.

    Nobody knows how long an episode without any reward should have waited. It asks for twice the latest reward of any
    member, and at least for 1, 2, 1, 4, 1, 2, 1, 8, ... times the shortest horizon as the generations go by. Each
    of those lengths then gets the same share of the steps.
    """
    patience = max(2 * int(last_rewarded.max()), _SHORTEST_HORIZON * (generation & -generation))
    dried_up = (2 * last_rewarded < lengths) | (lengths >= cap)
    needed = torch.where(dried_up, 3 * last_rewarded // 2, longest).masked_fill_(last_rewarded == 0, patience)
    return min(max(int(needed.median()), _SHORTEST_HORIZON), longest)


def unit_rms(vector: Tensor) -> Tensor:
    """Returns the vector scaled to a root mean square of 1. Zeros stay zeros."""
    return vector * (math.sqrt(len(vector)) / vector.norm().clamp(min=1e-12))


def member_scales(population: int, sigma: float, device: torch.device) -> Tensor:
    """Returns each member's factor on its pair's noise: +sigma, -sigma, ..., and last 0, the unperturbed policy's."""
    signs = torch.tensor([sigma, -sigma], device=device).repeat(population // 2)
    return torch.cat([signs, signs.new_zeros(1)])
