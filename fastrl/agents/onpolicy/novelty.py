"""Sends envs that earn nothing towards observations that the rest of the batch is far from.

Where rewards are sparse, the first ones come from lucky starts. The policy learns to keep still so as not to spoil
those, or so as not to pay for its actions, and its noise shrinks before it has earned a reward from any other start.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl.agents.onpolicy import maths
from fastrl.agents.onpolicy.actor import ActorCritic
from fastrl.agents.onpolicy.rollout import Rollout
from fastrl.envs.base import BatchedEnv
from fastrl.seeding import Stream

_LONGEST_PATIENCE = 1000  # steps
_ROUNDING = 1e-5
_LANDMARKS = 128
_SAME_VISIT = 64  # an env's observations within so many steps of each other do not count as neighbours
_LAMBDA = 0.95


def earned_nothing(
    reward: np.ndarray, effort: np.ndarray, valid: np.ndarray, lowest_reward: float, most_effort: float
) -> np.ndarray:
    """Returns which envs' rewards [T, N] were only a fixed cost for each step and a price on `effort`.

    Both may be 0. An env that is paid at every step does earn something, and so does one that avoids a penalty: a
    `lowest_reward` that those costs cannot explain.
    """
    count = valid.sum(0).clip(min=1)
    mean_reward, mean_effort = (reward * valid).sum(0) / count, (effort * valid).sum(0) / count
    reward, effort = (reward - mean_reward) * valid, (effort - mean_effort) * valid
    price = (-(reward * effort).sum(0) / (effort * effort).sum(0).clip(min=1e-30)).clip(min=0)
    cost, slack = -mean_reward - price * mean_effort, _ROUNDING * abs(mean_reward)
    explained = abs(reward + price * effort).max(0) <= slack
    return explained & (cost >= -slack) & (cost + price * most_effort >= -lowest_reward * (1 - _ROUNDING))


def distances(inputs: Tensor, landmarks: Tensor) -> Tensor:
    """Returns how far each observation [T, N, size] is from the nearest of the `landmarks`, which are flat indices."""
    steps, envs = inputs.shape[:2]
    rows = inputs.flatten(0, 1)
    apart = torch.cdist(rows, rows[landmarks]).view(steps, envs, -1)
    same_time = (torch.arange(steps, device=rows.device)[:, None] - landmarks // envs).abs() <= _SAME_VISIT
    same_env = torch.arange(envs, device=rows.device)[:, None] == landmarks % envs
    return torch.where(same_time[:, None] & same_env, apart.max(), apart).amin(2)


class Novelty:
    """Makes advantages for idle envs, which have neither earned anything nor terminated for the length of an episode.

    The critic does not see these advantages, so they leave no trace once every episode earns something.
    """

    def __init__(self, actor: ActorCritic, env: BatchedEnv, stream: Stream) -> None:
        self._actor, self._stream = actor, stream
        self._patience = min(env.time_limit or _LONGEST_PATIENCE, _LONGEST_PATIENCE)
        reach = torch.stack(actor.action_scale.bounds).abs().amax(0).clamp(max=1e6)  # finite, as its price may be 0
        self._most_effort = float(reach.square().sum())
        self._lowest_reward = 0.0
        self._steps_until_idle = np.zeros(env.num_envs, np.int64)

    def idle(self, rollout: Rollout) -> np.ndarray:
        """Takes in a rollout, and returns which envs [N] are idle after it."""
        if self._actor.groups:
            effort = torch.zeros_like(rollout.reward)
        else:
            effort = rollout.action.clamp(*self._actor.action_scale.bounds).square().sum(2)
        parts = [rollout.reward, effort, rollout.terminated] + ([] if rollout.valid is None else [rollout.valid])
        reward, efforts, terminated, *valid = torch.stack(parts).cpu().numpy().astype(np.float64)
        self._lowest_reward = min(self._lowest_reward, float(reward.min()))
        counted = valid[0] if valid else np.ones_like(reward)
        quiet = earned_nothing(reward, efforts, counted, self._lowest_reward, self._most_effort) & ~terminated.any(0)
        self._steps_until_idle = np.where(quiet, self._steps_until_idle - len(reward), self._patience)
        return self._steps_until_idle <= 0

    def advantages(self, rollout: Rollout, inputs: Tensor) -> Tensor | None:
        """Returns advantages [T * N] for a rollout's encoded observations, or None if no env is idle.

        A step's advantage is how much farther from the landmarks the next observations are than its own. The deviation
        of all is the share of idle envs.
        """
        idle = self.idle(rollout)
        if not idle.any():
            return None
        landmarks = self._stream.integers(len(inputs), _LANDMARKS)
        far = distances(inputs.reshape(*rollout.obs.shape[:2], -1).float(), landmarks)
        gain = torch.where(rollout.done, 0, far[1:] - far[:-1]) * torch.from_numpy(idle).to(far.device)
        sums = maths.decaying_sums(gain, rollout.done, _LAMBDA, self._actor.backend).flatten()
        return maths.moments(sums)[0].standardize(sums) * float(idle.mean())

    def state_dict(self) -> dict[str, Any]:
        return {"lowest_reward": self._lowest_reward, "steps_until_idle": torch.from_numpy(self._steps_until_idle)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._lowest_reward = state["lowest_reward"]
        self._steps_until_idle = np.resize(state["steps_until_idle"].cpu().numpy(), len(self._steps_until_idle))
