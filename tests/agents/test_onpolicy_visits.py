"""Counting visits in ppo and trpo: when it begins and ends, its advantages, and what it lets the agents learn."""

import copy

import pytest
import torch
from torch import tensor

import fastrl
from fastrl.agents.onpolicy.visits import closes_a_loop, grid_axes
from fastrl.agents.repeats import is_paid, usual_reward
from tests.toys import Chain, Cliff, Yard, agent_of, run_until

pytestmark = pytest.mark.filterwarnings("ignore:Chain gives an action mask")


@pytest.mark.parametrize(
    ("rewards", "usual"),
    [([0, 0, 0, 0, 1], 0), ([-1, -10, -10, -1, -1], -1), ([-1, -1, -1, -1, 20], -1), ([1, 1, 1, 1, 1], 0), ([], 0)],
)
def test_the_usual_reward_is_nothing_or_the_cost_of_a_step(rewards, usual):
    assert usual_reward(tensor(rewards, dtype=torch.float32)) == usual


def test_an_end_is_pay_only_where_it_stops_a_cost():
    reward, terminated = tensor([-1.0, -1, -5, 0, 2]), tensor([False, True, True, True, False])
    assert is_paid(reward, terminated, -1.0).tolist() == [False, True, False, True, True]
    assert is_paid(reward, terminated, 0.0).tolist() == [False, False, False, False, True]


def test_a_loop_lies_within_one_episode_of_one_env():
    places = tensor([[1, 2], [2, 1], [1, 3], [2, 1], [2, 3]])
    ends = tensor([[False, False], [False, False], [True, False], [False, False]])
    assert closes_a_loop(places, ends).T.tolist() == [[False, True, False, True], [False, False, True, True]]


def test_a_grid_does_not_depend_on_the_units_of_the_observations():
    obs, units = torch.randn(50, 6, generator=torch.Generator().manual_seed(1)), torch.logspace(-4, 6, 6)
    obs[:, 2] = 0
    torch.testing.assert_close(obs @ grid_axes(obs), (obs * units) @ grid_axes(obs * units), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("env", "options", "expected"),
    [
        (Chain, {}, "observations and loops"),
        (Chain, {"env_kwargs": {"cost": 0.1}}, "observations and loops"),
        (Chain, {"env_kwargs": {"slip": 0.3}}, "observations"),
        (Chain, {"env_kwargs": {"last": 2}}, "nothing"),
        (Chain, {"count_visits": False}, "nothing"),
        (Chain, {"preset": "classic"}, "nothing"),
        (Yard, {}, "cells"),
        (Yard, {"env_kwargs": {"bump": 0.0}}, "nothing"),
        (Yard, {"env_kwargs": {"graded": 1.0}}, "nothing"),
        *((env, {}, "nothing") for env in ("CartPole-v1", "Pendulum-v1", "Acrobot-v1", "Fruit-v0")),
    ],
)
def test_what_is_counted(env, options, expected):
    with agent_of("ppo", env, **options) as agent:
        agent.iterate()
    visits = agent.visits
    counted = "cells" if visits.axes is not None else "observations" + " and loops" * visits.avoids_loops
    assert (counted if visits.active else "nothing") == expected


def test_advantages_by_hand():
    with agent_of("ppo", Chain, num_envs=1, batch_steps=4) as agent:
        rollout = agent.rollout
        rollout.obs[:, 0] = torch.eye(40)[[0, 0, 0, 1, 0]]
        rollout.action[:, 0, 0] = tensor([2, 2, 0, 3])
        rollout.outputs[2, 0] = tensor([5.0, 1, 1, 1]).log()
        rollout.done[3] = rollout.terminated[3] = True
        advantages = agent.visits.advantages(rollout)
    # Cell 0 has four visits and cell 1 has one. The last step loses the episode there.
    onward = tensor([0.9**2 * (0.5 - 0.9), 0.9 * (0.5 - 0.9), 0.5 - 0.9, -1])
    untried = tensor([0.5**0.5 - 0.5, 0.5**0.5 - 0.5, 1 - 0.5, 1 - 1])
    loops = tensor([-0.5 + 0.7 * (-0.5 + 0.7 * 0.5), -0.5 + 0.7 * 0.5, 0.5, 0])
    expected = 50 * onward + 10 * untried + 0.5 * loops - 0.1 * tensor([1 / 4, 1 / 4, 5 / 8, 1 / 4]).log()
    torch.testing.assert_close(advantages, expected - expected.mean())


def test_counting_ends_once_rewards_are_common():
    with agent_of("ppo", Chain, env_kwargs={"last": 8}) as agent:
        assert run_until(agent, 4000).visits.active
        assert not run_until(agent, 80_000).visits.active and not agent.state_dict()["visits"]


def test_a_trained_policy_is_not_sent_exploring():
    with agent_of("ppo", Chain) as agent:
        agent.start_from(agent.actor.state_dict())
        assert not run_until(agent, 1).visits.active


@pytest.mark.parametrize("steps", [0, 4096])
@pytest.mark.parametrize("env", [Chain, Yard])
def test_a_restored_agent_goes_on_exactly(env, steps):
    with agent_of("ppo", env) as first, agent_of("ppo", env) as second:
        second.load_state_dict(copy.deepcopy(run_until(first, steps).state_dict()))
        assert all(run_until(agent, 8192).visits.active for agent in (first, second))
        assert first.actor.model.params.equal(second.actor.model.params)


@pytest.mark.parametrize(
    ("agent", "env", "steps", "score"),
    [("ppo", Cliff, 100_000, -45), ("ppo", Yard, 200_000, 9), ("trpo", Yard, 200_000, 9)],
)
def test_a_penalty_ends_exploration_unless_visits_are_counted(agent, env, steps, score):
    def final(**options):
        return fastrl.train(agent, env, steps=steps, seed=0, threads=1, quiet=True, **options).summary["eval_return"]

    assert final(count_visits=False) < score < final()
