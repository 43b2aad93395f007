import dataclasses
import importlib
import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import fastrl
from fastrl.cli import main
from fastrl.envs.options import EnvOptions
from fastrl.envs.spec import Spec
from fastrl.runs import consent
from fastrl.runs.rule import Rule
from fastrl.sweeps.statistics import spread, verdict
from tests.toys import Doors, Raft


def test_a_policy_its_run_the_command_and_its_rule_play_the_same_episodes(capsys):
    run = fastrl.train("ppo", "CartPole-v1", steps=1, quiet=True, eval_episodes=2)
    policy, score = fastrl.load(run), fastrl.evaluate(run, episodes=300, seed=4)
    main(["eval", str(run.path), "--episodes", "300", "--seed", "4", "--json"])
    assert json.loads(capsys.readouterr().out) == score
    assert fastrl.evaluate(lambda obs: policy.act(obs), "CartPole-v1", episodes=300, seed=4) == score
    assert score["eval_return_se"] == pytest.approx(np.std(score["returns"], ddof=1) / 300**0.5)
    assert fastrl.evaluate(policy, episodes=300, seed=5)["returns"] != score["returns"]


class Lottery(gymnasium.Env):
    """Pays what it drew at the reset, after more steps and draws for a higher action."""

    observation_space, action_space = spaces.Discrete(3, start=5), spaces.Discrete(2, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prize, self.steps = self.np_random.random(), 0
        return 6, {}

    def step(self, action):
        self.steps += 1 + 0 * self.np_random.random()
        return 6, self.prize * (self.steps >= action), self.steps >= action, False, {}


def test_rules_meet_the_same_episodes_however_they_play():
    short, long = (fastrl.evaluate(lambda obs, less=less: obs - less, Lottery, episodes=260) for less in (5, 4))
    assert short["returns"] == long["returns"] and len(set(short["returns"])) == 260


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 255, (9, 10, 3), np.uint8),
        spaces.Box(0, 255, (2, 9, 10, 3), np.uint8),
        spaces.Box(0, 1000, (2, 5, 5), np.int32),
        spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [-2, 0]]),
        spaces.Dict(
            a=spaces.Box(0, 255, (9, 9, 3), np.uint8), b=spaces.Tuple([spaces.MultiBinary(3), spaces.Discrete(4)])
        ),
    ],
)
def test_a_rule_gets_observations_in_the_envs_own_space(space):
    space.seed(0)
    spec = Spec.of("Env", space, spaces.Discrete(2), options=EnvOptions(dict_images=False))
    raw, seen = gymnasium.vector.utils.batch_space(space, 3).sample(), []
    Rule(lambda obs: seen.append(obs) or [0, 1, 0], spec).act(torch.tensor(spec.encode(raw)))
    np.testing.assert_equal(seen[0], raw)


def test_a_rule_may_take_the_mask_and_must_keep_to_it():
    assert fastrl.evaluate(lambda obs, mask: mask.argmax(1), Doors, episodes=5)["episodes"] == 5
    with pytest.raises(fastrl.UsageError, match="the mask forbids"):
        fastrl.evaluate(lambda obs, mask: mask.argmin(1), Doors, episodes=5)


def test_a_second_argument_with_a_default_keeps_it():
    spec, mask = Spec.of("Env", spaces.Discrete(2), spaces.Discrete(2)), torch.tensor([[True, True]])
    spec = dataclasses.replace(spec, masked=True)
    for rule in (lambda obs, door=1: [door], lambda obs, *, door=1: [door], lambda obs, mask=None: mask[:, 0]):
        assert Rule(rule, spec).act(torch.eye(2)[:1], mask).tolist() == [1]


def test_an_env_given_as_its_class_gets_the_runs_arguments():
    run = fastrl.train("ppo", Raft, env_kwargs={"max_episode_steps": 1}, steps=1, quiet=True, eval_episodes=2)
    assert fastrl.evaluate(run, Raft, episodes=5) == fastrl.evaluate(run, episodes=5)


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (lambda obs: 1, "gets a batch"),
        (lambda obs: obs[:, 0], "no action of"),
        (None, "a function together with an env"),
    ],
)
def test_a_rule_that_gives_no_actions_is_refused(rule, words):
    with pytest.raises(fastrl.UsageError, match=words):
        fastrl.evaluate(rule, "CartPole-v1")


def test_a_rule_for_one_observation_fails_with_a_note_on_batches():
    with pytest.raises(ValueError, match="truth value") as caught:
        fastrl.evaluate(lambda obs: 1 if obs[2] > 0 else 0, "CartPole-v1", episodes=7)
    assert "a batch of observations, here 7" in caught.value.__notes__[0]


def test_a_sweep_is_no_policy_and_offers_one_of_its_runs():
    fastrl.train("ppo", "CartPole-v1", steps=1, quiet=True, eval_episodes=2, out="grid/lr=1/seed-4")
    Path("grid/sweep.toml").touch()
    with pytest.raises(fastrl.UsageError, match=r"grid is a sweep\. Name one of its runs, such as grid/lr=1/seed-4"):
        fastrl.evaluate("grid")


def test_a_run_whose_env_is_in_another_folder_says_where_to_work():
    with pytest.raises(fastrl.UsageError, match=r"name it: --env boutique:Shop.*Work in the folder"):
        consent.require_env("boutique:Shop", "env", "run")
    Path("boutique.py").touch()
    importlib.invalidate_caches()
    with pytest.raises(fastrl.UsageError, match=r"env='boutique:Shop'\.$"):
        consent.require_env("boutique:Shop", "env", "run")


def test_a_sweep_names_its_winner_and_says_whether_that_is_clear():
    a, b, c = ({"group": name, "eval_return": spread([x - 1, x, x + 1])} for name, x in (("a", 0), ("b", 9), ("c", 7)))
    assert verdict([a, b]) == "Best: b. Its interval lies above all the others."
    assert verdict([a, b, c]).startswith("Best: b, but its interval overlaps that of c.")
