"""MountainCar: rock a weak car out of a valley, step for step as in Gymnasium."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from fastrl.envs import pictures
from fastrl.envs.compiled import CompiledEnv

LEFT, RIGHT, MAX_SPEED, GRAVITY = -1.2, 0.6, 0.07, 0.0025


class MountainCar(CompiledEnv):
    observation_space = spaces.Box(*np.array([[LEFT, -MAX_SPEED], [RIGHT, MAX_SPEED]], np.float32))
    action_space: spaces.Space = spaces.Discrete(3)
    max_episode_steps = 200
    state = {"position": np.float64, "velocity": np.float64}
    parameters = {"goal_velocity": 0.0}
    goal_position = 0.5

    def reset(self, rng: Any) -> None:
        self.position, self.velocity = rng.uniform(-0.6, -0.4), 0.0

    def drive(self, push: float) -> bool:
        """Moves the car, and returns whether it has reached the goal."""
        velocity = self.velocity + (push - GRAVITY * math.cos(3 * self.position))
        self.velocity = min(max(velocity, -MAX_SPEED), MAX_SPEED)
        self.position = min(max(self.position + self.velocity, LEFT), RIGHT)
        if self.position == LEFT and self.velocity < 0:
            self.velocity = 0.0
        return self.position >= self.goal_position and self.velocity >= self.goal_velocity

    def step(self, action: Any, rng: Any) -> tuple[float, bool]:
        return -1.0, self.drive(0.001 * (action - 1))

    def observe(self, obs: np.ndarray) -> None:
        obs[0], obs[1] = self.position, self.velocity

    def render(self) -> np.ndarray:
        def point(position: float, lift: float = 0) -> tuple[float, float]:
            return 480 * (position - LEFT) / (RIGHT - LEFT), 140 - 85 * math.sin(3 * position) - lift

        image, pen = pictures.canvas(pictures.NIGHT, 480, 240)
        pen.line([point(position) for position in np.linspace(LEFT, RIGHT, 60)], pictures.PALE, 2)
        pen.line([point(self.goal_position), point(self.goal_position, 36)], pictures.GOLD, 4)
        pen.circle(point(self.position, 11), 10, pictures.RED)
        return np.asarray(image)


class MountainCarContinuous(MountainCar):
    action_space = spaces.Box(-1, 1, (1,))
    max_episode_steps = 999
    goal_position = 0.45

    def step(self, action: Any, rng: Any) -> tuple[float, bool]:
        arrived = self.drive(0.0015 * action[0])
        return 100.0 * arrived - 0.1 * action[0] * action[0], arrived
