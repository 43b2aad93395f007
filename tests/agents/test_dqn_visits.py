"""Counting visits: when it begins, what it does to actions and targets, and what it lets the agent learn."""

import contextlib
import copy
from typing import ClassVar

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import tensor

import fastrl
from fastrl.envs.base import Step
from tests.toys import Chain, agent_of, run_until, torch_path

pytestmark = pytest.mark.filterwarnings("ignore:Chain gives an action mask")
SMALL = {"num_envs": 8, "warmup_steps": 160, "batch_size": 16, "capacity": 200, "hidden": (8,), "n_step": 3}
SMALL |= {"action_mask": True, "env_kwargs": {"last": 6, "max_episode_steps": 25}}


class Gallery(fastrl.CompiledEnv):
    """Action 0 leaves with a prize, action 1 shows a picture that has never been seen, and the others do nothing."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(4)
    max_episode_steps = 30
    state: ClassVar = {"picture": np.float64}

    def reset(self, rng):
        self.picture = rng.random()

    def step(self, action, rng):
        if action == 1:
            self.picture = rng.random()
        return 1.0 * (action == 0), action == 0

    def observe(self, obs):
        obs[0] = self.picture


@contextlib.contextmanager
def counting(**options):
    """Gives an agent that counts from its first step."""
    with agent_of("dqn", Chain, count_visits=True, **options) as agent:
        agent.visits.switch(True)
        yield agent


def store(agent, cell, reward=0.0, terminated=False, done=False):
    """Takes all envs to a cell."""
    envs = agent.env.num_envs
    obs, mask = torch.eye(40)[[cell] * envs], agent.env.action_mask
    flags = (tensor([flag] * envs) for flag in (terminated, done or terminated))
    step = Step(obs, tensor([reward] * envs), *flags, obs)._replace(action_mask=mask, final_action_mask=mask)
    agent.visits.arrive(step, agent.replay.store(torch.zeros(envs, dtype=torch.int64), step).final)


@pytest.mark.parametrize(
    ("env", "options", "begins"),
    [
        (Chain, {}, True),
        (Chain, {"count_visits": False}, False),
        (Chain, {"env_kwargs": {"slip": 0.3}}, False),
        (Chain, {"env_kwargs": {"cost": 0.01}}, True),
        (Chain, {"env_kwargs": {"cost": 0.01, "last": 2}}, False),
        ("DeepSea-v0", {}, False),
        ("CartPole-v1", {}, False),
    ],
)
def test_it_begins_only_where_unpaid_loops_are_no_matter_of_chance(env, options, begins):
    with agent_of("dqn", env, **options) as agent:
        assert run_until(agent, 3000).visits.active == begins


def test_a_worn_out_action_gives_way_to_the_other_legal_ones_in_three_envs_of_four(either_path):
    with counting(num_envs=4, action_mask=True) as agent:
        store(agent, 0)
        taken = torch.stack([agent.visits.steer(torch.zeros(4, dtype=torch.int64)) for _ in range(7)], 1).tolist()
        assert taken[2] == [0] * 7
        for actions in (taken[0], taken[1], taken[3]):
            assert actions[:2] == [0, 0] and sorted(actions[2:4]) == [1, 2] and actions[4] == 0
        store(agent, 0, reward=1.0)
        assert agent.visits.steer(torch.zeros(4, dtype=torch.int64)).tolist() == [0] * 4


def test_targets_by_hand(either_path):
    with counting(num_envs=1, n_step=2, gamma=0.5) as agent:
        for step in [(1,), (1,), (2,), (1, 8.0, True), (3,), (4, 0.0, False, True), (5,), (6,)]:
            store(agent, *step)
        agent.actor.reward_scale.fill_(4)
        batch = agent.visits.shape(agent.replay.read(torch.arange(5)))
    bonus = 12 * (1 - 0.5 * 0.97) / 4
    expected = [
        (0.97 * bonus, 0.25 * 0.97 * 0.85),  # a first visit, and then a loop
        (0.85 * 0.97 * bonus, 0.25 * 0.85 * 0.97),
        (0.97 * bonus + 0.97 * 0.5 * 8, 0),  # the next episode's first observation earns nothing
        (8, 0),
        (0.97 * bonus * 500 / 501, 0.25 * 0.97 * 0.97),  # and nor does a timeout's last
    ]
    torch.testing.assert_close(torch.stack([batch.reward, batch.discount], 1), tensor(expected))


def test_where_steps_have_a_cost_a_loop_costs_five_times_as_much_and_nothing_else_changes(either_path):
    with counting(num_envs=1, n_step=2, gamma=0.5) as agent:
        agent.visits.usual.fill_(-2)
        for step in [(1, -2.0), (1, -2.0), (2, -2.0), (1, 0.0), (3, -2.0), (4, -2.0)]:
            store(agent, *step)
        batch = agent.visits.shape(agent.replay.read(torch.arange(3)))
    assert batch.reward.tolist() == [-3 - 8, -3 - 8, -2] and batch.discount.tolist() == [0.25] * 3


def test_the_bonus_shrinks_with_the_visits_of_all_envs_and_episodes(either_path):
    with counting(num_envs=2, gamma=0.0) as agent:
        bonuses = []
        for step in [(1,), (2, 0.0, True), (1,), (2,), (1,)]:
            store(agent, *step)
            bonuses.append(float(agent.replay.columns["novelty"][agent.replay.current[0]]))
    assert bonuses == pytest.approx([12 / 2**0.5, 12 / 2**0.5, 12 / 4**0.5, -1, -1])


def state_of(agent):
    state = agent.state_dict()
    assert state["visits"]
    return copy.deepcopy([state["actor"], state["visits"], state["replay"]["storage"], state["replay"]["columns"]])


@pytest.mark.parametrize("cost", [0.0, 0.25])
def test_kernels_count_and_steer_as_torch_does(cost):
    results, changes = [], {"warmup_steps": 10**9, "env_kwargs": SMALL["env_kwargs"] | {"cost": cost}}
    for path in (contextlib.nullcontext(), torch_path()):
        with path, counting(**SMALL | changes) as agent:
            agent.visits.usual.fill_(-cost)
            results.append(state_of(run_until(agent, 800)))
    torch.testing.assert_close(*results)


def test_the_fused_loop_learns_as_the_stepwise_one_does():
    with agent_of("dqn", Chain, **SMALL) as fused, agent_of("dqn", Chain, **SMALL) as stepwise:
        stepwise._driver = None
        torch.testing.assert_close(*(state_of(run_until(agent, 640)) for agent in (fused, stepwise)), atol=1e-4, rtol=0)


def test_a_restored_agent_goes_on_exactly():
    with agent_of("dqn", Chain, **SMALL) as first, agent_of("dqn", Chain, **SMALL) as second:
        second.load_state_dict(copy.deepcopy(run_until(first, 400).state_dict()))
        torch.testing.assert_close(*(state_of(run_until(agent, 800)) for agent in (first, second)), atol=0, rtol=0)


@pytest.mark.parametrize(("options", "share"), [({"count_visits": False}, 0), ({}, 1)])
@pytest.mark.parametrize("prize", [1e-3, 1e3])
def test_it_finds_a_prize_that_random_play_never_reaches(prize, options, share):
    run = fastrl.train("dqn", Chain, env_kwargs={"prize": prize}, steps=60_000, seed=0, quiet=True, **options)
    assert run.summary["eval_return"] == pytest.approx(share * prize)


@pytest.mark.parametrize("seed", range(4))
def test_endless_novelty_does_not_outbid_a_prize(seed):
    with agent_of("dqn", Gallery, seed=seed) as agent:
        assert run_until(agent, 15_000).visits.active
        assert agent.actor.act(torch.rand(8, 1)).tolist() == [0] * 8
