"""ES explores by the variety of its members' observations, until their returns tell them apart."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from torch import tensor

import fastrl
from fastrl.agents.es import maths
from fastrl.nets.normalizers import Normalizer
from fastrl.runs.config import resolve
from tests.toys import agent_of, evolve


def test_variety_sums_the_deviations_of_the_steps_that_count():
    obs = tensor([[[1.0, 5], [7, 0]], [[3, 5], [7, 8]], [[99, 99], [7, 4]]])  # three steps of two members
    counted = tensor([[True, True], [True, True], [False, True]])
    sums = Normalizer((2,)).sums_by_env(obs.flatten(0, 1), counted)
    variety = maths.variety(sums, counted.sum(0), scale=tensor([10.0, 0.5]))
    assert variety.tolist() == pytest.approx([10 * 1, 0.5 * (32 / 3) ** 0.5])


@pytest.mark.parametrize(
    ("returns", "expected"), [([0, 0, 0], True), ([-200, -200], True), ([0, 0, -1], False), ([500, 500], False)]
)
def test_one_different_return_or_a_positive_one_ends_the_search_for_variety(returns, expected):
    assert maths.nothing_earned(tensor(returns).double()) == expected


class Combination(gymnasium.Env):
    """Each of eight doors opens to one of four keys, and a wrong key does nothing. Only the last door pays."""

    observation_space, action_space = spaces.Box(0, 1, (3, 3)), spaces.Discrete(4)
    keys = (2, 0, 3, 1, 0, 2, 1, 3)

    def __init__(self, step_reward=0.0):
        self.step_reward = step_reward

    def reset(self, *, seed=None, options=None):
        self.door = self.time = 0
        return self.view(), {}

    def view(self):
        return np.eye(9, dtype=np.float32)[self.door].reshape(3, 3)

    def step(self, action):
        self.door += int(action == self.keys[self.door])
        self.time += 1
        return self.view(), self.step_reward + (self.door == 8), self.door == 8, self.time == 10, {}


@pytest.mark.parametrize("step_reward", [0, -1])
def test_it_finds_a_reward_that_perturbations_alone_do_not(step_reward):
    def best_return(**options):
        with agent_of("es", lambda: Combination(step_reward), population=64, **options) as agent:
            return max(agent.iterate() or agent.metrics()["return_best"] for _ in range(40))

    assert best_return() == 1 + 8 * step_reward and best_return(seek_variety=False) == 10 * step_reward


def test_chunks_change_no_bit_of_it():
    whole, chunked = (evolve("MountainCar-v0", 1, population=14, episode_cap=20, chunk=chunk) for chunk in (0, 4))
    assert whole.outcome.variety.all() and chunked.outcome.variety.all()
    assert whole.actor.model.params.equal(chunked.actor.model.params)


def test_it_needs_the_statistics_of_each_feature():
    assert not resolve("es", {"env": "MountainCar-v0", "normalize": False}).config.seek_variety
    with pytest.raises(fastrl.UsageError, match="seek_variety needs"):
        resolve("es", {"env": "MountainCar-v0", "normalize": False, "seek_variety": True})
