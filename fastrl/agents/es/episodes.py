"""One episode for each member of a chunk, in torch. The episode kernel is tested against this definition."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl.agents.es.actor import EsActor
from fastrl.agents.es.results import Results
from fastrl.envs.base import BatchedEnv
from fastrl.nets import members
from fastrl.nets.population import Population
from fastrl.phases import Phases


class SteppedEpisodes:
    """Episodes in play. A member leaves the batch as its episode ends.

    Args:
        rows: The env that each member plays in.
        obs, action_mask: What each member sees first.
    """

    def __init__(
        self,
        actor: EsActor,
        population: Population,
        env: BatchedEnv,
        rows: Tensor,
        obs: Tensor,
        action_mask: Tensor | None,
        phases: Phases,
    ) -> None:
        self.actor, self.population, self.env, self.phases = actor, population, env, phases
        self.rows, self.obs, self.action_mask = rows, obs, action_mask
        self.memory = actor.blank_state(len(rows))
        self.results = Results.blank(len(rows), env, actor)

    def step(self) -> None:
        """Takes one step in every episode of the batch."""
        self.phases.enter("act")
        actions = self._act()
        self.phases.enter("env")
        step, results, playing = self.env.step_rows(actions, self.rows), self.results, self.population.members
        results.returns.index_add_(0, playing, step.reward.double())
        results.lengths[playing] += 1
        if step.info is not None:
            results.info[playing[step.done]] = step.info[step.done]
        self.obs, self.action_mask = step.obs, self.env.action_mask
        if step.done.any():
            self._keep((~step.done).nonzero()[:, 0])

    def _act(self) -> Tensor:
        actor = self.actor
        encoded = actor.encode(self.obs)
        if actor.summed_features:
            counted = torch.ones_like(self.rows, dtype=torch.bool)[None]
            self.results.sums.index_add_(0, self.population.members, actor.sums(encoded, counted))
        actions, self.memory = actor.transition(encoded, self.memory, self.action_mask, self.population)
        return actions

    def _keep(self, rows: Tensor) -> None:
        self.rows, self.obs = self.rows[rows], self.obs[rows]
        self.action_mask = None if self.action_mask is None else self.action_mask[rows]
        self.memory = None if self.memory is None else self.memory[rows]
        self.population.keep(rows)


class MlpEpisodes(SteppedEpisodes):
    """Acts through a kernel, as an MLP's step is so short that torch's dispatch would take most of it."""

    def __init__(self, arrays: members.ActorArrays, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._arrays, self._room = arrays, members.Room.of(arrays, own_weights=False)
        self._noise = self.population.noise.numpy()
        self._sums = self.results.sums.numpy()

    def _act(self) -> Tensor:
        spec, count, population = self.actor.spec, len(self.rows), self.population
        obs = np.ascontiguousarray(self.obs.numpy()).reshape(count, -1)
        masks = np.empty((count, 0), bool) if self.action_mask is None else self.action_mask.contiguous().numpy()
        actions = np.empty((count, spec.action_width))
        playing = population.members.numpy(), population.scales.numpy()
        states = np.empty((count, 0), np.float32) if self.memory is None else self.memory.numpy()
        members.act(self._arrays, self._room, self._noise, *playing, obs, masks, self._sums, states, actions)
        actions = actions.astype(np.int64 if spec.action_groups else np.float32)
        return torch.from_numpy(actions[:, 0] if spec.discrete else actions)
