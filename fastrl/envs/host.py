"""What the adapters of outside envs share: numpy in, tensors out, and a guard against NaN."""

import numpy as np
import torch
from torch import Tensor

from fastrl.envs.base import BatchedEnv, Step
from fastrl.envs.spec import Spec
from fastrl.errors import RunError


class HostEnv(BatchedEnv):
    def __init__(self, spec: Spec, num_envs: int, device: torch.device) -> None:
        super().__init__(spec, num_envs, device, log_device=torch.device("cpu"))

    def _decode(self, actions: Tensor, rows: int) -> np.ndarray:
        try:
            return self.spec.decode(actions.cpu().numpy(), rows)
        except ValueError as error:
            raise RunError(f"Bad actions at step {self.steps:,}: {error}") from None

    def _tensor(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self.device.type == "cpu" else tensor.to(self.device)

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
        self.episodes.record(*(torch.from_numpy(x) for x in (reward, done, valid) if x is not None))
        tensors = [self._tensor(x) for x in (obs, reward, terminated, done)]
        final = tensors[0] if final_obs is obs else self._tensor(final_obs)
        return Step(
            tensors[0], tensors[1], tensors[2], tensors[3], final, None if valid is None else self._tensor(valid)
        )
