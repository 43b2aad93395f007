"""A user's envs, which some of the saved runs name, as in `depot:Grid-v0`."""

import gymnasium
from gymnasium import spaces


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


def grid():
    return Random(spaces.Box(0, 1, (4, 4, 5)))


def mixed():
    parts = {"action_mask": spaces.Box(0, 1, (3,)), "view": spaces.Box(0, 255, (4, 4, 1), "uint8")}
    return Random(spaces.Dict(parts))


gymnasium.register("Grid-v0", grid, max_episode_steps=5, disable_env_checker=True)
gymnasium.register("Mixed-v0", mixed, max_episode_steps=5, disable_env_checker=True)
gymnasium.register("Doors-v0", lambda: Doors(spaces.Box(-9, 9, (2,))), max_episode_steps=5, disable_env_checker=True)
