"""Compiled envs that use what a GPU does not have by itself, or that go wrong."""

import math

import numpy as np
from gymnasium import spaces

import fastrl

TABLE = np.linspace(0, 1, 7)
LARGE = np.linspace(0, 1, 300_000)


def energy(points):
    return np.sum(points**2, axis=1).max()


class Swarm(fastrl.CompiledEnv):
    """Written in array expressions, lists and much of `math`, with more temporaries than would fit at once."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (12,)), spaces.Box(-1, 1, (2,))
    state = {"points": (np.float64, (5, 2)), "phase": np.float32, "count": np.int64}
    parameters = {"pull": np.array([0.3, -0.1]), "turn": np.array([[0.9, -0.2], [0.2, 0.9]])}
    max_episode_steps = 9

    def reset(self, rng):
        self.points = np.array([rng.normal() + rng.exponential() for _ in range(10)]).reshape(5, -1)
        self.phase, self.count = rng.uniform(-9, 9), rng.poisson(40)
        self.phase += rng.lognormal() * rng.gamma(0.5) * rng.beta(2, 3)
        self.count += rng.binomial(100, 0.3) - rng.geometric(0.5)

    def step(self, action, rng):
        for _ in range(300):
            self.points += 0.001 * (np.tanh(action + self.pull) - self.points)
        self.points[1:3] = (self.points @ self.turn)[:2] * np.exp(-np.abs(self.points[3:]))
        near = [np.abs(point - action).sum() for point in self.points if point[0] > -1]
        near.append(math.atan2(action[0], 2.0) + math.erf(action[1]) + math.hypot(1.0, action[0]) ** 1.5)
        self.phase = (self.phase + TABLE[self.count % 7]) % math.pi
        self.count += np.argmax(self.points[:, 0]) + round(3.3 * action[0])
        assert self.count > -100, "the count must not fall so far"
        if self.count > 10**6:
            raise ValueError("the count has reached", self.count)
        return min(near) + np.linalg.norm(action) - energy(self.points) + np.sort(self.points[:, 1])[
            2
        ], self.count % 11 == 0

    def observe(self, obs):
        obs[:10] = np.clip(self.points, -3, 3).ravel()
        obs[10:] = np.where(self.pull > 0, np.sin(self.phase), math.log1p(abs(self.count)))


class Plain(fastrl.CompiledEnv):
    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(2)
    state = {"clock": np.int64, "x": np.float64, "cells": (np.float64, 3)}
    parameters = {"after": 21}
    max_episode_steps = 6

    def reset(self, rng):
        self.x, self.clock = rng.normal(), self.clock

    def step(self, action, rng):
        return self.x * action, False

    def observe(self, obs):
        obs[0] = self.x


class Conveyor(Plain):
    def step(self, action, rng):
        self.cells[1:] = self.cells[:-1]
        self.cells[0] = rng.normal()
        return self.cells[2], False


class OutOfBounds(Plain):
    def step(self, action, rng):
        self.clock += 1
        self.cells[3 if self.clock > self.after and self.x > 0 else 0] = 1  # the fault
        return self.x * action, False


class Steered(Plain):
    action_space = spaces.Box(-1, 1, (1,))

    def step(self, action, rng):
        self.clock += 1
        self.cells[3 if self.clock > self.after and action[0] > 0 else 0] = 1  # the fault
        return self.x * action[0], False


class NotANumber(Plain):
    def step(self, action, rng):
        self.clock += 1
        return self.x * action, False

    def observe(self, obs):
        obs[0] = np.sqrt(self.after - self.clock + 0.5) if self.x > 0 else self.x  # the fault


class Greedy(Plain):
    def step(self, action, rng):
        return np.ones(2_000_000 + action).cumsum()[-1], False


def factorial(n):  # the obstacle: calls itself
    return 1 if n < 2 else n * factorial(n - 1)


class Recursive(Plain):
    def step(self, action, rng):
        return factorial(3 + action), False


class Printing(Plain):
    def step(self, action, rng):
        if self.x > 99:
            print(self.x)  # the obstacle: prints
        return self.x, False


class Counting(Plain):
    def step(self, action, rng):
        seen = {action: self.x}  # the obstacle: dict
        return len(seen), False


class Tabled(Plain):
    def step(self, action, rng):
        return LARGE[action], False  # the obstacle: large global array
