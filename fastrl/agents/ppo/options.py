"""The options of PPO."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fastrl.agents.onpolicy.options import OnPolicyOptions
from fastrl.config.options import option

if TYPE_CHECKING:
    from fastrl.envs.spec import Spec


@dataclass(frozen=True)
class PpoOptions(OnPolicyOptions):
    epochs: int = option(10, "Passes over each batch.", low=1)
    minibatch: int = option(64, "Steps in one gradient step.", low=1)
    clip: float = option(0.2, "A likelihood ratio earns nothing beyond 1 - clip and 1 + clip.", above=0)
    lr: float = option(3e-4, "Adam's learning rate.", low=0, resumable=True)
    lr_hold: int = option(0, "Steps after which learning rates fall as 1/steps, to a tenth; 0 holds them.", low=0)
    clip_norm: float = option(0.5, "Largest norm of each network's gradient; 0 is no limit.", low=0, resumable=True)
    target_kl: float = option(
        0.0, "End a batch's epochs after one whose mean KL exceeds this; 0 runs them all.", low=0, resumable=True
    )

    critic_epochs: int | None = option(None, "Passes of the critic over each batch; by default epochs.", low=1)
    critic_batch: int | None = option(None, "Steps in one update of the critic; by default minibatch.", low=1)
    critic_lr: float | None = option(None, "The critic's learning rate; by default lr.", low=0, resumable=True)

    @staticmethod
    def defaults(spec: "Spec", given: dict[str, Any]) -> dict[str, Any]:
        """Returns the settings that suit this env, under the preset that the user's settings `given` name."""
        from fastrl.agents.ppo import presets  # which imports this class, to be checked against it

        return presets.defaults(spec, given)
