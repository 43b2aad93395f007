"""CartPole as a user would write it: compiled, and as a vector env of torch tensors."""

import math

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

import fastrl

GRAVITY = 9.8


def advance(x, speed, angle, spin, force, sine, cosine):
    push = (force + 0.05 * spin * spin * sine) / 1.1
    swing = (GRAVITY * sine - cosine * push) / (0.5 * (4 / 3 - 0.1 * cosine * cosine / 1.1))
    thrust = push - 0.05 * swing * cosine / 1.1
    return x + 0.02 * speed, speed + 0.02 * thrust, angle + 0.02 * spin, spin + 0.02 * swing


class CartPole(fastrl.CompiledEnv):
    observation_space, action_space = spaces.Box(-np.inf, np.inf, (4,)), spaces.Discrete(2)
    max_episode_steps = 500
    state = {"x": np.float64, "speed": np.float64, "angle": np.float64, "spin": np.float64}

    def reset(self, rng):
        self.x, self.speed = rng.uniform(-0.05, 0.05), rng.uniform(-0.05, 0.05)
        self.angle, self.spin = rng.uniform(-0.05, 0.05), rng.uniform(-0.05, 0.05)

    def step(self, action, rng):
        force, sine, cosine = 10.0 if action == 1 else -10.0, math.sin(self.angle), math.cos(self.angle)
        state = advance(self.x, self.speed, self.angle, self.spin, force, sine, cosine)
        self.x, self.speed, self.angle, self.spin = state
        return 1.0, abs(self.x) > 2.4 or abs(self.angle) > math.radians(12)

    def observe(self, obs):
        obs[0], obs[1], obs[2], obs[3] = self.x, self.speed, self.angle, self.spin


class TorchCartPole(VectorEnv):
    single_observation_space, single_action_space = CartPole.observation_space, CartPole.action_space
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def __init__(self, num_envs, device="cpu"):
        self.num_envs, self.generator = num_envs, torch.Generator(device)
        self.elapsed = torch.zeros(num_envs, dtype=torch.int64, device=device)

    def first_states(self):
        return torch.rand(self.num_envs, 4, generator=self.generator, device=self.elapsed.device) * 0.1 - 0.05

    def reset(self, *, seed=None, options=None):
        self.generator.manual_seed(seed or 0)
        self.state = self.first_states()
        self.elapsed.zero_()
        return self.state, {}

    def step(self, actions):
        x, speed, angle, spin = self.state.unbind(1)
        final = torch.stack(advance(x, speed, angle, spin, 20.0 * actions - 10, angle.sin(), angle.cos()), 1)
        self.elapsed += 1
        terminated = (final[:, 0].abs() > 2.4) | (final[:, 2].abs() > math.radians(12))
        truncated = self.elapsed >= 500
        done = terminated | truncated
        self.state = torch.where(done[:, None], self.first_states(), final)
        self.elapsed.masked_fill_(done, 0)
        return self.state, torch.ones_like(x), terminated, truncated, {"final_obs": final}
