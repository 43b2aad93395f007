"""The settings that `es` starts from, by the kind of task."""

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
    bias=True,
    normalize=False,
    scale_actions=False,
    population=40,
    sigma=0.05,
    rank=0,
    shaping="log-rank",
    step_cost=0.0,
    chunk=0,
    optimizer="sgd",
    lr=0.1,
    lr_decay=1.0,
    weight_decay=0.0,
    episode_cap=100_000,
    adaptive_cap=False,
    default_steps=2_000_000,
    eval_every=100_000,
    eval_episodes=20,
    report_every=50_000,
)
CLASSIC_GRIDS = CLASSIC | preset(EsOptions, eval_episodes=200)
CLASSIC_IMAGES = CLASSIC | preset(EsOptions, net="conv-lstm", default_steps=5_000_000, eval_every=250_000)
CLASSIC_CONV_LSTM = preset(EsOptions, hidden=(256,), normalize=True, rank=0)

CONTROL = preset(EsOptions, default_steps=2_000_000, eval_every=100_000, report_every=50_000)
SMALL = CONTROL | preset(EsOptions, activation="relu", population=128, sigma=0.2, lr=0.1, weight_decay=0.005)
GRIDS = CONTROL | preset(EsOptions, population=1024, normalize=False, eval_episodes=200)
IMAGES = CONTROL | preset(
    EsOptions, net="conv-lstm", population=40, sigma=0.05, lr=0.01, default_steps=5_000_000, eval_every=250_000
)
MIXED = IMAGES | preset(EsOptions, net="mixed", population=64, eval_every=50_000, report_every=10_000)
LOCOMOTION = CONTROL | preset(
    EsOptions, net="linear", bias=False, population=128, sigma=0.05, lr=0.03, eval_every=200_000
)
FEW_JOINTS = LOCOMOTION | preset(EsOptions, normalize=False, population=16, sigma=0.3, lr=0.2, eval_every=50_000)
CONV_LSTM = preset(EsOptions, hidden=(256,), normalize=True, rank=1)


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
    return CLASSIC_GRIDS if _is_grid(spec) else CLASSIC


def _tuned(spec: "Spec", given: dict[str, Any]) -> dict[str, Any]:
    if spec.kind == "mixed":
        return MIXED
    if spec.kind in ("image", "atari"):
        return IMAGES
    if _is_grid(spec):
        return GRIDS
    if spec.action_groups or spec.shape[0] < 8:
        return SMALL
    if given.get("net", "linear") != "linear":
        return CONTROL
    return LOCOMOTION if spec.action_size > 2 else FEW_JOINTS


def _is_grid(spec: "Spec") -> bool:
    """Deep Sea's grid has no channel axis, so its spaces alone do not tell it from a table of features."""
    return spec.kind == "grid" or spec.name.endswith("DeepSea-v0")


def _population_for(num_envs: int, population: int | None) -> int:
    """Each member needs an env, and so does the unperturbed policy."""
    population = population or max(2, (num_envs - 1) // 2 * 2)
    if not 0 <= num_envs - population <= 2:
        raise UsageError(f"es runs one env for each member, so {num_envs} envs do not suit that population.")
    return population
