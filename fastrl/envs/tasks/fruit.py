"""Fruit: catch a falling fruit in a basket three cells wide."""

from typing import Any

import numpy as np
from gymnasium import spaces

from fastrl.envs import pictures
from fastrl.envs.device import PortableEnv, require_whole
from fastrl.kernels.portable import clip, floor, where, whole


class Fruit(PortableEnv):
    action_space = spaces.Discrete(3)
    state = {"row": np.float64, "column": np.float64, "basket": np.float64}
    parameters = {"size": 10}
    render_fps = 8.0

    def configure(self) -> None:
        require_whole("size", self.size, 3, 1000)
        self.observation_space = spaces.Box(0, 1, (1, self.size, self.size))
        self.max_episode_steps = self.size

    def reset(self, rng: Any) -> None:
        self.row = 0.0
        self.column = floor(rng.random() * self.size)
        self.basket = 1 + floor(rng.random() * (self.size - 2))

    def step(self, action: Any, rng: Any) -> tuple[Any, Any]:
        self.row = clip(self.row + 1, 0.0, self.size - 2.0)
        self.basket = clip(self.basket + action - 1, 1.0, self.size - 2.0)
        landed = self.row >= self.size - 2
        return where(landed, where(abs(self.column - self.basket) <= 1, 1.0, -1.0), 0.0), landed

    def observe(self, obs: np.ndarray) -> None:
        obs[0, whole(self.row), whole(self.column)] = 1
        basket = whole(self.basket)
        for column in (basket - 1, basket, basket + 1):
            obs[0, self.size - 1, column] = 1

    def render(self) -> np.ndarray:
        image, pen = pictures.canvas(pictures.NIGHT)
        pen.ellipse(pictures.cell(self.row, self.column, self.size), pictures.RED)
        for column in (self.basket - 1, self.basket, self.basket + 1):
            pen.rectangle(pictures.cell(self.size - 1, column, self.size), pictures.GOLD)
        return np.asarray(image)
