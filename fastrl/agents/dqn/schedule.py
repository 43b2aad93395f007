"""When the Q agent learns, copies its target and sorts, and how its rates anneal. Python and kernels share this code.

Everything is a function of the steps collected, so nothing moves with the number of envs or restarts on a resume.
"""

from typing import NamedTuple

import numpy as np

from fastrl.agents.dqn.options import QOptions
from fastrl.kernels.portable import portable

# The tasks. A review fits whatever follows the data or anneals in coarse steps. The first comes as learning begins.
NOTHING, REVIEW, COPY_TARGET, SORT, UPDATE = range(5)
# The counts: three of tasks handed out so far, and three steps, which are -1 until they have come.
UPDATES, TARGET_COPIES, SORTS, BEGAN_AT, REVIEWED_AT, EPSILON_FALLS_FROM = range(6)

_REVIEW_GAP, _REVIEW_SHARE = 512, 16  # reviews lie this many steps apart, or this fraction of the steps so far


class Schedule(NamedTuple):
    counts: np.ndarray
    warmup_steps: int
    batch_size: int
    replay_ratio: float
    target_every: int
    sort_every: int
    lr: float
    lr_halving: int
    beta: tuple[float, float, int]  # its first value, its last, and the steps between them
    epsilon: tuple[float, float, int]

    @classmethod
    def of(cls, options: QOptions, num_envs: int) -> "Schedule":
        return cls(
            np.array([0, 0, 0, -1, -1, -1 if options.epsilon_waits else 0]),
            max(options.warmup_steps, options.longest_window * num_envs),  # by then some env has filled a window
            options.batch_size,
            options.replay_ratio,
            options.target_every,
            options.sort_every if options.replay == "rank" else 0,
            options.lr,
            options.lr_halving,
            (options.beta_start, options.beta_end, options.beta_steps),
            (options.epsilon_start, options.epsilon_end, options.epsilon_steps),
        )

    def with_one_update_due(self, steps: int) -> "Schedule":
        counts = self.counts.copy()
        counts[UPDATES], counts[BEGAN_AT], counts[REVIEWED_AT] = 0, steps, steps
        return self._replace(counts=counts)


@portable
def linear(ramp: tuple[float, float, int], steps: int) -> float:
    start, end, duration = ramp
    return start + (end - start) * min(steps / duration, 1.0)


@portable
def epsilon(schedule: Schedule, steps: int) -> float:
    start = schedule.counts[EPSILON_FALLS_FROM]
    return linear(schedule.epsilon, steps - start if start >= 0 else 0)


def horizon(options: QOptions, steps: int) -> tuple[int, float]:
    """Returns the n-step window and the discount. The window and 1 - gamma both move by a constant factor a step."""
    left = max(0.0, 1 - steps / options.horizon_steps)
    n_step = options.n_step * ((options.n_step_start or options.n_step) / options.n_step) ** left
    if not (left and options.gamma_start):
        return round(n_step), options.gamma
    return round(n_step), 1 - (1 - options.gamma_start) ** left * (1 - options.gamma) ** (1 - left)


@portable
def learning_rate(schedule: Schedule, steps: int) -> float:
    return schedule.lr / (1 + steps / schedule.lr_halving) if schedule.lr_halving else schedule.lr


@portable
def next_task(schedule: Schedule, steps: int) -> tuple[int, int]:
    """Hands out the earliest task that is due by `steps`, with the step at which it fell due."""
    counts = schedule.counts
    if counts[BEGAN_AT] < 0 and steps >= schedule.warmup_steps:
        counts[BEGAN_AT] = counts[REVIEWED_AT] = steps
        return REVIEW, steps
    if counts[BEGAN_AT] >= 0 and steps - counts[REVIEWED_AT] >= max(_REVIEW_GAP, steps // _REVIEW_SHARE):
        counts[REVIEWED_AT] = steps
        return REVIEW, steps
    next_update = counts[BEGAN_AT] + counts[UPDATES] * schedule.batch_size / schedule.replay_ratio
    updating = counts[BEGAN_AT] >= 0 and next_update <= steps
    now = int(next_update) if updating else steps
    if now // schedule.target_every > counts[TARGET_COPIES]:
        counts[TARGET_COPIES] = now // schedule.target_every
        return COPY_TARGET, now
    if not updating:
        return NOTHING, now
    if schedule.sort_every and now // schedule.sort_every > counts[SORTS]:
        counts[SORTS] = now // schedule.sort_every
        return SORT, now
    counts[UPDATES] += 1
    return UPDATE, now
