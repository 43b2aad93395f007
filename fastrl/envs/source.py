"""From what a user names to an `EnvSource`, which builds batches of that env."""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import torch

from fastrl.backend import Backend, machine
from fastrl.config import code
from fastrl.config import options as known_options
from fastrl.config.run import RunOptions
from fastrl.envs import masks, standins
from fastrl.envs.adapters import pool
from fastrl.envs.adapters.factory import GymnasiumSource, size_argument
from fastrl.envs.base import BatchedEnv, EnvSource, Request, shortest
from fastrl.envs.card import CardEnv
from fastrl.envs.compiled import CompiledEnv, defines, instantiate, mistake, scalar_fields
from fastrl.envs.compiler import card, carryover
from fastrl.envs.compiler.rows import Rows
from fastrl.envs.native import NativeEnv
from fastrl.envs.options import EnvOptions
from fastrl.envs.registered import to_gymnasium
from fastrl.envs.spec import Spec
from fastrl.envs.tasks import TASKS
from fastrl.errors import UsageError, suggest

__all__ = ["make_envs"]

_BACKENDS = ("auto", "native", "envpool", "gymnasium")


def make_envs(
    env: str | Callable[..., Any],
    num_envs: int | None = None,
    *,
    seed: int = 0,
    env_kwargs: dict[str, Any] | None = None,
    backend: str = "auto",
    device: str | torch.device = "cpu",
    subprocesses: bool = False,
    **options: Any,
) -> BatchedEnv:
    """Returns a batch of envs for a loop of your own. It takes and gives tensors, and resets each env that ends.

    Args:
        env: An id, `module:Name`, a class or a function, as `train` takes it.
        num_envs: How many to step together. By default it is 1, or the size that a vector env has by itself.
        device: Where the tensors are.
        seed, env_kwargs, backend, subprocesses: As in `train`.
        options: The other options of `train` that shape an env, such as `action_mask` and `info`.

    Example:
        with fastrl.make_envs("CartPole-v1", 64) as envs:
            obs = envs.reset()
            step = envs.step((obs[:, 2] > 0).long())
    """
    given = known_options.check(options | {"num_envs": num_envs, "seed": seed}, EnvOptions, RunOptions)
    chosen = known_options.build(EnvOptions, given)
    if unused := options.keys() - known_options.fields(EnvOptions).keys():
        raise UsageError(f"make_envs does not take {min(unused)}.")
    num_envs = given.get("num_envs")
    source = find(env, "gymnasium" if subprocesses and backend == "auto" else backend, env_kwargs, chosen, num_envs)
    try:
        if source.fixed_size and num_envs not in (None, source.fixed_size):
            raise UsageError(f"num_envs is {num_envs}, but the vector env has {source.fixed_size} envs.")
        size, threads = num_envs or source.fixed_size or 1, machine.usable_cpus()
        return source.make(size, given.get("seed", 0), Backend.of(device), threads=threads, subprocesses=subprocesses)
    finally:
        source.close()


class CompiledSource(EnvSource):
    """A `CompiledEnv` class with values for its parameters."""

    backend = "native"

    def __init__(self, name: str, kind: type[CompiledEnv], kwargs: dict[str, Any], options: EnvOptions) -> None:
        self.env = env = instantiate(kind, kwargs)
        if options.action_mask is None and defines(env, "action_mask") and not masks.can_mask(env.action_space):
            raise mistake(kind, "a mask needs discrete actions. Remove action_mask, or use --no-action-mask.")
        if options.action_mask is None and masks.methods([env]) and not defines(env, "action_mask"):
            raise mistake(kind, "fastrl would not call action_masks. Write action_mask(self, mask) to fill `mask`.")
        options = options.given_mask(defines(env, "action_mask"))
        super().__init__(Spec.of(name, env.observation_space, env.action_space, options=options), options)
        self.fps = env.render_fps
        if options.action_mask and not defines(env, "action_mask"):
            raise mistake(kind, "action_mask is on, but the method action_mask(self, mask) is missing.")
        for key in options.info:
            if key not in (numbers := scalar_fields(env)):
                raise UsageError(
                    f"info names {key!r}, which is not a single number in the state of {name}."
                    f"{suggest(key, numbers, 1)} Those are: {', '.join(numbers) or 'none'}."
                )

    def steps_on(self, device: torch.device) -> bool:
        return device.type == "cpu" or not self.obstacle

    @functools.cached_property
    def obstacle(self) -> str:
        """Why it cannot step on a GPU, or "" if it can. Finding out takes as long as compiling it."""
        if self.options.uncompiled:
            return f"{self.spec.name} steps on the host, as it is uncompiled."
        try:
            card.load(Rows(self.env, self.spec, 1, None, self.options.info))
        except card.StaysOnHost as reason:
            return str(reason)
        return ""

    @functools.cached_property
    def _carryover(self) -> str:
        """The warning about state that `reset` skips, or ""."""
        if self.env._trusted or self.options.uncompiled:
            return ""
        return carryover.warning(Rows(self.env, self.spec, 1, None, ()))

    def _build(self, request: Request) -> BatchedEnv:
        if self._carryover:
            self.notices.warn(self._carryover)
        limit = shortest(self.env.max_episode_steps, request.time_limit)
        common = self.spec, self.env, request.num_envs, request.seed, request.backend, limit and int(limit)
        if request.backend.device.type == "cpu":
            return NativeEnv(*common, self.options)
        if self.obstacle:
            self.notices.warn(self.obstacle)
        return (NativeEnv if self.obstacle else CardEnv)(*common, self.options)


