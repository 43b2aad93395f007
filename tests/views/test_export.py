from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from torch import nn

import fastrl
from fastrl.cli import main
from fastrl.runs import archive
from fastrl.runs.files import replacing

onnxruntime = pytest.importorskip("onnxruntime")

LOPSIDED = spaces.Box(np.float32([[0, -3]]), np.float32([[5, -1]]))
PARTS = spaces.Dict(a=spaces.Box(90, 110, (2, 2)), b=spaces.Tuple([spaces.Discrete(3, start=-1)]))
IMAGE = spaces.Box(0, 255, (44, 48, 3), np.uint8)
CASES = {
    "dqn": ("dqn", spaces.Box(0, 1000, (5,)), spaces.Discrete(4, start=7), {"warmup_steps": 8}),
    "compact": ("dqn", IMAGE, spaces.Discrete(4), {"warmup_steps": 8, "precision": "float32", "capacity": 100}),
    "bootdqn": ("bootdqn", spaces.Box(-9, 9, (1, 5, 5)), spaces.Discrete(2), {"precision": "float32", "heads": 3}),
    "trpo": ("trpo", PARTS, LOPSIDED, {"batch_steps": 24}),
    "es": ("es", IMAGE, spaces.Box(-1, 1, (2,)), {"hidden": 8}),
}


class Noise(gymnasium.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(np.sum(action)), True, False, {}


def scrambled(agent, observations, actions, **options):
    """A run whose policy has been given large random weights, so that its actions vary and reach their bounds."""
    run = fastrl.train(agent, lambda: Noise(observations, actions), steps=24, num_envs=3, quiet=True, **options)
    saved = archive.load(run.path / "policy.safetensors", "policy")
    for name, tensor in (saved["actor"].get("model") or saved["actor"]["online"]).items():
        tensor.copy_(torch.randn(tensor.shape) * (name.endswith("weight") * 3 / len(tensor) ** 0.5))
    with replacing(run.path / "policy.safetensors") as partial:
        archive.write(partial, "policy", saved)
    return run.path


def feed(raw):
    return (
        {"observations.a": raw["a"], "observations.b.0": raw["b"][0]}
        if isinstance(raw, dict)
        else {"observations": raw}
    )


@pytest.mark.parametrize("name", CASES)
def test_onnxruntime_acts_as_the_policy_does(name):
    agent, observations, actions, options = CASES[name]
    path = scrambled(agent, observations, actions, **options)
    main(["export", str(path), "--out", "a.onnx"])
    policy, session = fastrl.load(path), onnxruntime.InferenceSession("a.onnx", providers=["CPUExecutionProvider"])
    assert str(Path(fastrl.__file__).parent).encode() not in Path("a.onnx").read_bytes()
    for rows in (1, 40):
        (batches := batch_space(observations, rows)).seed(rows)
        state = {"state": np.zeros((rows, 2, 8), np.float32)} if agent == "es" else {}
        policy.reset()
        for _ in range(3):
            got, *following = session.run(None, feed(raw := batches.sample()) | state)
            state = dict(zip(state, following, strict=True))
            np.testing.assert_allclose(got, policy.act(raw), atol=2e-3)
    assert len(np.unique(got)) > 1 and all(action in actions for action in got)
    assert agent != "trpo" or {0, 5, -3, -1} <= set(got.ravel().tolist())


def test_a_users_network_is_exported_from_python():
    def net(shape, outputs):
        return nn.Sequential(nn.Linear(shape[0], 8), nn.GELU(), nn.Linear(8, outputs))

    run, obs = fastrl.train("trpo", "Pendulum-v1", net=net, steps=1, quiet=True), np.eye(5, 3, dtype=np.float32)
    with pytest.raises(fastrl.UsageError, match="net="):
        fastrl.export(run.path, "a.onnx")
    fastrl.export(run.path, "a.onnx", net=net)
    (got,) = onnxruntime.InferenceSession("a.onnx").run(["actions"], {"observations": obs})
    np.testing.assert_allclose(got, fastrl.load(run.path, net=net).act(obs), atol=1e-5)
