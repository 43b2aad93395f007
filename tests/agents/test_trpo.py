import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, tensor

import fastrl
from fastrl import RunError
from fastrl.agents.trpo import maths, update
from fastrl.backend import CPU, TORCH_CPU
from fastrl.nets.distributions import Categorical, Gaussian
from fastrl.runs.folder import read_metrics
from fastrl.seeding import Stream
from tests.toys import MODES, Counter, Faulty, agent_of, play, vector

ENVS = ["Pendulum-v1", "CartPole-v1"]


def own_net(shape, outputs):
    return nn.Sequential(nn.Linear(shape[0], 5), nn.LayerNorm(5), nn.GELU(), nn.Linear(5, outputs))


def torch_twin(outputs, log_std):
    if len(log_std):
        return torch.distributions.Independent(torch.distributions.Normal(outputs, log_std.exp()), 1)
    return torch.distributions.Categorical(logits=outputs)


@pytest.mark.parametrize(
    ("terminated", "done", "expected"),
    [(False, True, [2.168, 1.52, 0.8]), (False, False, [2.168, 1.52, 0.8]), (True, True, [0.71, -0.1, -1])],
)
def test_advantages_at_a_timeout_an_edge_and_a_termination(either_path, terminated, done, expected):
    flags = [tensor([[False], [False], [last]]) for last in (terminated, done)]
    two = torch.full((3, 1), 2.0)
    assert maths.advantages(torch.ones(3, 1), two, two, *flags, 0.9, 1, either_path)[:, 0].tolist() == pytest.approx(
        expected, abs=1e-6
    )


@given(st.integers(1, 20), st.integers(1, 5))
def test_the_scan_kernel_matches_torch(steps, envs):
    terms, carry = torch.randn(steps, envs), torch.rand(steps, envs)
    plain = maths.discounted_sums(terms.clone(), carry, TORCH_CPU)
    torch.testing.assert_close(maths.discounted_sums(terms, carry, CPU), plain)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("truncate", "last"), [(True, 37 - 30), (False, 1 - 30)])
def test_no_reset_row_is_learned_from_and_a_timeout_keeps_its_observation(mode, truncate, last):
    steps = 8 if mode == AutoresetMode.NEXT_STEP else 6
    with agent_of("trpo", vector(mode, {"truncate": truncate}), batch_steps=steps, gamma=0.9, gae_lambda=0) as agent:
        agent.critic = lambda x: 10 * (x[:, 0] + 1)
        agent.collect()
        x, _, advantage, _ = agent.samples()
    assert x[:, 0].tolist() == [0, 1, 2] * 2 and advantage.tolist() == pytest.approx([9, 8, last] * 2)


def test_without_a_critic_only_whole_episodes_of_this_policy_count():
    with agent_of("trpo", Counter, preset="classic", num_envs=1, batch_steps=8, gamma=0.5, normalize=False) as agent:
        for _ in range(2):
            agent.iterate()
            x, _, returns, _ = agent.samples()
            assert x[:, 0].tolist() == [0, 1, 2] * 2 and returns.tolist() == [1.75, 1.5, 1] * 2
        assert {"batch_episodes": 2, "batch_return": 3, "batch_length": 3}.items() <= agent.metrics().items()
    with (
        agent_of("trpo", "Pendulum-v1", critic=False, batch_steps=64) as agent,
        pytest.raises(RunError, match="No episode"),
    ):
        agent.iterate()


@pytest.mark.parametrize("backend", ["native", "envpool", "gymnasium"])
def test_the_episode_cap_is_a_timeout(backend):
    with agent_of("trpo", "Pendulum-v1", backend=backend, num_envs=2, batch_steps=40, episode_cap=5) as agent:
        agent.iterate()
    assert agent.metrics()["batch_length"] == 5 and not agent.rollout.terminated.any()


def test_conjugate_gradient():
    matrix = tensor([[4.0, 1], [1, 3]])
    assert maths.conjugate_gradient(matrix.mv, tensor([1.0, 2]), 10, 1e-10, CPU).tolist() == pytest.approx(
        [1 / 11, 7 / 11]
    )
    assert not maths.conjugate_gradient(matrix.mv, torch.zeros(2), 10, 0, CPU).any()


