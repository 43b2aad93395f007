"""The adapter for Gymnasium vector envs, in any auto-reset mode."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from torch import Tensor

from fastrl.backend import Backend
from fastrl.envs.base import RowStep, Step
from fastrl.envs.host import HostEnv
from fastrl.envs.spec import Spec
from fastrl.errors import RunError, UsageError
from fastrl.seeding import derive, seeds


class GymnasiumEnv(HostEnv):
    def __init__(self, spec: Spec, envs: VectorEnv, seed: int, backend: Backend) -> None:
        super().__init__(spec, envs.num_envs, backend)
        self._envs, self._seed = envs, seed
        # The attribute comes first: ale-py's envs share one metadata dict, whatever their modes.
        declared = envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(envs, "autoreset_mode", declared))
        self._resetting = np.zeros(self.num_envs, bool)
        self._busy = False  # stays set if a call fails
        self.rows_are_independent = isinstance(envs, SyncVectorEnv)

    @contextlib.contextmanager
    def _blame(self) -> Iterator[None]:
        try:
            self._busy = True
            yield
            self._busy = False
        except RunError:
            raise
        except Exception as error:
            raise RunError(f"{self.spec.name} raised {type(error).__name__} at step {self.steps:,}: {error}") from error

    def _observe(self, raw: object, rows: np.ndarray | None = None) -> np.ndarray:
        return super()._observe(raw, rows).copy()  # an env may reuse its array

    def reset(self, paired: bool = False, again: bool = False) -> Tensor:
        self._seed = self._seed if again else derive(self._seed, "reset")
        seed: Any = self._seed
        if isinstance(self._envs.unwrapped, SyncVectorEnv | AsyncVectorEnv):  # others take one seed for all
            seed = seeds(seed, "envs", self.num_envs).repeat(2 if paired else 1)[: self.num_envs].tolist()
        self._resetting[:] = False
        self.episodes.running.zero_()
        with self._blame():
            return self._first_obs(self._observe(self._envs.reset(seed=seed)[0]))

    def send(self, actions: Tensor) -> None:
        self._actions = self._decode(actions, self.num_envs)

    def recv(self) -> Step:
        with self._blame():
            raw, reward, terminated, truncated, info = self._envs.step(self._actions)
            obs = final_obs = self._observe(raw)
            terminated = np.array(terminated, bool)
            done, valid = terminated | np.asarray(truncated, bool), None
            if self._mode == AutoresetMode.NEXT_STEP:
                valid, self._resetting = ~self._resetting, done.copy()
            elif self._mode == AutoresetMode.DISABLED and done.any():
                obs = self._observe(self._envs.reset(options={"reset_mask": done.copy()})[0])
            elif done.any():
                rows, final_obs = done.nonzero()[0], obs.copy()
                final_obs[rows] = self._observe_each([info["final_obs"][row] for row in rows], rows)
        return self._finish(obs, reward, terminated, done, final_obs, valid)

    def step_rows(self, actions: Tensor, rows: Tensor) -> RowStep:
        if not isinstance(self._envs, SyncVectorEnv):
            return super().step_rows(actions, rows)
        ids, decoded = rows.cpu().numpy(), self._decode(actions, len(rows))
        with self._blame():
            steps = [self._envs.envs[env].step(action) for env, action in zip(ids, decoded, strict=True)]
            raw, paid, terminated, truncated, _ = zip(*steps, strict=True)
            obs, reward = self._observe_each(raw, ids), self._finite("reward", np.array(paid, np.float32), ids)
        self.steps += len(ids)
        return RowStep(
            self._next_obs(obs, rows),
            self._tensor(reward.reshape(len(ids))),
            self._tensor(np.logical_or(terminated, truncated)),
        )

    def _observe_each(self, raw: Sequence[Any], rows: np.ndarray) -> np.ndarray:
        space = self._envs.single_observation_space
        batch: Any = create_empty_array(space, len(rows))
        return self._observe(concatenate(space, raw, batch), rows)

    def picture(self) -> np.ndarray:
        try:
            frames = self._envs.render()
        except Exception as error:
            remedy = ". Without a display, set MUJOCO_GL=egl." if "OpenGL" in str(error) else ""
            raise UsageError(f"{self.spec.name} cannot be drawn: {type(error).__name__}: {error}{remedy}") from error
        if frames is None or np.ndim(frames[0]) != 3:
            raise UsageError(f"{self.spec.name} cannot be drawn: its render() gives no image in rgb_array mode.")
        return np.asarray(frames[0], np.uint8)

    def resume_at(self, steps: int) -> None:
        super().resume_at(steps)
        self._seed = derive(self._seed, f"after {steps}")

    def close(self) -> None:
        if self._busy and isinstance(self._envs, AsyncVectorEnv):  # its own `close` would wait for a dead worker
            for process in self._envs.processes:
                process.kill()
            self._envs.closed = True
        self._envs.close()
