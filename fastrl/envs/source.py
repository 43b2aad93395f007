"""From what a user names to a backend that can build it."""

import dataclasses
import functools
import importlib
import math
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from fastrl.backend import CPU, Backend
from fastrl.backend.machine import require_memory
from fastrl.envs import pool
from fastrl.envs.base import BatchedEnv
from fastrl.envs.compiled import CompiledEnv, instantiate
from fastrl.envs.device import DeviceEnv, PortableEnv
from fastrl.envs.native import NativeEnv
from fastrl.envs.options import EnvOptions
from fastrl.envs.spec import Spec
from fastrl.envs.tasks import TASKS
from fastrl.envs.vector import GymnasiumEnv
from fastrl.errors import UsageError, suggest


@dataclasses.dataclass(frozen=True)
class EnvSource:
    """An env that has been found and described, ready to be built any number of times."""

    spec: Spec
    backend: str
    kwargs: dict[str, Any]
    factory: Callable[..., Any] | None = None  # for the Gymnasium backend
    fixed_size: int | None = None  # the size of a user's own vector env
    note: str = ""  # for the user, on how the backend was chosen
    single_instance: bool = False
    reference: str | None = None
    fps: float = 25.0
    compiled: Any = None
    options: EnvOptions = EnvOptions()

    def close(self) -> None:
        """Releases an instance that was built to learn its spaces and never used."""

    @property
    def on_host(self) -> bool:
        """Whether it steps on the CPU wherever the agent is."""
        return not isinstance(self.compiled, PortableEnv) or bool(self.options.info)

    @property
    def has_threads(self) -> bool:
        """Whether it steps on threads of its own, which run beside Python and compete with torch's."""
        return self.backend == "envpool"

    def make(
        self,
        num_envs: int,
        seed: int,
        backend: Backend = CPU,
        *,
        threads: int = 1,
        time_limit: int = 0,
        life_loss: bool = False,
        subprocesses: bool = False,
        render: bool = False,
    ) -> BatchedEnv:
        """`time_limit`, unless 0, cuts episodes that the env's own limit would let run longer."""
        # A step holds a few copies of the observations; an emulator or a simulator holds about a megabyte.
        each = 16 * math.prod(self.spec.shape) + (2**20 if self.spec.kind == "atari" else 256)
        require_memory(num_envs * each, CPU.device, f"{num_envs:,} envs of {self.spec.name}", "Use fewer.")
        if self.backend == "native":
            limit = min(filter(None, [self.compiled.max_episode_steps, time_limit]), default=None)
            if isinstance(self.compiled, PortableEnv) and not backend.kernels and not self.options.info:
                return DeviceEnv(self.spec, self.compiled, num_envs, seed, backend, limit)
            return NativeEnv(self.spec, self.compiled, num_envs, seed, backend, limit, self.options)
        if self.backend == "envpool":
            kwargs = dict(self.kwargs)
            if time_limit:
                kwargs["max_episode_steps"] = min(time_limit, pool.time_limit(self.spec.name, kwargs))
            if render:
                kwargs = pool.for_rendering(self.spec.name, kwargs)
            return pool.PoolEnv(self.spec, kwargs, num_envs, seed, backend, threads, life_loss)
        assert self.factory
        if render:
            drawing = _probe(self.spec.name, functools.partial(self.factory, render_mode="rgb_array"), self.kwargs)
            return dataclasses.replace(self, factory=drawing.factory).make(num_envs, seed, backend)
        if self.fixed_size:
            if time_limit:
                raise UsageError("An episode cap cannot reach inside a vector env; give its envs a time limit.")
            return GymnasiumEnv(self.spec, self.factory(), seed, backend)
        factory = functools.partial(_limited, self.factory, time_limit) if time_limit else self.factory
        vectorize = AsyncVectorEnv if subprocesses else SyncVectorEnv
        factory = functools.partial(_in_worker, factory, os.getpid()) if subprocesses else factory
        try:
            envs = vectorize([factory] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP)
        except OSError as error:
            raise UsageError(f"Cannot build {num_envs:,} envs of {self.spec.name}: {error}") from error
        return GymnasiumEnv(self.spec, envs, seed, backend)