@pytest.mark.parametrize("family", [Gaussian, Categorical])
def test_distributions_match_torch(family):
    extra = 3 if family is Gaussian else 0
    old, new = ((torch.randn(6, 3, requires_grad=True), torch.randn(extra, requires_grad=True)) for _ in range(2))
    ours, theirs, weight = family(*old), torch_twin(*old), torch.randn(6)
    action = theirs.sample()
    torch.testing.assert_close(ours.log_prob(action), theirs.log_prob(action))
    torch.testing.assert_close(ours.kl(family(*new)), torch.distributions.kl_divergence(theirs, torch_twin(*new)))
    torch.testing.assert_close(ours.entropy(), theirs.entropy().mean())
    torch.testing.assert_close(
        ours.score(action, weight), torch.autograd.grad(weight @ theirs.log_prob(action), old, materialize_grads=True)
    )


def test_samples_follow_the_distributions():
    stream = Stream(0, CPU)
    assert Gaussian.noise(stream, tensor([0.5, 2]).log(), 40_000, 2).std(0).tolist() == pytest.approx(
        [0.5, 2], rel=0.02
    )
    picks = Categorical.pick(tensor([0.2, 0.8]).log(), Categorical.noise(stream, torch.empty(0), 40_000, 2))
    assert picks.float().mean() == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize("env", ENVS)
