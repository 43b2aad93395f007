"""Playing one episode for each member of a chunk, in the fastest way that the env and the policy allow."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrl import kernels
from fastrl.agents.es import members
from fastrl.agents.es.policy import Actor
from fastrl.envs.base import BatchedEnv
from fastrl.envs.native import NativeEnv
from fastrl.nets.mlp import MlpModel
from fastrl.nets.population import Perturbation, Population
from fastrl.phases import Phases


class Outcome(NamedTuple):
    returns: Tensor  # [members] float64
    lengths: Tensor  # [members]
    sums: Tensor  # [2, ...] of the observations' distances from the normaliser's mean, and of their squares


class Rollout:
    """Steps the env, dropping each member from the batch as its episode ends."""

    def __init__(self, actor: Actor, perturbation: Perturbation, env: BatchedEnv, phases: Phases) -> None:
        self.actor, self.perturbation, self.env, self.phases = actor, perturbation, env, phases
        self._by_member = isinstance(actor.model, MlpModel)

    def begin(self) -> None:
        """Starts a generation. The two members of a pair meet the same episode."""
        self._obs = self.env.reset(paired=True)

    def play(self, first: int, noise: Tensor, scales: Tensor, cap: int) -> Outcome:
        """The episodes of the members from `first` on, which have these scales and their pairs this noise."""
        if first and not self.env.rows_are_independent:
            self.begin()
        population = Population(self.perturbation, noise, scales)
        act, sums = self._kernel_step(population) if self._by_member else self._tensor_step(population)
        self.actor.reset()
        returns = torch.zeros(len(scales), dtype=torch.float64, device=scales.device)
        lengths = torch.full_like(population.members, cap)
        rows, running = population.members + first, torch.zeros_like(returns)
        obs = self._obs[rows]
        for step in range(1, cap + 1):
            self.phases.enter("act")
            actions = act(self.actor.encode(obs))
            self.phases.enter("env")
            obs, reward, done = self.env.step_rows(actions, rows)
            running += reward
            if done.any():
                returns[population.members], lengths[population.members] = running, torch.where(done, step, cap)
                playing = (~done).nonzero()[:, 0]
                obs, rows, running = obs[playing], rows[playing], running[playing]
                population.keep(playing)
                self.actor.keep(playing)
                if not len(playing):
                    break
        returns[population.members] = running
        self.actor.reset()
        return Outcome(returns, lengths, sums.sum(0))

    def _sums(self, count: int) -> Tensor:
        mean = self.actor.normalizer.mean
        return mean.new_zeros(count if self.actor.config.normalize else 0, 2, *mean.shape)

    def _tensor_step(self, population: Population) -> tuple[Callable[[Tensor], Tensor], Tensor]:
        sums = self._sums(1)

        def act(seen: Tensor) -> Tensor:
            if len(sums):
                sums[0] += self.actor.normalizer.sums(seen)
            return self.actor.respond(seen, population)

        return act, sums

    def _kernel_step(self, population: Population) -> tuple[Callable[[Tensor], Tensor], Tensor]:
        spec, sums = self.env.spec, self._sums(len(population.scales))
        fixed = (self._policy(), population.noise.numpy(), population.scales.numpy(), sums.flatten(2).numpy())

        def act(seen: Tensor) -> Tensor:
            obs = seen.numpy()
            actions = np.empty(len(obs), np.int64) if spec.discrete else np.empty((len(obs), spec.action_size), "f")
            members.act(*fixed, population.members.numpy(), obs.reshape(len(obs), -1), actions.reshape(len(obs), -1))
            return torch.from_numpy(actions)

        return act, sums

    def _policy(self) -> members.Policy:
        actor, normalizer, perturbation = self.actor, self.actor.normalizer, self.perturbation
        assert isinstance(actor.model, MlpModel)
        params, table, activation = actor.model.net
        layers = np.column_stack([table[:, 1], table[:, 3], table[:, 0], perturbation.offsets[:-1]])
        statistics = np.array([x.numpy().ravel() for x in (normalizer.mean, normalizer.scale, normalizer.shift)])
        clip, frame = normalizer.clip or math.inf, actor.frame.table.numpy()
        return members.Policy(params[None], layers, activation, perturbation.rank, statistics, clip, frame)


class KernelRollout(Rollout):
    """For a built-in env and an MLP on the CPU: whole episodes inside one kernel, on every thread."""

    env: NativeEnv

    def begin(self) -> None:
        self._streams = self.env.next_streams(paired=True).numpy()

    def play(self, first: int, noise: Tensor, scales: Tensor, cap: int) -> Outcome:
        self.phases.enter("episodes")
        task, sums, threads = self.env.task, self._sums(len(scales)), torch.get_num_threads()
        returns, lengths = np.empty(len(scales)), np.empty(len(scales), np.int64)
        policy = (self._policy(), noise.numpy(), scales.numpy(), sums.flatten(2).numpy())
        episodes = (self._streams[first:], task.settings, min(cap, task.time_limit), returns, lengths)
        play = members.episode_kernel(task.rules)
        kernels.parallel(lambda thread: play(*policy, *episodes, thread, threads), threads)
        self.env.steps += int(lengths.sum())
        return Outcome(torch.from_numpy(returns), torch.from_numpy(lengths), sums.sum(0))


def make_rollout(actor: Actor, perturbation: Perturbation, env: BatchedEnv, phases: Phases) -> Rollout:
    fused = isinstance(env, NativeEnv) and isinstance(actor.model, MlpModel)
    return (KernelRollout if fused else Rollout)(actor, perturbation, env, phases)
