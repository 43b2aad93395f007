import contextlib
import math

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

import fastrl
from fastrl.agents.dqn import maths
from fastrl.runs.config import resolve
from tests.replay.test_storage import everything
from tests.toys import MODES, Counter, agent_of, play, run_until, torch_path, vector

IDLE = {"warmup_steps": 10**9, "n_step": 1}


def test_dueling_centres_the_advantages():
    assert maths.dueling_q(tensor([[1.0, 2, 6, 10]])).tolist() == [[8, 9, 13]]


def test_one_network_picks_and_the_other_values():
    select, value = tensor([[[0.0, 1], [1, 0]]] * 2), tensor([[[99.0, 4], [6, 99]]] * 2)
    assert maths.double_q_targets(tensor([1.0, 2]), tensor([0.5, 0]), select, value).tolist() == [[3, 4], [2, 2]]


def test_losses_are_masked_and_weighted():
    errors, mask, weight = tensor([[0.5, -3, 9]]), tensor([[True, True, False]]), tensor([2.0])
    assert maths.td_loss(errors, mask, weight, huber=True).tolist() == [[0.25, 5, 0]]
    assert maths.td_loss(errors, mask, weight, huber=False).tolist() == [[0.25, 9, 0]]


def test_the_vote_counts_heads_not_values_and_breaks_ties_at_random():
    assert maths.vote(tensor([[[0.0, 1, 0], [0, 1, 0], [99, 0, 0]]]), tensor([[0.99, 0, 0]])).tolist() == [1]
    picks = maths.vote(tensor([[[1.0, 0, 0], [0, 0, 1]]]).repeat(1000, 1, 1), torch.rand(1000, 3)).bincount()
    assert picks[1] == 0 and 440 < picks[0] < 560


@given(
    st.fixed_dictionaries(
        {
            "dueling": st.booleans(),
            "double": st.booleans(),
            "separate": st.booleans(),
            "heads": st.integers(1, 3),
            "prior_scale": st.sampled_from([0, 3]),
            "loss": st.sampled_from(["huber", "squared"]),
        }
    )
)
def test_the_kernels_update_matches_autograds(options):
    results, options = [], options | IDLE | {"mask_probability": 0.7, "hidden": (8, 8), "num_envs": 4}
    for path in (contextlib.nullcontext(), torch_path()):
        with path, agent_of("dqn", "CartPole-v1", **options) as agent:
            batch = everything(run_until(agent, 100).memory.storage)
            agent.learner.target.params.mul_(-1.5)
            errors = agent.learner.update(batch, torch.linspace(0.1, 1, len(batch.slot)))
            results.append((errors, tensor(float(agent.learner.loss)), agent.actor.online.grad))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("net", ["mlp", "fruit"])
