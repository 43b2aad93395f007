"""The settings that `dqn` and `bootdqn` start from, by the kind of task."""

import math
from typing import TYPE_CHECKING, Any

from fastrl.agents.dqn import classic
from fastrl.agents.dqn.options import QOptions
from fastrl.config.presets import preset
from fastrl.errors import UsageError

if TYPE_CHECKING:
    from fastrl.envs.spec import Spec

Settings = dict[str, Any]

# fmt: off
# A long window spreads the first rewards quickly, and a short one leaves less of the old policy's bias later.
VECTORS = preset(
    QOptions,
    loss="squared", scale_rewards=True, epsilon_waits=True, normalize=True, gamma=0.995, n_step_start=8, n_step=3,
    lr=3e-3, lr_halving=100_000, capacity=15_000, target_every=128, epsilon_steps=6000, num_envs=16,
    epsilon_hold=32, count_visits=True, averaging=0.1, default_steps=100_000, eval_every=2000, report_every=2000,
)
# Adam moves an output in proportion to the number of inputs, so many of them need a lower rate.
LONG_VECTORS = VECTORS | preset(
    QOptions,
    gamma=0.99, n_step_start=10, horizon_steps=30_000, lr=1e-3, lr_halving=0, capacity=100_000, target_every=500,
    epsilon_steps=15_000, epsilon_end=0.05,
)
# One-hot states share nothing, so each must be explored and remembered.
STATES = VECTORS | preset(
    QOptions,
    gamma=0.99, n_step_start=0, n_step=1, replay="uniform", lr=4e-3, lr_halving=50_000,
    capacity=50_000, target_every=64, epsilon_steps=20_000, epsilon_end=0.3, default_steps=200_000,
)
GRIDS = preset(
    QOptions,
    loss="squared", scale_rewards=True, count_visits=True,
    normalize=True, gamma=0.9, n_step=5, lr=4e-3, replay="uniform", capacity=20_000, warmup_steps=256,
    target_every=128, epsilon_steps=2000, replay_ratio=3.0, num_envs=32, default_steps=20_000,
    eval_every=256, eval_episodes=200, report_every=256,
)
IMAGES = preset(
    QOptions,
    n_step=8, lr=4e-4, optimizer_eps=1e-5, replay_ratio=5.0, alpha=0.5, capacity=200_000,
    warmup_steps=3000, target_every=2000, epsilon_end=0.01, epsilon_steps=30_000, beta_steps=1_000_000,
    num_envs=32, default_steps=1_000_000, eval_every=25_000, report_every=5000,
)
ATARI = IMAGES | preset(QOptions, clip_rewards=True, life_loss=True, replay="uniform")
# What dqn changes in that for the compact network. docs/atari.md has the reasons.
COMPACT_ATARI = preset(
    QOptions,
    layer_norm=True, lr=1e-3, lr_halving=100_000, quantiles=16, replay="rank", n_step_start=5, n_step=3,
    gamma_start=0.98, gamma=0.99, horizon_steps=300_000, replay_ratio=4.0, target_every=1000, epsilon_steps=15_000,
    epsilon_waits=True, epsilon_hold=32, averaging=0.1,
)
MIXED = LONG_VECTORS | preset(
    QOptions, n_step_start=0, replay_ratio=4.0, capacity=50_000, target_every=256, epsilon_steps=3000
)
TUNED = {"grid": GRIDS, "image": IMAGES, "atari": ATARI, "mixed": MIXED}

# What `--preset wide` changes in those, to keep a GPU busy. Uniform replay needs no sampler on the host.
WIDE = preset(
    QOptions,
    num_envs=1024, batch_size=1024, replay_ratio=4.0, replay="uniform", capacity=300_000, warmup_steps=20_000,
    target_every=4096, epsilon_steps=100_000, horizon_steps=2_000_000, lr_halving=2_000_000,
    default_steps=5_000_000, eval_every=65_536, report_every=65_536,
)

# What bootdqn changes in those.
ENSEMBLE = preset(QOptions, heads=5, prior_scale=1.0, replay="uniform")
ENSEMBLE_FOR = {
    "grid": preset(QOptions, prior_scale=3.0, dueling=False, double=False, epsilon_start=0.0, epsilon_end=0.0),
    "image": preset(QOptions, prior_scale=0.1),
    "atari": preset(QOptions, prior_scale=0.1),
}
ENSEMBLE_FOR_TABLES = preset(
    QOptions,
    heads=20, separate=True, hidden=(32,), prior_scale=5.0, dueling=False, n_step=1, double=False,
    n_step_start=0, lr=3e-3, lr_halving=0, target_every=32, warmup_steps=128, replay_ratio=16.0,
    epsilon_start=0.0, epsilon_end=0.0, normalize=False, num_envs=8, eval_every=1000,
)
# fmt: on