def find(
    env: str | Callable[..., Any],
    backend: str = "auto",
    kwargs: dict[str, Any] | None = None,
    options: EnvOptions | None = None,
    num_envs: int | None = None,
) -> EnvSource:
    """Returns the source of an env.

    Args:
        env: An id, `module:Name`, a class or a function.
        backend: "auto" gives what `gymnasium.make` would, on "native" or "envpool" where that is the same task.
        kwargs: For the env.
        num_envs: The size that the user asked for, if any. A vector env that is built at that size is not built again.
    """
    kwargs, options = dict(kwargs or {}), options or EnvOptions()
    if backend not in _BACKENDS:
        raise UsageError(f"backend must be one of {', '.join(_BACKENDS)}, not {backend!r}.")
    if isinstance(env, str) and ":" in env:
        module, _, name = env.partition(":")
        _import(module, env)
        if code.is_reference(env) and name not in gymnasium.registry:
            return _from_code(_named(module, name), backend, kwargs, options, num_envs)
    if isinstance(env, str):
        return _from_id(env, backend, kwargs, options, num_envs)
    source = _from_code(env, backend, kwargs, options, num_envs)
    source.reference = _reference(env)
    return source


def _from_code(env: Any, backend: str, kwargs: dict[str, Any], options: EnvOptions, num_envs: int | None) -> EnvSource:
    if not callable(env):
        kind = type(env).__name__
        remedy = f"Give its class, as in env={kind}, or a function that builds it"
        raise UsageError(f"env must be an id, a class or a function, not an instance of {kind}. {remedy}.")
    name = getattr(getattr(env, "func", env), "__name__", "env")
    if isinstance(env, functools.partial) and _is_subclass(env.func, CompiledEnv) and not env.args:
        env, kwargs = env.func, env.keywords | kwargs
    if _is_subclass(env, CompiledEnv):
        if backend == "envpool":
            raise UsageError(f"{name} is a CompiledEnv, which runs on the native backend and not on envpool.")
        if backend != "gymnasium":
            return CompiledSource(name, env, kwargs, options)
        return GymnasiumSource(
            name, functools.partial(to_gymnasium, env, uncompiled=options.uncompiled), kwargs, options
        )
    if backend not in ("auto", "gymnasium"):
        raise UsageError(f"An env made by a function runs on the gymnasium backend, not on {backend}.")
    size = None if "num_envs" in kwargs else size_argument(env)
    named = size is not None and size.name == "num_envs"
    sized = size is not None and (
        _is_subclass(env, gymnasium.vector.VectorEnv) or (named and size.default is size.empty)
    )
    if named and num_envs and not sized:
        kwargs["num_envs"] = num_envs
    return GymnasiumSource(name, env, kwargs, options, num_envs, sized)


def _from_id(env: str, backend: str, kwargs: dict[str, Any], options: EnvOptions, num_envs: int | None) -> EnvSource:
    if options.vector_entry_point:
        if backend not in ("auto", "gymnasium"):
            raise UsageError(f"vector_entry_point applies to the gymnasium backend, not to {backend}.")
        return _registered(env, kwargs, options, num_envs)
    short, (pool_id, atari_settings) = env.removeprefix("fastrl/"), pool.translate(env)
    own = not standins.may_stand_in(env)
    atari_settings = {} if own else atari_settings
    # Where Gymnasium has no env to offer, the faster backend is the one to say what is wrong with the arguments.
    has_twin = importlib.util.find_spec("ale_py") if atari_settings else standins.registered(env) and short == env
    free = backend != "auto" or not has_twin
    same = backend != "auto" or (not own and (free or kwargs.get("max_episode_steps") != -1))
    task = TASKS.get(short) if same and backend in ("native", "auto") else None
    if task and (free or kwargs.keys() <= {*task.parameters, "max_episode_steps"}):
        return CompiledSource(short, task, kwargs, options)
    if backend == "native":
        raise UsageError(f"{env} is not built in; the built-in envs are {', '.join(TASKS)}.")
    in_pool = backend != "gymnasium" and not task and ":" not in env and pool_id in pool.known_ids()
    if in_pool and same and (free or pool.takes(env, kwargs)):
        return pool.PoolSource(env, kwargs, options)
    if backend == "auto" and atari_settings and pool.library() and not in_pool:
        raise UsageError(f"Unknown Atari game {env!r}.{suggest(pool_id, pool.known_ids())}")
    if backend == "envpool":
        if not pool.library():
            raise UsageError("envpool is not installed. Install it, or use --backend gymnasium.")
        raise UsageError(f"envpool has no env {env!r}.{suggest(env, pool.known_ids())}")
    if atari_settings and kwargs.get("obs_type") == "ram":
        found = GymnasiumSource(env, functools.partial(gymnasium.make, f"ale_py:{env}"), kwargs, options)
    elif atari_settings:
        build = functools.partial(_atari, f"ale_py:ALE/{pool_id}")
        found = GymnasiumSource(env, build, atari_settings | kwargs, options, stack=4)
    else:
        found = _registered(env, kwargs, options, num_envs)
    if backend == "auto" and ":" not in env and not pool.library():
        found.notices.notes.append("envpool is not installed, so fastrl uses Gymnasium, which is slower.")
    elif backend == "auto" and (in_pool or task):
        why = "lacks one of these arguments" if same else "is not known to be the same task"
        found.notices.notes.append(f"{env} runs on Gymnasium, as the faster env of that name {why}.")
    return found


