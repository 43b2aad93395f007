"""Greedy evaluation over whole episodes."""

from collections.abc import Callable

import numpy as np
import torch

from fastrl.agents.api import Actor
from fastrl.envs.base import BatchedEnv
from fastrl.errors import RunError

MOST_ENVS = 256


def evaluate(
    actor: Actor, env: BatchedEnv, episodes: int, step_limit: int, cancelled: Callable[[], bool] = bool
) -> np.ndarray | None:
    """The returns of `episodes` episodes, or None if cancelled.

    Each env plays one episode a round. Taking the first ones to finish would favour short episodes.
    """
    returns = torch.zeros(episodes, dtype=torch.float64, device=env.device)
    for scores in returns.split(env.num_envs):
        rows = torch.arange(len(scores), device=env.device)
        obs = env.reset()[rows]
        actor.reset()
        for _ in range(step_limit):
            if cancelled():
                return None
            obs, reward, done = env.step_rows(actor.act(obs), rows)
            scores.index_add_(0, rows, reward.double())
            if done.any():
                playing = (~done).nonzero()[:, 0]
                rows, obs = rows[playing], obs[playing]
                actor.keep(playing)
                if not len(rows):
                    break
        else:
            raise RunError(
                f"An evaluation episode of {env.spec.name} had not ended after {step_limit:,} steps. Give the env a "
                "time limit (--env-kwargs max_episode_steps=N), or raise --eval-step-limit."
            )
    return returns.cpu().numpy()
