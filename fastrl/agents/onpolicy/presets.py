"""What TRPO and PPO both change in the defaults of their options, by the kinds of observation and action."""

import functools
import math
from typing import TYPE_CHECKING, Any

from fastrl.agents.onpolicy.options import OnPolicyOptions
from fastrl.config.presets import preset

if TYPE_CHECKING:
    from fastrl.envs.spec import Spec

_preset = functools.partial(preset, OnPolicyOptions)

# fmt: off
RUN = _preset(num_envs=32, default_steps=300_000, eval_every=4096, report_every=1)
GRIDS = _preset(eval_episodes=200)
# No two pictures are alike, so counting them would find nothing.
IMAGES = _preset(
    hidden=(128,), gamma=0.99, gae_lambda=0.95, exploration_bonus=0.0, default_steps=1_000_000, eval_every=20_480
)
# With a longer horizon, a body settles for a safe shuffle where it could learn to run.
CONTINUOUS = _preset(activation="tanh", gamma=0.99, default_steps=1_000_000)
# The set's own outputs need two layers over each entity before theirs. Sets seldom recur, so counting finds nothing.
SETS = _preset(hidden=(64, 64, 64), activation="relu", exploration_bonus=0.0, default_steps=1_000_000)
# A pass over a set costs far more than a compiled step, so fresh steps are cheaper than further epochs.
COMPILED_SETS = _preset(num_envs=64, batch_steps=4096, minibatch=256, epochs=3, eval_every=16_384)
WIDE = _preset(
    num_envs=4096, batch_steps=65_536, epochs=4, minibatch=4096, lr_halving=10_000_000, exploration_steps=6_000_000,
    default_steps=20_000_000, eval_every=524_288, report_every=524_288,
)
FRUGAL = _preset(
    num_envs=8, batch_steps=256, minibatch=64, exploration_steps=50_000, default_steps=100_000, eval_every=1024
)
# What the papers of both agents have, or lack.
CLASSIC = _preset(
    hidden=(64, 64), activation="tanh", normalize=True, scale_actions=False, held_noise=0.0, entropy_bonus=0.0,
    exploration_bonus=0.0, lr_halving=0, episode_cap=0, stagger=False, gae_lambda=0.95, averaging=0.0, report_every=1,
)
CLASSIC_GRIDS = _preset(normalize=False, eval_episodes=200)
# fmt: on
_FEWEST_STEPS_PER_ENV = 32  # in a frugal batch; with fewer, its advantages would rest on the critic alone


def has_images(spec: "Spec") -> bool:
    """Returns whether the observations need convolutions."""
    return spec.kind not in ("vector", "grid")


def has_costly_steps(given: dict[str, Any]) -> bool:
    """Returns whether a step of the env is likely to cost more than learning from it, as it does unless compiled."""
    return given.get("backend") != "native"


def network(spec: "Spec") -> dict[str, Any]:
    """Returns the settings that choose a built-in network for these observations, under any preset."""
    if spec.kind == "mixed":
        return _preset(net="mixed", normalize=True)
    if spec.kind == "atari":
        return _preset(net="nature", normalize=False)
    return _preset(net="mlp" if not has_images(spec) else "nature" if min(spec.shape[1:]) >= 36 else "fruit")


def classic(spec: "Spec", settings: dict[str, Any], for_images: dict[str, Any]) -> dict[str, Any]:
    """Returns an agent's classic `settings` with what this task changes in them."""
    changes = for_images if has_images(spec) else CLASSIC_GRIDS if spec.kind == "grid" else {}
    return settings | changes | network(spec)


def tuned(spec: "Spec") -> dict[str, Any]:
    """Returns the tuned settings that both agents use for this task."""
    settings = RUN | (IMAGES if has_images(spec) else GRIDS if spec.kind == "grid" else {})
    if not spec.action_groups:  # noise in many dimensions adds up, so each gets less
        size = spec.action_size
        settings |= CONTINUOUS | _preset(log_std=round(-0.1 - 0.3 * math.log(size), 2))
        settings |= _preset(held_noise=round(0.2 / size, 3), entropy_bonus=round(0.04 / size, 4))
    return settings | network(spec)


def for_sets(spec: "Spec", given: dict[str, Any]) -> dict[str, Any]:
    """Returns what the set network changes in an agent's tuned settings."""
    return SETS | ({} if has_costly_steps(given) else COMPILED_SETS) if spec.entities else {}


def frugal(spec: "Spec", given: dict[str, Any]) -> dict[str, Any]:
    """Returns what `--preset frugal` changes in the tuned settings of both agents."""
    batch_steps = FRUGAL["batch_steps"] * (1 if spec.action_groups else 2)  # a continuous action's gradient is noisier
    return FRUGAL | _preset(batch_steps=max(batch_steps, _FEWEST_STEPS_PER_ENV * (given.get("num_envs") or 1)))
