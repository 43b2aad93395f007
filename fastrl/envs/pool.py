"""The envpool adapter.

Envpool spends the step after an episode's end on a reset. This adapter resets those envs at once, so every row is a
transition. It finds lost lives from the life count: envpool's `episodic_life` would add reset rows within a game.
"""

import contextlib
import ctypes
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import warnings
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from fastrl.backend import Backend
from fastrl.envs.base import RowStep, Step
from fastrl.envs.host import HostEnv
from fastrl.envs.spec import Spec
from fastrl.errors import UsageError
from fastrl.seeding import derive, seeds

# The adapter depends on these, so a user's env_kwargs may not set them.
_RESERVED = {"num_envs", "batch_size", "num_threads", "seed", "env_seed", "episodic_life", "reward_clip"}


@functools.cache
def library() -> ModuleType | None:
    """envpool, or None where it is not installed."""
    plot_settings = {name for name in ("MPLBACKEND", "MPLCONFIGDIR") if name not in os.environ}
    import matplotlib  # noqa: F401  Loaded first, it never sees the backend that envpool puts in the environment.

    # MuJoCo draws with the system's EGL, and finds no context if envpool has bound itself to its own copy.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)
    try:
        import envpool
    except (ImportError, FileNotFoundError):  # the second means that its assets are missing
        return None
    finally:
        for name in plot_settings:
            os.environ.pop(name, None)
    return envpool


def _quiet() -> warnings.catch_warnings:
    """Hides Gymnasium's warnings about the precision of envpool's Box bounds."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


def known_ids() -> list[str]:
    envpool = library()
    return envpool.list_all_envs() if envpool else []


def translate(name: str) -> tuple[str, dict[str, Any]]:
    """Envpool's id for an id, and the settings that Gymnasium's Atari ids imply."""
    if game := re.fullmatch(r"ALE/(\w+)-v5", name):
        return f"{game[1]}-v5", {"repeat_action_probability": 0.25}
    if game := re.fullmatch(r"(\w+)NoFrameskip-v([04])", name):
        return f"{game[1]}-v5", {"repeat_action_probability": 0.25 if game[2] == "0" else 0.0}
    return name, {}


def describe(name: str, kwargs: dict[str, Any]) -> Spec:
    envpool, (task, implied) = library(), translate(name)
    assert envpool
    if reserved := sorted(_RESERVED & kwargs.keys()):
        raise UsageError(f"fastrl sets envpool's {reserved[0]} itself; leave it out of env_kwargs.")
    for key in ("noop_max", "stack_num", "frame_skip", "img_height", "img_width", "max_episode_steps"):
        if isinstance(kwargs.get(key), int) and kwargs[key] < 1:  # envpool would crash
            raise UsageError(f"{key} must be at least 1, not {kwargs[key]}.")
    try:
        with _quiet():
            spec = envpool.make_spec(task, **implied | kwargs)
            spaces = spec.gymnasium_observation_space, spec.gymnasium_action_space
    except (TypeError, ValueError, ImportError, RuntimeError) as error:
        raise UsageError(
            f"envpool cannot build {name} with env_kwargs {kwargs}: {str(error).splitlines()[0]}"
        ) from None
    if spec.config.max_num_players > 1:
        raise UsageError(f"{name} has several players; fastrl trains one agent.")
    return Spec.of(name, *spaces, stack=spec.config.stack_num if hasattr(spec.config, "noop_max") else 1)


def time_limit(name: str, kwargs: dict[str, Any]) -> int:
    envpool = library()
    assert envpool
    return envpool.make_spec(translate(name)[0], **kwargs).config.max_episode_steps


_DRAWN_WITHOUT_OPENGL = ("Atari", "CartPole", "Acrobot", "MountainCar", "Pendulum", "LunarLander", "BipedalWalker")
_DRAW_ONCE = """
import json, os, sys
from fastrl.envs.pool import library
pool = library().make_gymnasium(sys.argv[1], **json.loads(sys.argv[2]))
pool.reset()
os.chdir(sys.argv[3])
pool.render()
"""


def for_rendering(name: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The settings of a pool that can draw. Without OpenGL, MuJoCo ends the process, so another process tries first."""
    envpool, task, kwargs = library(), translate(name)[0], kwargs | {"render_mode": "rgb_array"}
    assert envpool
    if not type(envpool.make_spec(task)).__name__.startswith(_DRAWN_WITHOUT_OPENGL):
        command = [sys.executable, "-c", _DRAW_ONCE, task, json.dumps(kwargs)]
        with tempfile.TemporaryDirectory() as scratch:  # for the log that MuJoCo leaves
            trial = subprocess.run([*command, scratch], capture_output=True, text=True)
        if trial.returncode:
            said = (trial.stdout or trial.stderr).strip().rpartition("\n")[2] or f"exit code {trial.returncode}"
            raise UsageError(
                f"envpool cannot draw {name} on this machine ({said}). MuJoCo needs OpenGL: on Debian or Ubuntu "
                "without a GPU, install libegl1 and libgl1-mesa-dri."
            )
    return kwargs


