"""An id gives Gymnasium's env, and a faster backend stands in only where it is the same task.

The comparisons of Box2D's and MuJoCo's ids run where Gymnasium's extras of those names are installed.
"""

import collections
import dataclasses

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import SyncVectorEnv, VectorWrapper

import fastrl
from fastrl import UsageError, make_envs
from fastrl.envs.options import EnvOptions
from fastrl.envs.source import find
from fastrl.envs.standins import SAME_TASK, may_stand_in
from fastrl.runs.scoring import find_env
from tests.toys import Counter

BRIEF = {"steps": 32, "batch_steps": 32, "num_envs": 2, "eval_episodes": 2, "quiet": True}


def family(*words):
    names = [name for name in SAME_TASK if name in gymnasium.registry]
    return [name for name in names if any(word in gymnasium.spec(name).entry_point for word in words)]


def twins(name, size):
    """Returns Gymnasium's env and a batch on the backend that stands in, once their spaces and limits agree."""
    try:
        env = gymnasium.make(name, disable_env_checker=True)
    except gymnasium.error.DependencyNotInstalled as error:
        pytest.skip(str(error))
    env.reset(seed=0)
    env.action_space.seed(0)
    fast, slow = make_envs(name, size), find(name, "gymnasium")
    assert not fast.spec.difference(slow.spec) and fast.spec.actions == slow.spec.actions
    assert fast.time_limit == env.spec.max_episode_steps and fast.spec.masked == slow.spec.masked
    return env, fast


def assert_same_mean(first, second):
    error = np.sqrt(np.var(first, 0) / len(first) + np.var(second, 0) / len(second))
    assert (np.abs(np.mean(first, 0) - np.mean(second, 0)) <= 4.5 * error + 1e-4).all()


def test_gymnasium_still_registers_each_task_as_it_was_compared():
    assert [name for name in SAME_TASK if not may_stand_in(name)] == []


def put_in_state(name, env, obs):
    """Gives Gymnasium's env the state that an observation shows."""
    if name.startswith("Pendulum"):
        env.state = np.array([np.arctan2(obs[1], obs[0]), obs[2]])
    elif name.startswith("Acrobot"):
        env.state = np.array([*np.arctan2(obs[[1, 3]], obs[[0, 2]]), *obs[4:]])
    elif not hasattr(env, "data"):
        env.state = obs
    elif name.startswith("InvertedDouble"):
        env.set_state(np.array([obs[0], *np.arctan2(obs[1:3], obs[3:5])]), obs[5:8])
    elif name.startswith("Reacher"):
        env.set_state(np.array([*np.arctan2(obs[2:4], obs[:2]), *obs[4:6]]), np.array([*obs[6:8], 0, 0]))
    elif name.startswith("Pusher"):
        slide = env.data.qpos[7:9] + (obs[17:19] - env.get_body_com("object")[:2])[::-1]
        env.set_state(np.array([*obs[:7], *slide, 0, 0]), np.array([*obs[7:14], 0, 0, 0, 0]))
    else:
        hidden = 0 if name.startswith("Inverted") else 1 if name.startswith(("Half", "Hopper", "Walker")) else 2
        position, velocity = np.split(np.array([*[0] * hidden, *obs]), [env.model.nq, env.model.nq + env.model.nv])[:2]
        env.set_state(position, velocity)


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize("name", family("classic_control", "mujoco"))
def test_a_step_from_an_equal_state_is_equal(name):
    env, fast = twins(name, 50)
    obs = fast.reset().double().numpy()
    assert_same_mean(obs, [env.reset()[0] for _ in obs])
    robot, actions = hasattr(env.unwrapped, "data"), [env.action_space.sample() for _ in obs]
    tolerance = 0.02 if robot else 1e-4  # envpool has its own version of MuJoCo, whose contacts differ a little
    for _ in range(1 if robot else 25):
        step = fast.step(torch.tensor(np.array(actions)))
        for row, action in enumerate(actions):
            env.reset()
            put_in_state(name, env.unwrapped, obs[row])
            following, reward, terminated, _, _ = env.step(action)
            ours = (step.final_obs if step.done[row] else step.obs)[row]
            assert np.isclose(ours.numpy(), following, rtol=tolerance, atol=tolerance).mean() >= 0.95
            assert float(step.reward[row]) == pytest.approx(reward, rel=tolerance, abs=tolerance)
            assert step.terminated[row] == terminated
        obs = step.obs.double().numpy()


