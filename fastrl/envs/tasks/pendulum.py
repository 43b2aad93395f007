"""Pendulum: swing a pendulum upright, step for step as in Gymnasium."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from fastrl.envs import pictures
from fastrl.envs.device import PortableEnv
from fastrl.kernels.portable import add_product, add_scaled, clip, cos, sin

DT = 0.05
_HIGH = np.array([1, 1, 8], np.float32)


class Pendulum(PortableEnv):
    observation_space = spaces.Box(-_HIGH, _HIGH)
    action_space = spaces.Box(-2, 2, (1,))
    max_episode_steps = 200
    terminates = False
    state = {"angle": np.float64, "spin": np.float64}

    def reset(self, rng: Any) -> None:
        self.angle = (rng.random() * 2 - 1) * math.pi
        self.spin = rng.random() * 2 - 1

    def step(self, action: Any, rng: Any) -> tuple[Any, Any]:
        torque = clip(action[0], -2.0, 2.0)
        lean = (self.angle + math.pi) % (2 * math.pi) - math.pi
        reward = add_product(add_product(-lean * lean, -0.1, self.spin, self.spin), -0.001, torque, torque)
        self.spin = clip(add_scaled(add_scaled(self.spin, 15 * DT, sin(self.angle)), 3 * DT, torque), -8.0, 8.0)
        self.angle = add_scaled(self.angle, DT, self.spin)
        return reward, False

    def observe(self, obs: np.ndarray) -> None:
        obs[0], obs[1], obs[2] = cos(self.angle), sin(self.angle), self.spin

    def render(self) -> np.ndarray:
        image, pen = pictures.canvas(pictures.NIGHT)
        centre = pictures.SIDE / 2
        tip = centre - 120 * math.sin(self.angle), centre - 120 * math.cos(self.angle)
        pen.line((centre, centre, *tip), pictures.PALE, 7)
        pen.circle((centre, centre), 6, pictures.GOLD)
        pen.circle(tip, 16, pictures.RED)
        return np.asarray(image)
