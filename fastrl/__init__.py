"""Vectorized reinforcement learning, built for time to score.

Importing the package registers the built-in envs with Gymnasium. torch and numba load on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

import gymnasium

from fastrl.errors import Diverged, RunError, UsageError

if TYPE_CHECKING:
    from fastrl.agents.api import Actor, Agent, Context
    from fastrl.agents.dqn.losses import QBatch
    from fastrl.config.options import option
    from fastrl.config.presets import preset
    from fastrl.envs.compiled import CompiledEnv
    from fastrl.envs.registered import to_gymnasium
    from fastrl.envs.source import make_envs
    from fastrl.evolution import EvolutionStrategy
    from fastrl.runs.policy import Policy, load
    from fastrl.runs.scoring import evaluate
    from fastrl.runs.start import Run, resume, train
    from fastrl.tuning.start import tune
    from fastrl.views.export import export

__version__ = "0.2.0"
__all__ = [
    "Actor",
    "Agent",
    "CompiledEnv",
    "Context",
    "Diverged",
    "EvolutionStrategy",
    "Policy",
    "QBatch",
    "Run",
    "RunError",
    "UsageError",
    "evaluate",
    "export",
    "load",
    "make_envs",
    "option",
    "preset",
    "resume",
    "to_gymnasium",
    "train",
    "tune",
]

_HOMES = {
    "CompiledEnv": "envs.compiled",
    "make_envs": "envs.source",
    "to_gymnasium": "envs.registered",
    "EvolutionStrategy": "evolution",
    "Policy": "runs.policy",
    "load": "runs.policy",
    "Run": "runs.start",
    "resume": "runs.start",
    "train": "runs.start",
    "evaluate": "runs.scoring",
    "tune": "tuning.start",
    "export": "views.export",
    "Actor": "agents.api",
    "Agent": "agents.api",
    "Context": "agents.api",
    "QBatch": "agents.dqn.losses",
    "option": "config.options",
    "preset": "config.presets",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"fastrl.{_HOMES[name]}"), name)
    if name in ("noise", "replay"):
        return importlib.import_module(f"fastrl.{name}")
    raise AttributeError(f"module 'fastrl' has no attribute {name!r}")


for _name in (
    "Fruit-v0",
    "DeepSea-v0",
    "CartPole-v1",
    "Pendulum-v1",
    "Acrobot-v1",
    "MountainCar-v0",
    "MountainCarContinuous-v0",
):
    gymnasium.register(
        f"fastrl/{_name}",
        entry_point="fastrl.envs.registered:SingleEnv",
        vector_entry_point="fastrl.envs.registered:VectorEnv",
        kwargs={"name": _name},
    )
