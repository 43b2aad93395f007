"""Adds a tiny run of each agent in the present format to saved/. Run it once for each new format; keep the old ones."""

import json
from pathlib import Path

import numpy as np

import fastrl
from fastrl.runs.archive import FORMAT

_Q = {"capacity": 64, "batch_size": 16, "warmup_steps": 32, "num_envs": 4, "steps": 200}
RUNS = {
    "dqn": {"env": "CartPole-v1", "replay": "rank"} | _Q,
    "bootdqn": {"env": "DeepSea-v0", "env_kwargs": {"size": 3}, "heads": 3} | _Q,
    "trpo": {"env": "Pendulum-v1", "num_envs": 4, "batch_steps": 64, "steps": 200},
    "es": {"env": "Pendulum-v1", "population": 4, "steps": 2000},
}

if __name__ == "__main__":
    for agent, options in RUNS.items():
        out = Path(__file__).with_name("saved") / f"format-{FORMAT}" / agent
        fastrl.train(agent, hidden=(8,), out=out, quiet=True, **options)
        policy = fastrl.load(out)
        observations = np.random.default_rng(0).normal(size=(8, *policy.spec.shape)).round(2)
        expected = {"observations": observations.tolist(), "actions": policy.act(observations).tolist()}
        (out / "expected.json").write_text(json.dumps(expected) + "\n")
        for name in (".lock", "curve.png", "best.safetensors"):
            (out / name).unlink()
