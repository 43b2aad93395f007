"""What the training loop gives an agent, and what it asks of one."""

import dataclasses
from abc import abstractmethod
from typing import Any, Protocol

import torch
from torch import Tensor

from fastrl.envs.base import BatchedEnv
from fastrl.envs.source import EnvSource
from fastrl.envs.spec import Spec
from fastrl.errors import UsageError
from fastrl.graphs import Graphs
from fastrl.phases import Phases
from fastrl.ranks import Ranks
from fastrl.seeding import Stream, derive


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
    graphs: Graphs = dataclasses.field(default_factory=Graphs)
    ranks: Ranks = dataclasses.field(default_factory=Ranks)

    def _own_seed(self, purpose: str) -> int:
        """No two ranks explore alike or meet the same episodes."""
        return derive(self.seed, f"{purpose} on rank {self.ranks.rank}" if self.ranks.rank else purpose)

    def make_env(self, num_envs: int, purpose: str = "train", **options: Any) -> BatchedEnv:
        usual: dict[str, Any] = {"threads": self.threads, "subprocesses": self.subprocesses, "graphs": self.graphs}
        return self.source.make(num_envs, self._own_seed(purpose), self.device, **usual | options)

    def float_precision(self, what: str) -> str:
        """The precision of a network that has no bf16 path."""
        if self.precision == "bf16":
            raise UsageError(f"{what} computes in float32; bf16 is for Q-learning's convolutional networks.")
        return "float32" if self.precision == "auto" else self.precision

    def stream(self, purpose: str) -> Stream:
        return Stream(self._own_seed(purpose), self.device)


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]:
        """Nested dicts of tensors and JSON values."""

    def load_state_dict(self, state: dict[str, Any]) -> Any: ...


class Actor(Stateful, Protocol):
    """The greedy policy. Its state is a copy of all that acting needs."""

    def act(self, obs: Tensor) -> Tensor: ...

    def decide(self, obs: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """`act` as a pure function, for export: the actions and the next recurrent state."""

    def blank_state(self, rows: int) -> Tensor | None:
        """The recurrent state at an episode's start."""

    def reset(self, mask: Tensor | None = None) -> None:
        """Clears recurrent state: of the rows in `mask`, or of all."""

    def keep(self, rows: Tensor) -> None:
        """Says that later batches hold only these rows of the present one."""


class Memoryless:
    """For an actor with no recurrent state."""

    def act(self, obs: Tensor) -> Tensor:
        return self.decide(obs, None)[0]

    @abstractmethod
    def decide(self, obs: Tensor, state: Tensor | None) -> tuple[Tensor, None]: ...

    def blank_state(self, rows: int) -> None:
        return None

    def reset(self, mask: Tensor | None = None) -> None:
        pass

    def keep(self, rows: Tensor) -> None:
        pass


class ActionFrame:
    """Maps outputs of -1 to 1 onto the bounds of continuous actions. With one bound, 0 lies 1 inside it."""

    def __init__(self, spec: Spec, scale: bool, device: torch.device) -> None:
        low, high = (torch.tensor(spec.actions.get(side, []), dtype=torch.float64) for side in ("low", "high"))
        floored, capped = (scale & (bound.abs() < 1e6) for bound in (low, high))  # a huge bound means none
        half = torch.where(floored & capped, (high - low) / 2, 1)
        centre = torch.where(floored, low + half, torch.where(capped, high - half, 0))
        self.table = torch.stack([centre, half]).to(device, torch.float32)
        self._terms = tuple(self.table) if (centre != 0).any() or (half != 1).any() else None

    def __call__(self, outputs: Tensor) -> Tensor:
        return torch.addcmul(self._terms[0], outputs, self._terms[1]) if self._terms else outputs


class Agent(Stateful, Protocol):
    env: BatchedEnv  # counts the steps, of all ranks, and logs the episodes
    updates: int
    precision: str  # what it computes in
    threads: int  # torch's share of the budget
    overlap: bool  # whether its envs step while it learns

    @property
    def actor(self) -> Actor: ...

    def iterate(self) -> None:
        """Collects and learns once."""

    def update_again(self) -> None:
        """For benchmarks: one more update from what has been collected."""

    def workload(self, steps: int, updates: int) -> dict[str, tuple[float, str]]:
        """For profiles: the "FLOP" or "B" (bytes) that its phases need for so many steps and updates."""

    def metrics(self) -> dict[str, float]:
        """The latest figures, always under the same keys. This is where an agent may read back from its device."""
