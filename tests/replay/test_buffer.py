"""The replay buffer as a user's own loop meets it."""

import pytest
import torch

import fastrl
from fastrl.replay import ReplayBuffer
from tests.toys import Counter


def filled(steps=12, **options):
    """Returns a buffer of episodes that observe 0, 1, 2 and end, and that pay 1 a step."""
    with fastrl.make_envs(Counter, 1) as envs:
        replay = ReplayBuffer(envs.spec, 1, capacity=100, batch_size=256, **options)
        replay.start(envs.reset())
        for _ in range(steps):
            action = torch.zeros(1, dtype=torch.int64)
            replay.add(action, envs.step(action))
    return replay


def test_windows_stop_at_the_end_of_an_episode():
    batch = filled(n_step=2, gamma=0.5).sample()
    rows = torch.stack([batch.obs[:, 0], batch.reward, batch.discount], 1).unique(dim=0)
    assert rows.tolist() == [[0, 1.5, 0.25], [1, 1.5, 0], [2, 1, 0]]


def test_errors_set_the_chances_and_the_weights_undo_them():
    replay = filled(sampler="proportional", alpha=1.0)
    replay.update(torch.where(replay.sample().obs[:, 0] == 2, -8.0, 1.0))
    batch = replay.sample(beta=1.0)
    last = batch.obs[:, 0] == 2
    assert last.float().mean() == pytest.approx(0.8, abs=0.02)
    torch.testing.assert_close(batch.weight, torch.where(last, 1 / 8, 1.0), atol=1e-3, rtol=0)


def test_an_empty_buffer_says_so():
    with pytest.raises(fastrl.UsageError, match="nothing to draw"):
        filled(steps=0).sample()
