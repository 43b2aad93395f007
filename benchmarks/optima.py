"""Checks that the defaults find the best policy of small generated tasks, whose optimum dynamic programming gives.

    python -m benchmarks.optima --agents ppo --seeds 100 101

A task is a table of next states and rewards, of one of five kinds. An agent sees its state as a `Discrete` value, as
floats or as a grid, and gets nothing but the env and a seed. A run passes if its last policy's undiscounted return is
within a tenth of the optimum: of the optimum's size, or where that is 0, of the worst return's.
"""

import itertools
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

import fastrl
from benchmarks import tables
from benchmarks.common import grouped, parser_for, summary
from fastrl.agents.registry import FOR_DISCRETE_ACTIONS as AGENTS

SIDE, ACTIONS = 5, 3
STATES = SIDE * SIDE
VIEWS = ("states", "floats", "grid")


class Task(NamedTuple):
    """Tables [STATES, ACTIONS]. Episodes start in state 0."""

    next_state: np.ndarray
    reward: np.ndarray
    ends: np.ndarray
    time_limit: int

    def extreme(self, pick) -> float:
        """Returns the best undiscounted return if `pick` is `np.max`, and the worst if it is `np.min`."""
        value = np.zeros(STATES)
        for _ in range(self.time_limit):
            value = pick(self.reward + ~self.ends * value[self.next_state], axis=1)
        return float(value[0])


def _corridor(length: int, time_limit: int) -> Task:
    """Action 0 goes back, 1 stays and 2 goes on. Nothing is rewarded yet."""
    next_state = np.clip(np.arange(STATES)[:, None] + [-1, 0, 1], 0, length)
    return Task(next_state, np.zeros(next_state.shape), np.zeros(next_state.shape, bool), time_limit)


def dense(rng) -> Task:
    """Each step is rewarded by how near it ends to some state."""
    task = _corridor(rng.integers(8, 16), 40)
    return task._replace(reward=1 - abs(task.next_state - rng.integers(3, 8)) / 16)


def step_costs(rng) -> Task:
    """Each step costs 1 until the far end is reached."""
    task = _corridor(length := rng.integers(5, 12), 50)
    return task._replace(reward=task.reward - 1, ends=task.next_state == length)


def nothing_to_earn(rng) -> Task:
    """Moving costs more than staying, which may be free."""
    task = _corridor(STATES - 1, 50)
    return task._replace(reward=task.reward - rng.integers(2) - np.array([1, 0, 1]) * rng.uniform(0.5, 1.5))


def far_prize(rng) -> Task:
    """Going back at the start ends the episode with 1, and the far end has several times as much."""
    task = _corridor(length := rng.integers(4, 10), 50)
    task.reward[task.next_state == length], task.reward[0, 0] = rng.uniform(3, 10), 1
    return task._replace(ends=task.reward > 0)


def waiting(rng) -> Task:
    """A crop ripens whatever is done. Action 0 sells it: for 1 at first, and for several times as much when ripe."""
    task = _corridor(ripe := rng.integers(4, 10), 50)
    task.next_state[:, 1] = task.next_state[:, 2]
    task.ends[:, 0], task.reward[:, 0], task.reward[ripe, 0] = True, 1, rng.uniform(3, 10)
    return task


KINDS = {kind.__name__: kind for kind in (dense, step_costs, nothing_to_earn, far_prize, waiting)}


def generate(kind: str, seed: int) -> Task:
    """Returns a task of a kind, with its actions in a random order and its rewards in a random unit."""
    rng = np.random.default_rng([seed, list(KINDS).index(kind)])
    task, order = KINDS[kind](rng), rng.permutation(ACTIONS)
    parts = (task.next_state, task.reward * 10 ** rng.uniform(-2, 2), task.ends)
    return Task(*(table[:, order] for table in parts), task.time_limit)


class Tabular(fastrl.CompiledEnv):
    action_space = spaces.Discrete(ACTIONS)
    state = {"at": np.int64}
    parameters = {"kind": "dense", "task": 0, "view": "states"}

    def configure(self):
        self.next_state, self.reward, self.ends, self.max_episode_steps = generate(self.kind, self.task)
        index = np.arange(STATES)
        self.observation_space, self.seen = {
            "states": (spaces.Discrete(STATES), index[:, None] * 1.0),
            "floats": (spaces.Box(-1, 3, (2,)), np.c_[index / 10, np.cos(index)]),
            "grid": (spaces.Box(0, 1, (1, SIDE, SIDE)), np.eye(STATES)),
        }[self.view]

    def reset(self, rng):
        self.at = 0

    def step(self, action, rng):
        before, self.at = self.at, self.next_state[self.at, action]
        return self.reward[before, action], self.ends[before, action]

    def observe(self, obs):
        obs.ravel()[:] = self.seen[self.at]


def shortfall(agent: str, kind: str, view: str, seed: int, **options) -> float:
    """Returns by what share an agent's last policy misses the optimum of a task."""
    task, env_kwargs = generate(kind, seed), {"kind": kind, "task": seed, "view": view}
    run = summary(agent, Tabular, env_kwargs=env_kwargs, seed=seed, **{"threads": 1, "eval_every": 0} | options)
    best = task.extreme(np.max)
    return (best - run["eval_return"]) / abs(best or task.extreme(np.min))


def attempt(job: tuple[str, str, str, int]) -> float:
    return shortfall(*job)


def rows(done):
    yield "Agent", *(kind.replace("_", " ").capitalize() for kind in KINDS)
    gaps = grouped(done, lambda job: job[:2])
    for agent in dict.fromkeys(agent for agent, _ in gaps):
        cells = (gaps.get((agent, kind), []) for kind in KINDS)
        yield f"`{agent}`", *(f"{sum(gap <= 0.1 for gap in some)} of {len(some)}" for some in cells)


TABLE = tables.Table("optima", list(itertools.product(AGENTS, KINDS, VIEWS, range(3))), attempt, rows, parallel=True)


def main(argv: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=AGENTS)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(3), help="each is a task; tune on those from 100")
    args = parser.parse_args(argv)
    tables.run(TABLE.with_jobs(list(itertools.product(args.agents, KINDS, VIEWS, args.seeds))))


if __name__ == "__main__":
    main()
