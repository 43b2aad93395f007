"""Portable envs, whose methods also run on whole tensors, and the batch that steps them on a GPU."""

import copy
import math
from collections.abc import Callable, Iterable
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

    Written with the functions of `fastrl.kernels.portable`, they take tensors as well as single numbers.
    """

    portable = True
    terminates = True  # False promises that only the time limit ends an episode

    def move(self, action: Any) -> None:
        """Changes the state as `step` does. An env can spare a GPU some work by leaving out the reward and the end."""
        self.step(action, None)  # type: ignore[arg-type]


def require_whole(name: str, value: Any, low: int, high: int) -> None:
    """Refuses a parameter that is not a whole number from `low` to `high`."""
    if not isinstance(value, int) or not low <= value <= high:
        raise UsageError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}.")


class _Draws:
    """Stands in for `rng`, with a number for each env. The first draw also makes the next few, in the same pass."""

    _AT_ONCE = 4

    def __init__(self, streams: Tensor) -> None:
        self._streams, self._drawn = streams, 0

    def random(self) -> Tensor:
        first, self._drawn = self._drawn, self._drawn + 1
        if not first % self._AT_ONCE:
            counters = torch.arange(first, first + self._AT_ONCE, device=self._streams.device)
            self._numbers = random_uniform(self._streams, counters[:, None])
        return self._numbers[first % self._AT_ONCE]


class _Writes(list):
    """Stands in for `obs`, and collects what is written so that few operators can store it all."""

    def __setitem__(self, index: Any, value: Any) -> None:
        self.append((index, value))

    def store(self, obs: Tensor) -> Tensor:
        indices, values = zip(*self, strict=True)
        if obs.dim() == 2:  # a vector is filled in order
            return torch.stack(values, 1, out=obs)
        cells = [sum(i if n == 1 else i * n for i, n in zip(x, obs.stride()[1:], strict=True)) for x in indices]
        lit: Any = torch.stack(values, 1).float() if isinstance(values[0], Tensor) else values[0]
        obs.zero_().flatten(1).scatter_(1, torch.stack(cells, 1), lit)  # type: ignore[arg-type]
        return obs


class DeviceEnv(StreamedEnv):
    """Steps all instances of a portable env at once, with static shapes and no read-back.

    Most of a step's operators serve the episodes that end. Where only the time limit ends them, the host knows when
    that can happen, and the other steps leave those operators out.
    """

    def __init__(
        self, spec: Spec, env: Any, num_envs: int, seed: int, backend: Backend, time_limit: int | None
    ) -> None:
        super().__init__(spec, num_envs, backend, log_backend=backend)
        self.env, self.time_limit, device = copy.copy(env), time_limit, backend.device
        self._fields = torch.zeros(len(env.state), num_envs, dtype=torch.float64, device=device)
        self.state = self._fields.T
        self.elapsed = torch.zeros(num_envs, dtype=torch.int64, device=device)
        self.streams = torch.zeros_like(self.elapsed)
        obs = torch.zeros(num_envs, *spec.shape, device=device)
        flags = torch.zeros(num_envs, dtype=torch.bool, device=device)
        self.latest = Step(obs, obs.new_zeros(num_envs), flags, flags.clone(), obs.clone())
        self._no_end = self.latest._replace(terminated=flags.clone(), done=flags.clone())
        self._sent = self.latest
        self._ages: set[int] | None = None  # if known, all the values that `elapsed` may hold
        self._with_ends, self._without_ends = backend.graphs(self._step_and_reset), backend.graphs(self._step_on)
        self.seed(seed)

    def _holding(self, fields: Iterable[Tensor]) -> Any:
        """Returns the env with these values of its state as its attributes."""
        for name, values in zip(self.env.state, fields, strict=True):
            setattr(self.env, name, values)
        return self.env

    def _held(self) -> list[Tensor]:
        """Returns the values of the state that the env's attributes now hold."""
        fields = [getattr(self.env, name) for name in self.env.state]
        return [x if isinstance(x, Tensor) else torch.full_like(self._fields[0], x) for x in fields]

    def _action(self, actions: Tensor) -> Any:
        return actions if self.spec.discrete else actions.unbind(-1)

    def _first_states(self) -> Tensor:
        self.env.reset(_Draws(self.streams))
        return torch.stack(self._held())

    def _observe(self, obs: Tensor, fields: Iterable[Tensor] | None = None) -> Tensor:
        writes = _Writes()
        self._holding(self._fields if fields is None else fields).observe(writes)
        return writes.store(obs)

    def _know_ages(self, ages: Iterable[int]) -> None:
        self._ages = None if self.env.terminates else set(ages)

    def reset(self, same_seed: int = 1, again: bool = False) -> Tensor:
        following = self._prepare_streams(same_seed, again)
        self._fields.copy_(self._first_states())
        self.streams.copy_(following)
        self.elapsed.zero_()
        self.episodes.running.zero_()
        self._know_ages([0])
        return self._observe(self.latest.obs)

    def _advance(self, actions: Tensor) -> Any:
        """Moves the state on, and sets the latest rewards. Returns where the env has terminated."""
        actions = actions.view(-1) if self.spec.discrete else actions
        reward, terminated = self._holding(self._fields).step(self._action(actions), None)
        torch._foreach_copy_(self._fields.unbind(), self._held())
        self.elapsed.add_(1)
        _set(self.latest.reward, reward)
        return terminated

    def _step_on(self, actions: Tensor) -> None:
        self._advance(actions)
        self._observe(self.latest.obs)
        self.episodes.extend(self.latest.reward)

    def _step_and_reset(self, actions: Tensor) -> None:
        step = self.latest
        _set(step.terminated, self._advance(actions))
        step.done.copy_(step.terminated | (self.elapsed >= self.time_limit) if self.time_limit else step.terminated)
        self._observe(step.final_obs)
        self._begin_where(step.done)
        self._observe(step.obs)
        self.episodes.record(step.reward, step.done)

    def _begin_where(self, chosen: Tensor) -> None:
        torch.where(chosen, self._first_states(), self._fields, out=self._fields)
        torch.where(chosen, random_bits(self.streams, NEXT_EPISODE), self.streams, out=self.streams)
        self.elapsed.masked_fill_(chosen, 0)

    def send(self, actions: Tensor) -> None:
        may_end = True
        if self._ages is not None:
            self._ages = {0 if age + 1 >= (self.time_limit or math.inf) else age + 1 for age in self._ages}
            may_end = 0 in self._ages
        (self._with_ends if may_end else self._without_ends)(actions)
        self._sent = self.latest if may_end else self._no_end

    def play(self, act: Callable[[Tensor], Tensor], obs: Tensor) -> tuple[Any, Tensor]:
        """Takes T steps in the first n envs, and fills `obs` [T, n, ...] with what `act` saw.

        Nothing is counted or logged, and no env is reset, so the steps after an episode's end mean nothing. Returns the
        rewards and the terminations [T, n], which are worked out afterwards for all the steps at once.
        """
        fields = self._fields[:, : obs.shape[1]]
        states, actions = [list(fields)], []
        for seen in obs:
            actions.append(act(self._observe(seen, states[-1])))
            self.env.move(self._action(actions[-1]))
            states.append(self._held())
        history = torch.stack([values for field in zip(*states, strict=True) for values in field])
        history = history.view(len(fields), len(states), -1)
        fields.copy_(history[:, -1])
        reward, terminated = self._holding(history[:, :-1]).step(self._action(torch.stack(actions)), None)
        return reward, terminated if self.env.terminates else obs.new_zeros(obs.shape[:2], dtype=torch.bool)

    def recv(self) -> Step:
        self.steps += self.num_envs
        return self._sent

    def step_rows(self, actions: Tensor, rows: Tensor) -> RowStep:
        self._ages = None
        tables = (self.state, self.elapsed, self.streams) if len(rows) < self.num_envs else ()
        copies = [table.clone() for table in tables]
        self.send(actions.new_zeros(self.num_envs, *actions.shape[1:]).index_copy_(0, rows, actions))
        for table, before in zip(tables, copies, strict=True):  # stepping all and taking most back beats picking
            table.copy_(before.index_copy_(0, rows, table[rows]))
        self.steps += len(rows)
        return RowStep(self.latest.obs[rows], self.latest.reward[rows], self.latest.done[rows])

    def restart(self, chosen: Tensor) -> Tensor:
        self._begin_where(chosen)
        if self._ages is not None:
            self._ages.add(0)
        self.episodes.running.masked_fill_(chosen[:, None], 0)
        return self._observe(self.latest.obs)

    def picture(self) -> np.ndarray:
        first = copy.copy(self.env)
        vars(first).update(zip(self.env.state, self.state[0].tolist(), strict=True))
        return np.asarray(first.render())

    def state_dict(self) -> dict[str, Any]:
        state = self.state.contiguous()
        return super().state_dict() | {"state": state, "elapsed": self.elapsed, "streams": self.streams}

    def load_state_dict(self, state: dict[str, Any]) -> Tensor | None:
        super().load_state_dict(state)
        if "streams" not in state:
            return None
        for name in ("state", "elapsed", "streams"):
            getattr(self, name).copy_(state[name])
        self._know_ages(self.elapsed.tolist())
        return self._observe(self.latest.obs)


def _set(buffer: Tensor, value: Any) -> None:
    _ = buffer.copy_(value) if isinstance(value, Tensor) else buffer.fill_(value)
