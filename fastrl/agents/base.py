"""What the training loop gives an agent, and what it asks of one."""

import dataclasses
from typing import Any, Protocol

import torch
from torch import Tensor

from fastrl.envs.base import BatchedEnv
from fastrl.envs.source import EnvSource
from fastrl.phases import Phases
from fastrl.seeding import derive


@dataclasses.dataclass(frozen=True)
class Context:
    source: EnvSource
    num_envs: int
    seed: int
    device: torch.device
    precision: str
    threads: int
    subprocesses: bool = False
    phases: Phases = dataclasses.field(default_factory=Phases)

    def make_env(self, num_envs: int, purpose: str = "train", **options: Any) -> BatchedEnv:
        options = {"threads": self.threads, "subprocesses": self.subprocesses} | options
        return self.source.make(num_envs, derive(self.seed, purpose), self.device, **options)

    def generator(self, purpose: str) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(derive(self.seed, purpose))


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]:
        """Nested dicts of tensors and JSON values."""

    def load_state_dict(self, state: dict[str, Any]) -> Any: ...


class Actor(Stateful, Protocol):
    """The greedy policy. Its state is all that acting needs."""

    def act(self, obs: Tensor) -> Tensor: ...

    def reset(self, mask: Tensor | None = None) -> None:
        """Clears recurrent state: of the rows in `mask`, or of all."""

    def keep(self, rows: Tensor) -> None:
        """Says that later batches hold only these rows of the present one."""


class Agent(Stateful, Protocol):
    env: BatchedEnv  # counts the steps and logs the episodes
    updates: int
    precision: str  # what it computes in
    threads: int  # torch's share of the budget

    @property
    def actor(self) -> Actor: ...

    def iterate(self) -> None:
        """Collects and learns once."""

    def metrics(self) -> dict[str, float]:
        """The latest figures, always under the same keys. This is where an agent may read back from its device."""


def generator_state(generator: torch.Generator) -> dict[str, Any]:
    return {"device": generator.device.type, "state": generator.get_state()}


def load_generator_state(generator: torch.Generator, state: dict[str, Any], steps: int) -> None:
    """Each kind of device has its own kind of generator, so a run that has moved goes on with a fresh stream."""
    if state["device"] == generator.device.type:
        generator.set_state(state["state"].clone())
    else:
        generator.manual_seed(derive(generator.initial_seed(), f"after {steps}"))
