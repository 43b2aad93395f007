"""TRPO's tuned settings for each kind of task, and its classic ones."""

import functools
import math
from typing import TYPE_CHECKING, Any

from fastrl.agents.onpolicy import presets as shared
from fastrl.agents.trpo.options import TrpoOptions
from fastrl.config.presets import changed, preset

if TYPE_CHECKING:
    from fastrl.envs.spec import Spec

_preset = functools.partial(preset, TrpoOptions)

# fmt: off
CONTINUOUS = _preset(delta=0.03)
COSTLY = _preset(cg_iterations=15, cg_damping=0.05)
# The critic gains from width, and the natural gradient of a wide policy does not.
LARGE_CRITIC = _preset(critic_hidden=(128, 128), critic_activation="relu")
IMAGES = _preset(activation="tanh", delta=0.03, fisher_fraction=0.1)
WIDE = shared.WIDE | _preset(fisher_fraction=0.1)
FRUGAL = _preset(delta=0.03, fisher_fraction=1.0, epochs=8, critic_lr=3e-3, lr_halving=30_000)
# Longer steps, or steps that stay long, undo on some seeds what a narrow policy has learned.
FRUGAL_CONTROL = FRUGAL | _preset(delta=0.05, gae_lambda=0.8, lr_halving=15_000)
FRUGAL_CRITIC = _preset(critic_hidden=(64, 64), critic_activation="relu")
FRUGAL_IMAGES = _preset(fisher_fraction=0.5, lr_halving=50_000)

CLASSIC = shared.CLASSIC | _preset(
    log_std=1 / math.e, batch_steps=12_000, gamma=0.98, critic=False, epochs=5, minibatch=128, critic_lr=2e-3,
    delta=0.01, cg_iterations=10, cg_damping=1e-3, fisher_fraction=0.1, num_envs=6, default_steps=1_200_000,
    eval_every=60_000,
)
CLASSIC_IMAGES = _preset(hidden=(128,), normalize=False)
# fmt: on
_LAYERS = ("hidden", "activation")


def defaults(spec: "Spec", given: dict[str, Any]) -> dict[str, Any]:
    """Returns the preset that `given` names, for the task that `spec` describes."""
    if given.get("preset") == "classic":
        return shared.classic(spec, CLASSIC, CLASSIC_IMAGES)
    settings = shared.tuned(spec) | ({} if spec.action_groups else CONTINUOUS)
    frugal, images = given.get("preset") == "frugal", shared.has_images(spec)
    costly = (frugal or shared.has_costly_steps(given)) and not images
    settings |= IMAGES if images else COSTLY if costly else {}
    settings |= shared.for_sets(spec, given)
    if frugal:
        settings |= shared.frugal(spec, given)
        settings |= FRUGAL_IMAGES if images else FRUGAL if spec.action_groups else FRUGAL_CONTROL
    usual_layers = not spec.entities and not changed(given, settings, TrpoOptions).keys() & set(_LAYERS)
    if costly and not spec.action_groups and usual_layers:
        settings |= FRUGAL_CRITIC if frugal else LARGE_CRITIC
    else:  # these are written out, so that the run keeps its critic if it is resumed on another backend
        settings |= {f"critic_{name}": (settings | given).get(name, getattr(TrpoOptions, name)) for name in _LAYERS}
    return settings | WIDE if given.get("preset") == "wide" else settings
