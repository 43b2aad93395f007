"""SAC learns, whatever the units, and has what every agent has."""

import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import fastrl
from fastrl import RunError, UsageError
from fastrl.cli import main
from fastrl.perf import profile
from fastrl.runs.config import resolve
from fastrl.runs.metrics import read_metrics
from tests.toys import MODES, Counter, Faulty, Noise, agent_of, run_until, same_policy, vector

BOX = spaces.Box(-1, 1, (1,))
QUIET = {"threads": 1, "quiet": True, "eval_every": 0}
SMALL = {"hidden": (32, 32), "critic_hidden": (32, 32), "batch_size": 64, "warmup_steps": 200, "lr": 3e-3}


def score(env, **options):
    return fastrl.train("sac", env, **QUIET | options).summary["eval_return"]


class Aim(gymnasium.Env):
    """One step, which costs the distance from a mark on the left or on the right. Its observation shows which."""

    action_space = spaces.Box(np.float32([100, -1]), np.float32([300, -1]))
    views = {
        "vector": spaces.Box(-np.inf, np.inf, (2,)),
        "image": spaces.Box(0, 255, (36, 36, 1), np.uint8),
        "dict": spaces.Dict(image=spaces.Box(0, 255, (8, 8, 1), np.uint8), other=spaces.Discrete(3)),
    }

    def __init__(self, view="vector", pay=1.0, unit=1.0):
        self.view, self.pay, self.unit, self.observation_space = view, pay, unit, self.views[view]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        return self.observe(), {}

    def observe(self):
        if self.view == "vector":
            return np.float32([self.side + 5, self.np_random.normal()]) * np.float32(self.unit)
        image = np.zeros((36, 36, 1) if self.view == "image" else (8, 8, 1), np.uint8)
        image[:4, 4 * self.side :][:, :4] = 255
        return image if self.view == "image" else {"image": image, "other": int(self.np_random.integers(3))}

    def step(self, action):
        return self.observe(), -self.pay * abs(float(action[0]) - 140 - 120 * self.side) / 60, True, False, {}


def own_net(shape, outputs):
    return nn.Sequential(nn.Linear(shape[0], outputs), nn.GELU())


@pytest.mark.learns
def test_it_swings_the_pendulum_up_and_a_warm_start_loses_nothing():
    first = fastrl.train("sac", "Pendulum-v1", steps=8000, **QUIET)
    assert first.summary["eval_return"] > -200
    assert score("Pendulum-v1", init=first.path, steps=2000, seed=9) > -200


@pytest.mark.learns
@pytest.mark.parametrize("units", [{"pay": 1e-6, "unit": 1e4}, {"pay": 1e6, "unit": 1e-5}], ids=["small pay", "large"])
@pytest.mark.slow
def test_units_do_not_matter(units):
    assert score(Aim, env_kwargs=units, steps=1000, **SMALL) > -0.1 * units["pay"]


@pytest.mark.learns
@pytest.mark.slow
@pytest.mark.parametrize(("view", "options"), [("image", {}), ("dict", {}), ("vector", {"net": own_net})])
def test_it_learns_through_a_torso(view, options):
    sizes = SMALL | {"batch_size": 32, "replay_ratio": 8, "lr": 1e-3}
    assert score(Aim, env_kwargs={"view": view}, steps=2400, **sizes | options) > -0.3


@pytest.mark.learns
@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"preset": "classic", "lr": 1e-3, "hidden": 64, "critic_hidden": (64, 64)}, {"replay": "rank"}]
)
def test_other_settings_learn(options):
    assert score("Pendulum-v1", steps=8000, **options) > -400


