"""The causes of collapses in trpo and ppo, each beside the default that removes it."""

import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit

import fastrl
from fastrl.agents.onpolicy import maths
from tests.toys import Counter, agent_of


def clock(length):
    """Shows the age of its episode, which times out at `length`."""
    return TimeLimit(Counter(length + 1, action_space=spaces.Box(-1, 1, (1,))), length)


def ages_seen(length, batches, **options):
    """Returns the ages [batches, steps] that 16 envs show in batches of 10 steps each."""
    seen = []
    with agent_of("ppo", functools.partial(clock, length), num_envs=16, batch_steps=160, **options) as agent:
        for _ in range(batches):
            agent.collect()
            seen.append(agent.rollout.obs[:-1].flatten().numpy().copy())
    return np.stack(seen)


@pytest.mark.parametrize(("stagger", "quarters"), [(False, 1), (True, 4)])
def test_envs_in_step_show_a_batch_one_part_of_an_episode(stagger, quarters):
    assert {len(set(ages // 10)) for ages in ages_seen(40, 12, stagger=stagger)[6:]} == {quarters}


def test_long_episodes_show_a_batch_few_beginnings():
    whole, cut = (ages_seen(160, 48, short_episodes=longest)[32:] for longest in (0, 20))
    assert (whole == 0).sum(1).mean() <= 1.1 and (cut == 0).sum(1).min() >= 4
    assert cut.max() == 159  # the other envs still play to the end


@pytest.mark.slow
def test_a_policy_that_keeps_the_pole_up_still_knows_how_to_raise_it():
    schedule = {"steps": 350_000, "eval_every": 25_000, "eval_episodes": 2}
    run = fastrl.train("trpo", "CartpoleSwingup-v1", threads=1, quiet=True, **schedule)
    returns = np.genfromtxt(run.path / "metrics.csv", delimiter=",", names=True)["eval_return"]
    assert returns[~np.isnan(returns)][-4:].min() > 750


def test_a_mean_beyond_its_bounds_is_pulled_back_though_every_sample_is_clipped():
    mean, noise = torch.tensor([[3.0], [0.5], [-2.0]]).repeat(4000, 1), torch.randn(12_000, 1)
    advantage = maths.bound_advantage(mean, mean + noise, torch.tensor([-1.0]), torch.tensor([1.0]))
    assert (advantage * noise[:, 0]).view(-1, 3).mean(0).tolist() == pytest.approx([-2, 0, 1], abs=0.15)


@pytest.mark.parametrize(("held", "spread"), [(0.0, 4.0), (0.5, (8 + 128) ** 0.5)])
def test_fresh_noise_cancels_out_and_held_noise_pushes(held, spread):
    with agent_of("ppo", "Pendulum-v1", held_noise=held, log_std=0.0) as agent:
        noise = agent.actor.exploration(agent.stream, 16, 4000)
    assert [float(noise.std()), float(noise.sum(0).std())] == pytest.approx([1, spread], rel=0.05)
