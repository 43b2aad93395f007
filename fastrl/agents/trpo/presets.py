"""TRPO's tuned settings for each kind of task, and its classic ones."""

import functools
import math
from typing import TYPE_CHECKING, Any

from fastrl.agents.onpolicy import presets as shared
from fastrl.agents.trpo.options import TrpoOptions
from fastrl.config.presets import preset

if TYPE_CHECKING:
    from fastrl.envs.spec import Spec

_preset = functools.partial(preset, TrpoOptions, report_every=1)

TUNED = _preset(delta_hold=200_000)
COSTLY = _preset(cg_iterations=15, cg_damping=0.05)
# With a shorter horizon, a body learns to run where it would settle for a safe shuffle.
COSTLY_CONTROL = COSTLY | _preset(gamma=0.99, delta_hold=300_000)
# The critic gains from width, and the natural gradient of a wide policy does not.
LARGE_CRITIC = _preset(critic_hidden=(128, 128), critic_activation="relu")
# A policy over a few actions hardens in a few long steps, and then never finds the better habit.
CHOICES = _preset(activation="relu", entropy_bonus=0.05, delta=0.015)
PIXELS = _preset(fisher_fraction=0.1)
WIDE = shared.WIDE | _preset(critic_batch=4096, critic_epochs=4, fisher_fraction=0.1, delta_hold=5_000_000)

CLASSIC = _preset(
    hidden=(64, 64),
    activation="tanh",
    log_std=1 / math.e,
    normalize=True,
    scale_actions=False,
    min_log_std=-20.0,
    max_log_std=20.0,
    held_noise=0.0,
    novelty_bonus=0.0,
    count_visits=False,
    bound_cost=0.0,
    stagger=False,
    entropy_bonus=0.0,
    batch_steps=12_000,
    episode_cap=0,
    gamma=0.98,
    critic=False,
    gae_lambda=0.95,
    critic_epochs=5,
    critic_batch=128,
    critic_lr=2e-3,
    delta=0.01,
    delta_hold=0,
    cg_iterations=10,
    cg_damping=1e-3,
    cg_tolerance=1e-10,
    fisher_fraction=0.1,
    line_search_tries=10,
    line_search_shrink=1.5,
    num_envs=6,
    default_steps=1_200_000,
    eval_every=60_000,
)
CLASSIC_GRID = CLASSIC | _preset(normalize=False, eval_episodes=200)
CLASSIC_PIXELS = CLASSIC | _preset(hidden=(128,), normalize=False)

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
        if not spec.action_groups and not given.keys() & {"hidden", "activation"}:  # those also describe the critic
            settings |= LARGE_CRITIC
    if kind == "vector" and spec.action_groups:
        settings |= CHOICES
    return settings | WIDE if given.get("preset") == "wide" else settings