@pytest.mark.parametrize("name", family("frozen_lake", "cliffwalking"))
def test_transitions_follow_gymnasiums_table(name):
    env, fast = twins(name, 100)
    state, seen = fast.reset().argmax(1), collections.defaultdict(collections.Counter)
    for _ in range(90):
        step = fast.step(action := torch.randint(4, (100,)))
        following = torch.where(step.done[:, None], step.final_obs, step.obs).argmax(1)
        for row in zip(*(x.tolist() for x in (state, action, following, step.reward, step.terminated)), strict=True):
            seen[row[:2]][row[2:]] += 1
        state = step.obs.argmax(1)
    for (state, action), outcomes in seen.items():
        for outcome, count in outcomes.items():
            chance = sum(p for p, *result in env.unwrapped.P[state][action] if tuple(result) == outcome)
            assert chance and abs(count - chance * outcomes.total()) <= 2.5 * outcomes.total() ** 0.5


@pytest.mark.parametrize(
    "name", ["Blackjack-v1", *(pytest.param(name, marks=pytest.mark.slow) for name in family("box2d"))]
)
def test_random_play_earns_and_lasts_as_much(name):
    size, steps = {"Blackjack-v1": (2000, 9), "CarRacing-v3": (8, 20)}.get(name, (50, 100))
    env, fast = twins(name, size)
    theirs, ours, playing = np.zeros((size, 2)), np.zeros((size, 2)), np.ones(size, bool)
    fast.reset()
    for _ in range(steps):
        step = fast.step(torch.tensor(np.array([env.action_space.sample() for _ in range(size)])))
        ours += playing[:, None] * np.stack([step.reward.numpy(), np.ones(size)], 1)
        playing &= ~step.done.numpy()
    for total in theirs:
        env.reset()
        for _ in range(steps):
            _, reward, terminated, _, _ = env.step(env.action_space.sample())
            total += (reward, 1)
            if terminated:
                break
    assert_same_mean(ours, theirs)


@pytest.mark.parametrize("name", ["Maze-v0", "Fruit-v0", "CartPole-v1", "Hopper-v5", "Pong-v5", "ALE/Pong-v5"])
def test_a_users_id_is_the_users_env(name, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, name, EnvSpec(name, Counter, kwargs={"reward": 7}))
    (env := make_envs(name)).reset()
    assert env.step([0]).reward == 7


