"""Ring storage for many envs, with each frame stored once.

Every env owns a lane of a time-major ring: row `r` of env `e` is slot `(r % rows) * N + e`. A row holds the newest
frame of an observation and the step taken from it, so the next observation is simply the next row. Stacks and n-step
windows are rebuilt when drawn. A timeout's last observation takes a row of its own, marked `final`, which is never
drawn. One spare slot at the end, index -1, takes the tensor path's writes for envs that have nothing to write.

The methods here are the plain version, for any device; `lanes.py` holds their kernels.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrl.backend import Backend
from fastrl.envs.base import Step
from fastrl.envs.spec import Spec
from fastrl.replay import lanes


class Batch(NamedTuple):
    obs: Tensor  # [B, ...]
    next_obs: Tensor  # [B, ...] at the end of the window
    action: Tensor  # [B]
    reward: Tensor  # [B] discounted sum over the window
    discount: Tensor  # [B] gamma ** steps, or 0 after a terminal
    mask: Tensor  # [B, K] bool: the heads that learn from it
    slot: Tensor  # [B]
    next_slot: Tensor  # [B]


class Change(NamedTuple):
    """The slots that a step touched, with -1 for none."""

    final: Tensor  # [N] took a timeout's last observation
    entered: Tensor  # [2, N] became drawable
    evicted: Tensor  # [2, N] ceased to be


class Layout(NamedTuple):
    rows: int
    envs: int
    stack: int
    n_step: int

    @classmethod
    def of(cls, spec: Spec, num_envs: int, capacity: int, n_step: int) -> "Layout":
        """Room for `capacity` drawable rows, besides those that only serve as history or await their window."""
        return cls(max(2, -(-capacity // num_envs)) + spec.stack + n_step - 1, num_envs, spec.stack, n_step)

    @property
    def slots(self) -> int:
        return self.rows * self.envs


class Storage:
    def __init__(self, spec: Spec, layout: Layout, heads: int, gamma: float, backend: Backend) -> None:
        device = backend.device
        self.layout, self.gamma, self.device = layout, gamma, device
        self._shape, self._dtype = spec.shape, torch.uint8 if spec.pixels else torch.float32

        def table(dtype: torch.dtype, *shape: int) -> Tensor:
            if device.type != "cpu":
                return torch.zeros(layout.slots + 1, *shape, dtype=dtype, device=device)
            # numpy's zeros take memory only as they are written; torch's take it all at once.
            return torch.from_numpy(np.zeros((layout.slots + 1, *shape), str(dtype).removeprefix("torch.")))

        self.frame = table(self._dtype, math.prod(spec.shape) // spec.stack)
        self.age = table(torch.int16)  # earlier frames of the episode that belong to this row's stack
        self.final, self.drawable, self.terminated = (table(torch.bool) for _ in range(3))
        self.action, self.reward, self.mask = table(torch.int32), table(torch.float32), table(torch.bool, heads)
        self.cursor = torch.zeros(layout.envs, dtype=torch.int64, device=device)  # the row awaiting its step
        self._lanes = torch.arange(layout.envs, device=device)
        self.head = self._lanes.clone()  # the slot of that row
        self._change = Change(*(self.cursor.new_zeros(*shape, layout.envs) for shape in ((), (2,), (2,))))
        self._arrays = None
        if backend.kernels:
            tables = [tensor.numpy() for tensor in self._tables().values()]
            self._arrays = (tuple(layout), tables[0].view(np.uint8), *tables[1:])
            self._lane_arrays = [tensor.numpy() for tensor in (self.cursor, self.head, *self._change)]
            self._all_valid = np.ones(layout.envs, bool)

    @staticmethod
    def bytes_per_slot(spec: Spec, heads: int) -> int:
        return math.prod(spec.shape) // spec.stack * (1 if spec.pixels else 4) + 13 + heads

    def _tables(self) -> dict[str, Tensor]:
        names = ("frame", "age", "final", "drawable", "terminated", "action", "reward", "mask")
        return {name: getattr(self, name) for name in names}

    def _slot(self, row: Tensor) -> Tensor:
        return row % self.layout.rows * self.layout.envs + self._lanes

    def _newest(self, obs: Tensor) -> Tensor:
        return obs.reshape(len(obs), self.layout.stack, -1)[:, -1]

    def _bytes(self, obs: Tensor) -> np.ndarray:
        return obs.numpy().reshape(obs.shape[0], self.layout.stack, -1).view(np.uint8)

    def start(self, obs: Tensor) -> Change:
        """Begins new episodes at `obs`. An episode under way is closed as a timeout, so no window spans the seam."""
        change = self._change
        change.entered.fill_(-1)
        change.evicted.fill_(-1)
        under_way = self.cursor > 0
        change.final.copy_(torch.where(under_way, self.head, -1))
        self.final[change.final] = True
        change.entered[0], change.evicted[0] = self._open(under_way, obs, torch.zeros_like(self.age[self.head]), False)
        self.frame[self.head] = self._newest(obs)
        return change

    def add(self, action: Tensor, mask: Tensor, step: Step) -> Change:
        """Records a step of every env. The result is valid until the next call."""
        change = self._change
        if self._arrays:
            lanes.add(
                *self._arrays,
                *self._lane_arrays,
                action.numpy(),
                mask.numpy(),
                self._bytes(step.obs),
                step.reward.numpy(),
                step.terminated.numpy(),
                step.done.numpy(),
                self._bytes(step.final_obs),
                self._all_valid if step.valid is None else step.valid.numpy(),
            )
            return change
        valid = torch.ones_like(step.done) if step.valid is None else step.valid
        self.action[self.head], self.reward[self.head] = action.int(), step.reward
        self.terminated[self.head], self.mask[self.head] = step.terminated, mask
        age = (self.age[self.head] + 1).clamp(max=self.layout.stack - 1)
        timeout = step.done & ~step.terminated & valid
        change.entered[0], change.evicted[0] = self._open(timeout, step.final_obs, age, True)
        change.final.copy_(torch.where(timeout, self.head, -1))
        change.entered[1], change.evicted[1] = self._open(valid, step.obs, age * ~step.done, False)
        if step.valid is not None:  # a reset step only brings the episode's real first observation
            self.frame[self.head] = self._newest(step.obs)
        return change

    def _open(self, where: Tensor, obs: Tensor, age: Tensor, final: bool) -> tuple[Tensor, Tensor]:
        """Moves some lanes on to a new row. Returns the slots whose window is now whole, and whose stack is not."""
        self.cursor.add_(where)
        self.head.copy_(self._slot(self.cursor))
        slot = torch.where(where, self.head, -1)
        self.frame[slot], self.age[slot], self.final[slot] = self._newest(obs), age, torch.full_like(where, final)
        oldest, ripe = self._slot(self.cursor + self.layout.stack - 1), self._slot(self.cursor - self.layout.n_step)
        evicted = torch.where(where & self.drawable[oldest], oldest, -1)
        entered = torch.where(where & (self.cursor >= self.layout.n_step) & ~self.final[ripe], ripe, -1)
        self.drawable[evicted], self.drawable[entered] = torch.zeros_like(where), entered >= 0
        return entered, evicted

    def empty_batch(self, size: int, device: torch.device | None = None) -> Batch:
        def empty(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros(size, *shape, dtype=dtype, device=device or self.device)

        obs, index, number = empty(self._dtype, *self._shape), empty(torch.int64), empty(torch.float32)
        mask = empty(torch.bool, self.mask.shape[1])
        return Batch(obs, obs.clone(), index, number, number.clone(), mask, index.clone(), index.clone())

    def gather(self, batch: Batch) -> Batch:
        """Fills a batch with the transitions at `batch.slot`."""
        if self._arrays:
            obs, next_obs = self._bytes(batch.obs), self._bytes(batch.next_obs)
            lanes.gather(*self._arrays, self.gamma, obs, next_obs, *[tensor.numpy() for tensor in batch[2:]])
            return batch
        slot, running = batch.slot, torch.ones_like(batch.slot, dtype=torch.bool)
        reward, discount = batch.reward.zero_(), batch.discount.fill_(1)
        for _ in range(self.layout.n_step):
            reward += torch.where(running, discount * self.reward[slot], 0)
            discount *= torch.where(running, self.gamma * ~self.terminated[slot], 1)
            going_on = running & ~self.terminated[slot]
            slot = torch.where(running, (slot + self.layout.envs) % self.layout.slots, slot)
            running = going_on & ~self.final[slot]
        batch.next_slot.copy_(slot)
        batch.action.copy_(self.action[batch.slot])
        batch.mask.copy_(self.mask[batch.slot])
        batch.obs.copy_(self.observations(batch.slot))
        batch.next_obs.copy_(self.observations(slot))
        return batch

    def observations(self, slot: Tensor) -> Tensor:
        """The stacks that end at these slots. An episode's first frame stands in for those before it."""
        back = torch.arange(self.layout.stack - 1, -1, -1, device=self.device).minimum(self.age[slot, None])
        return self.frame[(slot[:, None] - back * self.layout.envs) % self.layout.slots].view(-1, *self._shape)

    @property
    def used(self) -> int:
        """The slots below this number are all that were ever written."""
        return min(int(self.cursor.max()) + 1, self.layout.rows) * self.layout.envs

    def state_dict(self) -> dict[str, Any]:
        used = self.used
        return {"cursor": self.cursor} | {name: table[:used] for name, table in self._tables().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.head.copy_(self._slot(self.cursor.copy_(state["cursor"])))
        for name, table in self._tables().items():
            table[: len(state[name])] = state[name]
