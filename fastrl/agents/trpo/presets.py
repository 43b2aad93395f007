"""TRPO's tuned settings for each kind of task, and its classic ones."""

import functools
import math
from typing import TYPE_CHECKING, Any

from fastrl.agents.onpolicy.options import net_for, task_kind
from fastrl.agents.trpo.options import TrpoOptions
from fastrl.config.presets import preset

if TYPE_CHECKING:
    from fastrl.envs.spec import Spec

_preset = functools.partial(preset, TrpoOptions, report_every=1)

CONTROL = _preset(num_envs=32, default_steps=300_000, eval_every=4096)
LOCOMOTION = _preset(delta_hold=200_000, num_envs=32, default_steps=1_000_000, eval_every=20_480)
GRID = _preset(normalize=False, num_envs=32, default_steps=300_000, eval_every=4096, eval_episodes=200)
PIXELS = _preset(
    hidden=(128,), normalize=False, fisher_fraction=0.1, num_envs=32, default_steps=1_000_000, eval_every=20_480
)

CLASSIC = _preset(
    hidden=(64, 64),
    activation="tanh",
    log_std=1 / math.e,
    normalize=True,
    scale_actions=False,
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
