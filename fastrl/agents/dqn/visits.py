"""Counts the visits to each observation, in tasks where random play goes in circles and earns nothing.

Going round a loop costs only the discount of a few steps, which is less than the noise in the values. So the greedy
policy gets stuck in loops, and finds fewer rewards than random play. The counts are used in three ways:

- An env does not keep repeating an action at an observation while it has tried others less often there. Every fourth
  env may, because some tasks need just that.
- Every step is discounted a little more, and one that returns to an observation much more.
- Any other step gets a bonus, which shrinks with the square root of the run's visits to where it leads, and
  fades as rewards are found.

The first two look back over the present *stretch*, which began with the episode or with its last paid step. So
they spare a loop that pays.

Where each step has a cost, a discount would make loops cheaper, and a bonus could outbid the cost. There a step that
returns to an observation costs several times as much instead.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl.agents import repeats
from fastrl.agents.api import Context, Stateful
from fastrl.agents.dqn import visit_kernels as kernels
from fastrl.agents.dqn.columns import Columns
from fastrl.agents.dqn.options import QOptions
from fastrl.agents.dqn.rewards import LARGEST_REWARD
from fastrl.agents.dqn.visit_kernels import (
    ARRIVAL,
    LAST,
    LOOP_COST,
    LOOP_DISCOUNT,
    RECENT,
    SLACK,
    STEP_DISCOUNT,
    TOTALS,
)
from fastrl.envs.base import Step
from fastrl.kernels.packed import pack
from fastrl.kernels.portable import random_bits
from fastrl.replay import ReplayBuffer
from fastrl.replay.storage import Batch, batch_arrays, zeros
from fastrl.replay.storage_kernels import StepArrays

_BONUS_VALUE = 0.75  # of endless first visits, as a share of the largest reward
_LEAST_LOOPS = 0.1  # as a share of all steps
_HASHED_AT_ONCE = 1024


class Visits(Stateful):
    """Does nothing unless `begin_if_useful` has begun the count.

    The replay's column `novelty` holds the bonus for arriving at each observation, or -1 if that closed a loop.
    """

    saved = ("bonus", "paid", "usual", "totals", "recent", "stretch", "place")

    def __init__(self, options: QOptions, context: Context, replay: ReplayBuffer, reward_scale: Tensor) -> None:
        spec, device, envs = context.spec, context.backend.device, len(replay.current)
        self._replay, self._columns, self._reward_scale = replay, Columns.of(replay), reward_scale
        self._wanted, self._kernels = options.count_visits, context.backend.kernels
        self._bonus_rate = _BONUS_VALUE * (1 - options.gamma * STEP_DISCOUNT)
        self.bonus = torch.full((1,), self._bonus_rate * LARGEST_REWARD, device=device)
        self.active, self._active_for_kernels = False, np.zeros(1, bool)
        self.paid = torch.zeros(1, dtype=torch.int64, device=device)  # how many steps have been paid
        self.usual = torch.zeros(1, device=device)  # the reward of an unpaid step: 0, or its cost
        self.totals = zeros((TOTALS * self._wanted,), torch.float32, device)
        self.recent = zeros((envs, RECENT * self._wanted), torch.int64, device)
        self.stretch = torch.arange(envs, device=device)  # no two stretches of a run have the same number
        self.place = torch.zeros_like(self.stretch)  # the hash of each env's observation and stretch
        self._steered = self.stretch % 4 != 2
        self._factors = repeats.hash_factors(math.prod(spec.shape) * self._wanted, device)
        self._actions = torch.arange(spec.action_size, device=device)
        self._ahead = torch.arange(1, options.longest_window + 1, device=device) * envs
        if self._kernels:
            state = (self.bonus, self.paid, self.usual, self.totals, self.recent, self.stretch, self.place)
            live = (tensor.numpy() for tensor in (*state, self._steered, self._factors, replay.current, reward_scale))
            self.arrays = pack(kernels.VisitArrays._make([self._active_for_kernels, *live]))
            self._column_arrays = self._columns.arrays()

    def switch(self, on: bool) -> None:
        self.active = self._active_for_kernels[0] = on

    def begin_if_useful(self) -> bool:
        """Begins if many steps in replay pay nothing and repeat a visit, and actions have sure outcomes."""
        if not self._wanted:
            return False
        storage, slots = self._replay.storage, self._replay.drawable()
        envs, used, least = storage.layout.envs, storage.used, _LEAST_LOOPS * len(slots)
        reward, terminated = storage.reward[slots], storage.terminated[slots]
        usual = repeats.usual_reward(reward)
        slots = slots[(reward == usual) & ~terminated]
        if len(slots) <= least or (usual and not repeats.is_seldom_paid(reward, terminated, usual)):
            return False
        self.usual.fill_(usual)
        ends = storage.terminated[:used] | storage.final[:used] | (storage.reward[:used] > usual)
        stretch = ends.view(-1, envs).cumsum(0).flatten()[slots] * envs + slots % envs
        places = random_bits(self._stored_hashes(slots), stretch.cpu())
        tries = random_bits(places, storage.action[slots].long().cpu())
        results = self._stored_hashes((slots + envs) % storage.layout.slots)
        self.switch(repeats.count(places) > least and repeats.has_sure_outcomes(tries, results))
        return self.active

    def review(self, rewards: Tensor) -> None:
        """Fits the bonus to the rewards that replay holds, so that it is worth less than the best of them."""
        if (largest := float(rewards.max())) > 0:
            self.bonus.copy_(self._bonus_rate * (largest * self._reward_scale).clamp(max=LARGEST_REWARD))

    def _stored_hashes(self, slots: Tensor) -> Tensor:
        parts = map(self._replay.observations, slots.split(_HASHED_AT_ONCE))
        return torch.cat([repeats.hash_rows(obs, self._factors) for obs in parts]).cpu()

    def _times_met(self, codes: Tensor) -> Tensor:
        """Returns how often each env has met its codes [N, k]."""
        return kernels.times_met(self.recent.gather(1, kernels.row(codes)), codes)

    def _count(self, codes: Tensor) -> Tensor:
        """Counts one code [N, 1] for each env. Returns how often it had been met."""
        met = self._times_met(codes)
        self.recent.scatter_(1, kernels.row(codes), kernels.next_entry(codes, met))
        return met[:, 0]

    def steer(self, action: Tensor) -> Tensor:
        """Replaces the actions that are worn out by a legal one that has been tried least, and counts the tries."""
        if not self.active:
            return action
        if self._kernels:
            kernels.steer(self.arrays, self._column_arrays.action_mask, len(self._actions), action.numpy())
            return action
        codes = random_bits(self.place[:, None], self._actions)
        tries = self._times_met(codes)
        order = kernels.order(tries, codes)
        if len(self._columns.action_mask):
            order = torch.where(self._columns.action_mask[self._replay.current], order, LAST)
        least = order.argmin(1, keepdim=True)
        worn = tries.gather(1, action[:, None]) > tries.gather(1, least) + SLACK
        action = torch.where(worn & self._steered[:, None], least, action[:, None])
        self._count(codes.gather(1, action))
        return action[:, 0]

    def arrive(self, step: Step, final_slots: Tensor) -> None:
        """Counts the observations of a step that has just been stored."""
        if not self.active:
            return None
        if self._kernels:
            return kernels.arrive(self.arrays, self._column_arrays.novelty, StepArrays.of(step), final_slots.numpy())
        hashes, novelty = repeats.hash_rows(step.obs, self._factors), self._columns.novelty
        pays = step.reward > self.usual
        first_bonus = self.bonus * kernels.bonus_share(self.paid.add_(pays.sum()))
        self.stretch.add_(step.done | pays, alpha=len(hashes))
        self.place.copy_(random_bits(hashes, self.stretch))
        again, rows = self._count(random_bits(self.place, ARRIVAL)[:, None]) > 0, hashes & (TOTALS - 1)
        totals = self.totals.index_add_(0, rows, torch.ones_like(step.reward))[rows]
        novelty[final_slots] = torch.zeros_like(totals)
        novelty[self._replay.current] = torch.where(again, -1, first_bonus / totals.sqrt())

    def shape(self, batch: Batch) -> Batch:
        """Adds the discounts and bonuses, or the costs, of a batch's windows.

        A reward counts as if it ended its window.
        """
        if not self.active:
            return batch
        if self._kernels:
            kernels.shape(self.arrays, self._column_arrays.novelty, batch_arrays(batch))
            return batch
        slots = self._replay.storage.layout.slots
        novelty = self._columns.novelty[(batch.slot[:, None] + self._ahead) % slots]
        reach = (batch.next_slot - batch.slot) % slots - (batch.discount == 0).long()  # a terminal arrives nowhere
        inside = self._ahead <= reach[:, None]
        batch.reward.add_(self.usual * (inside & (novelty < 0)).sum(1), alpha=LOOP_COST)
        inside &= self.usual == 0
        kept = torch.where(novelty < 0, LOOP_DISCOUNT, STEP_DISCOUNT).masked_fill(~inside, 1).cumprod(1)
        bonus = (novelty.clamp(min=0) * kept * inside).sum(1)
        batch.reward.mul_(kept[:, -1]).add_(bonus / self._reward_scale)
        batch.discount.mul_(kept[:, -1])
        return batch

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() if self.active else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.switch(bool(state))
        if state:
            super().load_state_dict(state)
