"""A user's envs, which some of the saved runs name, as in `depot:Grid-v0`."""

import gymnasium
import numpy as np
from gymnasium import spaces

import fastrl


class Random(gymnasium.Env):
    action_space = spaces.Discrete(3)

    def __init__(self, space):
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), self.np_random.normal(), False, False, {}


class Doors(Random):
    def step(self, action):
        return *super().step(action)[:4], {"cost": 1.0}

    def action_masks(self):
        return [True, False, True]


class Hall(gymnasium.Env):
    """A row of cells whose far end pays. Most steps lead back to where the agent has been."""

    observation_space, action_space = spaces.Discrete(12), spaces.Discrete(3)

    def __init__(self, cost=0.0):
        self.cost = cost

    def reset(self, *, seed=None, options=None):
        self.cell = 0
        return 0, {}

    def step(self, action):
        self.cell = max(0, self.cell + int(action) - 1)
        return self.cell, (self.cell == 11) - self.cost, self.cell == 11, False, {}


class Pen(Random):
    """Nothing pays, and leaning far to one side has a penalty."""

    def __init__(self, top=1.0):
        super().__init__(spaces.Box(-1, 1, (2,)))
        self.action_space, self.top = spaces.Box(np.float32([-1, 0]), np.float32([1, top])), top

    def step(self, action):
        return self.observation_space.sample(), -float(action[0] > 0.9), False, False, {}


class Dials(fastrl.CompiledEnv):
    """Two dials to set as the observation says."""

    observation_space, action_space = spaces.Box(0, 3, (2,)), spaces.MultiDiscrete([3, 2])
    state = {"wanted": (np.int64, 2)}
    max_episode_steps = 5

    def reset(self, rng):
        self.wanted[0], self.wanted[1] = rng.integers(3), rng.integers(2)

    def step(self, action, rng):
        return (action == self.wanted).sum(), False

    def observe(self, obs):
        obs[:] = self.wanted


def table():
    return Random(spaces.Box(-1, 1, (3, 2)))


def pictures(shape):
    return Random(spaces.Box(0, 255, shape, "uint8"))


def grid():
    return Random(spaces.Box(0, 1, (4, 4, 5)))


def mixed():
    parts = {"action_mask": spaces.Box(0, 1, (3,)), "view": spaces.Box(0, 255, (4, 4, 1), "uint8")}
    return Random(spaces.Dict(parts))


gymnasium.register("Grid-v0", grid, max_episode_steps=5, disable_env_checker=True)
gymnasium.register("Mixed-v0", mixed, max_episode_steps=5, disable_env_checker=True)
gymnasium.register("Doors-v0", lambda: Doors(spaces.Box(-9, 9, (2,))), max_episode_steps=5, disable_env_checker=True)
gymnasium.register("Hall-v0", Hall, max_episode_steps=20, disable_env_checker=True)
gymnasium.register("Pen-v0", Pen, max_episode_steps=5, disable_env_checker=True)
gymnasium.register("Pictures-v0", pictures, max_episode_steps=5, disable_env_checker=True)
gymnasium.register("Table-v0", table, max_episode_steps=5, disable_env_checker=True)
