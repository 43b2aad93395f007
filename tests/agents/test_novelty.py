"""trpo and ppo explore while their envs earn nothing, and only then."""

import numpy as np
import pytest
import torch
from gymnasium.wrappers import TimeLimit

import fastrl
from fastrl.agents.onpolicy.novelty import distances, earned_nothing
from tests.toys import Counter, agent_of

EFFORT = np.array([0.0, 1.0, 0.25, 0.5])


@pytest.mark.parametrize("scale", [1e-5, 1, 1e6])
@pytest.mark.parametrize(
    ("reward", "lowest", "expected"),
    [
        ([0, 0, 0, 0], 0, True),
        ([-1, -1, -1, -1], -1, True),
        ([0, -0.1, -0.025, -0.05], -0.1, True),  # a price on effort
        ([-1, -3, -1.5, -2], -3, True),  # and a cost for each step
        ([0, 0, 1, 0], 0, False),
        ([1, 1, 1, 1], 0, False),  # paid at every step
        ([1, 0.9, 0.975, 0.95], 0, False),
        ([0, 0, 0, 0], -1, False),  # it avoids a penalty
        ([0, -0.1, -0.025, -0.05], -1, False),
        ([-1, -3, -1.51, -2], -3, False),  # the state matters too
    ],
)
def test_fixed_costs_and_a_price_on_effort_earn_nothing(reward, lowest, expected, scale):
    reward = scale * np.array(reward, np.float64)[:, None]
    assert earned_nothing(reward, EFFORT[:, None], np.ones((4, 1)), scale * lowest, 1.0).tolist() == [expected]


def test_a_step_that_is_spent_on_a_reset_is_no_reward():
    reward, valid = np.array([[-1.0, -1], [0, 0], [-1, -1]]), np.array([[1.0, 1], [0, 1], [1, 1]])
    assert earned_nothing(reward, np.zeros((3, 2)), valid, -1, 0).tolist() == [True, False]


def test_an_observation_is_as_new_as_its_distance_from_other_envs():
    inputs = torch.tensor([[0.0, 10], [1, 7], [3, 20]])[..., None]
    assert distances(inputs, torch.tensor([2, 3])).tolist() == [[7, 9], [6, 6], [4, 19]]


def test_an_env_is_idle_again_after_the_length_of_an_episode_without_reward():
    with agent_of("ppo", lambda: TimeLimit(Counter(99, reward=0.0), 12), num_envs=2, batch_steps=8) as agent:
        agent.collect()
        agent.rollout.reward[1, 0] = 1
        seen = [agent.novelty.idle(agent.rollout).tolist()]
        for _ in range(3):
            agent.collect()
            seen.append(agent.novelty.idle(agent.rollout).tolist())
    assert seen == [[False, True]] * 3 + [[True, True]]


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_dense_rewards_are_left_alone(env):
    def weights(bonus):
        with agent_of("trpo", env, novelty_bonus=bonus) as agent:
            for _ in range(3):
                agent.iterate()
        return agent.actor.model.params

    assert weights(0.5).equal(weights(0))


@pytest.mark.slow
def test_a_policy_that_pays_for_its_actions_keeps_still_unless_it_seeks_novelty():
    def final(**options):
        run = fastrl.train("trpo", "MountainCarContinuous-v0", steps=100_000, threads=1, quiet=True, **options)
        return run.summary["eval_return"]

    assert final(novelty_bonus=0) < 1 and final() > 90
