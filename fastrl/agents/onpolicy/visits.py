"""Counts the visits to each place, so that a policy explores until it finds rewards.

In a maze, the first thing to learn from is a penalty: a wall, a cliff or an illegal move. The policy soon avoids it
everywhere, by pacing in a safe corner, and has no entropy left before it has seen the goal. Three advantages work
against that:

- for steps that lead on to places with fewer visits;
- for discrete actions that have seldom been tried at their place; and
- against steps that return to an observation of the same episode, with no reward in between.

They fade as rewards are found, and the critic never sees them. A *place* is an observation where those repeat exactly,
and otherwise a cell of a coarse grid over the observations.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrl.agents import repeats
from fastrl.agents.api import Stateful
from fastrl.agents.onpolicy import maths
from fastrl.agents.onpolicy.actor import ActorCritic
from fastrl.agents.onpolicy.rollout import Rollout
from fastrl.backend import CPU
from fastrl.kernels.portable import random_bits

_TABLE = 2**18
_LEAST_REPEATS = 0.1  # as a share of the first batch
_MOST_PENALTIES = 8  # of different sizes; more are a graded cost, which shows the way by itself
_HALVING, _ENOUGH = 300, 3000  # paid steps
_FEW_TRIES = 400  # different pairs of a place and an action
_GRID_AXES = 4
# Beside advantages with a deviation of 1. One visit to a cell lasts many steps, and so counts many times.
_OBSERVATION_WEIGHT, _CELL_WEIGHT = 50.0, 200.0
_ACTION_WEIGHT, _LOOP_WEIGHT, _ENTROPY_WEIGHT = 10.0, 0.5, 0.1
_PLACE_DECAY, _LOOP_DECAY = 0.9, 0.7


class _Outcomes(NamedTuple):
    """What a rollout's steps [T, N] came to, on the host."""

    reward: Tensor
    terminated: Tensor
    ends: Tensor  # the episode is over, or the step was spent on a reset
    valid: Tensor

    @classmethod
    def of(cls, rollout: Rollout) -> "_Outcomes":
        valid = torch.ones_like(rollout.done) if rollout.valid is None else rollout.valid
        return cls._make(x.cpu() for x in (rollout.reward, rollout.terminated & valid, rollout.done | ~valid, valid))


def grid_axes(obs: Tensor) -> Tensor:
    """Returns a few directions [size, axes] along which a cell is about one deviation of `obs` [B, size] wide."""
    size, deviation = obs.shape[1], obs.std(0)
    directions = torch.randn(size, min(size, _GRID_AXES), generator=torch.Generator().manual_seed(0))
    constant = deviation <= 1e-6 * obs.abs().amax(0)
    return torch.linalg.qr(directions).Q / deviation.masked_fill(constant, 1)[:, None]


def closes_a_loop(places: Tensor, ends: Tensor) -> Tensor:
    """Returns which steps [T, N] lead to one of the `places` [T + 1, N] that their env has met since its last end."""
    envs = ends.shape[1]
    stretch = torch.cat([ends.new_zeros(1, envs), ends]).cumsum(0) * envs + torch.arange(envs)
    again = np.ones(places.shape, bool)
    again.flat[np.unique(random_bits(places, stretch).numpy(), return_index=True)[1]] = False
    return torch.from_numpy(again[1:])


