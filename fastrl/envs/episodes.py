"""Returns and lengths of finished episodes, kept beside the rewards so that no step reads back from a device."""

import math

import numpy as np
import torch
from torch import Tensor

from fastrl.backend import Backend
from fastrl.kernels import kernel

RECENT = 100


class EpisodeLog:
    def __init__(self, num_envs: int, backend: Backend) -> None:
        self.running = torch.zeros(num_envs, 2, dtype=torch.float64, device=backend.device)  # return, length
        self.ring = self.running.new_zeros(RECENT + 1, 2)  # the last row takes the writes of unfinished envs
        self.totals = self.running.new_zeros(3)  # episodes, sum of returns, sum of lengths
        self._arrays = [x.numpy() for x in self.state_dict().values()] if backend.kernels else None

    def record(self, reward: Tensor, done: Tensor, valid: Tensor | None = None) -> None:
        if valid is not None:
            self.running[:, 1] -= (~valid).double()
        if self._arrays:
            _record(*self._arrays, reward.numpy(), done.numpy())
            return
        self.running[:, 0] += reward
        self.running[:, 1] += 1
        order, count = done.cumsum(0), done.sum()
        kept = done & (order > count - RECENT)
        self.ring[torch.where(kept, (self.totals[0].long() + order - 1) % RECENT, RECENT)] = self.running
        self.totals[0] += count
        self.totals[1:] += (self.running * done[:, None]).sum(0)
        self.running.mul_(~done[:, None])

    def recent(self) -> np.ndarray:
        """[at most 100, 2]: return and length of the latest episodes, oldest first."""
        count = int(self.totals[0])
        return self.ring.cpu().numpy()[np.arange(max(0, count - RECENT), count) % RECENT]

    def metrics(self) -> dict[str, float]:
        recent = self.recent()
        mean_return, mean_length = recent.mean(0).tolist() if len(recent) else (math.nan, math.nan)
        return {"episodes": int(self.totals[0]), "return_mean": mean_return, "length_mean": mean_length}

    def state_dict(self) -> dict[str, Tensor]:
        return {"running": self.running, "ring": self.ring, "totals": self.totals}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])


@kernel
def _record(running: np.ndarray, ring: np.ndarray, totals: np.ndarray, reward: np.ndarray, done: np.ndarray) -> None:
    for env in range(len(done)):
        running[env, 0] += reward[env]
        running[env, 1] += 1
        if done[env]:
            for column in range(2):
                ring[int(totals[0]) % RECENT, column] = running[env, column]
                totals[1 + column] += running[env, column]
                running[env, column] = 0
            totals[0] += 1
