"""The Q-learning agent's replay: where it lives, and how the host's sampler keeps up with it.

On a GPU the storage is on the device if it fits, and uniform draws then never leave it. The sum tree and the rank heap
stay on the host. They hear of new transitions and of new priorities once an iteration, before its first draw.
"""

import collections
import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl import backend as backends
from fastrl.agents.dqn.options import QOptions
from fastrl.backend import Backend
from fastrl.backend.machine import CPU, free_memory, require_memory
from fastrl.backend.transfer import Mailbox, download, upload
from fastrl.envs.base import Step
from fastrl.envs.spec import Spec
from fastrl.replay import ProportionalSampler, RankSampler, UniformSampler
from fastrl.replay.sampler import Sampler
from fastrl.replay.storage import Batch, Change, Layout, Storage
from fastrl.seeding import Stream, derive

_SAMPLER_BYTES = 20  # for each slot, at most


def fits_on(device: torch.device, size: int) -> bool:
    """Whether a replay leaves the networks a fifth of the device's memory."""
    return device.type == "cpu" or size < 0.8 * free_memory(device)


class Memory:
    def __init__(self, options: QOptions, spec: Spec, num_envs: int, backend: Backend, seed: int) -> None:
        device = backend.device
        self.options, self.device = options, device
        layout = Layout.of(spec, num_envs, options.capacity, options.n_step)
        each = Storage.bytes_per_slot(spec, options.heads)
        prior = 4 * options.heads * spec.action_size * bool(options.prior_scale)  # the learner's table, on the device
        self.resident = fits_on(device, layout.slots * (each + prior))  # whether the storage is with the networks
        home, needs = device if self.resident else CPU, collections.Counter[torch.device]()
        for where, size in ((home, each), (device, prior), (CPU, _SAMPLER_BYTES)):
            needs[where] += layout.slots * size
        for where, size in needs.items():
            require_memory(size, where, f"A replay of {options.capacity:,} steps", "Lower --capacity.")
        require_memory(options.batch_size * each * 16 * spec.stack, device, "One batch", "Lower --batch-size.")

        self.storage = Storage(spec, layout, options.heads, options.gamma, backend if self.resident else backends.CPU)
        self.head = self.storage.head.to(device)  # the slots of the observations that the envs are at
        self.batch = self.storage.empty_batch(options.batch_size, device)
        self.weight = torch.ones(options.batch_size, device=device)
        self._staged = self.batch if self.resident else self.storage.empty_batch(options.batch_size)

        self.mailbox = Mailbox(deferred=backend.static_shapes)
        self._stream = Stream(derive(seed, "draws"), backend)
        on_device = options.replay == "uniform" and self.resident and backend.static_shapes
        self.sampler = None if on_device else _sampler(options, layout.slots, derive(seed, "replay"))

    def start(self, obs: Tensor) -> Change:
        return self._bring(self.storage.start(obs.to(self.storage.device)))

    def add(self, action: Tensor, mask: Tensor, step: Step) -> Change:
        """`step` is on the storage's side."""
        if self.resident:
            return self.storage.add(action, mask, step)
        return self._bring(self.storage.add(action.cpu(), mask.cpu(), step))

    def _bring(self, change: Change) -> Change:
        if self.resident:
            return change
        self.head.copy_(upload(self.storage.head, self.device))
        return Change(*(upload(part, self.device) for part in change))

    def read(self, slots: Tensor) -> Batch:
        batch = self.storage.empty_batch(len(slots))
        batch.slot.copy_(slots)
        self.storage.gather(batch)
        return batch if self.resident else Batch(*(upload(part, self.device) for part in batch))

    def register(self, change: Change, errors: Tensor | None) -> None:
        """Tells the sampler. `errors` go with the slots that entered; without them those take the largest priority."""
        if self.sampler is not None:
            self.mailbox.post(self._register, change.evicted, change.entered, *([] if errors is None else [errors]))

    def _register(self, evicted: np.ndarray, entered: np.ndarray, errors: np.ndarray | None = None) -> None:
        assert self.sampler is not None
        self.sampler.remove(evicted[evicted >= 0])
        if errors is None:
            self.sampler.insert(entered[entered >= 0])
        else:
            self._prioritize(entered[entered >= 0], errors[entered >= 0])

    def choose(self, beta: float) -> None:
        """The host's part of a draw."""
        if self.sampler is None:
            return
        slots, weights = self.sampler.sample(self.options.batch_size, beta)
        if self.options.replay != "uniform":
            self.weight.copy_(upload(weights, self.device))
        self._staged.slot.copy_(upload(slots, self.storage.device))
        if not self.resident:
            for part, staged in zip(self.batch, self.storage.gather(self._staged), strict=True):
                part.copy_(upload(staged, self.device))

    def gather(self) -> Batch:
        """The device's part."""
        if self.sampler is None:
            size, filled = self.options.batch_size, self.storage.drawable.cumsum(0)
            strata = (torch.arange(size, device=self.device) + self._stream.uniform(size).double()) / size
            self.batch.slot.copy_(torch.searchsorted(filled, (strata * filled[-1]).long(), right=True))
        return self.storage.gather(self.batch) if self.resident else self.batch

    def prioritize(self, errors: Tensor) -> None:
        """Gives the batch's transitions their new priorities."""
        self.mailbox.post(self._prioritize, self.batch.slot, errors)

    def _prioritize(self, slots: np.ndarray, errors: np.ndarray) -> None:
        assert self.sampler is not None
        clip = self.options.priority_clip
        try:
            self.sampler.update(slots, np.minimum(errors, clip) if clip else errors)
        except ValueError as error:
            raise FloatingPointError from error

    def drawable(self) -> Tensor:
        """The slots that can be drawn, on the storage's side. Reads back."""
        return self.storage.drawable.nonzero()[:, 0]

    def observations(self, slots: Tensor) -> Tensor:
        return self.storage.observations(slots.to(self.storage.device)).to(self.device)

    def state_dict(self) -> dict[str, Any]:
        while self.mailbox:
            with contextlib.suppress(FloatingPointError):  # a run that has diverged is saved too
                self.mailbox.deliver()
        sampler = None if self.sampler is None else self.sampler.state_dict()
        return {"storage": self.storage.state_dict(), "sampler": sampler, "stream": self._stream.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.mailbox.deliver()
        self.storage.load_state_dict(state["storage"])
        self.head.copy_(self.storage.head)
        self._stream.load_state_dict(state["stream"])
        if self.sampler is not None and state["sampler"]:
            self.sampler.load_state_dict(state["sampler"])
        elif self.sampler is not None:  # saved on a device that drew by itself
            self.sampler.insert(download(self.drawable()))


def _sampler(options: QOptions, slots: int, seed: int) -> Sampler:
    if options.replay == "rank":
        return RankSampler(slots, options.alpha, seed, auto_sort=not options.sort_every)
    return (
        UniformSampler(slots, seed) if options.replay == "uniform" else ProportionalSampler(slots, options.alpha, seed)
    )