def _registered(env: str, kwargs: dict[str, Any], options: EnvOptions, num_envs: int | None) -> GymnasiumSource:
    """Returns the source of an id in Gymnasium's registry."""
    module, _, name = env.rpartition(":")
    found = next((candidate for candidate in (name, f"fastrl/{name}") if candidate in gymnasium.registry), None)
    if found is None and not module and name in pool.known_ids():
        raise UsageError(
            f"Gymnasium has no env {env!r}. Import the module that registers it, or name that as in module:{env}. "
            "Envpool has an env of that name, which takes --backend envpool and no --subprocesses."
        )
    if found is None:
        known = [*gymnasium.registry] if module else [known for ids in catalogue().values() for known in ids]
        missing = "" if module or pool.library() else " envpool, which has the Atari games, is not installed."
        forms = "`fastrl envs` lists the ids, and a class Name in your module.py is module:Name."
        raise UsageError(f"Unknown env {env!r}.{suggest(name, known)}{missing} {forms}")
    entry, full = gymnasium.registry[found], f"{module}:{found}" if module else found
    if entry.entry_point and not options.vector_entry_point:
        return GymnasiumSource(env, functools.partial(gymnasium.make, full), kwargs, options)
    if not entry.vector_entry_point:
        raise UsageError(f"{env} has no vector_entry_point. Leave that option out.")
    build = functools.partial(gymnasium.make_vec, full, vectorization_mode="vector_entry_point")
    return GymnasiumSource(env, build, kwargs, options, num_envs, sized="num_envs" not in kwargs)


def catalogue() -> dict[str, list[str]]:
    """Returns the ids that each backend knows."""
    registered = [name for name in gymnasium.registry if not name.startswith("fastrl/")]
    return {"native": list(TASKS), "envpool": sorted(pool.known_ids()), "gymnasium": sorted(registered)}


def _is_subclass(value: Any, base: Any) -> bool:
    return isinstance(value, type) and issubclass(value, base)


def _script() -> Path | None:
    file = getattr(sys.modules["__main__"], "__file__", None)
    return Path(file) if file and Path(file).is_file() else None


def _module(name: str) -> str:
    """Returns "__main__" for the running script, which importing would run a second time."""
    return "__main__" if (script := _script()) and script.stem == name and name not in sys.modules else name


def _import(module: str, env: str) -> None:
    if _module(module) != "__main__":
        code.import_module(module, env)


def _named(module: str, name: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), sys.modules[_module(module)])
    except AttributeError:
        known = [*vars(sys.modules[_module(module)]), *gymnasium.registry]
        raise UsageError(f"{module} has no {name!r}, and registers no such id.{suggest(name, known)}") from None


def _reference(env: Any) -> str | None:
    """Returns the `module:Name` of a compiled or vector env's class, if another process can safely import it."""
    if not _is_subclass(env, (CompiledEnv, gymnasium.vector.VectorEnv)):
        return None
    if code.already_imported(f"{env.__module__}:{env.__qualname__}") is not env:
        return None
    if env.__module__ == "__main__":  # a script with no guard would train again when it is imported
        guarded = _script() and "__name__ ==" in inspect.getsource(sys.modules["__main__"])
        return code.reference_to(env) if guarded and code.is_reference(code.reference_to(env)) else None
    return code.reference_to(env)


def _atari(name: str, frameskip: int = 4, **kwargs: Any) -> gymnasium.Env:
    """Returns a game with envpool's preprocessing. It needs ale-py and OpenCV."""
    frames = gymnasium.wrappers.AtariPreprocessing(gymnasium.make(name, frameskip=1, **kwargs), frame_skip=frameskip)
    return gymnasium.wrappers.FrameStackObservation(frames, 4)
