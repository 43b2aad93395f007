"""One PPO update of fastrl's against one of Stable-Baselines3's, from the same weights and on the same batch.

The peer clips the joint gradient of both networks and fastrl each network's own, so the clip is checked with the
peer's value loss turned off, and the critic with the clip turned off.
"""

import numpy as np
import pytest
import torch

from fastrl.agents.onpolicy import maths
from fastrl.agents.onpolicy.rollout import Samples
from fastrl.backend.distributed import local_mean
from fastrl.runs.build import build
from fastrl.runs.config import resolve
from tests.conftest import either_path  # noqa: F401

sb3 = pytest.importorskip("stable_baselines3")

STEPS = 512
SHARED = {"epochs": 4, "minibatch": 100, "lr": 1e-3, "clip": 0.01, "entropy_bonus": 0.01}


def flat(*modules, extra=()):
    """The peer's weights in fastrl's order."""
    weights = [weight.t() for module in modules for weight in module.parameters()]
    return torch.cat([weight.detach().ravel() for weight in (*weights, *extra)])


def policy_of(peer):
    extra = [peer.policy.log_std] if hasattr(peer.policy, "log_std") else []
    return flat(peer.policy.mlp_extractor.policy_net, peer.policy.action_net, extra=extra)


def critic_of(peer):
    return flat(peer.policy.mlp_extractor.value_net, peer.policy.value_net)


def peer_with_a_batch(env, monkeypatch, **settings):
    """A peer that is away from its first weights, with a new optimizer and a batch that it has not learned from."""
    settings |= {"n_epochs": SHARED["epochs"], "learning_rate": SHARED["lr"], "clip_range": SHARED["clip"]}
    settings |= {"ent_coef": SHARED["entropy_bonus"], "normalize_advantage": False}
    peer = sb3.PPO("MlpPolicy", env, n_steps=STEPS, seed=0, **settings)
    peer.learn(2 * STEPS)
    with monkeypatch.context() as patch:
        patch.setattr(peer, "train", lambda: None)
        peer.learn(STEPS)
    peer.policy.optimizer.state.clear()
    peer.batch_size = SHARED["minibatch"]
    return peer


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
@pytest.mark.parametrize("clip_norm", [0.5, 0])
def test_same_update(either_path, env, clip_norm, monkeypatch):  # noqa: F811
    peer = peer_with_a_batch(env, monkeypatch, max_grad_norm=clip_norm or 1e9, vf_coef=0 if clip_norm else 0.5)
    buffer, before = peer.rollout_buffer, (policy_of(peer), critic_of(peer))
    inputs, action = (torch.tensor(array[:, 0]).float() for array in (buffer.observations, buffer.actions))
    returns, advantage = (torch.tensor(array[:, 0]) for array in (buffer.returns, buffer.advantages))
    advantage = maths.moments(advantage)[0].standardize(advantage)
    buffer.advantages[:, 0] = advantage.numpy()
    order = np.random.default_rng(0).permutation(STEPS)
    monkeypatch.setattr(np.random, "permutation", lambda _: order)
    peer.train()

    with build(resolve("ppo", SHARED | {"env": env, "preset": "classic", "device": "cpu", "clip_norm": clip_norm})) as (
        _,
        agent,
    ):
        policy, critic = agent.actor.model, agent.actor.critic.model
        policy.params.copy_(before[0])
        critic.params.copy_(before[1])
        for sgd in (agent.sgd, agent.critic_trainer.sgd):
            monkeypatch.setattr(sgd.stream, "permutation", lambda _: torch.from_numpy(order))
        no_mask = torch.empty(STEPS, 0, dtype=torch.bool)
        report = agent.improve(Samples(inputs, no_mask, policy(inputs), action, advantage), local_mean)
        for _ in range(SHARED["epochs"]):
            agent.critic_trainer.epoch(inputs, returns)

    pairs = {"policy": (policy.params, policy_of(peer), before[0])}
    pairs |= {} if clip_norm else {"critic": (critic.params, critic_of(peer), before[1])}
    for name, (mine, theirs, start) in pairs.items():
        error = float((mine - theirs).norm() / (theirs - start).norm())
        print(f"{name} on {env}: the updates differ by {error:.1e} of their length")
        assert error < 1e-3
    assert report["clip_fraction"] > 0  # so the clip took part


def test_same_advantages(monkeypatch):
    peer = peer_with_a_batch("CartPole-v1", monkeypatch)
    buffer = peer.rollout_buffer
    reward, value = torch.tensor(buffer.rewards), torch.tensor(buffer.values)
    last_value = peer.policy.predict_values(torch.tensor(peer._last_obs)).detach()
    done = torch.tensor(np.vstack([buffer.episode_starts[1:], peer._last_episode_starts])).bool()
    ours = maths.advantages(reward, value, torch.cat([value[1:], last_value]), done, done, 0.99, 0.95)
    torch.testing.assert_close(ours, torch.tensor(buffer.advantages), atol=1e-4, rtol=1e-4)