def find(
    env: str | Callable[..., Any],
    backend: str = "auto",
    kwargs: dict[str, Any] | None = None,
    options: EnvOptions | None = None,
    num_envs: int | None = None,
) -> EnvSource:
    """`auto` takes the first that knows the id of: built-in, envpool, Gymnasium."""
    kwargs, options = kwargs or {}, options or EnvOptions()
    if isinstance(env, type) and issubclass(env, CompiledEnv):
        return _compiled(env.__name__, env, kwargs, options)
    if callable(env):
        if backend not in ("auto", "gymnasium"):
            raise UsageError(f"An env made by a function runs on the gymnasium backend, not on {backend}.")
        return _probe(getattr(env, "__name__", "env"), functools.partial(env, **kwargs), kwargs, twice=True)
    short = env.removeprefix("fastrl/")
    if backend in ("auto", "native") and short in TASKS:
        return _compiled(short, TASKS[short], kwargs, options)
    if backend == "native":
        raise UsageError(f"{env} is not built in; the built-in envs are {', '.join(TASKS)}.")
    if backend != "gymnasium" and ":" not in env and pool.translate(env)[0] in pool.known_ids():
        return EnvSource(pool.describe(env, kwargs), "envpool", kwargs)
    if backend == "auto" and pool.translate(env)[1] and pool.library():
        raise UsageError(f"Unknown Atari game {env!r}.{suggest(pool.translate(env)[0], pool.known_ids())}")
    if backend == "envpool":
        if not pool.library():
            raise UsageError("envpool is not installed. Install it, or use --backend gymnasium.")
        raise UsageError(f"envpool has no env {env!r}.{suggest(env, pool.known_ids())}")
    game, implied = pool.translate(env)
    if implied:
        source = _probe(env, functools.partial(_atari, f"ale_py:ALE/{game}", **implied | kwargs), kwargs)
        source = dataclasses.replace(source, spec=dataclasses.replace(source.spec, stack=4))
    else:
        source = _probe(env, functools.partial(gymnasium.make, _gymnasium_id(env), **kwargs), kwargs)
    if backend == "auto" and ":" not in env and not pool.library():
        return dataclasses.replace(source, note="envpool is not installed, so Gymnasium serves, which is slower.")
    return source


def _compiled(name: str, cls: Any, kwargs: dict[str, Any], options: EnvOptions) -> EnvSource:
    env = instantiate(cls, kwargs)
    spec = Spec.of(name, env.observation_space, env.action_space, options=options)
    return EnvSource(spec, "native", kwargs, fps=env.render_fps, compiled=env, options=options)


def catalogue() -> dict[str, list[str]]:
    """The ids that each backend knows."""
    registered = [name for name in gymnasium.registry if not name.startswith("fastrl/")]
    return {"native": list(TASKS), "envpool": sorted(pool.known_ids()), "gymnasium": sorted(registered)}


def _gymnasium_id(env: str) -> str:
    module, _, name = env.rpartition(":")
    if module:
        if str(Path.cwd()) not in sys.path:  # as `python -m fastrl` has it
            sys.path.append(str(Path.cwd()))
        try:
            importlib.import_module(module)
        except Exception as error:
            raise UsageError(f"Cannot import {module!r} for {env}: {type(error).__name__}: {error}") from error
    for candidate in (name, f"fastrl/{name}"):
        if candidate in gymnasium.registry:
            return f"{module}:{candidate}" if module else candidate
    known = [*gymnasium.registry] if module else [known for ids in catalogue().values() for known in ids]
    missing = "" if module or pool.library() else " envpool, which has the Atari games, is not installed."
    raise UsageError(f"Unknown env {env!r}.{suggest(name, known)}{missing} `fastrl envs` lists the ids.")


def _probe(name: str, factory: Callable[[], Any], kwargs: dict[str, Any], twice: bool = False) -> EnvSource:
    """Builds an env to learn its spaces; `twice`, to see that each call makes a new one."""
    try:
        env = factory()
        second = factory() if twice else None
    except Exception as error:
        raise UsageError(f"Cannot build {name}: {type(error).__name__}: {error}") from error
    if not isinstance(env, VectorEnv | gymnasium.Env):
        raise UsageError(f"{name} must return a Gymnasium env or vector env, not {type(env).__name__}.")
    try:
        if second is not None:
            if second.unwrapped is env.unwrapped:
                raise UsageError(f"{name} returns the same env every time. It must build a new one at each call.")
            second.close()
        if isinstance(env, VectorEnv):
            spec = Spec.of(name, env.single_observation_space, env.single_action_space)
            return EnvSource(spec, "gymnasium", kwargs, factory, env.num_envs)
        return EnvSource(Spec.of(name, env.observation_space, env.action_space), "gymnasium", kwargs, factory)
    finally:
        env.close()


def _atari(name: str, **kwargs: Any) -> gymnasium.Env:
    """With envpool's preprocessing. It needs ale-py and OpenCV."""
    kwargs["frameskip"] = 1
    frames = gymnasium.wrappers.AtariPreprocessing(gymnasium.make(name, **kwargs))
    return gymnasium.wrappers.FrameStackObservation(frames, 4)


def _limited(factory: Callable[[], gymnasium.Env], steps: int) -> gymnasium.Env:
    return gymnasium.wrappers.TimeLimit(factory(), steps)


def _in_worker(factory: Callable[[], gymnasium.Env], parent: int) -> gymnasium.Env:
    """Terminals and schedulers signal the workers too, but they must live until the run has saved."""
    if os.getpid() != parent:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
    return factory()