def test_only_the_signal_into_the_torso_is_scaled_and_heads_are_averaged_once(net):
    with agent_of("bootdqn", "Fruit-v0", net=net, dueling=True, heads=3, lr=0, precision="float32", **IDLE) as agent:
        function, batch = agent.actor, everything(run_until(agent, 300).memory.storage)
        agent._act(agent._obs)  # evaluates the prior at the newest frames
        agent.learner.update(batch, torch.ones(len(batch.slot)))
        module = function.online.module
        with torch.no_grad():
            following = function.q(module(batch.next_obs)) + function.prior_q(batch.next_obs)
            targets = maths.double_q_targets(batch.reward, batch.discount, following, following)

        def scale_signal(out):
            out.register_hook(lambda grad: grad / math.sqrt(2))
            return out

        if net == "fruit":
            module.torso.register_forward_hook(lambda _, __, out: scale_signal(out))
            out = module(batch.obs)
        else:
            out = module(batch.obs, lambda layer, x: layer(scale_signal(x) if layer is module.layers[-1] else x))
        errors = maths.td_errors(function.q(out) + function.prior_q(batch.obs), batch.action, targets)
        loss = sum(torch.nn.functional.huber_loss(errors[:, k], torch.zeros(len(errors))) for k in range(3)) / 3
        expected = torch.autograd.grad(loss, list(module.parameters()))
        torch.testing.assert_close(function.online.split(function.online.grad), list(expected), atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("mode", MODES)
def test_no_reset_row_is_stored_and_a_timeout_bootstraps_from_its_last_observation(either_path, mode):
    with agent_of("dqn", vector(mode, {"truncate": True}), gamma=0.9, **IDLE) as agent:
        batch = everything(run_until(agent, 6).memory.storage)
    assert batch.obs[:, 0].tolist() == [0, 1, 2] * 2 and batch.next_obs[:, 0].tolist() == [1, 2, 3] * 2
    q = 10 * (batch.next_obs[:, None] + 1)
    assert float(maths.double_q_targets(batch.reward, batch.discount, q, q)[2]) == pytest.approx(37)


@pytest.mark.parametrize(
    "options", [{}, {"replay": "rank", "entry": "td"}, {"heads": 3, "prior_scale": 1, "normalize": True}]
)
@pytest.mark.parametrize(("truncate", "values"), [(False, [1.75, 1.5, 1]), (True, None)])
def test_learns_the_true_values(truncate, values, options):
    options |= {"gamma": 0.5, "n_step": 1, "warmup_steps": 100, "target_every": 100, "epsilon_end": 1, "lr": 3e-3}
    with agent_of("dqn", lambda: Counter(truncate=truncate), lr_halving=2000, **options) as agent:
        function = run_until(agent, 6000).actor
        x = function.encode(torch.arange(4.0)[:, None])
        q = function.q(function.online(x)) + (function.prior_q(x) if function.prior else 0)
    expected = 1 + 0.5 * q[1:].amax(-1, keepdim=True) if truncate else tensor(values)[:, None, None]
    torch.testing.assert_close(q[:3], expected.expand_as(q[:3]), atol=0.05, rtol=0)


def test_periods_and_ratios_count_steps_whatever_the_number_of_envs(monkeypatch):
    options = {"num_envs": 8, "target_every": 501, "warmup_steps": 80, "batch_size": 32, "replay_ratio": 4}
    with agent_of("dqn", "CartPole-v1", epsilon_start=1, epsilon_end=0, epsilon_steps=20_160, **options) as agent:
        copies = []
        monkeypatch.setattr(agent.learner, "copy_target", lambda: copies.append(agent.env.steps))
        run_until(agent, 10_080)
    assert len(copies) == 20 and agent.updates == 1250 and agent.epsilon == 0.5


def test_the_target_starts_equal_and_the_prior_never_moves():
    with agent_of("bootdqn", "CartPole-v1", warmup_steps=100, target_every=10**6) as agent:
        start, prior = agent.actor.online.params.clone(), agent.actor.prior.params.clone()
        run_until(agent, 500)
        assert agent.learner.target.params.equal(start) and not agent.actor.online.params.equal(start)
        assert agent.actor.prior.params.equal(prior) and not prior.equal(start)
    with agent_of("bootdqn", "CartPole-v1", prior_scale=0) as agent:
        assert agent.actor.prior is None


def test_each_env_follows_one_head_for_an_episode_and_masks_are_bernoulli():
    with agent_of("bootdqn", "Fruit-v0", net="mlp", num_envs=64, mask_probability=0.25, **IDLE) as agent:
        heads = []
        for _ in range(16):
            heads.append(agent._heads.clone())
            agent.iterate()
        batch, function = everything(agent.memory.storage), agent.actor
    heads = torch.stack(heads)
    assert (heads[:8] == heads[0]).all() and (heads[8:] == heads[8]).all() and (heads[0] != heads[8]).sum() > 35
    q = function.q(function.online(batch.obs)) + function.prior_q(batch.obs)
    assert q[batch.slot, heads.ravel()].argmax(-1).equal(batch.action)
    assert batch.mask.float().mean() == pytest.approx(0.25, abs=0.02)


def test_rewards_are_clipped_for_learning_only_and_enter_at_their_clipped_td_error():
    options = {"clip_rewards": True, "entry": "td", "alpha": 1, "priority_clip": 0.9, "replay": "proportional"}
    with agent_of("dqn", lambda: Counter(reward=7.0), num_envs=2, **options, **IDLE) as agent:
        batch = everything(run_until(agent, 12).memory.storage)
    assert (batch.reward == 1).all() and agent.metrics()["return_mean"] == 21
    np.testing.assert_allclose(
        agent.memory.sampler.priorities[batch.slot], agent.learner.errors(batch).clamp(max=0.9), atol=1e-5
    )


def test_overlap_changes_no_result():
    weights = []
    for overlap in (False, True):
        with agent_of("dqn", "CartPole-v1", backend="envpool", threads=2, overlap=overlap, warmup_steps=200) as agent:
            weights.append(run_until(agent, 1000).actor.online.params)
    assert weights[0].equal(weights[1])


@pytest.mark.parametrize("replay", ["uniform", "rank"])
def test_divergence_stops_the_run_and_keeps_finite_weights(replay):
    with pytest.raises(fastrl.RunError, match="finite"):
        fastrl.train("dqn", "CartPole-v1", lr=1e30, replay=replay, steps=5000, eval_every=0, out="run", quiet=True)
    assert fastrl.load("run")._actor.online.params.isfinite().all()


def test_classic_presets():
    atari, fruit = (
        resolve(a, {"env": e, "preset": "classic"}).table() for a, e in (("dqn", "Pong-v5"), ("bootdqn", "Fruit-v0"))
    )
    expected = {"net": "nature", "hidden": [512], "replay": "rank", "alpha": 0.7, "beta_start": 0.5, "entry": "td"}
    expected |= {"dueling": True, "double": True, "n_step": 1, "gamma": 0.99, "sort_every": 500_000, "clip_norm": 10}
    assert expected.items() <= atari.items()
    assert {"net": "fruit", "hidden": [100], "heads": 5, "steps": 8000, "double": True}.items() <= fruit.items()
    proportional = resolve("dqn", {"env": "Pong-v5", "preset": "classic", "replay": "proportional"}).config
    assert (proportional.alpha, proportional.beta_start) == (0.6, 0.4)


@pytest.mark.parametrize(("options", "size"), [({"preset": "classic"}, 3_293_863), ({}, 154_631)])
def test_atari_networks_reduce_their_error_on_a_batch(options, size):
    small = {"capacity": 500, "num_envs": 1, "entry": "max", "lr": 2e-5}
    with agent_of("dqn", "Pong-v5", **options, **small, **IDLE) as agent:
        batch = everything(run_until(agent, 16).memory.storage)
        errors = [agent.learner.update(batch, torch.ones(16)).mean() for _ in range(12)]
    assert agent.actor.online.size == size and min(errors[6:]) < 0.8 * errors[0]


def test_bootdqn_learns_fruit():
    run = fastrl.train("bootdqn", "Fruit-v0", target_return=0.95, steps=20_000, quiet=True)
    assert run.summary["reached_target"]
    assert play(fastrl.load(run.path), gymnasium.make("fastrl/Fruit-v0"), 100) > 0.85


@pytest.mark.parametrize(
    ("backend", "replay"), [("envpool", "rank"), ("native", "proportional"), ("native", "uniform")]
)
def test_dqn_learns_cartpole(backend, replay):
    run = fastrl.train(
        "dqn", "CartPole-v1", backend=backend, replay=replay, target_return=475, steps=300_000, quiet=True
    )
    assert run.summary["reached_target"]
    assert play(fastrl.load(run.path), gymnasium.make("CartPole-v1"), 5) > 400


def test_priors_explore_a_deep_sea_where_epsilon_does_not():
    options = {"env_kwargs": {"size": 14}, "target_return": 0.98, "steps": 40_000, "quiet": True}
    assert fastrl.train("bootdqn", "DeepSea-v0", **options).summary["reached_target"]
    assert not fastrl.train("dqn", "DeepSea-v0", **options).summary["reached_target"]
