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

import gymnasium
import numpy as np
from gymnasium import spaces
from torch import Tensor

from fastrl.backend.transfer import download
from fastrl.envs import masks
from fastrl.envs.adapters import infos
from fastrl.envs.adapters.host import HostEnv, View, replaced
from fastrl.envs.base import BatchedEnv, EnvSource, Request, RowStep, Step, checked_limit, shortest
from fastrl.envs.options import EnvOptions
from fastrl.envs.spec import MASK_KEY, Spec
from fastrl.envs.standins import SAME_TASK
from fastrl.errors import UsageError
from fastrl.seeding import derive, seeds

# The adapter depends on these, so a user's env_kwargs may not set them.
_RESERVED = {"num_envs", "batch_size", "num_threads", "seed", "env_seed", "episodic_life", "reward_clip"}
_UNLIKE = {"xml_file"}  # arguments that Gymnasium has too, with another meaning
_NO_LIMIT = 2**31 - 1
# The families in which max_episode_steps does nothing but end episodes. In MiniGrid it also scales the reward.
_ONLY_TIMED = re.compile(r"envpool\.(classic_control|toy_text|box2d|atari|mujoco\.mujoco_gym)")


@functools.cache
def library() -> ModuleType | None:
    """Returns envpool, or None where it is not installed."""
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
    """Returns the ids that envpool knows, or none if it is not installed."""
    envpool = library()
    return envpool.list_all_envs() if envpool else []


def translate(name: str) -> tuple[str, dict[str, Any]]:
    """Returns envpool's id for an id, and the settings that Gymnasium's Atari ids imply."""
    if game := re.fullmatch(r"ALE/(\w+)-v5", name):
        return f"{game[1]}-v5", {"repeat_action_probability": 0.25}
    if game := re.fullmatch(r"(\w+)NoFrameskip-v([04])", name):
        return f"{game[1]}-v5", {"repeat_action_probability": 0.25 if game[2] == "0" else 0.0}
    return name, {}


def takes(name: str, kwargs: dict[str, Any]) -> bool:
    """Returns whether envpool has all these arguments for the env `name`, with Gymnasium's meaning."""
    envpool = library()
    assert envpool
    return not kwargs or kwargs.keys() <= set(envpool.make_spec(translate(name)[0]).config._fields) - _UNLIKE


class PoolSource(EnvSource):
    """One of envpool's ids."""

    backend, has_threads = "envpool", True

    def __init__(self, name: str, kwargs: dict[str, Any], options: EnvOptions) -> None:
        self._kwargs, self._time_limit = dict(kwargs), checked_limit(name, kwargs.get("max_episode_steps"))
        found, observations, actions = _describe(name, kwargs)
        if "use_combined_action" in found.config._fields and "use_combined_action" not in kwargs:
            # ViZDoom takes any value but 0 as a press, and its Box of buttons does not even hold 0.
            self._kwargs["use_combined_action"] = True
            found, observations, actions = _describe(name, self._kwargs)
        if name == "Blackjack-v1" and (options.saved_layout or {}).get("type") != "box":
            observations = spaces.Tuple([spaces.Discrete(count) for count in (32, 11, 2)])  # as in Gymnasium
        if name in SAME_TASK and isinstance(actions, spaces.Box):
            actions = spaces.Box(actions.low.astype(np.float32), actions.high.astype(np.float32))
        stack = found.config.stack_num if hasattr(found.config, "noop_max") else 1
        places = [f"obs:{MASK_KEY}", *(f"info:{key}" for key in masks.INFO_KEYS)]
        has_mask = any(place in found.state_array_spec for place in places)
        options = options.given_mask(has_mask and masks.can_mask(actions))
        super().__init__(Spec.of(name, observations, actions, stack, options), options)
        if options.action_mask and not has_mask:
            others = [known for known in gymnasium.registry if known.partition("-v")[0] == name.partition("-v")[0]]
            hint = f" Try Gymnasium's, with --env {others[-1]} --backend gymnasium." if others else ""
            raise UsageError(f"action_mask is on, but envpool's {name} gives no mask.{hint}")
        self._own_limit = limit if 0 < (limit := found.config.max_episode_steps) < _NO_LIMIT else None
        if self._time_limit and _ONLY_TIMED.match(type(found).__mro__[1].__module__):
            # envpool calls a true end on the last step a timeout, so its own limit must come after ours.
            self._kwargs["max_episode_steps"] = min(self._time_limit + 1, _NO_LIMIT)

    def _build(self, request: Request) -> BatchedEnv:
        kwargs = for_rendering(self.spec.name, self._kwargs) if request.render else self._kwargs
        env = PoolEnv(self, request._replace(time_limit=shortest(self._time_limit, request.time_limit)), kwargs)
        env.time_limit = shortest(env.time_limit, self._own_limit)
        return env


