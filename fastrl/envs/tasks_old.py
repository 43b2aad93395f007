"""The rules of the built-in envs, each written once.

A state is a tuple of float64s: single numbers inside a kernel, [N] tensors on the tensor path.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

import torch
from fastrl import kernels
from fastrl.errors import UsageError
from fastrl.kernels.portable import clip, cos, floor, mix, portable, random_uniform, real, sin, where, whole

State = tuple[Any, ...]
Settings = tuple[int, int]


class Rules(NamedTuple):
    start: Callable[[Any, Settings], State]  # from a random stream
    advance: Callable[[State, Any, Settings], tuple[State, Any, Any]]  # by an action, to (state, reward, terminated)
    observe: Callable[[State, Settings], State]  # the observation, or a grid's lit cells (negative for none)
    state_size: int
    grid: bool = False


@dataclasses.dataclass(frozen=True)
class Task:
    rules: Rules
    observation_space: spaces.Box
    action_space: spaces.Space
    time_limit: int
    settings: Settings = (0, 0)


def _require(name: str, value: Any, low: int, high: int) -> None:
    if not isinstance(value, int | np.integer) or not low <= value <= high:
        raise UsageError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}.")


@portable
def _fruit_start(stream: Any, settings: Settings) -> State:
    size = settings[0]
    column = floor(random_uniform(stream, 0) * size)
    return column * 0, column, 1 + floor(random_uniform(stream, 1) * (size - 2))


@portable
def _fruit_advance(state: State, action: Any, settings: Settings) -> tuple[State, Any, Any]:
    (row, column, basket), size = state, settings[0]
    row, basket = row + 1, clip(basket + action - 1, 1.0, size - 2.0)
    landed = row >= size - 2
    return (row, column, basket), where(landed, where(abs(column - basket) <= 1, 1.0, -1.0), 0.0), landed


@portable
def _fruit_observe(state: State, settings: Settings) -> State:
    (row, column, basket), size = state, settings[0]
    centre = (size - 1) * size + basket
    return row * size + column, centre - 1, centre, centre + 1


def fruit(size: int = 10) -> Task:
    """Catch a falling fruit in a basket three cells wide."""
    _require("size", size, 3, 1000)
    rules = Rules(_fruit_start, _fruit_advance, _fruit_observe, state_size=3, grid=True)
    return Task(rules, spaces.Box(0, 1, (1, size, size)), spaces.Discrete(3), size, (int(size), 0))


@portable
def _sea_start(stream: Any, settings: Settings) -> State:
    return real(stream & 0), real(stream & 0)


@portable
def _sea_advance(state: State, action: Any, settings: Settings) -> tuple[State, Any, Any]:
    (row, column), (size, mapping_seed) = state, settings
    cell = whole(row * size + column)
    right = (action > 0) == (random_uniform(mix((cell & 0) + mapping_seed), cell) < 0.5)
    reward = real(right) * (real(column == size - 1) - 0.01 / size)
    return (row + 1, clip(column + where(right, 1.0, -1.0), 0.0, size - 1.0)), reward, row + 1 >= size


@portable
def _sea_observe(state: State, settings: Settings) -> State:
    (row, column), size = state, settings[0]
    return (where(row < size, row * size + column, -1.0),)


def deep_sea(size: int = 10, mapping_seed: int = 0) -> Task:
    """Dive right at every step, at a small cost, to find the only reward.

    `mapping_seed` fixes which action means right in each cell. It is part of the task, not of a run's seed, so that
    training, evaluation and a loaded policy all meet the same sea.
    """
    _require("size", size, 1, 1000)
    _require("mapping_seed", mapping_seed, 0, 2**62)
    rules = Rules(_sea_start, _sea_advance, _sea_observe, state_size=2, grid=True)
    return Task(rules, spaces.Box(0, 1, (size, size)), spaces.Discrete(2), size, (int(size), int(mapping_seed)))


_POLE_LIMIT = math.radians(12)


@portable
def _cartpole_start(stream: Any, settings: Settings) -> State:
    return (
        random_uniform(stream, 0) * 0.1 - 0.05,
        random_uniform(stream, 1) * 0.1 - 0.05,
        random_uniform(stream, 2) * 0.1 - 0.05,
        random_uniform(stream, 3) * 0.1 - 0.05,
    )


@portable
def _cartpole_advance(state: State, action: Any, settings: Settings) -> tuple[State, Any, Any]:
    x, speed, angle, spin = state
    gravity, total_mass, pole_mass, half_length, dt = 9.8, 1.1, 0.1, 0.5, 0.02
    sine, cosine = sin(angle), cos(angle)
    push = (20 * action - 10 + pole_mass * half_length * spin * spin * sine) / total_mass
    swing = (gravity * sine - cosine * push) / (half_length * (4 / 3 - pole_mass * cosine * cosine / total_mass))
    thrust = push - pole_mass * half_length * swing * cosine / total_mass
    x, angle = x + dt * speed, angle + dt * spin
    fallen = (abs(x) > 2.4) | (abs(angle) > _POLE_LIMIT)
    return (x, speed + dt * thrust, angle, spin + dt * swing), x * 0 + 1, fallen


@portable
def _cartpole_observe(state: State, settings: Settings) -> State:
    return state


def cartpole() -> Task:
    """Balance a pole on a cart, step for step as in Gymnasium."""
    high = np.array([4.8, np.inf, 2 * _POLE_LIMIT, np.inf], np.float32)
    rules = Rules(_cartpole_start, _cartpole_advance, _cartpole_observe, state_size=4)
    return Task(rules, spaces.Box(-high, high), spaces.Discrete(2), 500)


@portable
def _pendulum_start(stream: Any, settings: Settings) -> State:
    return (random_uniform(stream, 0) * 2 - 1) * math.pi, random_uniform(stream, 1) * 2 - 1


@portable
def _pendulum_advance(state: State, action: Any, settings: Settings) -> tuple[State, Any, Any]:
    (angle, spin), torque, dt = state, clip(action, -2.0, 2.0), 0.05
    lean = (angle + math.pi) % (2 * math.pi) - math.pi
    cost = lean * lean + 0.1 * spin * spin + 0.001 * torque * torque
    spin = clip(spin + (15 * sin(angle) + 3 * torque) * dt, -8.0, 8.0)
    return (angle + spin * dt, spin), -cost, cost < 0


@portable
def _pendulum_observe(state: State, settings: Settings) -> State:
    return cos(state[0]), sin(state[0]), state[1]


def pendulum() -> Task:
    """Swing a pendulum upright, step for step as in Gymnasium."""
    high = np.array([1, 1, 8], np.float32)
    rules = Rules(_pendulum_start, _pendulum_advance, _pendulum_observe, state_size=2)
    return Task(rules, spaces.Box(-high, high), spaces.Box(-2, 2, (1,)), 200)


TASKS: dict[str, Callable[..., Task]] = {
    "Fruit-v0": fruit,
    "DeepSea-v0": deep_sea,
    "CartPole-v1": cartpole,
    "Pendulum-v1": pendulum,
}


def make_task(name: str, max_episode_steps: int | None = None, **kwargs: Any) -> Task:
    try:
        task = TASKS[name](**kwargs)
    except TypeError as error:
        raise UsageError(f"The built-in {name} does not take these env_kwargs: {error}.") from None
    if max_episode_steps is None:
        return task
    _require("max_episode_steps", max_episode_steps, 1, 2**62)
    return dataclasses.replace(task, time_limit=int(max_episode_steps))


def draw_tensors(obs: Any, task: Task, state: Any) -> Any:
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
