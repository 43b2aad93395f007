"""The built-in envs as Gymnasium sees them: `gymnasium.make("fastrl/Fruit-v0")` and `make_vec`."""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from fastrl.backend import CPU
from fastrl.envs.native import NativeEnv
from fastrl.envs.spec import Spec
from fastrl.envs.tasks import make_task


def _native(name: str, num_envs: int, kwargs: dict[str, Any]) -> NativeEnv:
    task = make_task(name, **kwargs)
    return NativeEnv(Spec.of(name, task.observation_space, task.action_space), task, num_envs, 0, CPU)


def _actions(env: NativeEnv, actions: Any) -> torch.Tensor:
    checked = env.spec.decode(np.asarray(actions), env.num_envs)
    return torch.from_numpy(checked.astype(np.int64 if env.spec.discrete else np.float32))


class SingleEnv(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 25}  # noqa: RUF012

    def __init__(self, name: str, render_mode: str | None = None, **kwargs: Any) -> None:
        self.native, self.render_mode = _native(name, 1, kwargs), render_mode
        self.observation_space = self.native.task.observation_space
        self.action_space = self.native.task.action_space

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.native.seed(int(self.np_random.integers(2**63)))
        return self.native.reset().numpy()[0].copy(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        step = self.native.step(_actions(self.native, [action]))
        terminated, done = bool(step.terminated), bool(step.done)
        obs = (step.final_obs if done else step.obs).numpy()[0].copy()
        return obs, float(step.reward), terminated, done and not terminated, {}

    def render(self) -> Any:
        return self.native.picture() if self.render_mode == "rgb_array" else None


class VectorEnv(gymnasium.vector.VectorEnv):
    """Resets on the step after an end, which is Gymnasium's default and what its wrappers expect."""

    metadata = {"render_modes": [], "autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(self, name: str, num_envs: int = 1, render_mode: None = None, **kwargs: Any) -> None:
        self.native, self.num_envs = _native(name, num_envs, kwargs), num_envs
        self.single_observation_space = self.native.task.observation_space
        self.single_action_space = self.native.task.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._ended = np.zeros(num_envs, bool)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.native.seed(int(self.np_random.integers(2**63)))
        self._ended[:] = False
        return self.native.reset().numpy().copy(), {}

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict]:
        step, playing = self.native.step(_actions(self.native, actions)), ~self._ended
        if not playing.all():
            self.native.restart(torch.from_numpy(self._ended))
        terminated, self._ended = step.terminated.numpy() & playing, step.done.numpy() & playing
        obs = step.obs.numpy().copy()
        obs[self._ended] = step.final_obs.numpy()[self._ended]
        return obs, np.where(playing, step.reward.numpy(), 0), terminated, self._ended & ~terminated, {}
