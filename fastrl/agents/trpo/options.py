"""The options of TRPO, and their tuned and classic values."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from fastrl.config.options import option

if TYPE_CHECKING:
    from fastrl.envs.spec import Spec


@dataclass(frozen=True)
class TrpoOptions:
    net: Literal["mlp", "fruit", "nature"] | Callable[..., Any] = option("mlp", "The policy's network.")
    hidden: tuple[int, ...] = option((64, 64), "Widths of the policy's and the critic's dense layers.", low=1)
    activation: Literal["relu", "tanh", "selu"] = option("tanh", "Their activation.")
    log_std: float = option(-0.5, "Initial log standard deviation of continuous actions.", low=-20, high=20)
    normalize: bool = option(True, "Standardise observations by their running statistics.")
    scale_actions: bool = option(True, "Let outputs of -1 to 1 span bounded continuous actions.")

    batch_steps: int = option(2048, "Steps in a batch, rounded up to a multiple of num_envs.", low=2)
    episode_cap: int = option(0, "Cut training episodes at this length; 0 leaves it to the env.", low=0)
    gamma: float = option(0.99, "Discount.", low=0, high=1)
    critic: bool = option(True, "Use a critic and GAE. Without one, use the returns of finished episodes.")
    gae_lambda: float = option(0.95, "GAE's lambda.", low=0, high=1)
    critic_epochs: int = option(5, "Passes of the critic over each batch.", low=1)
    critic_batch: int = option(128, "Steps in one update of the critic.", low=1)
    critic_lr: float = option(2e-3, "The critic's learning rate.", low=0)

    delta: float = option(0.03, "Largest mean KL divergence of a step.", above=0)
    delta_hold: int = option(0, "Steps after which delta falls as 1/steps, to a tenth; 0 holds it for good.", low=0)
    cg_iterations: int = option(10, "Most conjugate-gradient iterations.", low=1)
    cg_damping: float = option(0.1, "Added to the diagonal of the Fisher matrix.", low=0)
    cg_tolerance: float = option(1e-10, "Squared residual at which conjugate gradient stops.", low=0)
    fisher_fraction: float = option(0.5, "Share of the states in Fisher-vector products.", above=0, high=1)
    line_search_tries: int = option(10, "Step lengths to try.", low=1)
    line_search_shrink: float = option(1.25, "Each try divides the step by this.", above=1)

    @staticmethod
    def defaults(spec: "Spec", given: dict[str, Any]) -> dict[str, Any]:
        return _defaults(spec, given.get("preset") == "classic", given)


# fmt: off
_CLASSIC = {
    "critic": False, "gamma": 0.98, "delta": 0.01, "cg_damping": 1e-3, "fisher_fraction": 0.1,
    "line_search_shrink": 1.5, "log_std": 1 / math.e, "scale_actions": False, "batch_steps": 12_000, "num_envs": 6,
    "delta_hold": 0, "default_steps": 1_200_000, "eval_every": 60_000,
}
_CONTROL = {"num_envs": 32, "default_steps": 300_000, "eval_every": 4096}
_LOCOMOTION = {"delta_hold": 200_000, "num_envs": 32, "default_steps": 1_000_000, "eval_every": 20_480}
_PIXELS = _LOCOMOTION | {"delta_hold": 0, "hidden": (128,), "normalize": False, "fisher_fraction": 0.1}
# fmt: on


def _defaults(spec: "Spec", classic: bool, given: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = _LOCOMOTION if not spec.discrete and spec.shape[0] >= 8 else _CONTROL
    if spec.kind == "grid":
        settings = settings | {"normalize": False, "eval_episodes": 200}
    elif spec.kind != "vector":
        net = "nature" if min(spec.shape[1:]) >= 36 else "fruit"
        settings = _PIXELS | {"net": net}
    return settings | (_CLASSIC if classic else {}) | {"report_every": 1}
