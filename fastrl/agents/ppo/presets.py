"""PPO's tuned settings for each kind of task, and its classic ones."""

import functools
from typing import TYPE_CHECKING, Any

from fastrl.agents.onpolicy.options import net_for, task_kind
from fastrl.agents.ppo.options import PpoOptions
from fastrl.config.presets import preset

if TYPE_CHECKING:
    from fastrl.envs.spec import Spec

_preset = functools.partial(preset, PpoOptions, report_every=1)

CONTROL = _preset(epochs=5, minibatch=128, lr=2e-3, num_envs=32, default_steps=300_000, eval_every=4096)
LOCOMOTION = CONTROL | _preset(lr=1e-3, epochs=10, lr_hold=200_000, default_steps=1_000_000, eval_every=20_480)
GRID = CONTROL | _preset(normalize=False, eval_episodes=200)
PIXELS = _preset(
    hidden=(128,),
    activation="relu",
    normalize=False,
    batch_steps=1024,
    epochs=4,
    minibatch=256,
    lr=5e-4,
    entropy_bonus=0.01,
    num_envs=32,
    default_steps=1_000_000,
    eval_every=20_480,
)

# The paper's settings for MuJoCo (its table 3), with the gradient clip of Stable-Baselines3, whose defaults they are.
# The critic follows the policy's epochs, minibatch and learning rate.
CLASSIC = _preset(
    hidden=(64, 64),
    activation="tanh",
    log_std=0.0,
    normalize=True,
    scale_actions=False,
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

_NORMALIZED = _preset(normalize=True)  # beside images, only the numbers are normalised
_TUNED = {"control": CONTROL, "locomotion": LOCOMOTION, "grid": GRID, "pixels": PIXELS, "mixed": PIXELS | _NORMALIZED}
_CLASSIC = {
    "control": CLASSIC,
    "locomotion": CLASSIC,
    "grid": CLASSIC_GRID,
    "pixels": CLASSIC_PIXELS,
    "mixed": CLASSIC_PIXELS | _NORMALIZED,
}


def defaults(spec: "Spec", given: dict[str, Any]) -> dict[str, Any]:
    """Returns the preset that `given` names, for the kind of task that `spec` describes."""
    by_kind = _CLASSIC if given.get("preset") == "classic" else _TUNED
    return by_kind[task_kind(spec)] | {"net": net_for(spec)}
