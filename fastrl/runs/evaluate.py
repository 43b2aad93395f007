"""Greedy evaluation over whole episodes."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fastrl.agents.api import Actor
from fastrl.envs.base import BatchedEnv
from fastrl.errors import RunError

MOST_ENVS = 256
_SAMPLED_ROWS = 16


@dataclasses.dataclass(frozen=True)
class Episodes:
    """The outcomes of some greedy episodes."""

    returns: np.ndarray
    info: dict[str, np.ndarray]  # for each key of `info=`, its value at the end of each episode, or NaN
    steps: int = 0
    calls: int = 0  # to the env, each of which steps all the episodes that are still going
    sample: tuple[Tensor, Tensor | None] | None = None  # a few of their observations, and the masks of those

    def joined(self, more: "Episodes") -> "Episodes":
        """Returns these episodes and `more` together."""
        info = {key: np.concatenate([values, more.info[key]]) for key, values in self.info.items()}
        returns = np.concatenate([self.returns, more.returns])
        return Episodes(returns, info, self.steps + more.steps, self.calls + more.calls, more.sample)

    def info_means(self) -> dict[str, float]:
        """Returns the mean of each key over the episodes that gave it."""
        given = {key: values[~np.isnan(values)] for key, values in self.info.items()}
        return {key: float(values.mean()) if len(values) else math.nan for key, values in given.items()}


class Unfinished(RunError):
    """An episode outlasted its limit. `played` counts the work that was done."""

    played: Episodes


def greedy(actor: Actor, obs: Tensor, action_mask: Tensor | None) -> Tensor:
    """Returns the actor's actions. One that knows nothing of masks is never passed the argument."""
    return actor.act(obs) if action_mask is None else actor.act(obs, action_mask)


@torch.no_grad()
def evaluate(
    actor: Actor, env: BatchedEnv, episodes: int, step_limit: int, cancelled: Callable[[], bool] = bool
) -> Episodes | None:
    """Plays `episodes` episodes and returns their outcomes, or None if cancelled.

    Each env plays one episode a round. Taking the first ones to finish would favour short episodes.
    """
    returns = torch.zeros(episodes, dtype=torch.float64, device=env.device)
    info = returns.new_full((episodes, len(env.info_keys)), math.nan)
    steps, calls, seen, seen_masks = 0, 0, [], []
    for first in range(0, episodes, env.num_envs):
        rows = torch.arange(min(env.num_envs, episodes - first), device=env.device)
        obs, scores = env.reset()[rows], returns[first:]
        mask = None if env.action_mask is None else env.action_mask[rows]
        actor.reset()
        for _ in range(step_limit):
            if cancelled():
                return None
            steps, calls = steps + rows.shape[0], calls + 1
            if not calls & (calls - 1):  # at each power of two
                seen.append(obs[:_SAMPLED_ROWS].clone())
                seen_masks += [] if mask is None else [mask[:_SAMPLED_ROWS].clone()]
            step = env.step_rows(greedy(actor, obs, mask), rows)
            obs, mask = step.obs, env.action_mask
            scores.index_add_(0, rows, step.reward.double())
            if step.done.any():
                if step.info is not None:
                    info[first + rows[step.done]] = step.info.to(env.device)[step.done]
                playing = (~step.done).nonzero()[:, 0]
                rows, obs, mask = rows[playing], obs[playing], None if mask is None else mask[playing]
                actor.keep(playing)
                if not len(rows):
                    break
        else:
            error = Unfinished(
                f"An evaluation episode of {env.spec.name} had not ended after {step_limit:,} steps. Give the env a "
                "time limit (--env-kwargs max_episode_steps=N), or raise --eval-step-limit."
            )
            error.played = Episodes(returns.cpu().numpy(), {}, steps, step_limit * (1 + first // env.num_envs))
            raise error
    by_key = dict(zip(env.info_keys, info.cpu().numpy().T, strict=True))
    sample = torch.cat(seen), torch.cat(seen_masks) if seen_masks else None
    return Episodes(returns.cpu().numpy(), by_key, steps, calls, sample)
