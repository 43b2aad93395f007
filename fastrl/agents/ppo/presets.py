"""PPO's tuned settings for each kind of task, and its classic ones."""

import functools
from typing import TYPE_CHECKING, Any

from fastrl.agents.onpolicy import presets as shared
from fastrl.agents.ppo.options import PpoOptions
from fastrl.config.presets import preset

if TYPE_CHECKING:
    from fastrl.envs.spec import Spec

_preset = functools.partial(preset, PpoOptions)

# fmt: off
COSTLY = _preset(epochs=10, lr=5e-4, lr_halving=400_000)
# A wider ReLU network learns to control a body in about half the steps, which repays its cost where steps are dear.
COSTLY_CONTROL = COSTLY | _preset(hidden=(128, 128), activation="relu", epochs=5, lr=6e-4)
# Standardising one-hot states makes the rare ones large, so Adam's steps harden the policy where it knows least.
STATES = _preset(normalize=False)
IMAGES = _preset(activation="relu", batch_steps=1024, epochs=4, minibatch=256, lr=5e-4, lr_halving=0)
# The GRU takes the place of a layer, and a minibatch holds several whole sequences.
MEMORY = _preset(hidden=(64,), minibatch=256)
WIDE_MEMORY = _preset(num_envs=1024, minibatch=8192)
# More epochs or a wider clip overfit such small batches.
FRUGAL = _preset(epochs=10, lr=1e-3, lr_halving=50_000)
# A continuous policy grows narrow, and a rate that stays high then undoes what it has learned.
FRUGAL_CONTROL = FRUGAL | _preset(lr_halving=15_000)
FRUGAL_IMAGES = _preset(epochs=8, lr=3e-4)

# The paper's settings for MuJoCo (its table 3), with the gradient clip of Stable-Baselines3, whose defaults they are.
CLASSIC = shared.CLASSIC | _preset(
    log_std=0.0, batch_steps=2048, gamma=0.99, critic=True, epochs=10, minibatch=64, clip=0.2, lr=3e-4, clip_norm=0.5,
    target_kl=0.0, num_envs=1, default_steps=1_000_000, eval_every=20_480,
)
# The paper's settings for Atari (its table 5), without the annealing.
CLASSIC_IMAGES = _preset(
    hidden=(512,), activation="relu", normalize=False, batch_steps=1024, epochs=3, minibatch=256, clip=0.1, lr=2.5e-4,
    entropy_bonus=0.01, num_envs=8, default_steps=10_000_000, eval_every=102_400,
)
# fmt: on


def defaults(spec: "Spec", given: dict[str, Any]) -> dict[str, Any]:
    """Returns the preset that `given` names, for the task that `spec` describes."""
    if given.get("preset") == "classic":
        return shared.classic(spec, CLASSIC, CLASSIC_IMAGES)
    settings = shared.tuned(spec) | (STATES if spec.one_hot else {})
    frugal = given.get("preset") == "frugal"
    if shared.has_images(spec):
        settings |= IMAGES
    elif frugal or shared.has_costly_steps(given):
        settings |= COSTLY if spec.action_groups else COSTLY_CONTROL
    settings |= shared.for_sets(spec, given)
    memory = given.get("memory")
    settings |= MEMORY if memory else {}
    if frugal:
        own = FRUGAL_IMAGES if shared.has_images(spec) else FRUGAL if spec.action_groups else FRUGAL_CONTROL
        return settings | shared.frugal(spec, given) | own
    if given.get("preset") == "wide":
        return settings | shared.WIDE | (WIDE_MEMORY if memory else {})
    return settings
