"""A run warns of state that `reset` forgets, and of no other."""

import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from examples.crane import Crane
from examples.inventory import Inventory
from examples.scheduling import Scheduling
from examples.signpost import Signpost
from examples.tour import Tour
from fastrl.envs.compiler.carryover import carried_over
from fastrl.envs.compiler.rows import Rows
from fastrl.envs.source import find


class Forgetful(fastrl.CompiledEnv):
    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Discrete(2)
    state = dict.fromkeys(["spent", "last", "locked", "cost", "shown"], np.float64) | {"scratch": (np.float64, 2)}

    def reset(self, rng):
        pass

    def pay(self):
        self.cost += 1
        self.spent += self.cost

    def step(self, action, rng):
        self.cost, self.scratch[:] = 0, 1
        self.scratch += action
        self.pay()
        self.last, self.locked, self.shown = action, action, 0
        return -self.cost, False

    def observe(self, obs):
        self.shown = self.last
        obs[0] = self.shown

    def action_mask(self, mask):
        mask[1] = not self.locked


def clear(env):
    env.last = env.locked = 0


class Careful(Forgetful):
    def reset(self, rng):
        clear(self)
        self.spent = self.spent


class Derived(Careful):
    def reset(self, rng):
        Careful.reset(self, rng)


@pytest.mark.parametrize("kind", [Forgetful, Careful, Derived, Crane, Inventory, Scheduling, Signpost, Tour])
def test_only_fields_whose_old_values_are_read_count(kind):
    source = find(kind)
    expected = ["spent", "last", "locked"] if kind is Forgetful else []
    assert carried_over(Rows(source.env, source.spec, 1, None, ())) == expected


def test_a_run_warns_once_with_the_line_of_reset():
    with pytest.warns(UserWarning, match="does not set self.spent or self.last or self.locked") as caught:
        fastrl.evaluate(lambda obs: np.zeros(len(obs)), Forgetful, env_kwargs={"max_episode_steps": 2}, threads=1)
    assert [str(x.message).split(": ")[0] for x in caught] == [f"{__file__}:{Forgetful.reset.__code__.co_firstlineno}"]
