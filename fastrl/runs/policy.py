"""Saved policies."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from fastrl.agents.api import Actor
from fastrl.agents.registry import family
from fastrl.backend import Backend
from fastrl.backend.machine import pick_device, usable_cpus
from fastrl.config import options
from fastrl.envs.source import EnvSource, find
from fastrl.envs.spec import Spec
from fastrl.errors import UsageError
from fastrl.runs import archive
from fastrl.runs.config import FUNCTION, Settings
from fastrl.runs.evaluate import MOST_ENVS, evaluate
from fastrl.runs.folder import BEST, POLICY
from fastrl.seeding import derive


class Policy:
    """A trained policy that takes an env's raw observations and gives actions that the env accepts."""

    def __init__(self, actor: Actor, spec: Spec, settings: dict[str, Any], device: torch.device) -> None:
        self._actor, self._spec, self._settings, self._device = actor, spec, settings, device

    def act(self, observations: Any) -> np.ndarray:
        """Greedy actions for a batch of observations."""
        obs = torch.tensor(self._spec.encode(observations), device=self._device)
        if not obs.isfinite().all():
            raise UsageError("The observations hold a NaN or an infinity.")
        return self._spec.decode(self._actor.act(obs).cpu().numpy(), len(obs))

    def reset(self, mask: ArrayLike | None = None) -> None:
        """Clears recurrent state, in the rows where `mask` is set or in all. Harmless for other policies."""
        self._actor.reset(None if mask is None else torch.tensor(np.asarray(mask, bool), device=self._device))


def save(path: Path, settings: Settings, actor_state: dict[str, Any]) -> None:
    spec = dataclasses.asdict(settings.source.spec)
    archive.save(path, "policy", {"settings": settings.table(), "spec": spec, "actor": actor_state})


def load(
    path: str | os.PathLike[str], *, best: bool = False, device: str = "cpu", net: Callable[..., Any] | None = None
) -> Policy:
    """The policy of a run folder: the latest, or with `best` the one that evaluated best. `path` may also be the file.

    No code is saved, so a run that was trained with its own `net` needs the same function here.
    """
    return load_on(Backend.of(pick_device(device), torch.get_num_threads()), path, best, net)


def load_on(backend: Backend, path: str | os.PathLike[str], best: bool, net: Callable[..., Any] | None) -> Policy:
    file = Path(path) if Path(path).is_file() else Path(path, BEST if best else POLICY)
    saved = archive.load(file, "policy")
    settings, spec, where = saved["settings"], Spec(**saved["spec"]), backend.device
    if settings["net"] == FUNCTION and net is None:
        raise UsageError(
            f"{file} was trained with its own network. In Python, pass that function: load(path, net=...)."
        )
    chosen = family(settings["agent"])
    stored = {name: value for name, value in settings.items() if name in options.fields(chosen.options)}
    config: Any = options.build(chosen.options, options.check(stored | ({"net": net} if net else {}), chosen.options))
    actor = chosen.load().Actor(config, spec, backend)
    try:
        actor.load_state_dict(saved["actor"])
    except (RuntimeError, KeyError) as error:
        raise UsageError(f"The weights in {file} do not fit the network: {error}") from None
    return Policy(actor, spec, settings, where)


def load_with_env(path: str | os.PathLike[str], best: bool) -> tuple[Policy, EnvSource]:
    """A saved policy, and the env that it was trained in."""
    policy = load(path, best=best)
    settings = policy._settings
    if FUNCTION in (settings["env"], *settings["env_kwargs"].values()):
        raise UsageError(f"The env of {path} was made by Python code. Use the policy from Python, with fastrl.load.")
    return policy, find(settings["env"], settings["backend"], settings["env_kwargs"])


def score(path: str | os.PathLike[str], episodes: int, seed: int, best: bool = False) -> np.ndarray:
    """The returns of a saved policy in its env."""
    policy, source = load_with_env(path, best)
    env = source.make(min(episodes, MOST_ENVS), derive(seed, "score"), threads=usable_cpus())
    with contextlib.closing(env):
        returns = evaluate(policy._actor, env, episodes, policy._settings["eval_step_limit"])
    assert returns is not None
    return returns
