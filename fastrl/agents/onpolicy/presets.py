"""What the presets of TRPO and PPO share. Tuned settings follow the kind and the size of a task, never its name."""

import functools
import math
from typing import TYPE_CHECKING, Any, Literal

from fastrl.agents.onpolicy.options import OnPolicyOptions
from fastrl.config.presets import preset

if TYPE_CHECKING:
    from fastrl.envs.spec import Spec

_preset = functools.partial(preset, OnPolicyOptions)

COMMON = _preset(
    stagger=True,
    averaging=0.1,
    gamma=0.995,
    gae_lambda=0.9,
    critic_lambda=0.97,
    num_envs=32,
    default_steps=300_000,
    eval_every=4096,
    report_every=1,
)
DISCRETE = _preset(entropy_bonus=0.01)
CONTINUOUS = _preset(entropy_bonus=0.005, bound_cost=1.0, short_episodes=200)
VECTOR = _preset(novelty_bonus=0.5, count_visits=True)
GRID = _preset(normalize=False, count_visits=True, eval_episodes=200)
PIXELS = _preset(
    hidden=(128,), normalize=False, gamma=0.99, gae_lambda=0.95, default_steps=1_000_000, eval_every=20_480
)
WIDE = _preset(num_envs=4096, batch_steps=65_536, default_steps=20_000_000, eval_every=262_144)


def observation_kind(spec: "Spec") -> Literal["vector", "grid", "pixels"]:
    """Returns which of a preset's variants applies."""
    return spec.kind if spec.kind in ("vector", "grid") else "pixels"


def network(spec: "Spec") -> dict[str, Any]:
    """Returns the settings that choose a built-in network for these observations, under any preset."""
    if spec.kind == "mixed":
        return _preset(net="mixed", normalize=True)  # beside images, only the numbers are normalised
    if observation_kind(spec) == "pixels":
        return _preset(net="nature" if min(spec.shape[1:]) >= 36 else "fruit")
    return _preset(net="mlp")


def has_costly_steps(given: dict[str, Any]) -> bool:
    """Returns whether a step of the env is likely to cost more than learning from it, as it does unless compiled."""
    return given.get("backend") != "native"


def _deviation(log_std: float, given: dict[str, Any]) -> dict[str, Any]:
    """Returns the first log standard deviation and its limits. Each gives way to those that the user has set."""
    log_std = given.get("log_std", min(max(log_std, given.get("min_log_std", -20)), given.get("max_log_std", 20)))
    return _preset(log_std=log_std, min_log_std=max(-20, min(-1.8, log_std - 0.5)), max_log_std=max(0.0, log_std))


def tuned(spec: "Spec", given: dict[str, Any]) -> dict[str, Any]:
    """Returns the tuned settings that both agents use for this task, given the user's own settings."""
    settings = COMMON | {"vector": VECTOR, "grid": GRID, "pixels": PIXELS}[observation_kind(spec)] | network(spec)
    if spec.action_groups:
        settings |= DISCRETE
    else:  # noise in many dimensions adds up, so each gets less
        settings |= CONTINUOUS | _deviation(round(-0.1 - 0.3 * math.log(spec.action_size), 2), given)
        settings["held_noise"] = round(0.3 / spec.action_size, 3)
    if spec.kind == "vector" and spec.shape[0] >= 8 and not spec.action_groups:
        settings |= _preset(default_steps=1_000_000)
    if given.get("stagger") is False:  # the user wants no restarts
        settings.pop("short_episodes", None)
    if "gae_lambda" in given:  # it then serves the critic too
        del settings["critic_lambda"]
    return settings
