"""fastrl's natural gradient against sb3-contrib's, on the same weights and batch."""

import pytest
import torch

from fastrl.agents.onpolicy import maths
from fastrl.agents.onpolicy.rollout import Samples
from fastrl.agents.trpo import update
from fastrl.runs.build import build
from fastrl.runs.config import resolve

theirs = pytest.importorskip("sb3_contrib.trpo.trpo")


@pytest.mark.parametrize("env", ["HalfCheetah-v5", "CartPole-v1"])
def test_same_search_direction(env, monkeypatch):
    peer = theirs.TRPO("MlpPolicy", env, n_steps=1024, cg_max_steps=40, cg_damping=0.1, n_critic_updates=1, seed=0)
    peer.learn(2048)  # away from the initial weights
    train = peer.train
    monkeypatch.setattr(peer, "train", lambda: None)
    peer.learn(1024)  # a fresh batch, with no update after it
    shapes = {name: p for name, p in peer.policy.named_parameters() if "value" not in name}

    def in_our_order(flat):
        parts = dict(zip(shapes, flat.split([p.numel() for p in shapes.values()]), strict=True))
        names = sorted(shapes, key=lambda name: name == "log_std")
        return torch.cat([parts[name].view_as(shapes[name]).t().ravel() for name in names])

    weights, buffer = (in_our_order(torch.cat([p.detach().ravel() for p in shapes.values()])), peer.rollout_buffer)
    x, action, advantage = (
        torch.tensor(a[:, 0]).float() for a in (buffer.observations, buffer.actions, buffer.advantages)
    )
    solve, found = theirs.conjugate_gradient_solver, []
    monkeypatch.setattr(theirs, "conjugate_gradient_solver", lambda *a, **k: found.append(solve(*a, **k)) or found[0])
    train()

    # The peer averages a Gaussian's KL over the action's dimensions, and F/d + damping points as F + d damping does.
    damping = peer.cg_damping * action.shape[1]
    same = {"hidden": (64, 64), "activation": "tanh", "entropy_bonus": 0, "cg_iterations": 40, "cg_damping": damping}
    with build(resolve("trpo", same | {"env": env, "device": "cpu"})) as (_, agent):
        agent.actor.model.params.copy_(weights)
        advantage = maths.moments(advantage)[0].standardize(advantage)
        batch = Samples(x, torch.empty(len(x), 0, dtype=torch.bool), agent.actor.model(x), action, advantage)
        _, step, _ = update.natural_gradient(agent.actor, agent.options, batch, torch.arange(len(x)))
    cosine = torch.cosine_similarity(step, in_our_order(found[0].detach()), dim=0)
    print(f"cosine on {env}: {cosine:.6f}")
    assert cosine > 0.999
