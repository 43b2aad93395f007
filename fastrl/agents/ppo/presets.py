"""PPO's tuned settings for each kind of task, and its classic ones."""

import functools
import math
from typing import TYPE_CHECKING, Any

from fastrl.agents.onpolicy import presets as shared
from fastrl.agents.ppo.options import PpoOptions
from fastrl.config.presets import preset

if TYPE_CHECKING:
    from fastrl.envs.spec import Spec

_preset = functools.partial(preset, PpoOptions, report_every=1)

TUNED = _preset(epochs=5, minibatch=128, lr=2e-3, lr_hold=100_000)
COSTLY = _preset(epochs=10, lr=5e-4, lr_hold=200_000)
# A wider ReLU network learns to control a body in about half the steps, which repays its cost where steps are dear.
COSTLY_CONTROL = COSTLY | _preset(hidden=(128, 128), activation="relu", epochs=5, lr=6e-4)
# With discrete actions, a long vector usually holds codes, on which ReLU units find a far reward more surely.
CODES = _preset(activation="relu")
# Standardising one-hot states makes the rare ones large, so Adam's steps harden the policy where it knows least.
STATES = _preset(normalize=False)
PIXELS = _preset(activation="relu", batch_steps=1024, epochs=4, minibatch=256, lr=5e-4, lr_hold=0)
WIDE = shared.WIDE | _preset(epochs=4, minibatch=4096, lr_hold=5_000_000)

# The paper's settings for MuJoCo (its table 3), with the gradient clip of Stable-Baselines3, whose defaults they are.
# The critic follows the policy's epochs, minibatch and learning rate.
CLASSIC = _preset(
    hidden=(64, 64),
    activation="tanh",
    log_std=0.0,
    normalize=True,
    scale_actions=False,
    min_log_std=-20.0,
    max_log_std=20.0,
    held_noise=0.0,
    novelty_bonus=0.0,
    count_visits=False,
    bound_cost=0.0,
    stagger=False,
    batch_steps=2048,
    episode_cap=0,
    gamma=0.99,
    critic=True,
    gae_lambda=0.95,
    epochs=10,
    minibatch=64,
    clip=0.2,
    lr=3e-4,
    lr_hold=0,
    entropy_bonus=0.0,
    clip_norm=0.5,
    target_kl=0.0,
    num_envs=1,
    default_steps=1_000_000,
    eval_every=20_480,
)
CLASSIC_GRID = CLASSIC | _preset(normalize=False, eval_episodes=200)
# The paper's settings for Atari (its table 5), without the annealing.
CLASSIC_PIXELS = CLASSIC | _preset(
    hidden=(512,),
    activation="relu",
    normalize=False,
    batch_steps=1024,
    epochs=3,
    minibatch=256,
    clip=0.1,
    lr=2.5e-4,
    entropy_bonus=0.01,
    num_envs=8,
    default_steps=10_000_000,
    eval_every=102_400,
)

_LONG = 64  # numbers in an observation
_CLASSIC = {"vector": CLASSIC, "grid": CLASSIC_GRID, "pixels": CLASSIC_PIXELS}


def defaults(spec: "Spec", given: dict[str, Any]) -> dict[str, Any]:
    """Returns the preset that `given` names, for the task that `spec` describes."""
    kind = shared.observation_kind(spec)
    if given.get("preset") == "classic":
        return _CLASSIC[kind] | shared.network(spec)
    settings = shared.tuned(spec, given) | TUNED
    if kind == "pixels":
        settings |= PIXELS
    elif shared.has_costly_steps(given):
        settings |= COSTLY if spec.action_groups else COSTLY_CONTROL
    if kind == "vector" and spec.action_groups and math.prod(spec.shape) >= _LONG:
        settings |= CODES
    if spec.observations["type"] == "discrete" and "net" not in given:
        settings |= STATES
    return settings | WIDE if given.get("preset") == "wide" else settings
