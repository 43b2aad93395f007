"""Returns and lengths of finished episodes, kept beside the rewards so that no step reads back from a device."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrl.kernels.rows import bind, row_kernel

RECENT = 100


class Lanes(NamedTuple):
    """Where `record_step` writes. On the CPU one lane is the log itself, and on a GPU each env has its own."""

    running: Any  # [N, 2]
    totals: Any  # [lanes, 3]
    ring: Any  # [lanes, depth, 2]
    info_count: Any  # [lanes]
    info_ring: Any  # [lanes, depth, keys]
    clock: Any  # [N] the steps that each env has recorded; empty with one lane
    ended_at: Any  # [N, depth] the order of the episodes among all envs', or -1


class EpisodeLog:
    """Counts episodes, and remembers the last 100 with the values that `info=` names."""

    def __init__(self, num_envs: int, device: torch.device, info_keys: Sequence[str] = ()) -> None:
        self.info_keys, keys = tuple(info_keys), len(info_keys)
        self.running = torch.zeros(num_envs, 2, dtype=torch.float64, device=device)  # return, length
        self._totals = self.running.new_zeros(3)
        self._ring = self.running.new_zeros(RECENT + 1, 2)  # saved logs have one spare row
        self._info_ring, self._info_count = self.running.new_full((RECENT, keys), math.nan), self._totals[:1].long()
        self._latest = self._ring[:RECENT]
        self._no_info = self.running.new_zeros(num_envs, 0)
        if device.type == "cpu":
            own = self._totals[None], self._latest[None], self._info_count, self._info_ring[None]
            self._lanes = Lanes(self.running, *own, self._info_count[:0], self._no_info.long())
        else:  # the latest episodes of all envs are seldom more than a few from any one
            depth = min(RECENT, max(4, 16 * RECENT // num_envs))
            totals, ring, info = (self.running.new_zeros(num_envs, *x) for x in ((3,), (depth, 2), (depth, keys)))
            count, clock = self._info_count.new_zeros(2, num_envs)
            self._lanes = Lanes(self.running, totals, ring, count, info, clock, clock.new_full((num_envs, depth), -1))
        self.clock, self.lanes = self._lanes.clock, bind(self._lanes)

    def record(self, reward: Tensor, done: Tensor, valid: Tensor | None = None) -> None:
        """Adds a step of every env. Where `valid` is False, the step was spent on a reset."""
        if valid is not None:
            self.running[:, 1] -= (~valid).double()
        if done.is_cpu:  # it is called at every step, so it spares itself the search of `over`
            record_step(0, done.shape[0], self.lanes, reward.numpy(), done.numpy(), self._no_info.numpy())
        else:
            record_step.over(len(done), self.lanes, reward, done, self._no_info)

    def record_info(self, values: np.ndarray) -> None:
        """Adds the values [episodes, keys] that `info=` names, for some finished episodes. NaN marks a missing one."""
        count, latest = int(self._info_count.add_(len(values))), torch.from_numpy(values[-RECENT:])
        self._info_ring[torch.arange(count - len(latest), count) % RECENT] = latest.to(self._info_ring)

    def totals(self) -> Tensor:
        """Returns a copy of the first part of `gathered`, at a small part of the cost."""
        return self._totals + self._lanes.totals.sum(0) if self._totals.is_cuda else self._totals.clone()

    def gathered(self) -> tuple[Tensor, Tensor]:
        """Returns the totals [3] of episodes, returns and lengths, and a ring [100, 2] of the latest, or of zeros.

        On a GPU it first moves the envs' lanes into the log, and reads nothing back.
        """
        lanes = self._lanes
        if self._totals.is_cuda:
            order = lanes.ended_at.view(-1)
            ages = (lanes.clock[0] * len(lanes.clock) - order).clamp_(max=2**31 - 1).int()  # short keys sort sooner
            newest = ages.argsort(stable=True)[:RECENT]
            found = (order[newest] >= 0).sum()
            self._totals.add_(lanes.totals.sum(0))
            _append(self._latest, self._totals[0].long(), lanes.ring.flatten(0, 1)[newest], found)
            if self.info_keys:
                added = lanes.info_count.sum()
                entries = lanes.info_ring.flatten(0, 1)[newest]
                _append(self._info_ring, self._info_count.add_(added), entries, found.minimum(added))
                lanes.info_count.zero_()
            lanes.totals.zero_()
            lanes.ended_at.fill_(-1)
        return self._totals, self._latest

    def recent(self) -> np.ndarray:
        """Returns [at most 100, 2]: the return and the length of the latest episodes, oldest first."""
        totals, ring = self.gathered()
        count = int(totals[0])
        return ring.cpu().numpy()[np.arange(max(0, count - RECENT), count) % RECENT]

    def metrics(self) -> dict[str, float]:
        """Returns the number of episodes, and means over the latest ones. A mean of none is NaN."""
        recent = self.recent()
        mean_return, mean_length = recent.mean(0).tolist() if len(recent) else (math.nan, math.nan)
        metrics = {"episodes": int(self._totals[0]), "return_mean": mean_return, "length_mean": mean_length}
        for column, key in enumerate(self.info_keys):
            metrics[f"info/{key}"] = mean_of_known(self._info_ring[:, column].cpu().numpy())
        return metrics

    def state_dict(self) -> dict[str, Tensor]:
        state = {"running": self.running, "totals": self.gathered()[0], "ring": self._ring}
        if self.info_keys:  # as bits, because a NaN here is no sign of a diverged run
            state |= {"info_ring": self._info_ring.view(torch.int64), "info_count": self._info_count}
        return state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])


def mean_of_known(values: np.ndarray) -> float:
    """Returns the mean of the values that are not NaN, or NaN if there are none."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else math.nan


def _append(ring: Tensor, count: Tensor, entries: Tensor, real: Tensor) -> None:
    """Writes the first `real` entries, which come newest first, to a ring that has then had `count` in all."""
    age = (count - 1 - torch.arange(RECENT, device=ring.device)) % RECENT
    torch.where((age < real)[:, None], entries[age], ring, out=ring)


@row_kernel
def record_step(first: int, last: int, log: Lanes, reward: np.ndarray, done: np.ndarray, info: np.ndarray) -> None:
    """Adds a step of some envs to an `EpisodeLog`. `info` has no columns unless the env keeps those values itself."""
    running, totals, ring, clock, apart = log.running, log.totals, log.ring, log.clock, len(log.clock) > 0
    for env in range(first, last):
        running[env, 0] += reward[env]
        running[env, 1] += 1
        if apart:
            clock[env] += 1
        if done[env]:
            lane = env if apart else 0
            at = int(totals[lane, 0]) % ring.shape[1]
            totals[lane, 0] += 1
            for column in range(2):
                ring[lane, at, column] = running[env, column]
                totals[lane, 1 + column] += running[env, column]
                running[env, column] = 0
            for column in range(info.shape[1]):
                log.info_ring[lane, log.info_count[lane] % ring.shape[1], column] = info[env, column]
            log.info_count[lane] += info.shape[1] > 0
            if apart:
                log.ended_at[env, at] = clock[env] * len(clock) + env
