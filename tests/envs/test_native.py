import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

from fastrl import UsageError
from fastrl.backend import CPU, TORCH_CPU
from fastrl.envs.source import find
from fastrl.envs.tasks import TASKS

RELEASED = {"Fruit-v0": 1163.13, "DeepSea-v0": 385.1407, "CartPole-v1": 769.5201, "Pendulum-v1": -3986.1224}


def make(name, num_envs, seed=0, backend=CPU, **kwargs):
    return find(name, "native", kwargs).make(num_envs, seed, backend)


def random_actions(env):
    if env.spec.discrete:
        return torch.randint(env.spec.action_size, (env.num_envs,))
    return torch.randn(env.num_envs, 1) * 2


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", TASKS)
def test_passes_gymnasiums_checker(name):
    check_env(gymnasium.make(f"fastrl/{name}").unwrapped)


@pytest.mark.parametrize(("name", "total"), RELEASED.items())
def test_the_first_four_keep_the_trajectories_of_version_0_1(either_path, name, total):
    env, found = make(name, 3, seed=5, backend=either_path), 0.0
    env.reset()
    for t in range(250):
        step = env.step(torch.tensor([t % 2, t // 3 % 2, 1]) if env.spec.discrete else torch.full((3, 1), t % 3 - 1.0))
        found += float(step.reward.double().sum() + step.obs.flatten().double().cumsum(0).mean())
    assert found == pytest.approx(total, abs=1e-3)


@pytest.mark.parametrize("name", RELEASED)
def test_kernel_matches_tensor_path(name):
    fast = make(name, 7, max_episode_steps=25)
    plain = make(name, 7, backend=TORCH_CPU, max_episode_steps=25)
    torch.testing.assert_close(fast.reset(), plain.reset())
    for _ in range(200):
        actions = random_actions(fast)
        ours, theirs = fast.step(actions), plain.step(actions)
        torch.testing.assert_close(ours[:4], theirs[:4])
        torch.testing.assert_close(ours.final_obs[ours.done], theirs.final_obs[ours.done])
    np.testing.assert_allclose(fast.episodes.recent(), plain.episodes.recent(), atol=1e-4)


def test_fruit_starts_cover_their_ranges():
    obs = make("Fruit-v0", 4000).reset()
    assert obs.shape == (4000, 1, 10, 10) and obs.dtype == torch.float32
    assert (obs[:, 0, 0].sum(1) == 1).all() and (obs[:, 0, 9].sum(1) == 3).all() and obs.sum() == 4 * 4000
    assert obs[:, 0, 0].argmax(1).bincount().min() > 330
    assert (obs[:, 0, 9].argmax(1) + 1).unique().tolist() == list(range(1, 9))


@pytest.mark.parametrize("chase", [True, False])
def test_fruit_pays_on_the_eighth_step_and_can_always_be_won(either_path, chase):
    env = make("Fruit-v0", 500, backend=either_path)
    obs = env.reset()
    column = obs[:, 0, 0].argmax(1)
    for t in range(8):
        basket = obs[:, 0, 9].argmax(1) + 1
        step = env.step((column - basket).sign() + 1 if chase else torch.zeros(500, dtype=torch.long))
        assert (step.terminated == (t == 7)).all() and (t == 7 or not step.reward.any())
        obs = step.obs
    assert (step.reward == (1 if chase else torch.where(column <= 2, 1, -1))).all()
    assert (step.final_obs[:, 0, 8].argmax(1) == column).all()


def test_deep_sea_has_one_best_path_whatever_the_seed():
    paths = torch.arange(64)[:, None] >> torch.arange(6) & 1

    def returns(seed, **kwargs):
        env = make("DeepSea-v0", 64, seed, size=6, **kwargs)
        env.reset()
        total = sum(env.step(paths[:, t].clone()).reward.double() for t in range(6))
        assert env.episodes.recent()[:, 1].tolist() == [6] * 64
        return total

    best, second = returns(0).topk(2).values
    assert (best, second) == (pytest.approx(0.99), 0)
    assert returns(0).argmax() == returns(1).argmax() != returns(0, mapping_seed=1).argmax()


def play_beside_gymnasium(ours, name, choose, atol):
    """Compares each step of an episode with Gymnasium's from that state. Returns whether it terminated."""
    theirs, done = gymnasium.make(name), False
    assert (ours.env.observation_space, ours.env.action_space) == (theirs.observation_space, theirs.action_space)
    obs, _ = ours.reset()[0].numpy(), theirs.reset()
    while not done:
        theirs.unwrapped.state = np.array([ours.rows.records[field][0] for field in ours.env.state])
        step = ours.step(action := choose(obs))
        obs, reward, terminated, truncated, _ = theirs.step(action.numpy()[0])
        done = terminated or truncated
        assert (bool(step.terminated), bool(step.done)) == (terminated, done)
        np.testing.assert_allclose((step.final_obs if done else step.obs)[0], obs, atol=atol)
        assert float(step.reward) == pytest.approx(reward, abs=1e-5)
    return terminated


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_matches_gymnasium_step_for_step(either_path, name):
    ours = make(name, 1, backend=either_path)
    for _ in range(3):
        play_beside_gymnasium(ours, name, lambda _: random_actions(ours), atol=1e-6)


@pytest.mark.parametrize("name", ["Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"])
def test_the_plain_compiled_envs_match_gymnasium_step_for_step(name):
    """Pushing along the motion reaches the goal, and random actions time out."""
    ours = make(name, 1)

    def at_random(_):
        return random_actions(ours).clamp(min=-1, max=2 if ours.spec.discrete else 1)

    def pushing(obs):
        return at_random(obs).fill_((1 if obs[-1] >= 0 else -1) + ours.spec.discrete)

    assert [play_beside_gymnasium(ours, name, choose, atol=1e-5) for choose in (pushing, at_random)] == [True, False]


def test_vector_env_resets_on_the_step_after_an_end():
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(gymnasium.make_vec("fastrl/Fruit-v0", 16))
    first, _ = envs.reset(seed=1)
    kept = first.copy()
    steps = [envs.step(np.ones(16, int)) for _ in range(17)]
    assert [bool(step[2].all()) for step in steps] == [t in (7, 16) for t in range(17)]
    assert (steps[7][0][:, 0, 8].sum(1) == 1).all() and (steps[8][0][:, 0, 0].sum(1) == 1).all()
    assert not steps[8][1].any() and (steps[16][4]["episode"]["l"] == 8).all()
    assert envs.observation_space.contains(first)
    np.testing.assert_array_equal(first, kept)
    np.testing.assert_array_equal(envs.reset(seed=1)[0], kept)
    with pytest.raises(ValueError, match="from 0 to 2"):
        envs.step(np.full(16, 3))


@pytest.mark.parametrize("kwargs", [{"size": 2}, {"size": "ten"}, {"sise": 10}])
def test_bad_arguments_are_named(kwargs):
    with pytest.raises(UsageError, match=next(iter(kwargs))):
        make("Fruit-v0", 1, **kwargs)