WIDTHS = {"fruit": (100,), "nature": (512,), "compact": (256,), "mixed": (128,)}  # of the layer after each torso
_LONG = 64  # numbers in an observation


def for_dqn(spec: "Spec", given: Settings) -> Settings:
    """Returns the settings of `dqn` for an env, of which those that the user has `given` will then replace some."""
    if given.get("preset") == "classic":
        sorting = {"sort_every": max(1, given.get("capacity", classic.DQN["capacity"]) // 2)}
        return _completed(classic.DQN | sorting, spec, given)
    compact_atari = spec.kind == "atari" and given.get("net", "compact") == "compact"
    return _completed(_tuned(spec) | (COMPACT_ATARI if compact_atari else {}), spec, given)


def for_bootdqn(spec: "Spec", given: Settings) -> Settings:
    """Returns the settings of `bootdqn` for an env, of which those that the user has `given` will then replace some."""
    if given.get("preset") == "classic":
        return _completed(classic.DEEP_SEA if spec.name.endswith("DeepSea-v0") else classic.BOOTDQN, spec, given)
    changes = ENSEMBLE_FOR_TABLES if _may_be_one_hot(spec) else ENSEMBLE_FOR.get(spec.kind, {})
    return _completed(_tuned(spec) | ENSEMBLE | changes, spec, given)


def _may_be_one_hot(spec: "Spec") -> bool:
    """The settings for tables neither normalise nor take random actions. Views made of bytes need both."""
    from fastrl.envs.observations import leaves  # which `--help` must not wait for

    has_bytes = any(leaf.get("dtype") == "uint8" for leaf in leaves(spec.observations))
    return spec.kind == "vector" and math.prod(spec.shape) >= _LONG and not has_bytes


def _tuned(spec: "Spec") -> Settings:
    if spec.kind != "vector":
        return TUNED[spec.kind]
    if spec.observations["type"] == "discrete":
        return STATES
    return LONG_VECTORS if math.prod(spec.shape) >= _LONG else VECTORS


def _completed(settings: Settings, spec: "Spec", given: Settings) -> Settings:
    if not spec.discrete:
        kind = "MultiDiscrete or MultiBinary" if spec.multi_discrete else "continuous"
        raise UsageError(f"{spec.name} has {kind} actions, and Q-learning needs discrete ones. Use ppo, trpo or es.")
    if given.get("preset") == "wide":
        settings = settings | WIDE
    settings = settings | _network(spec, given) | _making_way(given)
    room = max(given.get("warmup_steps", 0), 50 * given.get("batch_size", 0), 100 * given.get("num_envs", 0))
    if given.get("preset") != "classic":
        settings["capacity"] = max(settings["capacity"], min(room, 100_000))
    return settings | (classic.RANK_EXPONENTS if (settings | given).get("replay") == "rank" else {})


def _network(spec: "Spec", given: Settings) -> Settings:
    """Returns the network that suits the observations, and the settings that go with it or with the one given."""
    is_classic = given.get("preset") == "classic"
    usual = {"vector": "mlp", "mixed": "mixed"}.get(spec.kind)
    # On a small grid an MLP scores far sooner. There, `hidden` and bf16 are settings of the convolutional network.
    if spec.kind == "grid" and not (is_classic or "hidden" in given or given.get("precision") == "bf16"):
        usual = "mlp"
    net = given.get("net", usual or ("fruit" if min(spec.shape[1:]) < 36 else "nature" if is_classic else "compact"))
    if net == "mlp":
        return {"net": net}
    settings = {"net": net, "separate": False} | ({} if net == "mixed" else {"normalize": False})
    if not callable(net):
        settings["hidden"] = (classic.WIDTHS if is_classic else WIDTHS)[net]
    return settings | ({"overlap": False} if net == "nature" else {})  # its updates take the time, and every thread


def _making_way(given: Settings) -> Settings:
    """Returns settings that turn off whatever would change the meaning of one that the user has given."""
    settings: Settings = {}
    if "n_step" in given:
        settings["n_step_start"] = 0
    if "gamma" in given:
        settings["gamma_start"] = 0.0
    if given.keys() & {"epsilon_start", "epsilon_steps"}:
        settings["epsilon_waits"] = False
    if "epsilon_start" in given:
        settings["epsilon_hold"] = 1
    if "loss" in given:
        settings["quantiles"] = 0
    in_reward_units = any(given.get(name) for name in ("prior_scale", "priority_clip", "clip_rewards"))
    if in_reward_units or given.get("loss", "squared") != "squared":
        settings["scale_rewards"] = False
    sets_discount_or_chance = given.keys() & {"gamma", "gamma_start", "epsilon_start", "epsilon_end"}
    if sets_discount_or_chance or not (settings | given).get("scale_rewards", True):
        settings["count_visits"] = False
    return settings | ({"loss": "huber"} if given.get("quantiles") else {})
