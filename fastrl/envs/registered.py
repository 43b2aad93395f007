"""Compiled envs as Gymnasium sees them: `to_gymnasium`, and the built-in ids such as "fastrl/Fruit-v0"."""

import functools
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from fastrl.backend import CPU
from fastrl.envs import masks
from fastrl.envs.compiled import CompiledEnv, defines, instantiate, scalar_fields
from fastrl.envs.compiler.driver import STEP
from fastrl.envs.native import NativeEnv
from fastrl.envs.options import EnvOptions
from fastrl.envs.spec import Spec
from fastrl.envs.tasks import TASKS
from fastrl.errors import UsageError

__all__ = ["to_gymnasium"]


def to_gymnasium(
    env: type[CompiledEnv], /, *, render_mode: str | None = None, uncompiled: bool = False, **parameters: Any
) -> gymnasium.Env:
    """Returns a `CompiledEnv` class as an ordinary Gymnasium env.

    After `reset(seed=s)` it plays the episodes of the first env of `make_envs(env, n, seed=s)`. Its `info` holds any
    "action_mask", and at the end of an episode the numbers in its state.

    Args:
        env: The class.
        render_mode: None or "rgb_array".
        uncompiled: Runs its methods as ordinary Python, so that a debugger works.
        parameters: Values for its `parameters`, and for `max_episode_steps`.
    """
    if not (isinstance(env, type) and issubclass(env, CompiledEnv)):
        raise UsageError(f"to_gymnasium takes a subclass of fastrl.CompiledEnv, not {env!r}.")
    made = GymnasiumView(instantiate(env, parameters), env.__name__, render_mode, uncompiled)
    again = functools.partial(to_gymnasium, env, uncompiled=uncompiled, **parameters)
    made.spec = EnvSpec("CompiledEnv-v0", again, order_enforce=False, disable_env_checker=True)
    return made


def _batch(env: CompiledEnv, name: str, num_envs: int, options: EnvOptions) -> NativeEnv:
    spec = Spec.of(name, env.observation_space, env.action_space, options=options)
    return NativeEnv(spec, env, num_envs, 0, CPU, env.max_episode_steps, options)


def _indices(spec: Spec, actions: Any, rows: int) -> np.ndarray:
    """Returns an env's own actions as an agent gives them. Raises `ValueError` for ones outside the space."""
    actions = np.asarray(actions)
    if not spec.discrete and actions.size == rows * spec.action_width:
        actions = actions.reshape(rows, spec.action_width)
    if spec.action_groups:
        actions = actions - np.asarray(spec.actions.get("starts", spec.actions.get("start")))
    spec.decode(actions, rows)
    return actions


class GymnasiumView(gymnasium.Env):
    """One compiled env."""

    def __init__(self, env: CompiledEnv, name: str, render_mode: str | None, uncompiled: bool = False) -> None:
        modes = ["rgb_array"] if defines(env, "render") else []
        if render_mode not in (None, "rgb_array"):
            raise UsageError(f"render_mode must be None or 'rgb_array', not {render_mode!r}.")
        self.metadata, self.render_mode = {"render_modes": modes, "render_fps": env.render_fps}, render_mode
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self._settings = env, name, render_mode, uncompiled
        self._masked = defines(env, "action_mask") and masks.can_mask(env.action_space)
        info = () if type(env) in TASKS.values() else tuple(scalar_fields(env))
        self.native = _batch(env, name, 1, EnvOptions(action_mask=self._masked, info=info, uncompiled=uncompiled))
        self._seeded = self._playing = False

    def _seed(self, seed: int | None) -> None:
        if seed is not None or not self._seeded:
            self.native.rows.words[:] = 0  # a field that `reset` leaves alone must not carry over
            self.native.seed(int(self.np_random.integers(2**63)) if seed is None else seed % 2**63)
            self._seeded = True

    def _observation(self) -> Any:
        return self.native.rows.canvas.observation(0)

    def _info(self) -> dict[str, Any]:
        return {"action_mask": self.action_masks().astype(np.int8)} if self._masked else {}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._seed(seed)
        self.native.reset()
        self._playing = True
        return self._observation(), self._info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        if not self._playing:
            raise gymnasium.error.ResetNeeded("Call reset() before the first step, and after an episode has ended.")
        native, rows = self.native, self.native.rows
        rows.actions[0] = _indices(native.spec, [action], 1)[0]
        native.run(STEP)
        native.steps += 1
        terminated, done, info = bool(rows.terminated[0]), bool(rows.done[0]), self._info()
        if done:
            info |= {key: rows.records[key][0].item() for key in native.info_keys}
        self._playing = not done
        return self._observation(), float(rows.reward[0]), terminated, done and not terminated, info

    def _action_masks(self) -> np.ndarray:
        return self.native.rows.action_mask[0].copy()

    def __getattr__(self, name: str) -> Any:
        if name == "action_masks" and self._masked:  # other libraries take its presence to mean that there are masks
            return self._action_masks
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def render(self) -> Any:
        return self.native.picture() if self.render_mode == "rgb_array" else None

    def __getstate__(self) -> dict[str, Any]:
        """A copy needs memory of its own, since compiled code finds an env's by its address."""
        return {name: x for name, x in vars(self).items() if name != "native"} | {"native": self.native.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        GymnasiumView.__init__(self, *state["_settings"])
        self.native.load_state_dict(state["native"])
        vars(self).update(state, native=self.native)


class SingleEnv(GymnasiumView):
    """A built-in env by its id."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 25}

    def __init__(self, name: str, render_mode: str | None = None, **kwargs: Any) -> None:
        super().__init__(instantiate(TASKS[name], kwargs), name, render_mode)

    def _seed(self, seed: int | None) -> None:
        self.native.seed(int(self.np_random.integers(2**63)))


class VectorEnv(gymnasium.vector.VectorEnv):
    """Resets on the step after an end, which is Gymnasium's default and what its wrappers expect."""

    metadata = {"render_modes": [], "autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(self, name: str, num_envs: int = 1, render_mode: None = None, **kwargs: Any) -> None:
        env = instantiate(TASKS[name], kwargs)
        self.native, self.num_envs = _batch(env, name, num_envs, EnvOptions()), num_envs
        self.single_observation_space, self.single_action_space = env.observation_space, env.action_space
        self.observation_space = batch_space(env.observation_space, num_envs)
        self.action_space = batch_space(env.action_space, num_envs)
        self._ended = np.zeros(num_envs, bool)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.native.seed(int(self.np_random.integers(2**63)))
        self._ended[:] = False
        return self.native.reset().numpy().copy(), {}

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict]:
        step = self.native.step(torch.from_numpy(_indices(self.native.spec, actions, self.num_envs).astype(float)))
        playing = ~self._ended
        if not playing.all():
            self.native.restart(torch.from_numpy(self._ended))
        terminated, self._ended = step.terminated.numpy() & playing, step.done.numpy() & playing
        obs = step.obs.numpy().copy()
        obs[self._ended] = step.final_obs.numpy()[self._ended]
        return obs, np.where(playing, step.reward.numpy(), 0), terminated, self._ended & ~terminated, {}