@pytest.mark.learns
@pytest.mark.parametrize(("truncate", "expected"), [(False, [350, 300, 200]), (True, [400, 400, 400])])
def test_values_are_returns_in_the_envs_units_and_go_on_after_a_timeout(truncate, expected):
    class Ring(Counter):
        """Its last observation is its first, so that the value there is learned."""

        def step(self, action):
            obs, *rest = super().step(action)
            return obs % 3, *rest

    options = SMALL | {"gamma": 0.5, "n_step": 2, "tau": 0.1, "lr_halving": 100}
    with agent_of("sac", lambda: Ring(3, truncate, 200.0, BOX), **options) as agent:
        values = run_until(agent, 1500).actor.value(torch.arange(3.0)[:, None])
    assert values.tolist() == pytest.approx(expected, rel=0.1)
    assert agent.actor.critics_used == (1 if truncate else 2)


class Ledge(fastrl.CompiledEnv):
    """Each step pays `wage`, and an action over 0.3 ends the episode."""

    observation_space, action_space, max_episode_steps = spaces.Box(0, 1, (1,)), BOX, 20
    state = {"time": np.int64}
    parameters = {"wage": 1.0}

    def reset(self, rng):
        self.time = 0

    def step(self, action, rng):
        self.time += 1
        return self.wage, action[0] > 0.3

    def observe(self, obs):
        obs[0] = self.time % 2


@pytest.mark.learns
@pytest.mark.slow
@pytest.mark.parametrize(("wage", "best"), [(1e-4, 20), (-1e-4, 1)])
def test_only_the_envs_reward_says_whether_to_stay_alive(wage, best):
    assert score(Ledge, env_kwargs={"wage": wage}, steps=5000) == pytest.approx(wage * best)


class Jackpot(Aim):
    """It pays nothing for its first 75 steps."""

    played = 0

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.played += 1
        return obs, reward * (self.played > 75), *rest


@pytest.mark.learns
@pytest.mark.slow
def test_huge_rewards_that_come_late_do_not_stop_it():
    assert score(Jackpot, env_kwargs={"pay": 1e9}, eval_env=Aim, steps=4000, **SMALL) > -0.1


def test_the_bonus_is_reported_and_fades_and_never_enters_a_return():
    options = SMALL | {"exploration_bonus": 1, "exploration_steps": 400, "replay_ratio": 8, "report_every": 100}
    metrics = read_metrics(fastrl.train("sac", lambda: Counter(action_space=BOX), steps=600, **QUIET | options).path)
    assert max(metrics["intrinsic_reward"]) > 0 == metrics["intrinsic_reward"][-1]
    assert set(metrics["return_mean"]) == {3}


@pytest.mark.learns
@pytest.mark.slow
def test_the_drift_finds_a_goal_that_needs_a_sustained_push():
    assert score("MountainCarContinuous-v0", steps=40_000) > 90


def test_only_every_fourth_env_drifts():
    with agent_of("sac", "Pendulum-v1", num_envs=8, warmup_steps=10**6) as agent:
        actions = run_until(agent, 8000).replay.storage.action[:8000].view(-1, 8)
    likeness = (actions[1:] * actions[:-1]).mean(0) / actions.square().mean(0)
    assert (likeness > 0.2).tolist() == [False, False, False, True] * 2


@pytest.mark.parametrize("mode", MODES)
def test_a_step_that_an_env_spends_on_resetting_is_no_transition(mode):
    env = vector(mode, *({"length": length, "action_space": BOX} for length in (2, 3)))
    with agent_of("sac", env, n_step=1, **SMALL | {"warmup_steps": 0}) as agent:
        batch = run_until(agent, 40).replay.sample()
    assert agent.updates and (batch.reward == 1).all() and (batch.next_obs == batch.obs + 1)[batch.discount > 0].all()


@pytest.mark.parametrize("net", ["mlp", own_net])
def test_it_learns_while_an_env_in_python_steps(monkeypatch, net):
    monkeypatch.setattr(fastrl.backend.machine, "usable_cpus", lambda: 2)
    learned, overlaps = threading.Event(), []

    class Waiting(Counter):
        def step(self, action):
            if agent.env.steps == 20:
                overlaps.append((learned.wait(60), threading.current_thread() is threading.main_thread()))
            return super().step(action)

    options = SMALL | {"net": net, "num_envs": 1, "warmup_steps": 10}
    with agent_of("sac", lambda: Waiting(action_space=BOX), **options) as agent:
        learn = run_until(agent, 20)._learn
        agent._learn = lambda *arguments: (learn(*arguments), learned.set())
        agent.iterate()
    assert overlaps == [(True, True)]


