"""Playing one episode for each member of a chunk, in the fastest way that the env and the policy allow."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrl import kernels
from fastrl.agents.api import Context
from fastrl.agents.es import members
from fastrl.agents.es.actor import EsActor
from fastrl.envs.base import BatchedEnv
from fastrl.envs.native import NativeEnv, draw_tensors
from fastrl.envs.tasks import Task
from fastrl.kernels.portable import mix, random_bits
from fastrl.nets.mlp import MlpModel
from fastrl.nets.population import Perturbation, Population
from fastrl.seeding import derive

_STEPS_BETWEEN_LOOKS = 32  # at whether any member is still playing, which makes the host wait for a GPU


class Outcome(NamedTuple):
    returns: Tensor  # [members] float64
    lengths: Tensor  # [members]
    sums: Tensor  # [2, ...] of the observations' distances from the normaliser's mean, and of their squares


class Rollout:
    """Steps the env, dropping each member from the batch as its episode ends."""

    def __init__(
        self, actor: EsActor, perturbation: Perturbation, env: BatchedEnv, context: Context, own: range
    ) -> None:
        """`env` has one instance for each of this rank's `own` members. `play` counts them from 0."""
        self.actor, self.perturbation, self.env, self.phases = actor, perturbation, env, context.phases
        self.context, self._by_member = context, isinstance(actor.model, MlpModel)
        key, pairs = torch.tensor(derive(context.seed, "episodes")), torch.arange(own.start, own.stop) // 2
        self._pair_keys = random_bits(mix(key), pairs).to(env.device)

    def _episode_streams(self, generation: int) -> Tensor:
        """For built-in envs. Like its noise, a pair's episode depends on the seed and the generation alone."""
        return random_bits(self._pair_keys, generation)

    def begin(self, generation: int) -> None:
        """The two members of a pair meet the same episode."""
        if isinstance(self.env, NativeEnv):
            self.env.streams.copy_(self._episode_streams(generation))
        self._obs = self.env.reset(paired=True)

    def play(self, first: int, noise: Tensor, scales: Tensor, cap: int) -> Outcome:
        """The episodes of the members from `first` on, which have these scales and their pairs this noise."""
        if first and not self.env.rows_are_independent:
            self._obs = self.env.reset(paired=True)
        population = Population(self.actor.model, self.perturbation, noise, scales)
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
        return mean.new_zeros(count if self.actor.options.normalize else 0, 2, *mean.shape)

    def _tensor_step(self, population: Population) -> tuple[Callable[[Tensor], Tensor], Tensor]:
        sums = self._sums(1)

        def act(seen: Tensor) -> Tensor:
            if len(sums):
                sums[0] += self.actor.normalizer.sums(seen)
            return self.actor.respond(seen, population)

        return act, sums

    def _kernel_step(self, population: Population) -> tuple[Callable[[Tensor], Tensor], Tensor]:
        spec, sums = self.env.spec, self._sums(len(population.scales))
        policy = self._policy()
        fixed = (
            policy,
            members.Workspace.of(policy),
            population.noise.numpy(),
            population.scales.numpy(),
            sums.flatten(2).numpy(),
        )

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
        return members.Policy(params[None], layers, activation, perturbation.noise_rank, statistics, clip, frame)


class KernelRollout(Rollout):
    """For a built-in env and an MLP on the CPU: whole episodes inside one kernel, on every thread."""

    env: NativeEnv

    def begin(self, generation: int) -> None:
        self._streams = self._episode_streams(generation).numpy()

    def play(self, first: int, noise: Tensor, scales: Tensor, cap: int) -> Outcome:
        self.phases.enter("episodes")
        task, sums, threads = self.env.task, self._sums(len(scales)), self.context.backend.threads
        returns, lengths = np.empty(len(scales)), np.empty(len(scales), np.int64)
        policy, population = self._policy(), (noise.numpy(), scales.numpy(), sums.flatten(2).numpy())
        episodes = (self._streams[first:], task.settings, min(cap, task.time_limit), returns, lengths)
        play, spaces = members.episode_kernel(task.rules), [members.Workspace.of(policy) for _ in range(threads)]
        kernels.parallel(lambda thread: play(policy, spaces[thread], *population, *episodes, thread, threads), threads)
        return Outcome(torch.from_numpy(returns), torch.from_numpy(lengths), sums.sum(0))


