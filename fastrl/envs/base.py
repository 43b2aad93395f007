"""The batched interface. Backends differ in auto-reset, seeding and life loss, and their adapters settle that."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fastrl.backend import CPU, Backend
from fastrl.backend.machine import require_memory
from fastrl.backend.transfer import upload
from fastrl.envs.episodes import EpisodeLog
from fastrl.envs.notices import Notices
from fastrl.envs.options import EnvOptions
from fastrl.envs.spec import Spec
from fastrl.errors import UsageError

__all__ = ["BatchedEnv", "Step"]


class Step(NamedTuple):
    """One transition of every env. Its tensors are valid until the next step.

    `done & ~terminated` is a timeout. `terminated & ~done` is a lost life: the return ends and the game goes on.
    """

    obs: Tensor  # [N, ...] what to act on next; where done, the first observation of the next episode
    reward: Tensor  # [N] float32, unclipped
    terminated: Tensor  # [N] bool: nothing after this step counts towards its return
    done: Tensor  # [N] bool: the episode is over
    final_obs: Tensor  # [N, ...] where done, the episode's last observation
    valid: Tensor | None = None  # [N] bool, from envs that spend a step on resetting: False on that step
    action_mask: Tensor | None = None  # [N, actions] bool, in a run with masks: the legal actions at `obs`
    final_action_mask: Tensor | None = None  # the same at `final_obs`, where done


def downloaded(step: Step) -> Step:
    """Returns a step with its tensors in host memory."""
    return Step._make(None if part is None else part.cpu() for part in step)


class StepArrays(NamedTuple):
    """A `Step` as kernels take it, with flat observations. An array with no items stands for None."""

    obs: Any
    reward: Any
    terminated: Any
    done: Any
    final_obs: Any
    valid: Any
    action_mask: Any
    final_action_mask: Any

    @classmethod
    def of(cls, step: Step) -> "StepArrays":
        """Returns arrays for a step on the CPU, and tensors for one on a GPU."""
        flat = torch.Tensor.contiguous if step.done.is_cuda else lambda x: np.ascontiguousarray(x.numpy())
        parts: Any = [None if part is None else flat(part) for part in step]
        obs, reward, terminated, done, final_obs, valid, *masks = parts
        masks = [done[:0].reshape(0, 0) if mask is None else mask for mask in masks]
        obs, final_obs = obs.reshape(len(done), -1), final_obs.reshape(len(done), -1)
        return cls(obs, reward, terminated, done, final_obs, done[:0] if valid is None else valid, *masks)


class RowStep(NamedTuple):
    """One transition of some of the envs."""

    obs: Tensor
    reward: Tensor
    done: Tensor
    info: Tensor | None = None  # [rows, keys] float64, where done: the values that `info=` names, or NaN

    @classmethod
    def beside(cls, rows: Tensor, obs: Tensor, reward: Any, done: Any, info: Any) -> "RowStep":
        """Returns a step whose rewards, flags and info are on the device of `rows`."""
        reward, done, info = (None if part is None else upload(part, rows.device) for part in (reward, done, info))
        return cls(obs, reward, done, info)


class BatchedEnv(ABC):
    """N envs that step together and start their next episodes by themselves. A `with` block closes them.

    Attributes:
        spec: The observations and actions, as an agent sees them.
        steps: The transitions so far, summed over the envs.
        episodes: The log of finished episodes.
        action_mask: In a run with masks, the legal actions at the observations that were last returned.
        time_limit: The most steps that an episode can have, if that is known.
        kernel: For compiled envs on the CPU, the `EnvKernel` through which other kernels step them.
    """

    rows_are_independent = True  # whether `step_rows` leaves the other envs as they are
    time_limit: int | None = None
    kernel: Any = None
    action_mask: Tensor | None = None

    def __init__(
        self, spec: Spec, num_envs: int, backend: Backend, log_backend: Backend, info_keys: tuple[str, ...] = ()
    ) -> None:
        self.spec = spec
        self.num_envs = num_envs
        self.backend, self.device = backend, backend.device
        self.episodes = EpisodeLog(num_envs, log_backend.device, info_keys)
        self.info_keys = info_keys
        self.steps = 0

    @abstractmethod
    def reset(self, same_seed: int = 1, again: bool = False) -> Tensor:
        """Starts a new episode in every env, and returns the observations.

        Args:
            same_seed: How many neighbouring envs share each seed. With 2, envs 2i and 2i + 1 meet the same episode.
            again: Uses the seeds of the last reset.
        """

    @abstractmethod
    def send(self, actions: Tensor) -> None:
        """Starts a step. A backend with threads or processes of its own works on it until `recv`."""

    @abstractmethod
    def recv(self) -> Step:
        """Returns the step that `send` started."""

    def step(self, actions: Tensor) -> Step:
        """Takes [N] indices from 0, or [N, width] for other spaces than Discrete, and returns the transitions."""
        self.send(actions)
        return self.recv()

    @abstractmethod
    def step_rows(self, actions: Tensor, rows: Tensor) -> RowStep:
        """Steps only the envs `rows`, for playing one episode in each. `action_mask` then has only those rows.

        An env that is done needs a `reset` before its next use. So do those left out, unless `rows_are_independent`.
        Envs that step on the host also take `rows` there, and then leave all but the observations there.
        """

    @abstractmethod
    def restart(self, chosen: Tensor) -> Tensor | None:
        """Abandons the episodes of the envs where `chosen` [N] is True, and starts new ones there.

        Returns the observations of all the envs, or None if they can only be reset together.
        """

    @abstractmethod
    def picture(self) -> np.ndarray:
        """Returns [H, W, 3] uint8: the first env after a `reset` or `step_rows`, if it was made with `render`."""

    def check(self) -> None:  # noqa: B027
        """Raises a fault that the envs have had on a GPU, if they were told to put off looking for one."""

    def on_host(self, step: Step) -> Step:
        """Returns the latest step in host memory."""
        return downloaded(step)

    def state_dict(self) -> dict[str, Any]:
        """Returns the counters and, where the backend can give them, the episodes under way."""
        return {"steps": self.steps, "episodes": self.episodes.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> Tensor | None:
        """Returns the observations to go on from, or None if the backend cannot restore episodes and needs a reset."""
        self.resume_at(state["steps"])
        self.episodes.load_state_dict(state["episodes"])
        return None

    def resume_at(self, steps: int) -> None:
        """Counts on from `steps`. The next reset brings other episodes than those that the run began with."""
        self.steps = steps

    def close(self) -> None:  # noqa: B027
        """Releases threads and processes."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class OnlyOneInstance(UsageError):
    """An env cannot be built while its first instance exists."""


