import numpy as np
import pytest
import torch
from gymnasium import spaces

import fastrl
from fastrl import UsageError
from tests.toys import Doors, Noise

SIZES = {
    "dqn": {"warmup_steps": 16, "num_envs": 2},
    "bootdqn": {"warmup_steps": 16, "num_envs": 2, "heads": 3},
    "ppo": {"batch_steps": 32, "num_envs": 2},
    "es": {"population": 4},
}
OBS, MASKS = np.float32([[0], [1], [2]]), ~np.eye(3, dtype=bool)


def trained(folder, agent, env, **options):
    options = {"steps": 64, "hidden": 8, "eval_episodes": 2, "quiet": True} | SIZES[agent] | options
    return fastrl.load(fastrl.train(agent, env, out=folder.mktemp(agent), **options).path)


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    return {agent: trained(tmp_path_factory, agent, Doors, action_mask=True) for agent in SIZES}


@pytest.mark.parametrize("agent", SIZES)
def test_act_takes_one_observation_a_list_a_tensor_or_none_and_obeys_the_mask(masked, agent):
    policy, only = masked[agent], np.eye(3, dtype=int)
    for observations in (OBS, OBS.tolist(), torch.tensor(OBS)):
        assert policy.act(observations, action_mask=only).tolist() == [0, 1, 2]
    assert np.shape(action := policy.act(OBS[0], [0, 0, 1])) == () and action == 2
    assert policy.act(OBS[:0], only[:0]).shape == (0,)
    for mask, message in ((None, "needs one"), (0 * only, "allows no action"), (only[:2], "shape")):
        with pytest.raises(UsageError, match=message):
            policy.act(OBS, mask)


def test_q_values_come_for_every_head_and_explain_the_action_and_the_value(masked):
    assert (heads := masked["bootdqn"].q_values(OBS)).shape == (3, 3, 3) and heads.std(1).min() > 0
    policy = masked["dqn"]
    legal = np.where(MASKS, policy.q_values(OBS)[:, 0], -np.inf)
    assert (policy.act(OBS, MASKS) == legal.argmax(1)).all() and policy.q_values(OBS[0]).shape == (1, 3)
    np.testing.assert_allclose(policy.value(OBS, MASKS), legal.max(1), rtol=1e-5)


def test_samples_follow_the_probabilities(masked):
    chances = masked["ppo"].probabilities(OBS[0], MASKS[0])
    draws = masked["ppo"].act(np.zeros((4000, 1)), np.tile(MASKS[0], (4000, 1)), deterministic=False)
    assert chances[0] == 0 == (draws == 0).sum() and chances.sum() == pytest.approx(1)
    np.testing.assert_allclose(np.bincount(draws) / 4000, chances, atol=0.03)


def test_a_value_is_in_the_envs_reward_units(tmp_path_factory):
    policy = trained(tmp_path_factory, "ppo", lambda: Doors(reward=1000), action_mask=True, steps=320)
    np.testing.assert_allclose(policy.value(OBS), 1000, rtol=0.05)


@pytest.mark.parametrize(("agent", "output"), [("dqn", "probabilities"), ("ppo", "q_values"), ("es", "value")])
def test_a_policy_says_what_it_cannot_give(masked, agent, output):
    with pytest.raises(UsageError, match="has no"):
        getattr(masked[agent], output)(OBS)


@pytest.mark.parametrize(
    ("space", "lossy"),
    [
        (spaces.Box(0, 255, (4, 4, 1), np.uint8), [np.full((2, 4, 4, 1), value) for value in (0.5, np.nan, 256)]),
        (spaces.Box(-9, 9, (2,), np.int8), [np.array([[256, 0]]), np.array([[np.nan, 0]])]),
        (spaces.Discrete(16), [np.eye(16, dtype=np.float32)[3], np.eye(16)[:2], np.array([16]), np.array([0.5])]),
    ],
)
def test_a_lossy_cast_is_refused(tmp_path_factory, space, lossy):
    policy = trained(tmp_path_factory, "es", lambda: Noise(space, spaces.Discrete(2)), net="mlp", steps=8)
    assert policy.act(space.sample()) in (0, 1)
    for observations in lossy:
        with pytest.raises(UsageError):
            policy.act(observations)


def test_dict_observations_come_as_a_list_too_and_may_hold_their_mask(tmp_path_factory):
    space = spaces.Dict(x=spaces.Box(0, 1, (2,)), action_mask=spaces.Box(1, 1, (3,), np.int8))
    policy = trained(tmp_path_factory, "ppo", lambda: Noise(space, spaces.Discrete(3)), action_mask=True)
    rows = [{"x": torch.rand(2), "action_mask": mask} for mask in np.eye(3, dtype=np.int8)]
    assert policy.act(rows).tolist() == [0, 1, 2] and policy.act(rows[1]) == 1
