"""Acrobot: swing the tip of two links above a line by turning their joint, step for step as in Gymnasium."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from fastrl.envs import pictures
from fastrl.envs.compiled import CompiledEnv

GRAVITY, DT = 9.8, 0.2
MAX_SHOULDER_SPIN, MAX_ELBOW_SPIN = 4 * math.pi, 9 * math.pi
_HIGH = np.array([1, 1, 1, 1, MAX_SHOULDER_SPIN, MAX_ELBOW_SPIN], np.float32)

Motion = tuple[float, float, float, float]  # the two angles and their rates


def derivative(motion: Motion, torque: float) -> Motion:
    """The equations of Sutton and Barto, for links of mass, length and moment of inertia 1."""
    shoulder, elbow, shoulder_spin, elbow_spin = motion
    sine, cosine = math.sin(elbow), math.cos(elbow)
    inertia, coupling = 3.5 + cosine, 1.25 + 0.5 * cosine
    outer = 0.5 * GRAVITY * math.sin(shoulder + elbow)
    inner = 1.5 * GRAVITY * math.sin(shoulder) + outer - (0.5 * elbow_spin + shoulder_spin) * elbow_spin * sine
    drive = torque + coupling / inertia * inner - 0.5 * shoulder_spin * shoulder_spin * sine - outer
    elbow_acceleration = drive / (1.25 - coupling * coupling / inertia)
    return shoulder_spin, elbow_spin, -(coupling * elbow_acceleration + inner) / inertia, elbow_acceleration


def moved(motion: Motion, rate: Motion, time: float) -> Motion:
    return (
        motion[0] + time * rate[0],
        motion[1] + time * rate[1],
        motion[2] + time * rate[2],
        motion[3] + time * rate[3],
    )


class Acrobot(CompiledEnv):
    observation_space = spaces.Box(-_HIGH, _HIGH)
    action_space = spaces.Discrete(3)
    max_episode_steps = 500
    state = {"shoulder": np.float64, "elbow": np.float64, "shoulder_spin": np.float64, "elbow_spin": np.float64}
    render_fps = 15.0

    def reset(self, rng: Any) -> None:
        self.shoulder, self.elbow = rng.uniform(-0.1, 0.1), rng.uniform(-0.1, 0.1)
        self.shoulder_spin, self.elbow_spin = rng.uniform(-0.1, 0.1), rng.uniform(-0.1, 0.1)

    def step(self, action: int, rng: Any) -> tuple[float, bool]:
        start, torque = (self.shoulder, self.elbow, self.shoulder_spin, self.elbow_spin), action - 1.0
        k1 = derivative(start, torque)  # one step of the Runge-Kutta method
        k2 = derivative(moved(start, k1, DT / 2), torque)
        k3 = derivative(moved(start, k2, DT / 2), torque)
        k4 = derivative(moved(start, k3, DT), torque)
        end = moved(moved(moved(moved(start, k1, DT / 6), k2, DT / 3), k3, DT / 3), k4, DT / 6)
        self.shoulder = (end[0] + math.pi) % (2 * math.pi) - math.pi
        self.elbow = (end[1] + math.pi) % (2 * math.pi) - math.pi
        self.shoulder_spin = min(max(end[2], -MAX_SHOULDER_SPIN), MAX_SHOULDER_SPIN)
        self.elbow_spin = min(max(end[3], -MAX_ELBOW_SPIN), MAX_ELBOW_SPIN)
        above = -math.cos(self.shoulder) - math.cos(self.shoulder + self.elbow) > 1
        return (0.0 if above else -1.0), above

    def observe(self, obs: np.ndarray) -> None:
        obs[0], obs[1] = math.cos(self.shoulder), math.sin(self.shoulder)
        obs[2], obs[3] = math.cos(self.elbow), math.sin(self.elbow)
        obs[4], obs[5] = self.shoulder_spin, self.elbow_spin

    def render(self) -> np.ndarray:
        image, pen = pictures.canvas(pictures.NIGHT)
        x = y = pictures.SIDE / 2
        pen.line((0, y - 72, pictures.SIDE, y - 72), pictures.GOLD)
        for angle in (self.shoulder, self.shoulder + self.elbow):
            end = x + 72 * math.sin(angle), y + 72 * math.cos(angle)
            pen.line((x, y, *end), pictures.PALE, 7)
            pen.circle((x, y), 6, pictures.GOLD)
            x, y = end
        pen.circle((x, y), 9, pictures.RED)
        return np.asarray(image)