def test_a_run_on_a_users_id_is_not_scored_on_envpools_env_of_that_name(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(gymnasium.registry, "Snake-v1", EnvSpec("Snake-v1", Counter))
        policy = fastrl.load(fastrl.train("ppo", "Snake-v1", **BRIEF).path)
    with pytest.raises(UsageError, match="Import the module that registers it"):
        find_env(policy)


@pytest.mark.filterwarnings("ignore:.*out of date")
def test_a_users_id_is_the_users_env_for_evaluation_too(monkeypatch):
    def seven():
        return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1", max_episode_steps=1), lambda _: 7)

    monkeypatch.setitem(gymnasium.registry, "CartPole-v0", EnvSpec("CartPole-v0", seven))
    run = fastrl.train("ppo", "CartPole-v1", backend="envpool", eval_env="CartPole-v0", **BRIEF)
    assert run.summary["eval_return"] == 7


@pytest.mark.parametrize("change", [{"max_episode_steps": 7}, {"kwargs": {"is_slippery": False}}])
def test_an_id_that_was_registered_again_keeps_its_changes(change, monkeypatch):
    entry = dataclasses.replace(gymnasium.spec("FrozenLake-v1"), **change)
    monkeypatch.setitem(gymnasium.registry, "FrozenLake-v1", entry)
    assert find("FrozenLake-v1").backend == "gymnasium" and find("FrozenLake-v1", "envpool").backend == "envpool"


ONCE_RETIRED = pytest.mark.skipif(gymnasium.__version__.startswith("1.1."), reason="Gymnasium 1.1 still has this env")


@pytest.mark.parametrize(
    ("name", "kwargs", "backend"),
    [
        ("FrozenLake-v1", {"is_slippery": False}, "gymnasium"),
        ("Pendulum-v1", {"g": 9.81}, "gymnasium"),
        ("CartPole-v1", {"max_episode_steps": -1}, "gymnasium"),
        ("CartPole-v1", {"max_episode_steps": 900}, "native"),
        ("CliffWalking-v1", {"is_slippery": True}, "envpool"),
        ("Hopper-v5", {"healthy_reward": 2.0}, "envpool"),
        pytest.param("Hopper-v3", {}, "envpool", marks=ONCE_RETIRED),
    ],
)
def test_the_arguments_choose_the_backend(name, kwargs, backend):
    assert find(name, kwargs=kwargs).backend == backend


def test_an_argument_reaches_gymnasium_and_one_that_nobody_has_is_refused():
    (env := make_envs("FrozenLake-v1", 20, env_kwargs={"is_slippery": False})).reset()
    assert env.step([2] * 20).obs.argmax(1).tolist() == [1] * 20
    for name in ("CartPole-v1", "FrozenLake-v1", "Fruit-v0", "Catch-v0"):
        with pytest.raises(UsageError, match="nonsense"):
            find(name, kwargs={"nonsense": 1})


def test_blackjack_is_read_as_gymnasium_gives_it_unless_a_saved_policy_read_envpools_array():
    policy = fastrl.load(fastrl.train("ppo", "Blackjack-v1", **BRIEF).path)
    assert policy.act(gymnasium.make("Blackjack-v1").reset(seed=0)[0]) in (0, 1) and policy.spec.shape == (45,)
    older = find(lambda: type("Cards", (Counter,), {"observation_space": spaces.Box(0, 31, (3,), np.int32)})()).spec
    source = find("Blackjack-v1", "envpool", options=EnvOptions(saved_layout=older.observations))
    assert source.make(2, 0).reset().shape == (2, 3)


class Mission(spaces.Space):
    def __init__(self):
        super().__init__(dtype=str)

    def __eq__(self, other):
        return isinstance(other, Mission)


class GridLike(gymnasium.Env):
    """Shows what the minigrid package's Empty-5x5 does, apart from the picture."""

    observation_space = spaces.Dict(
        direction=spaces.Discrete(4), image=spaces.Box(0, 255, (7, 7, 3), np.uint8), mission=Mission()
    )
    action_space = spaces.Discrete(7)

    def reset(self, **_):
        return {"direction": 0, "image": np.zeros((7, 7, 3), np.uint8), "mission": "get to the green goal square"}, {}

    def step(self, action):
        return self.reset()[0], 1.0, True, False, {}


@pytest.mark.parametrize(
    "build", [GridLike, lambda: VectorWrapper(SyncVectorEnv([GridLike] * 2, autoreset_mode="SameStep"))]
)
def test_a_mission_is_read_alike_as_a_string_and_as_envpools_bytes(build):
    def start(env, saved):
        source = find(env, options=EnvOptions(saved_layout=saved.observations))
        assert not saved.difference(source.spec)
        (envs := source.make(2, 0)).reset()
        return envs.step(torch.tensor([6, 6])).obs[:, 4 + 7 * 7 * 3 :]

    name = "MiniGrid-Empty-5x5-v0"
    for trained in (find(name).spec, find(build).spec):
        assert start(name, trained).equal(start(build, trained)) and start(name, trained)[0, 0] == ord("g")


def test_a_policy_from_envpools_minigrid_takes_the_packages_observations():
    policy, obs = fastrl.load(fastrl.train("ppo", "MiniGrid-Empty-5x5-v0", **BRIEF).path), GridLike().reset()[0]
    as_bytes = obs | {"mission": np.frombuffer(obs["mission"].encode().ljust(96, b"\0"), np.uint8)}
    assert (policy.probabilities([obs, obs]) == policy.probabilities([as_bytes, as_bytes])).all()
    assert policy.act(obs) == policy.act(as_bytes)
    with pytest.raises(UsageError, match="longer than 96"):
        policy.act(obs | {"mission": "go " * 40})
