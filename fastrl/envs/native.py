"""Built-in envs: all instances step at once on the agent's device."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba.np.unsafe.ndarray import to_fixed_tuple
from torch import Tensor

from fastrl import kernels
from fastrl.backend import Backend
from fastrl.envs.base import BatchedEnv, RowStep, Step
from fastrl.envs.spec import Spec
from fastrl.envs.tasks import Rules, Settings, State, Task
from fastrl.kernels.portable import mix, portable, random_bits

_NEXT_EPISODE = 1 << 32  # the counter of a stream that yields its successor


class NativeEnv(BatchedEnv):
    def __init__(self, spec: Spec, task: Task, num_envs: int, seed: int, backend: Backend) -> None:
        super().__init__(spec, num_envs, backend, log_backend=backend)
        self.task, device = task, backend.device
        self.state = torch.zeros(num_envs, task.rules.state_size, dtype=torch.float64, device=device)
        self.elapsed = torch.zeros(num_envs, dtype=torch.int64, device=device)
        self.streams = torch.zeros_like(self.elapsed)  # each env's randomness for its next episode
        obs = torch.zeros(num_envs, *spec.shape, device=device)
        flags = torch.zeros(num_envs, dtype=torch.bool, device=device)
        self._step = Step(obs, obs.new_zeros(num_envs), flags, flags.clone(), obs.clone())
        self._arrays = None
        if backend.kernels:
            self._kernel = _step_kernel(task.rules)
            outputs = (obs.flatten(1), *self._step[1:4], self._step.final_obs.flatten(1))
            self._arrays = [x.numpy() for x in (self.state, self.elapsed, self.streams, *outputs)]
        self._advance = backend.graphs(self._advance_tensors)
        self.seed(seed)

    def seed(self, seed: int) -> None:
        self.streams.copy_(random_bits(mix(torch.tensor(seed)), torch.arange(self.num_envs)))

    def reset(self, paired: bool = False) -> Tensor:
        streams = self.streams[torch.arange(self.num_envs, device=self.device) // 2 * 2] if paired else self.streams
        self.state.copy_(torch.stack(self.task.rules.start(streams, self.task.settings), 1))
        self.streams.copy_(random_bits(self.streams, _NEXT_EPISODE))
        self._step.done.zero_()
        self.elapsed.zero_()
        self.episodes.running.zero_()
        return self._draw(self._step.obs)

    def restart(self, mask: Tensor) -> Tensor:
        """Starts a new episode where `mask` is set, and returns all observations."""
        fresh = torch.stack(self.task.rules.start(self.streams, self.task.settings), 1)
        self.state.copy_(torch.where(mask[:, None], fresh, self.state))
        self.streams.copy_(torch.where(mask, random_bits(self.streams, _NEXT_EPISODE), self.streams))
        self.elapsed.mul_(~mask)
        return self._draw(self._step.obs)

    def send(self, actions: Tensor) -> None:
        if self._arrays:
            self._kernel(
                *self._arrays, actions.numpy().reshape(self.num_envs), self.task.settings, self.task.time_limit
            )
            self.episodes.record(self._step.reward, self._step.done)
        else:
            self._advance(actions)

    def _advance_tensors(self, actions: Tensor) -> None:
        task, step = self.task, self._step
        state, reward, terminated = task.rules.advance(self.state.unbind(1), actions.view(-1).double(), task.settings)
        self.state.copy_(torch.stack(state, 1))
        self.elapsed.add_(1)
        step.reward.copy_(reward)
        step.terminated.copy_(terminated)
        step.done.copy_(terminated | (self.elapsed >= task.time_limit))
        self._draw(step.final_obs)
        self.restart(step.done)
        self.episodes.record(step.reward, step.done)

    def recv(self) -> Step:
        self.steps += self.num_envs
        return self._step

    def step_rows(self, actions: Tensor, rows: Tensor) -> RowStep:
        if len(rows) == self.num_envs:
            return super().step_rows(actions, rows)
        tables = [(table, table.clone()) for table in (self.state, self.elapsed, self.streams)]
        outcome = super().step_rows(actions, rows)
        for table, before in tables:  # stepping them all and taking most of it back is cheaper than picking
            table.copy_(before.index_copy_(0, rows, table[rows]))
        return outcome

    def _draw(self, obs: Tensor) -> Tensor:
        return draw_tensors(obs, self.task, self.state)

    def picture(self) -> np.ndarray:
        from fastrl.envs.pictures import PICTURES

        seen = self._step.final_obs if self._step.done[0] else self._step.obs
        return np.asarray(PICTURES[self.spec.name](seen[0].cpu().numpy()))

    def resume_at(self, steps: int) -> None:
        super().resume_at(steps)
        self.streams.copy_(random_bits(self.streams, -steps))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"state": self.state, "elapsed": self.elapsed, "streams": self.streams}

    def load_state_dict(self, state: dict[str, Any]) -> Tensor:
        super().load_state_dict(state)
        for name in ("state", "elapsed", "streams"):
            getattr(self, name).copy_(state[name])
        return self._draw(self._step.obs)


def draw_tensors(obs: Tensor, task: Task, state: Tensor) -> Tensor:
    """Writes the observations of states [N, S]."""
    seen = torch.stack(task.rules.observe(state.unbind(1), task.settings), 1)
    if task.rules.grid:
        obs.zero_().flatten(1).scatter_(1, seen.long().clamp(min=0), (seen >= 0).float())
        return obs
    return obs.copy_(seen)


@portable
def draw(obs: np.ndarray, seen: State, grid: bool) -> None:
    """Inside a kernel: writes what `Rules.observe` gave into one flat observation."""
    if grid:
        for i in range(len(obs)):
            obs[i] = 0
        for cell in seen:
            if cell >= 0:
                obs[int(cell)] = 1
    else:
        for i in range(len(seen)):
            obs[i] = seen[i]


def task_kernel(function: Callable[..., Any], rules: Rules) -> Callable[..., Any]:
    """Compiles a closure over `rules` under a name of its own: cached closures that share a name can be mixed up."""
    function.__qualname__ += rules.advance.__name__
    return kernels.lean_kernel(function)


@functools.cache
def _step_kernel(rules: Rules) -> Callable[..., None]:
    start, advance, observe, state_size, grid = rules

    def step(
        states: np.ndarray,
        elapsed: np.ndarray,
        streams: np.ndarray,
        obs: np.ndarray,
        reward: np.ndarray,
        terminated: np.ndarray,
        done: np.ndarray,
        final_obs: np.ndarray,
        actions: np.ndarray,
        settings: Settings,
        time_limit: int,
    ) -> None:
        for env in range(len(states)):
            state = to_fixed_tuple(states[env], state_size)
            state, reward[env], terminated[env] = advance(state, np.float64(actions[env]), settings)
            elapsed[env] += 1
            done[env] = terminated[env] or elapsed[env] >= time_limit
            if done[env]:
                draw(final_obs[env], observe(state, settings), grid)
                state = start(streams[env], settings)
                streams[env] = random_bits(streams[env], _NEXT_EPISODE)
                elapsed[env] = 0
            draw(obs[env], observe(state, settings), grid)
            for i in range(state_size):
                states[env, i] = state[i]

    return task_kernel(step, rules)
