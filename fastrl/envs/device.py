"""Portable envs, whose methods also run on whole tensors, and the batch that steps them on a GPU."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl.backend import Backend
from fastrl.envs.base import RowStep, Step
from fastrl.envs.compiled import CompiledEnv
from fastrl.envs.compiler.random import NEXT_EPISODE
from fastrl.envs.native import StreamedEnv
from fastrl.envs.spec import Spec
from fastrl.errors import UsageError
from fastrl.kernels.portable import random_bits, random_uniform


class PortableEnv(CompiledEnv):
    """An env whose state is float64 numbers, and whose methods have no branches and draw only when they reset.

    Written with the functions of `fastrl.kernels.portable`, they take [N] tensors as well as single numbers.
    """

    portable = True


def require_whole(name: str, value: Any, low: int, high: int) -> None:
    """Refuses a parameter that is not a whole number from `low` to `high`."""
    if not isinstance(value, int) or not low <= value <= high:
        raise UsageError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}.")


class _Draws:
    """Stands in for `rng`, with a number for each env."""

    def __init__(self, streams: Tensor) -> None:
        self._streams, self._counter = streams, 0

    def random(self) -> Tensor:
        self._counter += 1
        return random_uniform(self._streams, self._counter - 1)


class _Writes(list):
    """Stands in for `obs`, and collects what is written so that few operators can store it all."""

    def __setitem__(self, index: Any, value: Any) -> None:
        self.append((index, value))

    def store(self, obs: Tensor) -> Tensor:
        indices, values = zip(*self, strict=True)
        if obs.dim() == 2:  # a vector is filled in order
            return obs.copy_(torch.stack(values, 1))
        cells = [sum(i if n == 1 else i * n for i, n in zip(x, obs.stride()[1:], strict=True)) for x in indices]
        lit: Any = torch.stack(values, 1).float() if isinstance(values[0], Tensor) else values[0]
        obs.zero_().flatten(1).scatter_(1, torch.stack(cells, 1), lit)  # type: ignore[arg-type]
        return obs


class DeviceEnv(StreamedEnv):
    """Steps all instances of a portable env at once, with static shapes and no read-back."""

    def __init__(
        self, spec: Spec, env: CompiledEnv, num_envs: int, seed: int, backend: Backend, time_limit: int | None
    ) -> None:
        super().__init__(spec, num_envs, backend, log_backend=backend)
        self.env, self.time_limit, device = copy.copy(env), time_limit, backend.device
        self.state = torch.zeros(num_envs, len(env.state), dtype=torch.float64, device=device)
        self.elapsed = torch.zeros(num_envs, dtype=torch.int64, device=device)
        self.streams = torch.zeros_like(self.elapsed)
        obs = torch.zeros(num_envs, *spec.shape, device=device)
        flags = torch.zeros(num_envs, dtype=torch.bool, device=device)
        self.latest = Step(obs, obs.new_zeros(num_envs), flags, flags.clone(), obs.clone())
        self._send = backend.graphs(self._advance_and_log)
        self.seed(seed)

    def _at_present(self) -> CompiledEnv:
        """Returns the env with the columns of the present state as its attributes."""
        for name, column in zip(self.env.state, self.state.unbind(1), strict=True):
            setattr(self.env, name, column)
        return self.env

    def _collect(self) -> Tensor:
        """Returns the state [N, fields] that the env's attributes now hold."""
        columns = [getattr(self.env, name) for name in self.env.state]
        return torch.stack([x if isinstance(x, Tensor) else torch.full_like(self.state[:, 0], x) for x in columns], 1)

    def _first_states(self) -> Tensor:
        self.env.reset(_Draws(self.streams))  # type: ignore[arg-type]
        return self._collect()

    def _observe(self, obs: Tensor) -> Tensor:
        writes = _Writes()
        self._at_present().observe(writes)  # type: ignore[arg-type]
        return writes.store(obs)

    def reset(self, same_seed: int = 1, again: bool = False) -> Tensor:
        following = self._prepare_streams(same_seed, again)
        self.state.copy_(self._first_states())
        self.streams.copy_(following)
        for tensor in (self.latest.done, self.elapsed, self.episodes.running):
            tensor.zero_()
        return self._observe(self.latest.obs)

    def advance(self, actions: Tensor) -> Step:
        """Steps and resets the envs, without counting or logging. It is safe to capture in a CUDA graph."""
        step, action = self.latest, actions.view(-1) if self.spec.discrete else actions.double().unbind(1)
        reward, terminated = self._at_present().step(action, None)  # type: ignore[arg-type]
        self.state.copy_(self._collect())
        self.elapsed.add_(1)
        for buffer, value in ((step.reward, reward), (step.terminated, terminated)):
            _ = buffer.copy_(value) if isinstance(value, Tensor) else buffer.fill_(value)
        step.done.copy_(step.terminated | (self.elapsed >= self.time_limit) if self.time_limit else step.terminated)
        self._observe(step.final_obs)
        self._begin_where(step.done)
        self._observe(step.obs)
        return step

    def _begin_where(self, chosen: Tensor) -> None:
        self.state.copy_(torch.where(chosen[:, None], self._first_states(), self.state))
        self.streams.copy_(torch.where(chosen, random_bits(self.streams, NEXT_EPISODE), self.streams))
        self.elapsed.masked_fill_(chosen, 0)

    def _advance_and_log(self, actions: Tensor) -> None:
        step = self.advance(actions)
        self.episodes.record(step.reward, step.done)

    def send(self, actions: Tensor) -> None:
        self._send(actions)

    def recv(self) -> Step:
        self.steps += self.num_envs
        return self.latest

    def step_rows(self, actions: Tensor, rows: Tensor) -> RowStep:
        tables = (self.state, self.elapsed, self.streams) if len(rows) < self.num_envs else ()
        copies = [table.clone() for table in tables]
        self.send(actions.new_zeros(self.num_envs, *actions.shape[1:]).index_copy_(0, rows, actions))
        for table, before in zip(tables, copies, strict=True):  # stepping all and taking most back beats picking
            table.copy_(before.index_copy_(0, rows, table[rows]))
        self.steps += len(rows)
        return RowStep(self.latest.obs[rows], self.latest.reward[rows], self.latest.done[rows])

    def restart(self, chosen: Tensor) -> Tensor:
        self._begin_where(chosen)
        self.episodes.running.masked_fill_(chosen[:, None], 0)
        return self._observe(self.latest.obs)

    def picture(self) -> np.ndarray:
        first = copy.copy(self.env)
        vars(first).update(zip(self.env.state, self.state[0].tolist(), strict=True))
        return np.asarray(first.render())

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"state": self.state, "elapsed": self.elapsed, "streams": self.streams}

    def load_state_dict(self, state: dict[str, Any]) -> Tensor | None:
        super().load_state_dict(state)
        if "streams" not in state:
            return None
        for name in ("state", "elapsed", "streams"):
            getattr(self, name).copy_(state[name])
        return self._observe(self.latest.obs)
