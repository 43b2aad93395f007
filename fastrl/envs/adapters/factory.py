"""The source of Gymnasium envs, single or batched, that a function or a class builds."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from fastrl.envs import masks
from fastrl.envs.adapters import conventions, normalizers
from fastrl.envs.adapters.groups import Group, LocalGroup, ProcessGroup
from fastrl.envs.adapters.host import HostEnv, fault_of, unpacked
from fastrl.envs.adapters.instance import Instance, layers
from fastrl.envs.adapters.singles import GymnasiumEnv
from fastrl.envs.adapters.tensors import TensorAdapter
from fastrl.envs.adapters.vector import VectorAdapter, batch_mask_methods
from fastrl.envs.base import BatchedEnv, EnvSource, OnlyOneInstance, Request, checked_limit, shortest
from fastrl.envs.compiled import CompiledEnv
from fastrl.envs.notices import Notices
from fastrl.envs.options import EnvOptions
from fastrl.envs.spec import MASK_KEY, Spec
from fastrl.errors import RunError, UsageError
from fastrl.seeding import seeds

_PROBE_SIZE = 2  # of a vector env that is built only for its spaces


class GymnasiumSource(EnvSource):
    """Builds one env to learn its spaces. The first batch takes that one over, since a simulator may allow no other.

    Args:
        factory: Returns a new env. It is called with `kwargs`.
        num_envs: The size that the user asked for, if any.
        sized: Whether `factory` builds a batch of whatever size its `num_envs=` says.
        stack: The number of frames in an observation.
    """

    backend = "gymnasium"

    def __init__(
        self,
        name: str,
        factory: Callable[..., Any],
        kwargs: dict[str, Any],
        options: EnvOptions,
        num_envs: int | None = None,
        sized: bool = False,
        stack: int = 1,
    ) -> None:
        self._name, self._call, self._sized = name, functools.partial(_build_env, name, factory, **kwargs), sized
        limit = kwargs.get("max_episode_steps")
        self._time_limit = None if limit == -1 else checked_limit(name, limit)  # gymnasium.make takes -1 for none
        self._batches: list[tuple[HostEnv, list[Any]]] = []  # each with the envs that it holds in this process
        if sized and options.single_instance and not num_envs:
            raise UsageError(f"With single_instance, {name} is built only once, so --num-envs must say how large.")
        self._spare = env = self._call(**{"num_envs": num_envs or _PROBE_SIZE} if sized else {})
        try:
            self._describe(env, options, stack)
        except BaseException:
            self.close()
            raise

    def _describe(self, env: Any, options: EnvOptions, stack: int) -> None:
        name, notices = self._name, Notices(self._name)
        self.batched, self._conventions = conventions.is_batched(env), None
        spaces: tuple[Any, Any]
        if self.batched:
            spaces = conventions.single_spaces(name, env)
            if not isinstance(size := conventions.attribute(env, "num_envs"), int) or size < 1:
                raise UsageError(f"{name} is a batch of envs, so its num_envs must say how many, not {size!r}.")
            self.fixed_size = None if self._sized and not options.single_instance else size
        else:
            spaces = getattr(env, "observation_space", None), getattr(env, "action_space", None)
            if None in spaces:
                raise UsageError(f"{name} needs an observation_space and an action_space.")
            self.fixed_size = 1 if options.single_instance else None
            self._own_limit = conventions.attribute(env, "_max_episode_steps")  # that of a TimeLimit wrapper
        if complaint := normalizers.complaint(name, env):
            if not options.resumed:
                raise UsageError(complaint)
            notices.warn(complaint)
        Spec.of(name, spaces[0], spaces[1])  # refuses a space that we cannot take before the env has to work
        adapted = self.batched and type(env) is not SyncVectorEnv
        probed = env.envs[0] if type(env) is SyncVectorEnv else env
        seek_mask = options.action_mask is None and masks.can_mask(spaces[1])
        first_reset = seek_mask or (adapted and not isinstance(env, SyncVectorEnv | AsyncVectorEnv))
        obs, info = self._first_reset(probed) if first_reset else (None, None)
        found = masks.given(obs, info) if seek_mask else []
        options = options.given_mask(seek_mask and bool(found or _has_mask_method(probed)))
        super().__init__(Spec.of(name, spaces[0], spaces[1], stack, options), options, notices)
        try:
            for mask in found:
                masks.encode(self.spec, mask, conventions.attribute(env, "num_envs") if adapted else 1, check=False)
        except UsageError as error:
            raise UsageError(f"{error} To train without the env's mask, use --no-action-mask.") from None
        if adapted:
            self._conventions = habits = conventions.conventions_of(env, obs)
            self.device = habits.tensor_device or self.device
            if habits.tensor_device and not habits.declared:
                notices.notes.append(f'{name} has no metadata["autoreset_mode"], so it is taken to be SAME_STEP.')

    def _first_reset(self, env: Any) -> tuple:
        try:
            return unpacked(env.reset(seed=0), "reset")
        except Exception as error:
            raise RunError(f"{self._name} {str(fault_of(error)).replace('{}', 'at its first reset', 1)}") from error

    def _build(self, request: Request) -> BatchedEnv:
        self._batches = [(batch, envs) for batch, envs in self._batches if not batch.closed]
        if self._batches and self.options.single_instance:
            raise OnlyOneInstance(f"single_instance allows no second {self._name}.")
        request = request._replace(time_limit=shortest(self._time_limit, request.time_limit))
        more: dict[str, Any] = {"render_mode": "rgb_array"} if request.render else {}
        size = self.fixed_size or request.num_envs
        resized = self._sized and self._spare is not None and conventions.attribute(self._spare, "num_envs") != size
        if resized or request.render or (request.subprocesses and not self.batched):
            self.close()
        envs: list[Any] = []
        try:
            if self.batched:
                envs.append(self._next_env(envs, more | ({"num_envs": size} if self._sized else {})))
                batch = self._adapt(envs[0], request)
            else:
                batch = self._singles(envs, more, request._replace(num_envs=size))
        except BaseException:
            for env in envs:
                with contextlib.suppress(Exception):
                    env.close()
            raise
        self._batches.append((batch, envs))
        return batch

    def _next_env(self, built: list[Any], more: dict[str, Any]) -> Any:
        """Returns the spare env or a new one, which is none of those that are in use or just `built`."""
        if self._spare is not None:
            env, self._spare = self._spare, None
            return env
        try:
            env = self._call(**more)
        except UsageError as error:
            raise (OnlyOneInstance(*error.args) if built or self._batches else error) from error.__cause__
        for others in (built[:1], *(envs[:1] for _, envs in self._batches)):
            if others and layers(others[0])[-1] is layers(env)[-1]:
                raise OnlyOneInstance(f"{self._name} returns the same env every time, and not a new one at each call.")
        return env

    def _singles(self, envs: list[Any], more: dict[str, Any], request: Request) -> HostEnv:
        """Returns a batch of single envs, and adds those in this process to `envs`."""
        wrap, call, problem = self._instance(request), self._call, ""
        group: Group
        if request.subprocesses:
            try:
                workers = seeds(request.seed, "workers", request.num_envs).tolist()
                group = processes = ProcessGroup(lambda: wrap(call(**more)), workers)
            except Exception as error:
                raise UsageError(f"Cannot build {request.num_envs:,} envs of {self._name}: {error}") from error
            problem = next(iter(processes.errors), "")
        else:
            try:
                while len(envs) < request.num_envs:
                    envs.append(self._next_env(envs, more))
            except OnlyOneInstance as error:
                problem = str(error)
            group = LocalGroup([wrap(env) for env in envs])
        if problem and not (request.allow_fewer and len(group)):
            count = len(group)
            if request.subprocesses:
                group.close(failed=False)
            if count:
                raise UsageError(f"{problem.rstrip('.')}. If no more than {count} can exist, use --num-envs {count}.")
            raise (OnlyOneInstance if self._batches else UsageError)(problem)
        batch = GymnasiumEnv(self, request, group)
        batch.time_limit = shortest(request.time_limit, self._own_limit)
        return batch

    def _instance(self, request: Request) -> Callable[[Any], Instance]:
        wishes: dict[str, Any] = {"time_limit": request.time_limit, "life_loss": request.life_loss}
        return functools.partial(Instance, spec=self.spec, options=self.options, **wishes)

    def _adapt(self, envs: Any, request: Request) -> HostEnv:
        request = request._replace(num_envs=conventions.attribute(envs, "num_envs"))
        if type(envs) is SyncVectorEnv:  # its envs are stepped sooner, and copied more carefully, without it
            return GymnasiumEnv(self, request, LocalGroup(list(map(self._instance(request), envs.envs))))
        assert self._conventions
        if isinstance(inner := layers(envs)[-1], SyncVectorEnv):
            inner.envs = [_Careful(env, self.spec) for env in inner.envs]
        stays = self._conventions.tensor_device and self.device.type == request.backend.device.type
        adapter = TensorAdapter if stays and not request.backend.kernels else VectorAdapter
        return adapter(self, request, envs, self._conventions)

    def close(self) -> None:
        spare, self._spare = self._spare, None
        if spare is not None:
            spare.close()


def _build_env(name: str, factory: Callable[..., Any], /, **arguments: Any) -> Any:
    """Returns a new env. A factory need not take `max_episode_steps`, which we enforce, or `render_mode`."""
    try:
        env = factory(**arguments)
    except Exception as error:
        for key in arguments.keys() & {"max_episode_steps", "render_mode"}:
            if (isinstance(error, TypeError) and f"argument {key!r}" in str(error)) or "takes no arguments" in str(
                error
            ):
                return _build_env(name, factory, **{other: x for other, x in arguments.items() if other != key})
        raise UsageError(f"Cannot build {name}: {type(error).__name__}: {error}") from error
    if isinstance(env, CompiledEnv) or (isinstance(env, type) and issubclass(env, CompiledEnv)):
        raise UsageError(f"{name} returns a CompiledEnv. Give that class as env, and its parameters as env_kwargs.")
    if not isinstance(env, gymnasium.vector.VectorEnv | gymnasium.Env):
        remedy = " Return one env without its VecEnv: fastrl batches and normalizes." * hasattr(env, "step_wait")
        if type(env) is factory and not remedy:
            raise UsageError(f"{name} must be a subclass of gymnasium.Env, its VectorEnv or fastrl.CompiledEnv.")
        raise UsageError(f"{name} must return a Gymnasium env or vector env, not {type(env).__name__}.{remedy}")
    return env


class _Careful(gymnasium.Wrapper):
    """Keeps a `SyncVectorEnv` from losing a final observation or its mask when it resets this env."""

    def __init__(self, env: gymnasium.Env, spec: Spec) -> None:
        super().__init__(env)
        self._spec, self._methods = spec, masks.methods(layers(env))

    def _with_mask(self, info: dict[str, Any], ask: bool) -> dict[str, Any]:
        """Returns the info with one mask of its own, in place of all that the env offers."""
        found = self._spec.masked and masks.in_info(info) + [method() for method in self._methods if ask]
        if not found:
            return info
        others = {key: value for key, value in info.items() if key not in masks.INFO_KEYS}
        return others | {MASK_KEY: masks.intersect(self._spec, found, 1)[0]}

    def reset(self, **arguments: Any) -> Any:
        obs, info = self.env.reset(**arguments)
        return obs, self._with_mask(info, ask=True)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        obs = copy.deepcopy(obs) if terminated or truncated else obs
        return obs, reward, terminated, truncated, self._with_mask(info, ask=not terminated)


def _has_mask_method(env: Any) -> bool:
    inner = layers(env)[-1]
    return bool(batch_mask_methods(env) or (isinstance(inner, SyncVectorEnv) and masks.methods(layers(inner.envs[0]))))


def size_argument(factory: Callable[..., Any]) -> inspect.Parameter | None:
    """Returns the parameter through which a function or a class takes `num_envs=`, if it has one."""
    try:
        parameters = inspect.signature(factory).parameters
    except (TypeError, ValueError):
        return None
    return parameters.get("num_envs") or next((x for x in parameters.values() if x.kind is x.VAR_KEYWORD), None)