class Request(NamedTuple):
    """The arguments of `EnvSource.make`."""

    num_envs: int
    seed: int
    backend: Backend
    threads: int
    time_limit: int | None
    life_loss: bool
    subprocesses: bool
    render: bool
    allow_fewer: bool


class EnvSource(ABC):
    """An env that has been found and described, and from which batches can be built.

    Attributes:
        backend: "native", "envpool" or "gymnasium".
        batched: Whether it is a vector env of the user's, which `subprocesses` cannot split.
        fixed_size: The number of envs in each batch, if the env decides it.
        reference: The `module:Name` that finds it again, if it was given as a class.
        device: Where it can step. On any other device than the CPU, its tensors stay there.
        has_threads: Whether it steps on threads of its own, which run beside Python and compete with torch's.
        fps: The rate at which to show its pictures.
    """

    backend: str
    batched = False
    fixed_size: int | None = None
    reference: str | None = None
    device = torch.device("cpu")
    has_threads = False
    fps = 25.0

    def __init__(self, spec: Spec, options: EnvOptions, notices: Notices | None = None) -> None:
        self.spec, self.options, self.notices = spec, options, notices or Notices(spec.name)
        self.notices.channel_axis(spec)

    @property
    def note(self) -> str:
        """What the user should know of the choices that were made for this env."""
        return " ".join(self.notices.notes)

    @property
    def compiled(self) -> bool:
        """Whether it is a `CompiledEnv` that runs as machine code."""
        return self.backend == "native" and not self.options.uncompiled

    def steps_on(self, device: torch.device) -> bool:
        """Returns whether it steps on the device of an agent, so that nothing need cross to the host."""
        return device.type in ("cpu", self.device.type)

    def make(
        self,
        num_envs: int,
        seed: int,
        backend: Backend = CPU,
        *,
        threads: int = 1,
        time_limit: int | None = None,
        life_loss: bool = False,
        subprocesses: bool = False,
        render: bool = False,
        allow_fewer: bool = False,
    ) -> BatchedEnv:
        """Returns a batch of envs whose tensors are on the backend's device.

        Args:
            threads: For envpool.
            time_limit: Unless it is 0 or None, it cuts the episodes that the env's own limit would let run longer.
            life_loss: Makes a lost life in an Atari game terminal.
            subprocesses: Gives each single Gymnasium env a process.
            render: Makes `picture` work.
            allow_fewer: Accepts as many envs as can exist. If that is none, `OnlyOneInstance` is raised.
        """
        # A step holds a few copies of the observations; an emulator or a simulator holds about a megabyte.
        each = 16 * math.prod(self.spec.shape) + (2**20 if self.spec.kind == "atari" else 256)
        require_memory(num_envs * each, CPU.device, f"{num_envs:,} envs of {self.spec.name}", "Use fewer.")
        wishes = threads, time_limit or None, life_loss, subprocesses, render, allow_fewer
        return self._stacked(self._build(Request(num_envs, seed, backend, *wishes)))

    @abstractmethod
    def _build(self, request: Request) -> BatchedEnv: ...

    def _stacked(self, env: BatchedEnv) -> BatchedEnv:
        from fastrl.envs.stacking import StackedEnv  # which imports this module

        return env if env.spec.frame_stack == self.spec.frame_stack else StackedEnv(self.spec, env)

    def close(self) -> None:  # noqa: B027
        """Releases an instance that was built to learn its spaces, and that no batch took over."""


def shortest(*limits: int | None) -> int | None:
    """Returns the least of the time limits that are set, or None if none is."""
    return min(filter(None, limits), default=None)


def checked_limit(name: str, limit: Any) -> int | None:
    """Returns the `max_episode_steps` of the env `name` as an int, or None if it has none."""
    number = isinstance(limit, int | float | np.number) and not isinstance(limit, bool)
    if limit is not None and not (number and 1 <= limit <= 2**62 and limit == int(limit)):
        raise UsageError(f"max_episode_steps of {name} must be a whole number of at least 1, not {limit!r}.")
    return None if limit is None else int(limit)
