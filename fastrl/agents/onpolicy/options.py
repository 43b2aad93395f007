"""The options that TRPO and PPO share, and the kinds of task that choose their defaults."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from fastrl.config.options import option

if TYPE_CHECKING:
    from fastrl.envs.spec import Spec


@dataclass(frozen=True)
class OnPolicyOptions:
    net: Literal["mlp", "fruit", "nature", "mixed"] | Callable[..., Any] = option("mlp", "The policy's network.")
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


def task_kind(spec: "Spec") -> Literal["control", "locomotion", "grid", "pixels", "mixed"]:
    """Returns the kind of task whose tuned defaults apply. Locomotion is continuous control of a larger body."""
    if spec.kind == "vector":
        return "locomotion" if not spec.action_groups and spec.shape[0] >= 8 else "control"
    return spec.kind if spec.kind in ("grid", "mixed") else "pixels"


def net_for(spec: "Spec") -> str:
    """Returns the name of the built-in network that suits these observations."""
    if spec.kind in ("vector", "grid"):
        return "mlp"
    if spec.kind == "mixed":
        return "mixed"
    return "nature" if min(spec.shape[1:]) >= 36 else "fruit"


def decay(steps: int, hold: int) -> float:
    """Returns the factor of a schedule that stays at 1 for `hold` steps and then falls as 1/steps, to a tenth.

    It does not depend on the run's budget, so a run that is resumed with a larger one equals an unbroken run.
    """
    return max(0.1, hold / steps) if 0 < hold < steps else 1.0
