"""CartPole: balance a pole on a cart, step for step as in Gymnasium."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from fastrl.envs import pictures
from fastrl.envs.device import PortableEnv
from fastrl.kernels.portable import add_product, add_scaled, cos, sin

GRAVITY, FORCE, TOTAL_MASS, POLE_MASS, HALF_LENGTH, DT = 9.8, 10.0, 1.1, 0.1, 0.5, 0.02
LEVER = POLE_MASS * HALF_LENGTH
MAX_ANGLE = math.radians(12)
_HIGH = np.array([4.8, np.inf, 2 * MAX_ANGLE, np.inf], np.float32)


class CartPole(PortableEnv):
    observation_space = spaces.Box(-_HIGH, _HIGH)
    action_space = spaces.Discrete(2)
    max_episode_steps = 500
    state = {"x": np.float64, "speed": np.float64, "angle": np.float64, "spin": np.float64}

    def reset(self, rng: Any) -> None:
        self.x = rng.random() * 0.1 - 0.05
        self.speed = rng.random() * 0.1 - 0.05
        self.angle = rng.random() * 0.1 - 0.05
        self.spin = rng.random() * 0.1 - 0.05

    def move(self, action: Any) -> None:
        sine, cosine = sin(self.angle), cos(self.angle)
        # The push and the thrust are in units of twice the motor's force.
        push = add_product(action, LEVER / (2 * FORCE), self.spin * self.spin, sine) - 0.5
        inertia = HALF_LENGTH * 4 / 3 / GRAVITY - LEVER / (TOTAL_MASS * GRAVITY) * cosine * cosine
        swing = add_product(sine, -2 * FORCE / (TOTAL_MASS * GRAVITY), cosine, push) / inertia
        thrust = add_product(push, -LEVER / (2 * FORCE), swing, cosine)
        self.x, self.angle = add_scaled(self.x, DT, self.speed), add_scaled(self.angle, DT, self.spin)
        self.speed = add_scaled(self.speed, DT * 2 * FORCE / TOTAL_MASS, thrust)
        self.spin = add_scaled(self.spin, DT, swing)

    def step(self, action: Any, rng: Any) -> tuple[Any, Any]:
        self.move(action)
        return 1.0, (abs(self.x) > 2.4) | (abs(self.angle) > MAX_ANGLE)

    def observe(self, obs: np.ndarray) -> None:
        obs[0], obs[1], obs[2], obs[3] = self.x, self.speed, self.angle, self.spin

    def render(self) -> np.ndarray:
        image, pen = pictures.canvas(pictures.NIGHT, 480, 240)
        x, track, pole = 240 + 90 * self.x, 180, 110
        pen.line((0, track + 12, 480, track + 12), pictures.PALE)
        pen.rectangle((x - 24, track - 12, x + 24, track + 11), pictures.GOLD)
        pen.line((x, track, x + pole * math.sin(self.angle), track - pole * math.cos(self.angle)), pictures.RED, 7)
        return np.asarray(image)
