"""What the agents with a replay share."""

import contextlib
import copy
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from fastrl.agents.api import Agent
from fastrl.envs.base import BatchedEnv, Step
from fastrl.replay import ReplayBuffer
from fastrl.replay.storage import Change


class OffPolicyAgent(Agent):
    """An agent whose replay must be told when the episodes restart."""

    replay: ReplayBuffer

    @abstractmethod
    def _start_episodes(self) -> None:
        """Resets the envs, sets `obs`, and begins new episodes in the replay."""

    def _add_to_replay(self, action: Tensor, step: Step) -> Change:
        return self.replay.store(action, step, None if self.replay.resident else self.env.on_host(step))

    @contextlib.contextmanager
    def lend_env(self) -> Iterator[BatchedEnv]:
        """Saves only the env's state meanwhile, because a copy of the replay could be very large."""
        state = copy.deepcopy(self.env.state_dict())
        try:
            yield self.env
        finally:
            self._resume_env(state)

    def _resume_env(self, state: dict[str, Any]) -> None:
        if (obs := self.env.load_state_dict(state)) is None:
            self._start_episodes()
        else:
            self.obs = obs
