"""What the actors of PPO, TRPO and ES share."""

from abc import abstractmethod
from typing import Any

from torch import Tensor

from fastrl.agents.api import Actor
from fastrl.agents.carried import CarriedState
from fastrl.backend import Backend
from fastrl.envs.spec import Spec
from fastrl.nets.actions import ActionScale
from fastrl.nets.distributions import Groups


class DirectActor(Actor):
    """A policy whose network gives continuous actions or the scores of discrete ones, and may carry a state."""

    def __init__(self, options: Any, spec: Spec, backend: Backend, seed: int = 0) -> None:
        super().__init__(options, spec, backend, seed)
        self.groups = Groups(spec.action_groups, backend.device) if spec.action_groups else None
        self.action_scale = ActionScale(spec, options.scale_actions, backend.device)
        self._state = CarriedState(self.blank_state)

    @abstractmethod
    def decide(
        self, obs: Tensor, state: Tensor | None, action_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]: ...

    def act(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        actions, self._state.value = self.decide(obs, self._state.of(len(obs)), action_mask)
        return actions

    def _choose(self, outputs: Tensor, action_mask: Tensor | None) -> Tensor:
        if not self.groups:
            return self.action_scale(outputs)
        action = self.groups.argmax(outputs, action_mask)
        return action[:, 0] if self.spec.discrete else action

    def reset(self, mask: Tensor | None = None) -> None:
        self._state.reset(mask)

    def keep(self, rows: Tensor) -> None:
        self._state.keep(rows)
