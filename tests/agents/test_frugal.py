"""`--preset frugal` takes every kind of task, keeps the objective, and learns from few steps."""

import functools

import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from benchmarks import frugal, suite
from fastrl.runs.config import resolve
from tests.agents.test_presets import OBJECTIVE
from tests.toys import Noise, agent_of, run_until

AGENTS = ["dqn", "bootdqn", "trpo", "ppo"]
PICTURE = spaces.Box(0, 255, (3, 36, 36), np.uint8)
OBSERVATIONS = {
    "vector": spaces.Box(0, 1, (3,)),
    "state": spaces.Discrete(5),
    "grid": spaces.Box(0, 1, (1, 5, 5)),
    "image": PICTURE,
    "mixed": spaces.Dict({"picture": PICTURE, "speed": spaces.Box(0, 1, (2,))}),
}


def tasks(agent, kind):
    others = [spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 3])] * ("dqn" not in agent)
    return [functools.partial(Noise, OBSERVATIONS[kind], actions) for actions in (spaces.Discrete(2), *others)]


@pytest.mark.parametrize("kind", OBSERVATIONS)
@pytest.mark.parametrize("agent", AGENTS)
def test_it_learns_sooner_and_more_often_for_the_same_objective(agent, kind):
    for env in tasks(agent, kind):
        tuned, sparing = (resolve(agent, {"env": env, "preset": name}).table() for name in ("tuned", "frugal"))
        first_update = "warmup_steps" if "dqn" in agent else "batch_steps"
        assert all(sparing[name] < tuned[name] for name in ("num_envs", first_update))
        assert sparing.get("replay_ratio", 3) >= 3 * tuned.get("replay_ratio", 1)
        assert [sparing.get(name) for name in OBJECTIVE] == [tuned.get(name) for name in OBJECTIVE]


@pytest.mark.slow
@pytest.mark.parametrize("kind", OBSERVATIONS)
@pytest.mark.parametrize("agent", AGENTS)
def test_it_has_updated_after_512_steps(agent, kind):
    for env in tasks(agent, kind):
        with agent_of(agent, env, preset="frugal", threads=1) as built:
            assert run_until(built, 512).updates and built.env.steps == 512
            built.check()


def test_a_batch_grows_with_the_envs_that_are_given():
    assert resolve("ppo", {"env": "CartPole-v1", "preset": "frugal", "num_envs": 64}).config.batch_steps == 64 * 32


@pytest.mark.learns
@pytest.mark.slow
@pytest.mark.parametrize("agent", AGENTS)
def test_most_whole_runs_end_on_a_good_policy(agent):
    """With such small batches, a few runs in a hundred end in a dip."""
    env, score = ("Acrobot-v1", -120) if "dqn" in agent else ("Pendulum-v1", -400)
    runs = [fastrl.train(agent, env, preset="frugal", eval_every=0, threads=1, quiet=True, seed=x) for x in range(3)]
    assert sum(run.summary["eval_return"] > score for run in runs) >= 2


def test_the_benchmark_finds_the_first_mark_that_passes():
    row = suite.Row("ppo", "CartPole-v1", 0, 1)
    assert frugal.steps_needed(row, "frugal", 0, most=1000) == 512
    assert frugal.steps_needed(row._replace(score=501), "frugal", 0, most=600) is None
