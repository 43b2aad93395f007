"""One episode for each member of a chunk, in torch. The episode kernel is tested against this definition."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl.agents.es import members
from fastrl.agents.es.actor import EsActor
from fastrl.agents.es.outcome import Outcome, Tally, blank_sums
from fastrl.envs.base import BatchedEnv
from fastrl.envs.device import DeviceEnv
from fastrl.nets.population import Population
from fastrl.phases import Phases


class Episodes:
    """Episodes in play. A member's steps count while it is `alive`, whether or not it stays in the batch after that.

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
        self.alive = torch.ones_like(rows, dtype=torch.bool)
        self.memory = actor.blank_state(len(rows))
        self.running = Tally.blank(len(rows), env)  # a row for each member in the batch
        self._final = Tally.blank(len(rows), env)  # a row for each member of the chunk
        self._sums = blank_sums(len(rows), actor)

    def step(self) -> None:
        """Takes one step in every episode of the batch."""
        self.phases.enter("act")
        actions = self._act()
        self.phases.enter("env")
        step, running = self.env.step_rows(actions, self.rows), self.running
        running.returns.addcmul_(step.reward, self.alive)
        running.lengths.add_(self.alive)
        rewarded = self.alive.logical_and(step.reward)
        torch.where(rewarded, running.lengths, running.last_rewarded, out=running.last_rewarded)
        if step.info is not None:
            running.info.copy_(torch.where((self.alive & step.done)[:, None], step.info, running.info))
        self.alive.masked_fill_(step.done, False)
        self.obs, self.action_mask = step.obs, self.env.action_mask

    def _act(self) -> Tensor:
        actor = self.actor
        encoded = actor.encode(self.obs)
        if actor.normalizes:
            self._sums.index_add_(0, self.population.members, actor.standardise.sums_by_env(encoded, self.alive[None]))
        actions, memory = actor.transition(encoded, self.memory, self.action_mask, self.population)
        if self.memory is not None and memory is not None:
            self.memory.copy_(memory)
        return actions

    def drop_finished(self) -> None:
        """Takes the members whose episodes are over out of the batch."""
        if self.alive.all():
            return
        self._record()
        keep = self.alive.nonzero()[:, 0]
        self.running = Tally._make(part[keep] for part in self.running)
        self.rows, self.obs, self.alive = self.rows[keep], self.obs[keep], self.alive[keep]
        self.action_mask = None if self.action_mask is None else self.action_mask[keep]
        self.memory = None if self.memory is None else self.memory[keep]
        self.population.keep(keep)

    def _record(self) -> None:
        for final, running in zip(self._final, self.running, strict=True):
            final.index_copy_(0, self.population.members, running)

    def outcome(self) -> Outcome:
        """Returns every member's outcome so far."""
        self._record()
        return Outcome.of(self._final, self._sums, self.actor)


class MlpEpisodes(Episodes):
    """Acts through a kernel, as an MLP's step is so short that torch's dispatch would take most of it."""

    def __init__(self, arrays: members.ActorArrays, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._arrays, self._scratch = arrays, arrays.scratch()
        self._noise = self.population.noise.numpy()
        self._flat_sums = self._sums.flatten(2).numpy()

    def _act(self) -> Tensor:
        spec, count, population = self.actor.spec, len(self.rows), self.population
        obs = np.ascontiguousarray(self.obs.numpy()).reshape(count, -1)
        masks = np.empty((count, 0), bool) if self.action_mask is None else self.action_mask.contiguous().numpy()
        actions = np.empty((count, len(spec.action_groups) or spec.action_size))
        playing = population.members.numpy(), population.scales.numpy()
        members.act(self._arrays, self._scratch, self._noise, *playing, obs, masks, self._flat_sums, actions)
        actions = actions.astype(np.int64 if spec.action_groups else np.float32)
        return torch.from_numpy(actions[:, 0] if spec.discrete else actions)


class DeviceEpisodes:
    """Episodes in the first rows of an env on the device. Nobody leaves the batch, so a graph can capture `advance`.

    Args:
        steps: How many steps one call of `advance` takes.
    """

    def __init__(self, actor: EsActor, population: Population, env: DeviceEnv, steps: int) -> None:
        self.actor, self.population, self.env, count = actor, population, env, len(population.members)
        self.alive = torch.ones_like(population.members, dtype=torch.bool)
        self.running, self._sums = Tally.blank(count, env), blank_sums(count, actor)
        self._memory = actor.blank_state(count)
        self._obs = env.latest.obs.new_zeros(steps, count, *env.spec.shape)
        self._steps = torch.arange(1, steps + 1, device=env.device)[:, None]
        self._cap = self._steps.new_zeros(())

    def restart(self, scales: Tensor, cap: int) -> None:
        """Begins again, in the same memory, from the env's latest reset and the population's present noise."""
        self.population.renew(scales)
        self.alive.fill_(True)
        self._cap.fill_(cap)
        running = self.running
        for tensor in (running.returns, running.lengths, running.last_rewarded, self._sums, self._memory):
            if tensor is not None:
                tensor.zero_()

    def advance(self) -> None:
        """Takes the steps, and then adds up those that came before each episode's end."""
        actor, running = self.actor, self.running
        reward, terminated = self.env.play(self._act, self._obs)
        lengths = running.lengths + self._steps
        counted = self.alive & (terminated.cumsum(0) == terminated) & (lengths <= self._cap)
        reward = torch.where(counted, reward, 0).float()
        running.returns.add_(reward.sum(0, dtype=torch.float64))
        running.last_rewarded.clamp_(min=(lengths * reward.bool()).amax(0))
        running.lengths.add_(counted.sum(0))
        self.alive.masked_fill_(terminated.any(0), False)
        if actor.normalizes:
            self._sums.add_(actor.standardise.sums_by_env(actor.encode(self._obs.flatten(0, 1)), counted))

    def _act(self, obs: Tensor) -> Tensor:
        actions, memory = self.actor.transition(self.actor.encode(obs), self._memory, None, self.population)
        if self._memory is not None and memory is not None:
            self._memory.copy_(memory)
        return actions

    def outcome(self) -> Outcome:
        """Returns every member's outcome so far."""
        return Outcome.of(Tally._make(part.clone() for part in self.running), self._sums, self.actor)
