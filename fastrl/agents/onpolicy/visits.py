"""Counts the visits to each observation, so that a policy with discrete actions explores until it finds rewards.

In a maze, the first thing to learn from is a penalty: a wall, a cliff or an illegal move. The policy soon avoids it
everywhere, by pacing in a safe corner, and has no entropy left before it has seen the goal. Three advantages work
against that:

- for steps that lead on to observations with fewer visits;
- for actions that have seldom been tried at their observation; and
- against steps that return to an observation of the same episode, with no reward in between.

They fade as rewards are found. The critic never sees them.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl.agents import repeats
from fastrl.agents.api import Stateful
from fastrl.agents.onpolicy import maths
from fastrl.agents.onpolicy.rollout import Rollout
from fastrl.backend import CPU
from fastrl.kernels.portable import random_bits

_TABLE = 2**18
_LEAST_REPEATS = 0.1  # as a share of the first batch
_HALVING, _ENOUGH = 300, 3000  # rewards
_FEW_TRIES = 400  # distinct pairs of an observation and an action
_PLACE_WEIGHT, _ACTION_WEIGHT, _LOOP_WEIGHT = 50.0, 10.0, 0.5  # beside advantages with a deviation of 1
_PLACE_LAMBDA, _LOOP_LAMBDA = 0.9, 0.7


def closes_a_loop(places: Tensor, ends: Tensor) -> Tensor:
    """Returns which steps [T, N] lead to one of the `places` [T + 1, N] that their env has met since its last end."""
    envs = ends.shape[1]
    stretch = torch.cat([ends.new_zeros(1, envs), ends]).cumsum(0) * envs + torch.arange(envs)
    again = np.ones(places.shape, bool)
    again.flat[np.unique(random_bits(places, stretch).numpy(), return_index=True)[1]] = False
    return torch.from_numpy(again[1:])


def _sums(gain: Tensor, ends: Tensor, decay: float) -> Tensor:
    """Returns the decaying sum of the gains [T, N] from each step to the next of the `ends`."""
    none = torch.zeros_like(gain)
    return maths.advantages(gain, none, none, ends, ends, 1.0, decay, CPU)


class Visits(Stateful):
    """Looks at the first batch, and counts only if observations repeat there and rewards are rare.

    It works on the host, from the observations' hashes.
    """

    saved = ("usual", "avoids_loops", "paid", "counts")

    def __init__(self, rollout: Rollout, wanted: bool) -> None:
        self.active = wanted
        self.usual, self.avoids_loops, self.paid = 0.0, False, 0
        self.counts = torch.zeros(2, 0)  # of observations, and of actions at them
        sizes = math.prod(rollout.obs.shape[2:]) * wanted, rollout.action.shape[2]
        self._of_obs, self._of_action = (repeats.hash_factors(size, rollout.obs.device) for size in sizes)

    def advantages(self, rollout: Rollout) -> Tensor | None:
        """Counts a rollout's visits and returns its advantages [T * N], or None if counting is over."""
        if not self.active:
            return None
        valid = torch.ones_like(rollout.done) if rollout.valid is None else rollout.valid
        places = repeats.hash_rows(rollout.obs.flatten(0, 1), self._of_obs).view(rollout.obs.shape[:2])
        tries = random_bits(
            places[:-1], repeats.hash_rows(rollout.action.flatten(0, 1), self._of_action).view_as(valid)
        )
        parts = (places, tries, rollout.reward, rollout.terminated, rollout.done | ~valid, valid)
        places, tries, reward, terminated, ends, valid = (part.cpu() for part in parts)
        if not self.counts.numel():
            self._begin_if_useful(*(part[valid] for part in (places[:-1], tries, places[1:], reward, terminated)))
        paid = repeats.is_paid(reward, terminated, self.usual) & valid
        self.paid += int(paid.sum())
        self.active &= self.paid < _ENOUGH
        if not self.active:
            return None
        total = self._for_rare_visits(places, tries, ends, terminated & ~paid & valid)
        if self.avoids_loops:
            loops = closes_a_loop(places, ends | paid).float()
            total += _LOOP_WEIGHT * _sums((loops.mean() - loops) * ~ends, ends, _LOOP_LAMBDA)
        total = (total - total.mean()) / (1 + (self.paid / _HALVING) ** 2)
        return total.flatten().to(rollout.reward.device)

    def _begin_if_useful(
        self, places: Tensor, tries: Tensor, results: Tensor, reward: Tensor, terminated: Tensor
    ) -> None:
        self.active = repeats.count(places) > _LEAST_REPEATS * len(places)
        if self.active:
            self.usual = repeats.usual_reward(reward)
            self.active = repeats.is_seldom_paid(reward, terminated, self.usual)
        if self.active:
            self.avoids_loops, self.counts = repeats.has_sure_outcomes(tries, results), torch.zeros(2, _TABLE)

    def _for_rare_visits(self, places: Tensor, tries: Tensor, ends: Tensor, lost: Tensor) -> Tensor:
        """Where each episode has a new layout, rare observations never run out, so a larger world gets less weight."""
        place_rarity, try_rarity = (
            counts.index_add_(0, rows.flatten(), torch.ones(rows.numel()))[rows].rsqrt()
            for counts, rows in zip(self.counts, (places % _TABLE, tries % _TABLE), strict=True)
        )
        gain = torch.where(ends, -place_rarity[:-1] * lost, place_rarity.diff(dim=0))
        onward = _sums(gain, ends, _PLACE_LAMBDA)
        share = min(1.0, _FEW_TRIES / int(self.counts[1].count_nonzero()))
        return share * (_PLACE_WEIGHT * onward + _ACTION_WEIGHT * (try_rarity - place_rarity[:-1]))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() if self.active else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.active = bool(state)
        if state:
            self.counts = torch.empty_like(state["counts"], device="cpu")
            super().load_state_dict(state)
