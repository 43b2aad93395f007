"""A replay storage that the host keeps for a learner on a GPU.

The envs' rewards and flags are on the host already, where a kernel files them sooner than a GPU could be told to. Only
the frames are worth keeping on the device, and they stay on the host too if they do not fit there.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fastrl.backend import CPU
from fastrl.backend.transfer import copy_to, upload
from fastrl.envs.base import Step, downloaded
from fastrl.envs.spec import Spec
from fastrl.replay.storage import Batch, Change, Ring, Storage, zeros

_ALIGNMENT = 256  # bytes


class HostStorage(Storage):
    """Takes steps from a device, and hands its batches back to it in one copy.

    Attributes:
        staged: The batch on the host.
        sent: Its copy on the device.
    """

    def __init__(
        self, spec: Spec, layout: Ring, gamma: float, reward_limit: float, batch_size: int, learner: torch.device
    ) -> None:
        super().__init__(spec, layout, gamma, CPU.device, reward_limit)
        self.learner = learner
        self._staged_memory, self.staged = _in_one_block(self.empty_batch(batch_size), self.device)
        self._sent_memory, self.sent = _in_one_block(self.staged, learner)
        self.current_there = upload(self.current.clone(), learner)

    def start_from(self, obs: Tensor) -> Change:
        """Does `start` with observations on the device. The change's `final` is there too."""
        return self._announced(self.start(obs.cpu()))

    def add_from(self, action: Tensor, step: Step, on_host: Step | None) -> Change:
        """Does `add` with a step on the device. `on_host` spares the download of one that came from the host."""
        return self._announced(self.add(action.cpu(), on_host or downloaded(step)))

    def _announced(self, change: Change) -> Change:
        copy_to(self.current_there, self.current)
        return change._replace(final=upload(change.final, self.learner))

    def send(self) -> None:
        """Starts the copy of the staged transitions to the device."""
        copy_to(self._sent_memory, self._staged_memory)

    def complete(self, batch: Batch) -> Batch:
        """Returns a batch that has reached the device, with its observations. It is safe to capture."""
        return batch

    def observations_there(self, slots: Tensor) -> Tensor:
        return upload(self.observations(slots), self.learner)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        copy_to(self.current_there, self.current)


class SplitStorage(HostStorage):
    """Keeps the frames on the device. On the host, each frame is only the number of its slot."""

    def __init__(self, spec: Spec, layout: Ring, *arguments: Any) -> None:
        super().__init__(spec, layout, *arguments)
        self._real_shape, size = spec.shape, math.prod(spec.shape) // spec.stack
        self._frames = zeros((layout.slots + 1, size), getattr(torch, spec.dtype), self.learner)
        self._blank = torch.zeros(layout.envs, spec.stack, dtype=torch.int64)

    def _observation(self, spec: Spec) -> tuple[tuple[int, ...], torch.dtype]:
        return (spec.stack,), torch.int64

    def start_from(self, obs: Tensor) -> Change:
        return self._with_frames(self.start(self._blank), obs, None)

    def add_from(self, action: Tensor, step: Step, on_host: Step | None) -> Change:
        flags = downloaded((on_host or step)._replace(obs=self._blank, final_obs=self._blank))
        return self._with_frames(self.add(action.cpu(), flags), step.obs, step.final_obs)

    def _with_frames(self, change: Change, obs: Tensor, final_obs: Tensor | None) -> Change:
        for slots in (change.final, self.current):
            self.frame[slots, 0] = slots
        timed_out, change = bool(change.final.max() >= 0), self._announced(change)
        if timed_out and final_obs is not None:
            self._frames[change.final] = self._newest(final_obs)
        self._frames[self.current_there] = self._newest(obs)
        return change

    def _newest(self, obs: Tensor) -> Tensor:
        return obs.reshape(len(obs), self.layout.stack, -1)[:, -1]

    def _stacks(self, slots: Tensor) -> Tensor:
        return self._frames[slots].view(-1, *self._real_shape)

    def complete(self, batch: Batch) -> Batch:
        return batch._replace(obs=self._stacks(batch.obs), next_obs=self._stacks(batch.next_obs))

    def observations_there(self, slots: Tensor) -> Tensor:
        return self._stacks(super().observations_there(slots))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"frame": self._frames[: self.used]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        used = len(state["frame"])
        super().load_state_dict(state | {"frame": torch.arange(used)[:, None]})
        self._frames[:used] = state["frame"]


def _in_one_block(batch: Batch, device: torch.device) -> tuple[Tensor, Batch]:
    """Returns bytes on a device, and a copy of the batch whose fields are views of them."""
    sizes = [-(-part.nbytes // _ALIGNMENT) * _ALIGNMENT for part in batch]
    memory = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
    blocks = zip(memory.split(sizes), batch, strict=True)
    return memory, Batch._make(
        block[: part.nbytes].view(part.dtype).view_as(part).copy_(part) for block, part in blocks
    )
