"""Adds tiny runs in the present format to saved/. Run it once for each new format, and keep the old ones.

python -m tests.runs.save_fixtures [FOLDER]
"""

import json
import sys
from pathlib import Path

import numpy as np

import fastrl
from fastrl.runs.archive import FORMAT

_Q = {"capacity": 64, "batch_size": 16, "warmup_steps": 32, "num_envs": 4, "steps": 200}
_SAC = _Q | {"critic_hidden": (8,)}
_ON_POLICY = {"num_envs": 4, "batch_steps": 64, "steps": 200}
RUNS = {
    "dqn": {"env": "CartPole-v1", "replay": "rank"} | _Q,
    "dqn-quantiles": {"env": "Acrobot-v1", "replay": "proportional", "quantiles": 4, "target_return": 0} | _Q,
    "bootdqn": {"env": "DeepSea-v0", "env_kwargs": {"size": 3}, "heads": 3} | _Q,
    "trpo": {"env": "Pendulum-v1"} | _ON_POLICY,
    "ppo": {"env": "CartPole-v1", "eval_env_kwargs": {"max_episode_steps": 50}} | _ON_POLICY,
    "ppo-masks": {"env": "depot:Doors-v0", "action_mask": True, "info": "cost"} | _ON_POLICY,
    "es": {"env": "Pendulum-v1", "population": 4, "steps": 2000},
    "dqn-hall": {"env": "depot:Hall-v0"} | _Q,
    "bootdqn-hall": {"env": "depot:Hall-v0", "env_kwargs": {"cost": 0.1}} | _Q,
    "ppo-hall": {"env": "depot:Hall-v0"} | _ON_POLICY,
    "trpo-pen": {"env": "depot:Pen-v0", "critic_hidden": (4,), "critic_activation": "relu"} | _ON_POLICY,
    "ppo-wide-bounds": {"env": "depot:Pen-v0", "env_kwargs": {"top": 1e7}} | _ON_POLICY,
    "es-hall": {"env": "depot:Hall-v0", "population": 4, "steps": 300},
    "ppo-stacked": {"env": "depot:Pictures-v0", "env_kwargs": {"shape": (2, 4, 4, 3)}} | _ON_POLICY,
    "trpo-picture": {"env": "depot:Pictures-v0", "env_kwargs": {"shape": (4, 4, 3)}} | _ON_POLICY,
    "sac": {"env": "Pendulum-v1"} | _SAC,
    "sac-twin": {"env": "depot:Pen-v0", "twin_critics": "always", "replay": "proportional"} | _SAC,
    "dqn-stack": {"env": "CartPole-v1", "frame_stack": 2, "loss": "munchausen"} | _Q,
    "dqn-set": {"env": "depot:Table-v0", "net": "set"} | _Q,
    "ppo-set": {"env": "depot:Table-v0", "net": "set"} | _ON_POLICY,
    "ppo-memory": {"env": "Pendulum-v1", "memory": True, "memory_size": 4} | _ON_POLICY,
    "es-memory": {"env": "Pendulum-v1", "memory": True, "memory_size": 4, "population": 4, "steps": 2000},
    "ppo-dials": {"env": "depot:Dials"} | _ON_POLICY,
}


def some_observations(layout):
    rng, size = np.random.default_rng(0), (8, *layout.get("shape", ()))
    if layout["type"] == "discrete" or layout["dtype"] == "uint8":
        return rng.integers(layout.get("count", 256), size=size)
    return rng.normal(size=size).round(2)


def save(home):
    for name, options in RUNS.items():
        if (home / name).exists():
            continue
        out = fastrl.train(name.partition("-")[0], hidden=(8,), out=home / name, quiet=True, **options).path
        policy = fastrl.load(out)
        observations = some_observations(policy.spec.observations)
        masks = [[row % 2, 1 - row % 2, 1] for row in range(8)] if policy.spec.masked else None
        actions = policy.act(observations, masks).tolist()
        expected = {"observations": observations.tolist(), "action_mask": masks, "actions": actions}
        if not name.startswith("es"):
            expected["values"] = policy.value(observations, masks).tolist()
        (out / "expected.json").write_text(json.dumps(expected) + "\n")
        for file in (".lock", "curve.png"):
            (out / file).unlink(missing_ok=True)


if __name__ == "__main__":
    saved = Path(__file__).with_name("saved")
    sys.path.append(str(saved))
    save(Path(sys.argv[1]) if sys.argv[1:] else saved / f"format-{FORMAT}")
