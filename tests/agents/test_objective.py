"""With their defaults, the agents optimise the env's return, and report it."""

from typing import ClassVar

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import fastrl
from benchmarks import optima
from fastrl.runs.metrics import read_metrics
from tests.toys import Counter, agent_of, run_until

pytestmark = pytest.mark.learns
QUIET = {"threads": 1, "quiet": True}


def score(agent, env, **options):
    return fastrl.train(agent, env, eval_every=0, **QUIET | options).summary["eval_return"]


@pytest.mark.parametrize("agent", ["dqn", "bootdqn", "trpo", "ppo", "es"])
@pytest.mark.slow
def test_generated_tasks_are_solved_to_within_a_tenth(agent):
    """Each kind of task comes once, and one of the five may be missed."""
    views = optima.VIEWS * 2
    gaps = [optima.shortfall(agent, kind, view, 0) for kind, view in zip(optima.KINDS, views, strict=False)]
    assert sorted(gaps)[-2] <= 0.1


class Odometer(fastrl.CompiledEnv):
    """Idling costs 1 and driving 2. The observation is the distance, which only grows unless the road is a `ring`."""

    observation_space, action_space, max_episode_steps = spaces.Box(0, 50, (1,)), spaces.Discrete(2), 50
    state: ClassVar = {"distance": np.int64}
    parameters: ClassVar = {"ring": 100, "unit": 1.0}

    def reset(self, rng):
        self.distance = 0

    def step(self, action, rng):
        self.distance = (self.distance + action) % self.ring
        return (-1.0 - action) * self.unit, False

    def observe(self, obs):
        obs[0] = self.distance


@pytest.mark.parametrize(("agent", "ring"), [("dqn", 20), ("bootdqn", 100), ("trpo", 100), ("ppo", 100)])
@pytest.mark.parametrize("unit", [1, 0.01])
@pytest.mark.slow
def test_it_idles_where_idling_is_best(agent, ring, unit):
    assert score(agent, Odometer, env_kwargs={"ring": ring, "unit": unit}) >= -55 * unit


def test_q_values_are_returns_at_gamma_in_the_envs_units():
    options = {"gamma": 0.5, "n_step": 1, "exploration_steps": 4000, "lr_halving": 4000}
    with agent_of("dqn", lambda: Counter(3, reward=200.0), **options) as agent:
        values = run_until(agent, 12_000).actor.value(torch.arange(3.0)[:, None])
    assert values.tolist() == pytest.approx([350, 300, 200], rel=0.03)


class Harvest(gymnasium.Env):
    """The first action takes 1, or takes 0.5 and sows. What is sown pays 10 at step 100."""

    observation_space, action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = self.sown = 0
        return np.float32([1, 0]), {}

    def step(self, action):
        self.time += 1
        self.sown = action if self.time == 1 else self.sown
        reward = {1: 1 - self.sown / 2, 100: 10.0 * self.sown}.get(self.time, 0.0)
        return np.float32([0, self.time / 100]), reward, self.time == 100, False, {}


def test_es_waits_for_a_late_reward():
    assert score("es", Harvest, steps=60_000) == 10.5


class Lives(fastrl.CompiledEnv):
    """Half of the episodes last 10 steps and half 400, whatever is done."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Box(-1, 1, (1,))
    state: ClassVar = {"left": np.int64}

    def reset(self, rng):
        self.left = 10 if rng.random() < 0.5 else 400

    def step(self, action, rng):
        self.left -= 1
        return 1.0, self.left == 0

    def observe(self, obs):
        obs[0] = self.left / 400


def test_trainings_mean_return_favours_no_length_of_episode():
    returns = read_metrics(fastrl.train("ppo", Lives, steps=300_000, eval_every=0, **QUIET).path)["return_mean"]
    assert np.mean(returns[len(returns) // 4 :]) == pytest.approx(205, abs=25)


class Plant(Counter):
    """One step, which costs the distance of the action from 700,000 in millions."""

    def step(self, action):
        return np.zeros(1, np.float32), -abs(float(action[0]) / 1e6 - 0.7), True, False, {}


def test_wide_bounds_are_bounds():
    assert score("ppo", lambda: Plant(action_space=spaces.Box(0, 1e6, (1,))), steps=30_000) > -0.05


@pytest.mark.parametrize("agent", ["dqn", "trpo", "ppo", "es"])
@pytest.mark.slow
def test_a_warm_start_loses_nothing_and_its_policy_is_the_first_best(agent):
    first = fastrl.train(agent, "CartPole-v1", target_return=490, steps=3_000_000, eval_episodes=200, **QUIET)
    later = fastrl.train(agent, "CartPole-v1", init=first.path, steps=2048, seed=9, eval_episodes=200, **QUIET)
    assert later.summary["eval_return"] > 440 and later.summary["best_eval_return"] > 475


@pytest.mark.slow
def test_wide_es_keeps_a_task_that_it_has_solved():
    assert score("es", "CartPole-v1", preset="wide", steps=40_000_000) > 475