def test_a_loaded_policy_acts_samples_and_values_within_the_bounds():
    policy = fastrl.load(fastrl.train("sac", Aim, steps=16, eval_episodes=1, **QUIET).path)
    obs = np.zeros((500, 2), np.float32)
    greedy, sampled = policy.act(obs), policy.act(obs, deterministic=False)
    assert np.ptp(greedy[:, 0]) == 0 and 100 <= sampled[:, 0].min() < 120 and 280 < sampled[:, 0].max() <= 300
    assert (sampled[:, 1] == -1).all() and policy.value(obs).shape == (500,)


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        (spaces.Discrete(2), "discrete actions.*dqn"),
        (spaces.MultiBinary(2), "discrete actions.*Use ppo"),
        (spaces.Box(0, np.inf, (1,)), "without bounds"),
    ],
)
def test_actions_must_be_a_box_with_bounds(actions, message):
    with pytest.raises(UsageError, match=message):
        fastrl.train("sac", lambda: Noise(BOX, actions))


@pytest.mark.parametrize("replay", ["uniform", "proportional"])
def test_divergence_is_explained(either_path, replay):
    with pytest.raises(fastrl.Diverged, match="Lower --lr"):
        fastrl.train("sac", "Pendulum-v1", steps=600, replay=replay, **QUIET | SMALL | {"lr": 1e30})


def test_a_run_whose_env_failed_goes_on():
    options = QUIET | SMALL | {"warmup_steps": 20, "num_envs": 2, "threads": 2, "steps": 100, "eval_episodes": 1}
    with pytest.raises(RunError, match="fell over"):
        fastrl.train("sac", lambda: Faulty("raise", action_space=BOX), out="run", **options)
    resumed = fastrl.resume("run", env=lambda: Counter(action_space=BOX), quiet=True).summary
    assert (resumed["env_steps"], resumed["updates"]) == (100, 79)


@pytest.mark.slow
def test_a_torso_resumes_exactly():
    options = QUIET | SMALL | {"net": own_net, "replay_ratio": 2, "eval_episodes": 1}
    for out, steps in (("whole", 800), ("halves", 400)):
        fastrl.train("sac", "Pendulum-v1", steps=steps, out=out, **options)
    fastrl.resume("halves", steps=800, net=own_net, quiet=True)
    assert same_policy("whole", "halves")


@pytest.mark.parametrize("view", Aim.views)
def test_frugal_learns_sooner_and_more_often(view):
    tuned, frugal = (
        resolve("sac", {"env": Aim, "env_kwargs": {"view": view}, "preset": name}).config
        for name in ("tuned", "frugal")
    )
    assert frugal.warmup_steps < tuned.warmup_steps / 3 and frugal.replay_ratio == 4 * tuned.replay_ratio


def test_a_gpu_gets_larger_networks():
    for env in ("Pendulum-v1", Aim):
        on_cpu, on_gpu = (resolve("sac", {"env": env, "device": device}).config for device in ("cpu", "cuda"))
        assert on_gpu.critic_hidden > on_cpu.critic_hidden and on_gpu.hidden > on_cpu.hidden


@pytest.mark.slow
def test_the_commands_take_it(capsys):
    found = profile.run(resolve("sac", {"env": "Pendulum-v1"}), steps=2000, trace=None)
    assert found["phases"].keys() >= {"act", "env", "learn", "store"} and found["phases"]["learn"]["ceiling"]
    main("sweep sac --env Pendulum-v1 --steps 1200 --seeds 2 --jobs 1 --out sweep --quiet".split())
    main(["play", str(next(Path("sweep").glob("*/policy.safetensors")).parent), "--out", "a.gif"])
    main("bench --agent sac --repeats 2 --seconds 0.001".split())
    assert "update/sac" in capsys.readouterr().out and Path("a.gif").stat().st_size
