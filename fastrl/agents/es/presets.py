"""The settings that `es` starts from, by the kind of task."""

import math
from typing import TYPE_CHECKING, Any

from fastrl.agents.es.options import EsOptions
from fastrl.config.presets import preset
from fastrl.errors import UsageError

if TYPE_CHECKING:
    from fastrl.envs.spec import Spec

# The textbook's settings. Every option is written out, so that tuning a default cannot move them.
CLASSIC = preset(
    EsOptions,
    net="mlp",
    hidden=(64, 64),
    activation="selu",
    first_gain=1.0,
    last_gain=0.1,
    bias=True,
    normalize=False,
    scale_actions=False,
    population=40,
    sigma=0.05,
    bias_scale=1.0,
    adaptive_sigma=False,
    success_rate=0.0,
    rank=0,
    shaping="log-rank",
    step_cost=0.0,
    seek_variety=False,
    chunk=0,
    optimizer="sgd",
    lr=0.1,
    lr_decay=1.0,
    lr_halving=0,
    weight_decay=0.0,
    same_episode=False,
    episode_cap=100_000,
    adaptive_cap=False,
    adaptive_horizon=False,
    default_steps=2_000_000,
    eval_every=100_000,
    eval_episodes=20,
    report_every=50_000,
)
CLASSIC_GRIDS = CLASSIC | preset(EsOptions, eval_episodes=200)
CLASSIC_IMAGES = CLASSIC | preset(EsOptions, net="conv-lstm", default_steps=5_000_000, eval_every=250_000)
CLASSIC_CONV_LSTM = preset(EsOptions, hidden=(256,), normalize=True, rank=0)

# An env seed for each pair and random ReLU features, for tasks that no linear policy solves. It needs many steps.
FEATURES = preset(
    EsOptions,
    hidden=(32,),
    activation="relu",
    first_gain=2.0,
    last_gain=0.0,
    population=64,
    adaptive_sigma=True,
    optimizer="normalized",
    lr_halving=600,
    weight_decay=0.02,  # without it, the search more often stays at a local optimum
    averaging=0.1,
    default_steps=2_000_000,
    eval_every=50_000,
    report_every=50_000,
)
# A small network, and one episode for all, make the most of a simulator's few steps.
FRUGAL = FEATURES | preset(
    EsOptions,
    activation="tanh",
    first_gain=1.0,
    last_gain=1.0,
    population=16,
    bias_scale=0.25,  # a constant action is the easiest thing to find, and often a local optimum
    success_rate=0.2,  # its steps are nearly as long as its perturbations, and do as much harm where those do
    shaping="log-rank",
    same_episode=True,
    adaptive_cap=True,
    lr_halving=150,
    eval_every=20_000,
    report_every=20_000,
)
# For grids and tables. Noisy returns give a weak gradient, and a stronger decay would undo what it has learned.
GRIDS = preset(EsOptions, population=512, weight_decay=0.005, eval_episodes=200)
IMAGES = preset(
    EsOptions,
    net="conv-lstm",
    population=40,
    sigma=0.05,
    lr=0.01,
    default_steps=5_000_000,
    eval_every=250_000,
    report_every=50_000,
)
MIXED = IMAGES | preset(EsOptions, net="mixed", population=64, eval_every=50_000, report_every=10_000)
CONV_LSTM = preset(EsOptions, hidden=(256,), normalize=True, rank=1)
# Thousands of members fill a GPU. Their gradient is more exact, so each step can be longer.
WIDE = FEATURES | preset(
    EsOptions,
    hidden=(64, 64),
    population=4096,
    default_steps=100_000_000,
    eval_every=1_000_000,
    report_every=1_000_000,
)
WIDE_IMAGES = preset(EsOptions, population=1024, default_steps=100_000_000, eval_every=1_000_000)

_FEW_INPUTS = 8  # a linear policy can do little with fewer
_MANY_INPUTS = 64  # with discrete actions, so many are usually codes, on which a nearly linear policy always acts alike


def defaults(spec: "Spec", given: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings for an env, of which those that the user has `given` will then replace some."""
    classic = given.get("preset") == "classic"
    settings = dict(_classic(spec) if classic else _tuned(spec, given))
    if (settings | given).get("net") == "conv-lstm":
        settings |= CLASSIC_CONV_LSTM if classic else CONV_LSTM
    if "num_envs" in given:
        settings["population"] = _population_for(given["num_envs"], given.get("population"))
    return settings


def _classic(spec: "Spec") -> dict[str, Any]:
    if spec.kind in ("image", "atari"):
        return CLASSIC_IMAGES
    return CLASSIC_GRIDS if spec.kind == "grid" or spec.name.endswith("DeepSea-v0") else CLASSIC


def _tuned(spec: "Spec", given: dict[str, Any]) -> dict[str, Any]:
    wide, inputs = given.get("preset") == "wide", math.prod(spec.shape)
    if spec.kind in ("image", "atari", "mixed") or given.get("net") == "conv-lstm":
        return (MIXED if spec.kind == "mixed" else IMAGES) | (WIDE_IMAGES if wide else {})
    if wide:
        settings, spread, step = WIDE, 1.2, 1.0
    elif len(spec.shape) > 1:
        settings, spread, step = FEATURES | GRIDS, 1.2, 0.4
    elif given.get("backend") == "native" or inputs < _FEW_INPUTS:
        settings, spread, step = FEATURES, 1.2, 0.4
    elif spec.action_groups and inputs >= _MANY_INPUTS:
        settings, spread, step = FEATURES, 1.2, 1.0
    else:
        settings, spread, step = FRUGAL | {"hidden": (min(max(8, 2 * spec.action_size), 64),)}, 0.8, 0.85
    # A perturbation's effect on the outputs grows with the root of the number of values that the layers read.
    sigma = given.get("sigma") or spread / math.sqrt(inputs + sum(given.get("hidden", settings["hidden"])))
    settings = settings | {"sigma": float(f"{sigma:.2g}"), "lr": float(f"{step * sigma:.2g}")}
    if "sigma" in given:  # a sigma or a decay that the user has chosen is used as it is
        settings["adaptive_sigma"] = False
    if not wide and given.get("backend") != "native" and not given.keys() & {"episode_cap", "adaptive_cap"}:
        settings["adaptive_horizon"] = True  # it saves steps, which are cheap in a compiled env
    if given.keys() & {"episode_cap", "adaptive_horizon"}:
        settings.pop("adaptive_cap", None)
    if given.get("net", "mlp") not in ("linear", "mlp"):  # the biases of a user's network are not told apart
        settings.pop("bias_scale", None)
    if given.get("normalize", True) and given.get("net") != "mixed":
        settings["seek_variety"] = True
    if "lr_decay" in given:
        settings["lr_halving"] = 0
    return settings


def _population_for(num_envs: int, population: int | None) -> int:
    """Each member needs an env, and so does the unperturbed policy."""
    population = population or max(2, (num_envs - 1) // 2 * 2)
    if not 0 <= num_envs - population <= 2:
        raise UsageError(f"es runs one env for each member, so {num_envs} envs do not suit that population.")
    return population
