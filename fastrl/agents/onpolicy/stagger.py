"""Chooses envs to restart, so that each batch sees every part of an episode.

Envs whose episodes have one length stay in step for ever. A batch that is shorter than an episode then sees only one
part of it, and each update undoes what earlier ones learned about the other parts.

Where episodes are long, a batch also holds few of their beginnings. An update can then change the policy there at
random, at almost no cost in mean KL divergence, until a policy that keeps a pole up has forgotten how to raise it.
"""

import math

import numpy as np

from fastrl.envs.base import BatchedEnv


def envs_to_restart(env: BatchedEnv, batch_length: int) -> np.ndarray:
    """Returns which envs [N] to restart before a batch of this many steps each. Usually it is none.

    If the phases were spread evenly, a certain number of episodes would begin in each batch. So many are taken from the
    largest group of envs that are in step, if that is clearly larger.
    """
    ages = env.episodes.running[:, 1].cpu().numpy()
    chosen = np.zeros(len(ages), bool)
    older, counts = np.unique(ages[ages >= batch_length], return_counts=True)
    if counts.max(initial=0) < 2:
        return chosen
    if length := env.episodes.recent()[:, 1].max(initial=0) or env.time_limit:
        share = math.ceil(len(ages) * batch_length / max(length, older[counts.argmax()]))
        if counts.max() > 1.5 * share:
            chosen[np.flatnonzero(ages == older[counts.argmax()])[:share]] = True
    return chosen


def envs_to_cut_short(env: BatchedEnv, batch_length: int, longest: int) -> np.ndarray:
    """Returns which of the odd-numbered envs [N] to restart, because their episodes have lasted `longest` steps.

    The oldest go first, and only so many that the restarts spread evenly over the batches.
    """
    ages = env.episodes.running[:, 1].cpu().numpy() * (np.arange(env.num_envs) % 2)
    oldest = np.argsort(-ages, kind="stable")[: math.ceil(env.num_envs // 2 * batch_length / longest)]
    return np.isin(np.arange(env.num_envs), oldest) & (ages >= longest)