class MaskedRollout(Rollout):
    """For a built-in env on a GPU: every member stays in the batch, so a step has static shapes and no read-back."""

    env: NativeEnv

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._chunks: dict[int, tuple[_Episodes, Callable[[], None]]] = {}

    def begin(self, generation: int) -> None:
        self._streams = self._episode_streams(generation)

    def episodes(self, noise: Tensor, scales: Tensor) -> tuple["_Episodes", Callable[[], None]]:
        """Chunks of one size share their buffers and their graph, so `noise` must always be the same memory."""
        if len(scales) not in self._chunks:
            episodes = _Episodes(
                self.actor, self.env.task, Population(self.actor.model, self.perturbation, noise, scales)
            )
            self._chunks[len(scales)] = episodes, self.context.backend.graphs(episodes.step)
        return self._chunks[len(scales)]

    def play(self, first: int, noise: Tensor, scales: Tensor, cap: int) -> Outcome:
        self.phases.enter("episodes")
        episodes, step = self.episodes(noise, scales)
        episodes.start(self._streams[first : first + len(scales)])
        for count in range(1, min(cap, self.env.task.time_limit) + 1):
            step()
            if count % _STEPS_BETWEEN_LOOKS == 0 and not episodes.alive.any():
                break
        return Outcome(*(part.clone() for part in episodes.outcome))


class _Episodes:
    def __init__(self, actor: EsActor, task: Task, population: Population) -> None:
        self.actor, self.task, self.population = actor, task, population
        mean, count = actor.normalizer.mean, len(population.members)
        self.outcome = Outcome(
            mean.new_zeros(count), torch.zeros_like(population.members), mean.new_zeros(2, *mean.shape)
        )
        self.alive, self.state = mean.new_zeros(count, dtype=torch.bool), mean.new_zeros(count, task.rules.state_size)
        self.obs, self.memory = mean.new_zeros(count, *actor.spec.shape, dtype=torch.float32), actor.blank_state(count)

    def start(self, streams: Tensor) -> None:
        self.state.copy_(torch.stack(self.task.rules.start(streams, self.task.settings), 1))
        self.alive.fill_(True)
        for tensor in (*self.outcome, *([] if self.memory is None else [self.memory])):
            tensor.zero_()

    def step(self) -> None:
        actor, task, (returns, lengths, sums) = self.actor, self.task, self.outcome
        seen = actor.encode(draw_tensors(self.obs, task, self.state))
        if actor.options.normalize:
            sums.add_(actor.normalizer.sums(seen, self.alive))
        actions, memory = actor.transition(seen, self.memory, self.population)
        if self.memory is not None and memory is not None:
            self.memory.copy_(memory)
        state, reward, over = task.rules.advance(self.state.unbind(1), actions.view(-1).double(), task.settings)
        returns.add_(reward.float() * self.alive)
        lengths.add_(self.alive)
        self.alive.logical_and_(~over)
        self.state.copy_(torch.where(self.alive[:, None], torch.stack(state, 1), self.state))


def make_rollout(actor: EsActor, perturbation: Perturbation, env: BatchedEnv, context: Context, own: range) -> Rollout:
    kind: type[Rollout] = Rollout
    if isinstance(env, NativeEnv) and context.backend.static_shapes:
        kind = MaskedRollout
    elif isinstance(env, NativeEnv) and isinstance(actor.model, MlpModel):
        kind = KernelRollout
    return kind(actor, perturbation, env, context, own)
