"""The options that TRPO and PPO share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from fastrl.config.options import option
from fastrl.errors import UsageError


@dataclass(frozen=True)
class OnPolicyOptions:
    net: Literal["mlp", "fruit", "nature", "mixed"] | Callable[..., Any] = option("mlp", "The policy's network.")
    hidden: tuple[int, ...] = option((64, 64), "Widths of the policy's and the critic's dense layers.", low=1)
    activation: Literal["relu", "tanh", "selu"] = option("tanh", "Their activation.")
    critic_hidden: tuple[int, ...] | None = option(None, "Other widths for the critic alone.", low=1)
    critic_activation: Literal["relu", "tanh", "selu"] | None = option(None, "Another activation for it.")
    normalize: bool = option(True, "Standardise observations by their running statistics.")
    scale_actions: bool = option(True, "Let outputs of -1 to 1 span bounded continuous actions.")

    log_std: float = option(-0.5, "Initial log standard deviation of continuous actions.", low=-20, high=20)
    min_log_std: float = option(-20.0, "The lowest that it may fall to.", low=-20, high=20, resumable=True)
    max_log_std: float = option(20.0, "The highest that it may rise to.", low=-20, high=20, resumable=True)
    held_noise: float = option(
        0.0, "Share of the variance of continuous exploration that is held for 16 steps at a time.", low=0, high=1
    )
    entropy_bonus: float = option(0.0, "Weight of the policy's entropy in its objective.", low=0, resumable=True)
    novelty_bonus: float = option(
        0.0, "Weight of reaching unusual observations, while most envs earn nothing.", low=0, resumable=True
    )
    count_visits: bool = option(False, "While rewards are rare, seek rare observations and avoid loops.")
    bound_cost: float = option(
        0.0, "Weight of half the squared distance of mean actions beyond their bounds.", low=0, resumable=True
    )

    batch_steps: int = option(2048, "Steps in a batch, rounded up to a multiple of num_envs.", low=2)
    episode_cap: int = option(0, "Cut training episodes at this length; 0 leaves it to the env.", low=0)
    stagger: bool = option(False, "Restart some envs early if their episodes would all end together.")
    short_episodes: int = option(
        0, "Restart every other env once its episode is this long, so that batches see more beginnings.", low=0
    )
    gamma: float = option(0.99, "Discount.", low=0, high=1)
    critic: bool = option(True, "Use a critic and GAE. Without one, use the returns of finished episodes.")
    gae_lambda: float = option(0.95, "GAE's lambda.", low=0, high=1)
    critic_lambda: float | None = option(
        None, "The lambda of the critic's targets; by default gae_lambda.", low=0, high=1
    )

    def __post_init__(self) -> None:
        low, high = self.min_log_std, self.max_log_std
        if not low <= self.log_std <= high:
            raise UsageError(f"log_std is {self.log_std}, but min_log_std and max_log_std allow only {low} to {high}.")

    def of_critic(self) -> Self:
        """Returns these options with the critic's layers in place of the policy's."""
        hidden = self.hidden if self.critic_hidden is None else self.critic_hidden
        return replace(self, hidden=hidden, activation=self.critic_activation or self.activation)


def decay(steps: int, hold: int) -> float:
    """Returns the factor of a schedule that stays at 1 for `hold` steps and then falls as 1/steps, to a tenth.

    It does not depend on the run's budget, so a run that is resumed with a larger one equals an unbroken run.
    """
    return max(0.1, hold / steps) if 0 < hold < steps else 1.0