@pytest.mark.parametrize("net", ["mlp", own_net])
def test_fisher_products_match_an_explicit_fisher_matrix(either_path, env, net):
    with agent_of("trpo", env, net=net, hidden=(4, 3)) as agent:
        actor, model, x = agent.actor, agent.actor.model, torch.randn(9, *agent.env.spec.shape)
    model.params.normal_(std=0.5)

    def distribution(flat):
        parts = flat[: model.size].split([weight.numel() for weight in model.weights.values()])
        weights = {name: part.view_as(w) for (name, w), part in zip(model.weights.items(), parts, strict=True)}
        return torch_twin(torch.func.functional_call(model.module, weights, (x,)), flat[model.size :])

    old = distribution(model.params.clone())
    fisher = torch.autograd.functional.hessian(
        lambda flat: torch.distributions.kl_divergence(old, distribution(flat)).mean(), model.params.clone()
    )
    product, identity = update.fisher_product(actor, x, 0.1), torch.eye(len(fisher))
    torch.testing.assert_close(
        torch.stack([product(v) for v in identity]), fisher + 0.1 * identity, atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize("env", [*ENVS, "Hopper-v5"])
@pytest.mark.parametrize("options", [{}, {"delta": 1.0, "fisher_fraction": 0.02}, {"net": own_net}])
def test_every_accepted_step_is_within_delta_and_better(monkeypatch, env, options):
    improve, accepted = update.line_search, []

    def checked(actor, config, x, action, advantage, *rest):
        old, before = torch_twin(actor.model(x), actor.log_std.clone()), actor.model.params.clone()
        report = improve(actor, config, x, action, advantage, *rest)
        if not actor.model.params.equal(before):
            new = torch_twin(actor.model(x), actor.log_std)
            kl = torch.distributions.kl_divergence(old, new).mean()
            gain = ((new.log_prob(action) - old.log_prob(action)).exp() * advantage).mean() - advantage.mean()
            assert kl <= config.delta + 1e-6 and gain > 0 and (before[-1] != actor.model.params[-1])
            accepted.append(report)
            assert (report.kl, report.surrogate_gain) == pytest.approx((float(kl), float(gain)), abs=1e-4)
        return report

    monkeypatch.setattr(update, "line_search", checked)
    with agent_of("trpo", env, batch_steps=512, **options) as agent:
        for _ in range(8):
            agent.iterate()
    assert len(accepted) >= 6


@pytest.mark.parametrize("env", ENVS)
@pytest.mark.parametrize("case", ["too far", "worse", "flat", "zero"])
def test_a_rejected_or_empty_step_leaves_the_same_bits(monkeypatch, env, case):
    natural_step = update.natural_step

    def scaled(*args):
        old, step = natural_step(*args)
        return old, step * {"too far": 100, "worse": -0.5}.get(case, 1)

    monkeypatch.setattr(update, "natural_step", scaled)
    with agent_of("trpo", env, batch_steps=512) as agent:
        agent.collect()
        (x, action, advantage, _), before = agent.samples(), agent.actor.model.params.clone()
        advantage = {"flat": torch.full_like(advantage, 2.1), "zero": 0 * advantage}.get(case, advantage)
        report = agent.improve(x, action, maths.standardize(advantage))
    assert agent.actor.model.params.equal(before) and report[:3] == (0, 0, 0 if case in ("flat", "zero") else 10)


def test_delta_holds_and_then_falls():
    with agent_of("trpo", "Pendulum-v1", batch_steps=512, delta=0.04, delta_hold=512, cg_damping=0.01) as agent:
        for limit in (0.04, 0.02, 0.04 / 3, 0.01):
            agent.iterate()
            assert limit / 3 < agent.metrics()["kl"] <= limit


def test_the_env_gets_the_clipped_action_and_the_update_the_sample(monkeypatch):
    monkeypatch.setattr(Gaussian, "noise", lambda *_: tensor([9.0, -9]).expand(2, 1, 2))
    bounds = spaces.Box(np.float32([0, -3]), np.float32([5, -1]))
    with agent_of("trpo", lambda: Counter(action_space=bounds), num_envs=1, batch_steps=2) as agent:
        env = agent.env._envs.envs[0]
        agent.actor.model.params.zero_()
        agent.collect()
    assert env.actions[0].tolist() == [5, -3] and agent.samples()[1].tolist() == [[9, -9]] * 2


def test_the_normaliser_is_saved_and_acting_leaves_it_alone():
    class Swing(Counter):
        def step(self, action):
            _, *rest = super().step(action)
            return np.float32([90 + 20 * (self.count % 2)]), *rest

    run = fastrl.train("trpo", lambda: Swing(length=200), steps=1, num_envs=2, batch_steps=20, quiet=True)
    policy = fastrl.load(run.path)
    policy.act(np.full((50, 1), 900))
    assert float(policy._actor.encode(tensor([[110.0]]))) == pytest.approx(1.0, abs=1e-5)


def test_the_critic_fits_returns_of_any_size():
    with agent_of("trpo", "Pendulum-v1", critic_epochs=20) as agent:
        critic, x = agent.critic, torch.randn(1024, 3)
        critic.fit(x, returns := 5000 + 1000 * x[:, 0].tanh(), critic(x))
    assert maths.explained_variance(critic(x), returns) > 0.98
    before = critic(x)
    critic._change_units(*torch.var_mean(returns / 7), 0)
    torch.testing.assert_close(critic(x), before, rtol=1e-4, atol=0)


def test_a_nan_stops_the_run_and_the_last_good_policy_is_kept():
    options = {
        "env": lambda: Faulty("observation", after=25),
        "num_envs": 2,
        "batch_steps": 20,
        "eval_every": 0,
        "quiet": True,
    }
    good = fastrl.train("trpo", steps=40, **options)
    with pytest.raises(RunError, match=r"Env 0 of .* NaN .* step 48"):
        fastrl.train("trpo", out="run", **options)
    assert fastrl.load("run")._actor.model.params.equal(fastrl.load(good.path)._actor.model.params)


@pytest.mark.parametrize("backend", ["native", "envpool"])
def test_learns_pendulum_and_scores_alike_in_gymnasium(backend):
    run = fastrl.train("trpo", "Pendulum-v1", backend=backend, target_return=-200, steps=300_000, quiet=True)
    assert run.summary["reached_target"] and play(fastrl.load(run.path), gymnasium.make("Pendulum-v1"), 20) > -290
    metrics = read_metrics(run.path)
    assert all(math.isfinite(metrics[key][-1]) for key in ("kl", "surrogate_gain", "line_search_tries", "entropy"))
    assert metrics["explained_variance"][-1] > 0.5


@pytest.mark.parametrize("options", [{"backend": "gymnasium"}, {"preset": "classic"}, {"net": own_net}])
def test_learns_cartpole(options):
    assert fastrl.train("trpo", "CartPole-v1", target_return=475, steps=400_000, quiet=True, **options).summary[
        "reached_target"
    ]