class Visits(Stateful):
    """Looks at the first batch, and counts only if that shows the need. The counts are kept on the host."""

    saved = ("usual", "avoids_loops", "paid", "axes", "counts")

    def __init__(self, actor: ActorCritic, wanted: bool) -> None:
        self.active, self._actor, self._discrete_actions = wanted, actor, actor.groups is not None
        self.usual, self.avoids_loops, self.paid = 0.0, False, 0
        self.axes: Tensor | None = None  # of the grid, if there is one
        self.counts: Tensor | None = None  # [2, table] of places, and of actions at them

    def advantages(self, rollout: Rollout) -> Tensor | None:
        """Counts a rollout's visits and returns its advantages [T * N], or None if there is no counting."""
        if not self.active:
            return None
        outcomes = reward, terminated, ends, valid = _Outcomes.of(rollout)
        if self.counts is None:
            self.active = self._begin_if_useful(rollout, outcomes)
            if not self.active:
                return None
            self.counts = torch.zeros(2, _TABLE)
        paid = repeats.is_paid(reward, terminated, self.usual) & valid
        self.paid += int(paid.sum())
        self.active = self.paid < _ENOUGH and len(reward[reward < self.usual].unique()) <= _MOST_PENALTIES
        if not self.active:
            return None
        places, tries = self._hashes(rollout)
        total = self._for_rare_visits(places, tries, ends, lost=terminated & ~paid)
        if self.avoids_loops:
            total += self._against_loops(rollout, closes_a_loop(places, ends | paid).float(), ends)
        total = (total - total.mean()) / (1 + (self.paid / _HALVING) ** 2)
        return total.flatten().to(rollout.reward.device)

    def _begin_if_useful(self, rollout: Rollout, outcomes: _Outcomes) -> bool:
        """Rewards must be rare. A grid also needs a penalty, because without one `Novelty` does the job."""
        valid = outcomes.valid
        reward, terminated = outcomes.reward[valid], outcomes.terminated[valid]
        self.usual = repeats.usual_reward(reward)
        if not repeats.is_seldom_paid(reward, terminated, self.usual):
            return False
        if self._discrete_actions:
            places, tries = self._hashes(rollout)
            if repeats.count(places[:-1][valid]) > _LEAST_REPEATS * len(reward):
                own_tries = random_bits(tries, torch.arange(tries.shape[1]))  # another env may have another layout
                self.avoids_loops = repeats.has_sure_outcomes(own_tries[valid], places[1:][valid])
                return True
        if (reward < self.usual).any():
            self.axes = grid_axes(rollout.obs.flatten(2).flatten(0, 1).float().cpu())
        return self.axes is not None

    def _hashes(self, rollout: Rollout) -> tuple[Tensor, Tensor]:
        """Returns those of the places [T + 1, N], and of each step's place and action [T, N]."""

        def hashes(rows: Tensor) -> Tensor:
            factors = repeats.hash_factors(math.prod(rows.shape[2:]), rows.device)
            return repeats.hash_rows(rows.flatten(0, 1), factors).view(rows.shape[:2]).cpu()

        obs = rollout.obs
        places = hashes(obs if self.axes is None else (obs.flatten(2).float() @ self.axes.to(obs.device)).floor())
        return places, random_bits(places[:-1], hashes(rollout.action)) if self._discrete_actions else places[:-1]

    def _for_rare_visits(self, places: Tensor, tries: Tensor, ends: Tensor, lost: Tensor) -> Tensor:
        """An episode that is `lost` gives up the rarity of its last place, or the policy would explore by dying.

        Where each episode has a new layout, rare places never run out, so a larger world gets less weight.
        """
        assert self.counts is not None
        place_rarity, try_rarity = (
            counts.index_add_(0, rows.flatten(), torch.ones(rows.numel()))[rows].rsqrt()
            for counts, rows in zip(self.counts, (places % _TABLE, tries % _TABLE), strict=True)
        )
        gain = torch.where(ends, -place_rarity[:-1] * lost, place_rarity.diff(dim=0))
        weight = _OBSERVATION_WEIGHT if self.axes is None else _CELL_WEIGHT
        total = weight * maths.decaying_sums(gain, ends, _PLACE_DECAY, CPU)
        if self._discrete_actions:
            total += _ACTION_WEIGHT * (try_rarity - place_rarity[:-1])
        return total * min(1.0, _FEW_TRIES / int(self.counts[1].count_nonzero()))

    def _against_loops(self, rollout: Rollout, loops: Tensor, ends: Tensor) -> Tensor:
        """Pays for entropy too, or the policy would give up an action that does nothing except at a key or a door."""
        mask = None if rollout.action_mask is None else rollout.action_mask[:-1].flatten(0, 1)
        log_prob = self._actor.distribution(rollout.outputs.flatten(0, 1), mask).log_prob(rollout.action.flatten(0, 1))
        onward = maths.decaying_sums((loops.mean() - loops) * ~ends, ends, _LOOP_DECAY, CPU)
        return _LOOP_WEIGHT * onward - _ENTROPY_WEIGHT * log_prob.cpu().view_as(ends)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() if self.active else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.active, self.axes, self.counts = bool(state), None, None
        if state:
            super().load_state_dict(state)
