"""The envs and networks that benchmarks bring, as a user would."""

import gymnasium
from torch import nn


def treasure_grid():
    """Deep Sea as a user's env, so that no default can recognise it by its name."""
    return gymnasium.make("fastrl/DeepSea-v0", size=20)


def no_speeds():
    """Gymnasium's CartPole, showing only the cart's position and the pole's angle."""
    space = gymnasium.spaces.Box(-5, 5, (2,))
    return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), lambda obs: obs[::2], space)


def plain(shape, outputs):
    return nn.Sequential(nn.Linear(shape[0], 64), nn.ReLU(), nn.Linear(64, outputs))


def normed(shape, outputs):
    return nn.Sequential(nn.Linear(shape[0], 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, outputs))
