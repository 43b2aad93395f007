"""The batched interface. Backends differ in auto-reset, seeding and life loss; their adapters settle that."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fastrl.backend import Backend
from fastrl.envs.episodes import EpisodeLog
from fastrl.envs.spec import Spec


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


class _RowStep(NamedTuple):
    obs: Tensor
    reward: Tensor
    done: Tensor
    info: Tensor | None = None  # [rows, keys] float64, where done: the values that `info=` names, or NaN


class RowStep(_RowStep):
    """One transition of some of the envs."""

    def __iter__(self) -> Any:
        return iter((self.obs, self.reward, self.done))


class BatchedEnv(ABC):
    """N envs that step together and start their next episode by themselves."""

    rows_are_independent = True
    time_limit: int | None = None
    kernel: Any = None
    action_mask: Tensor | None = None  # in a run with masks, the legal actions at the observations last returned

    def __init__(
        self, spec: Spec, num_envs: int, backend: Backend, log_backend: Backend, info_keys: tuple[str, ...] = ()
    ) -> None:
        self.spec = spec
        self.num_envs = num_envs
        self.backend, self.device = backend, backend.device
        self.episodes = EpisodeLog(num_envs, log_backend, info_keys)
        self.info_keys = info_keys
        self.steps = 0  # transitions so far, summed over envs

    @abstractmethod
    def reset(self, paired: bool = False, again: bool = False) -> Tensor:
        """Starts a new episode everywhere. If `paired`, envs 2i and 2i + 1 get the same seed."""

    @abstractmethod
    def send(self, actions: Tensor) -> None:
        """Starts a step. A backend with threads of its own works on it until `recv`."""

    @abstractmethod
    def recv(self) -> Step: ...

    def step(self, actions: Tensor) -> Step:
        self.send(actions)
        return self.recv()

    def step_rows(self, actions: Tensor, rows: Tensor) -> RowStep:
        """Observations, rewards and `done` after a step of the envs `rows`, for playing one episode in each.

        An env that is done needs a `reset` before its next use. So do those left out, unless `rows_are_independent`.
        """
        steps = self.steps + len(rows)
        step = self.step(actions.new_zeros(self.num_envs, *actions.shape[1:]).index_copy_(0, rows, actions))
        self.steps = steps
        return RowStep(step.obs[rows], step.reward[rows], step.done[rows])

    @abstractmethod
    def picture(self) -> np.ndarray:
        """[H, W, 3] uint8: the first env after a `reset` or `step_rows`, if it was made with `render`."""

    def on_host(self, step: Step) -> Step:
        """The latest step, in host memory."""
        return Step(*(None if part is None else part.cpu() for part in step))  # type: ignore[arg-type]

    def state_dict(self) -> dict[str, Any]:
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