class PoolEnv(HostEnv):
    def __init__(
        self,
        spec: Spec,
        kwargs: dict[str, Any],
        num_envs: int,
        seed: int,
        backend: Backend,
        threads: int,
        life_loss: bool,
    ) -> None:
        super().__init__(spec, num_envs, backend)
        self._task, implied = translate(spec.name)
        self._kwargs = implied | kwargs | {"num_envs": num_envs, "num_threads": min(threads, num_envs)}
        self._seed, self._life_loss = seed, life_loss
        self.pool: Any = None
        self._paired = False
        self._lives: np.ndarray | None = None

    def _build(self, paired: bool) -> None:
        """A new pool: there is no other way to reseed."""
        envpool, self._seed, self._paired = library(), derive(self._seed, "pool"), paired
        assert envpool
        env_seeds = seeds(self._seed, "envs", self.num_envs)
        env_seeds = env_seeds.repeat(2)[: self.num_envs] if paired else env_seeds
        with _quiet():
            self.pool = envpool.make_gymnasium(self._task, seed=env_seeds.tolist(), **self._kwargs)
            self.pool.observation_space, self.pool.action_space  # noqa: B018  Built on first use.

    def reset(self, paired: bool = False, again: bool = False) -> Tensor:
        if self.pool is None or paired != self._paired:
            self._build(paired)
        raw, info = self.pool.reset()
        obs = self._observe(raw)
        if paired and not np.array_equal(obs[:-1:2], obs[1::2]):  # envs that draw numbers as they step drift apart
            self._build(paired)
            raw, info = self.pool.reset()
            obs = self._observe(raw)
        self._lives = info.get("lives") if self._life_loss else None
        self.episodes.running.zero_()
        return self._first_obs(obs)

    def send(self, actions: Tensor) -> None:
        self.pool.send(self._decode(actions, self.num_envs))

    def recv(self) -> Step:
        raw, reward, terminated, truncated, info = self.pool.recv()
        obs = final_obs = self._observe(raw)
        done = terminated | truncated
        if self._lives is not None:
            terminated = terminated | (info["lives"] < self._lives)
            self._lives = info["lives"]
        if len(rows := done.nonzero()[0]):
            raw, info = self.pool.reset(rows)
            obs = final_obs.copy()
            obs[rows] = self._observe(raw, rows)
            if self._lives is not None:
                self._lives[rows] = info["lives"]
        return self._finish(obs, reward, terminated, done, final_obs)

    def step_rows(self, actions: Tensor, rows: Tensor) -> RowStep:
        ids = rows.cpu().numpy()
        if not len(ids) or ids.astype(np.uint64).max() >= self.num_envs:
            raise ValueError(f"rows must name envs from 0 to {self.num_envs - 1}, not {ids}")
        raw, reward, terminated, truncated, _ = self.pool.step(self._decode(actions, len(ids)), ids)
        obs, reward = self._observe(raw, ids), self._finite("reward", reward, ids)
        self.steps += len(ids)
        return RowStep(self._next_obs(obs, rows), self._tensor(reward), self._tensor(terminated | truncated))

    def picture(self) -> np.ndarray:
        return self.pool.render()[0]

    def resume_at(self, steps: int) -> None:
        super().resume_at(steps)
        self._seed = derive(self._seed, f"after {steps}")
        self._build(self._paired)

    def close(self) -> None:
        self.pool = None  # its threads end with the last reference, not with its `close`
