"""The exploration bonus: what it counts, what it adds for each agent, that it ends, and what it lets agents find."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

import fastrl
from fastrl.agents.onpolicy import maths
from fastrl.runs.metrics import read_metrics
from tests.replay.test_storage import everything
from tests.toys import Chain, Counter, agent_of, evolve, run_until

AGENTS = ["dqn", "bootdqn", "trpo", "ppo", "es"]


def bonus_of(env, **options):
    with agent_of("ppo", env, **options) as agent:
        return agent.bonus


def test_the_bonus_is_beta_over_the_root_of_the_visits_to_a_cell_with_an_action():
    bonus = bonus_of(Counter, exploration_bonus=2, exploration_steps=100)
    bonus.calibrate(tensor([[-10.0], [10.0]]))  # cells are 10 wide
    obs, action = tensor([[0.0], [4], [-4], [1], [1], [6]]), tensor([0, 0, 0, 0, 1, 0])
    assert bonus.rewards(obs, action, bonus.beta(0)).tolist() == [1, 1, 1, 1, 2, 2]
    assert bonus.rewards(obs[4:], action[4:], bonus.beta(75)).tolist() == pytest.approx([0.5 / 2**0.5] * 2)
    assert bonus.beta(100) == bonus.beta(10**9) == 0


@given(st.integers(-20, 20))
def test_the_hash_does_not_depend_on_the_units(exponent):
    obs, action, buckets = torch.randn(50, 4), torch.randint(2, (50,)), []
    for unit in (1, 2.0**exponent):
        bonus = bonus_of("CartPole-v1")
        bonus.calibrate(unit * obs)
        buckets.append((bonus.visit(unit * obs, action), bonus.counts.nonzero()))
    torch.testing.assert_close(*buckets)


def test_replay_keeps_the_envs_rewards_and_a_batch_gets_the_centred_bonuses_of_its_windows(either_path):
    options = {"num_envs": 1, "n_step": 2, "gamma": 0.5, "warmup_steps": 10**9}
    with agent_of("dqn", lambda: Counter(9), **options) as agent:
        replay, bonus = run_until(agent, 6).replay, agent.bonus
    replay.columns["bucket"][:3], bonus.counts[:3] = tensor([0, 1, 2]), tensor([1.0, 4, 16])
    batch, beta = replay.read(tensor([0, 1])), tensor([4.0]).double()
    bonus.add_to(batch, beta)  # so the bonuses are 4, 2 and 1, and those of the windows' first steps have a mean of 3
    assert batch.reward.tolist() == [1.5 + 1 - 0.5, 1.5 - 1 - 1]
    assert replay.read(tensor([0, 1])).reward.tolist() == [1.5, 1.5]


def test_intrinsic_advantages_are_standardised_sums_of_the_centred_bonuses_to_come():
    sums = tensor([-1 - 0.95 + 2 * 0.95**2, -1 + 2 * 0.95, 2])
    found = maths.intrinsic_advantages(tensor([[1.0], [1], [4]]), None)
    torch.testing.assert_close(found, (sums - sums.mean()) / sums.std(), atol=0, rtol=0.01)
    assert not maths.intrinsic_advantages(torch.ones(3, 2), None).any()


def test_es_moves_towards_rare_behaviour_while_all_returns_tie():
    start = evolve("MountainCar-v0", 0).actor.model.params
    assert evolve("MountainCar-v0", 2, episode_cap=50, exploration_bonus=0).actor.model.params.equal(start)
    assert not evolve("MountainCar-v0", 2, episode_cap=50).actor.model.params.equal(start)


@pytest.mark.parametrize("agent", AGENTS)
def test_it_is_reported_and_fades_to_nothing_and_never_enters_a_return(agent):
    options = {"steps": 12_000, "exploration_steps": 6000, "report_every": 1000, "eval_every": 0, "quiet": True}
    metrics = read_metrics(fastrl.train(agent, Counter, **options).path)
    assert max(metrics["intrinsic_reward"]) > 0 == metrics["intrinsic_reward"][-1]
    assert set(metrics["return_mean"]) == {3}


def test_afterwards_q_learning_draws_the_envs_own_rewards():
    with agent_of("dqn", Counter, n_step=1, warmup_steps=100, exploration_steps=500) as agent:
        assert len(run_until(agent, 300).replay.batch.reward.unique()) > 1
        assert (run_until(agent, 600).replay.batch.reward == 1).all()
        assert (everything(agent.replay.storage).reward == 1).all()


@pytest.mark.parametrize("agent", AGENTS)
def test_a_restored_agent_goes_on_exactly(agent):
    with agent_of(agent, Chain) as first, agent_of(agent, Chain) as second:
        second.load_state_dict(copy.deepcopy(run_until(first, 2048).state_dict()))
        steps = first.env.steps + 1024
        states = [(run_until(each, steps).actor.state_dict(), each.bonus.state_dict()) for each in (first, second)]
    assert states[0][1]["counts"].sum() > 0
    torch.testing.assert_close(*states, atol=0, rtol=0)


@pytest.mark.learns
@pytest.mark.parametrize("prize", [1e-3, 1e3])
def test_dqn_finds_a_prize_that_random_play_never_reaches(prize):
    options = {"env_kwargs": {"prize": prize}, "target_return": 0.9 * prize, "steps": 150_000, "quiet": True}
    assert fastrl.train("dqn", Chain, action_mask=False, **options).summary["reached_target"]


@pytest.mark.learns
@pytest.mark.parametrize("agent", ["ppo", "trpo"])
@pytest.mark.parametrize(("bonus", "score"), [({}, 1), ({"exploration_bonus": 0}, 0)])
@pytest.mark.slow
def test_a_policy_gradient_finds_that_prize_only_with_the_bonus(agent, bonus, score):
    assert (
        fastrl.train(agent, Chain, action_mask=False, eval_every=0, threads=1, quiet=True, **bonus).summary[
            "eval_return"
        ]
        == score
    )
