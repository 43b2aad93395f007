"""Returns and lengths of finished episodes, kept beside the rewards so that no step reads back from a device."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastrl.backend import Backend
from fastrl.kernels import lean_kernel

RECENT = 100


class EpisodeLog:
    """Counts episodes, and remembers the last 100 with the values that `info=` names."""

    def __init__(self, num_envs: int, backend: Backend, info_keys: Sequence[str] = ()) -> None:
        self.running = torch.zeros(num_envs, 2, dtype=torch.float64, device=backend.device)  # return, length
        self.ring = self.running.new_zeros(RECENT + 1, 2)  # the last row takes the writes of unfinished envs
        self.totals = self.running.new_zeros(3)  # episodes, sum of returns, sum of lengths
        self.info_keys = tuple(info_keys)
        self._info_ring, self._info_count = np.full((RECENT, len(info_keys)), math.nan), np.zeros(1, np.int64)
        self._no_info = np.zeros((num_envs, 0))
        self.arrays: tuple[np.ndarray, ...] = ()  # the first arguments of `record_step`
        if backend.kernels:
            tensors = (self.running, self.ring, self.totals)
            self.arrays = (*(tensor.numpy() for tensor in tensors), self._info_ring, self._info_count)

    def record(self, reward: Tensor, done: Tensor, valid: Tensor | None = None) -> None:
        """Adds a step of every env. Where `valid` is False, the step was spent on a reset."""
        if valid is not None:
            self.running[:, 1] -= (~valid).double()
        if self.arrays:
            record_step(*self.arrays, reward.numpy(), done.numpy(), self._no_info)
            return
        self.extend(reward)
        order, count = done.cumsum(0), done.sum()
        kept = done & (order > count - RECENT)
        self.ring[torch.where(kept, (self.totals[0].long() + order - 1) % RECENT, RECENT)] = self.running
        self.totals[0].add_(count)
        self.totals[1:].add_((self.running * done[:, None]).sum(0))
        self.running.masked_fill_(done[:, None], 0)

    def extend(self, reward: Tensor) -> None:
        """Adds a step of every env, at which no episode ends."""
        self.running[:, 0].add_(reward)
        self.running[:, 1].add_(1)

    def record_info(self, values: np.ndarray) -> None:
        """Adds the values [episodes, keys] that `info=` names, for some finished episodes. NaN marks a missing one."""
        count = self._info_count[0] = self._info_count[0] + len(values)
        latest = values[-RECENT:]
        self._info_ring[np.arange(count - len(latest), count) % RECENT] = latest

    def recent(self) -> np.ndarray:
        """Returns [at most 100, 2]: the return and the length of the latest episodes, oldest first."""
        count = int(self.totals[0])
        return self.ring.cpu().numpy()[np.arange(max(0, count - RECENT), count) % RECENT]

    def metrics(self) -> dict[str, float]:
        """Returns the number of episodes, and means over the latest ones. A mean of none is NaN."""
        recent = self.recent()
        mean_return, mean_length = recent.mean(0).tolist() if len(recent) else (math.nan, math.nan)
        metrics = {"episodes": int(self.totals[0]), "return_mean": mean_return, "length_mean": mean_length}
        for key, values in zip(self.info_keys, self._info_ring.T, strict=True):
            known = values[~np.isnan(values)]
            metrics[f"info/{key}"] = float(known.mean()) if len(known) else math.nan
        return metrics

    def state_dict(self) -> dict[str, Tensor]:
        state = {"running": self.running, "ring": self.ring, "totals": self.totals}
        if self.info_keys:  # as bits, because a NaN here is no sign of a diverged run
            state["info_ring"] = torch.from_numpy(self._info_ring.view(np.int64))
            state["info_count"] = torch.from_numpy(self._info_count)
        return state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])


@lean_kernel
def record_step(
    running: np.ndarray,
    ring: np.ndarray,
    totals: np.ndarray,
    info_ring: np.ndarray,
    info_count: np.ndarray,
    reward: np.ndarray,
    done: np.ndarray,
    info: np.ndarray,
) -> None:
    """Adds a step of every env to the arrays of an `EpisodeLog`."""
    for env in range(len(done)):
        running[env, 0] += reward[env]
        running[env, 1] += 1
        if done[env]:
            for column in range(2):
                ring[int(totals[0]) % RECENT, column] = running[env, column]
                totals[1 + column] += running[env, column]
                running[env, column] = 0
            totals[0] += 1
            for column in range(info.shape[1]):
                info_ring[info_count[0] % RECENT, column] = info[env, column]
            info_count[0] += info.shape[1] > 0