def _describe(name: str, kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
    """Returns envpool's description of an env, and its spaces."""
    envpool, (task, implied) = library(), translate(name)
    assert envpool
    if reserved := sorted(_RESERVED & kwargs.keys()):
        raise UsageError(f"fastrl sets envpool's {reserved[0]} itself; leave it out of env_kwargs.")
    for key in ("noop_max", "stack_num", "frame_skip", "img_height", "img_width"):
        if isinstance(kwargs.get(key), int) and kwargs[key] < 1:  # envpool would crash
            raise UsageError(f"{key} must be at least 1, not {kwargs[key]}.")
    try:
        with _quiet():
            spec = envpool.make_spec(task, **implied | kwargs)
            observations, actions = spec.gymnasium_observation_space, spec.gymnasium_action_space
    except (TypeError, ValueError, ImportError, RuntimeError) as error:
        raise UsageError(
            f"envpool cannot build {name} with env_kwargs {kwargs}: {str(error).splitlines()[0]}"
        ) from None
    if spec.config.max_num_players > 1:
        raise UsageError(f"{name} has several players; fastrl trains one agent.")
    return spec, observations, actions


_DRAWN_WITHOUT_OPENGL = ("Atari", "CartPole", "Acrobot", "MountainCar", "Pendulum", "LunarLander", "BipedalWalker")
_DRAW_ONCE = """
import json, os, sys
from fastrl.envs.adapters.pool import library
pool = library().make_gymnasium(sys.argv[1], **json.loads(sys.argv[2]))
pool.reset()
os.chdir(sys.argv[3])
pool.render()
"""


def for_rendering(name: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings of a pool that can draw. Without OpenGL MuJoCo ends the process, so another tries first."""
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
    """Enforces the time limit of its request itself, because some of envpool's envs ignore theirs."""

    def __init__(self, source: EnvSource, request: Request, kwargs: dict[str, Any]) -> None:
        super().__init__(source, request)
        self._task, implied = translate(self.spec.name)
        threads = min(request.threads, self.num_envs)
        self._kwargs = implied | kwargs | {"num_envs": self.num_envs, "num_threads": threads}
        self._life_loss = request.life_loss
        self.time_limit = self._cut_at = request.time_limit
        self.pool: Any = None
        self._same_seed = 1
        self._lives: np.ndarray | None = None

    def _build(self, same_seed: int) -> None:
        """Makes a new pool, which is the only way to reseed."""
        envpool, self._seed, self._same_seed = library(), derive(self._seed, "pool"), same_seed
        assert envpool
        env_seeds = seeds(self._seed, "envs", self.num_envs)[np.arange(self.num_envs) // same_seed]
        with _quiet():
            self.pool = envpool.make_gymnasium(self._task, seed=env_seeds.tolist(), **self._kwargs)
            self.pool.observation_space, self.pool.action_space  # noqa: B018  Built on first use.

    def _read(self, raw: Any, info: dict[str, Any], rows: np.ndarray | None = None) -> View:
        as_tuple = isinstance(raw, np.ndarray) and self.spec.observations["type"] == "parts"
        obs = self._encode(raw.T if as_tuple else raw, rows)
        return View(obs, masks.intersect(self.spec, masks.given(raw, info), len(obs)) if self.spec.masked else None)

    def _done(self, terminated: np.ndarray, truncated: np.ndarray, info: dict[str, Any]) -> np.ndarray:
        done = terminated | truncated
        return done | (info["elapsed_step"] >= self._cut_at) if self._cut_at else done

    def _read_info(self, info: dict[str, Any], done: np.ndarray) -> Any:
        return self._note_info(done, lambda ended: infos.batch_values(info, self.info_keys, ended), info)

    def reset(self, same_seed: int = 1, again: bool = False) -> Tensor:
        if self.pool is None or same_seed != self._same_seed:
            self._build(same_seed)
        raw, info = self.pool.reset()
        view = self._read(raw, info)
        leaders = np.arange(self.num_envs) // same_seed * same_seed
        if same_seed > 1 and not np.array_equal(view.obs, view.obs[leaders]):  # envs that draw as they step drift apart
            self._build(same_seed)
            raw, info = self.pool.reset()
            view = self._read(raw, info)
        self._lives = info.get("lives") if self._life_loss else None
        return self._finish_reset(view)

    def _after_reset(self, view: View, chosen: np.ndarray) -> View:
        """Resets the `chosen` envs, and returns what all the envs then show."""
        if not len(rows := chosen.nonzero()[0]):
            return view
        raw, info = self.pool.reset(rows)
        if self._lives is not None:
            self._lives[rows] = info["lives"]
        return replaced(view, rows, self._read(raw, info, rows))

    def restart(self, chosen: Tensor) -> Tensor:
        return self._finish_reset(self._after_reset(self._view, download(chosen)), chosen)

    def send(self, actions: Tensor) -> None:
        decoded = self._decode(actions, self.num_envs)
        self.pool.send(decoded)

    def recv(self) -> Step:
        raw, reward, terminated, truncated, info = self.pool.recv()
        final, done = self._read(raw, info), self._done(terminated, truncated, info)
        self._read_info(info, done)
        if self._lives is not None:
            terminated = terminated | (info["lives"] < self._lives)
            self._lives = info["lives"]
        return self._finish(self._after_reset(final, done), final, np.asarray(reward, np.float32), terminated, done)

    def step_rows(self, actions: Tensor, rows: Tensor) -> RowStep:
        ids = download(rows)
        if not len(ids) or ids.astype(np.uint64).max() >= self.num_envs:
            raise ValueError(f"rows must name envs from 0 to {self.num_envs - 1}, not {ids}")
        decoded = self._decode(actions, len(ids))
        raw, reward, terminated, truncated, info = self.pool.step(decoded, ids)
        done = self._done(terminated, truncated, info)
        return self._finish_rows(rows, ids, self._read(raw, info, ids), reward, done, self._read_info(info, done))

    def picture(self) -> np.ndarray:
        return self.pool.render()[0]

    def resume_at(self, steps: int) -> None:
        super().resume_at(steps)
        self._build(self._same_seed)

    def close(self) -> None:
        self.pool = None  # its threads end with the last reference, not with its `close`
        super().close()
