"""What the adapters of outside envs share: numpy in, tensors out, and a guard against NaN."""

import numpy as np
import torch
from torch import Tensor

from fastrl.backend import CPU, Backend
from fastrl.backend.transfer import download, upload
from fastrl.envs.base import BatchedEnv, Step
from fastrl.envs.spec import Spec
from fastrl.errors import RunError


class HostEnv(BatchedEnv):
    def __init__(self, spec: Spec, num_envs: int, backend: Backend) -> None:
        super().__init__(spec, num_envs, backend, log_backend=CPU)
        self._restack = spec.stack > 1 and backend.static_shapes  # only the newest frame crosses to a GPU

    def _decode(self, actions: Tensor, rows: int) -> np.ndarray:
        try:
            return self.spec.decode(download(actions), rows)
        except ValueError as error:
            raise RunError(f"Bad actions at step {self.steps:,}: {error}") from None

    def _tensor(self, array: np.ndarray) -> Tensor:
        return upload(array, self.device)

    def _first_obs(self, obs: np.ndarray) -> Tensor:
        """The observations of a reset, on the device."""
        if not self._restack:
            return self._tensor(obs)
        self._stacks = self._newest(obs).repeat(1, self.spec.stack, 1, 1)
        return self._stacks

    def _next_obs(self, obs: np.ndarray, rows: Tensor | None = None) -> Tensor:
        """The observations after a step of these envs, or of all."""
        if not self._restack:
            return self._tensor(obs)
        frame = self._newest(obs)
        stacks = torch.cat([(self._stacks if rows is None else self._stacks[rows])[:, frame.shape[1] :], frame], 1)
        self._stacks = stacks if rows is None else self._stacks.index_copy(0, rows, stacks)
        return stacks

    def _newest(self, obs: np.ndarray) -> Tensor:
        return self._tensor(obs[:, -(obs.shape[1] // self.spec.stack) :])

    def _finite(self, what: str, batch: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        if batch.dtype.kind == "f" and not np.isfinite(batch).all():
            row = np.argwhere(~np.isfinite(batch))[0, 0]
            env = row if rows is None else rows[row]
            raise RunError(f"Env {env} of {self.spec.name} returned a NaN or infinite {what} at step {self.steps:,}.")
        return batch

    def _observe(self, raw: object, rows: np.ndarray | None = None) -> np.ndarray:
        return self._finite("observation", self.spec.encode(raw), rows)

    def _finish(
        self,
        obs: np.ndarray,
        reward: np.ndarray,
        terminated: np.ndarray,
        done: np.ndarray,
        final_obs: np.ndarray,
        valid: np.ndarray | None = None,
    ) -> Step:
        """Counts and logs a step, and moves it to the device."""
        reward = self._finite("reward", np.ascontiguousarray(reward, np.float32))
        self.steps += self.num_envs if valid is None else int(valid.sum())
        host = [torch.from_numpy(x) for x in (obs, reward, terminated, done, final_obs, valid) if x is not None]
        step = self._on_host = Step(*host)
        self.episodes.record(step.reward, step.done, step.valid)
        if self.device.type == "cpu" and not self._restack:
            return step
        flags = [upload(x, self.device) for x in (*host[1:4], *host[5:])]
        following = final = self._next_obs(final_obs)
        if final_obs is not obs:
            following = self._first_obs(obs)
            if self._restack:
                following = self._stacks = torch.where(flags[2][:, None, None, None], following, final)
        return Step(following, flags[0], flags[1], flags[2], final, *flags[3:])

    def on_host(self, step: Step) -> Step:
        return self._on_host
