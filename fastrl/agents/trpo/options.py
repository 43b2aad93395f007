"""The options of TRPO."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fastrl.agents.onpolicy.options import OnPolicyOptions
from fastrl.config.options import option

if TYPE_CHECKING:
    from fastrl.envs.spec import Spec


@dataclass(frozen=True)
class TrpoOptions(OnPolicyOptions):
    critic_epochs: int = option(5, "Passes of the critic over each batch.", low=1)
    critic_batch: int = option(128, "Steps in one update of the critic.", low=1)
    critic_lr: float = option(2e-3, "The critic's learning rate.", low=0, resumable=True)

    delta: float = option(0.03, "Largest mean KL divergence of a step.", above=0, resumable=True)
    delta_hold: int = option(0, "Steps after which delta falls as 1/steps, to a tenth; 0 holds it for good.", low=0)
    cg_iterations: int = option(10, "Most conjugate-gradient iterations.", low=1)
    cg_damping: float = option(0.1, "Added to the diagonal of the Fisher matrix.", low=0)
    cg_tolerance: float = option(1e-10, "Squared residual at which conjugate gradient stops.", low=0)
    fisher_fraction: float = option(0.5, "Share of the states in Fisher-vector products.", above=0, high=1)
    line_search_tries: int = option(10, "Step lengths to try.", low=1)
    line_search_shrink: float = option(1.25, "Each try divides the step by this.", above=1)

    @staticmethod
    def defaults(spec: "Spec", given: dict[str, Any]) -> dict[str, Any]:
        """Returns the settings that suit this env, under the preset that the user's settings `given` name."""
        from fastrl.agents.trpo import presets  # which imports this class, to be checked against it

        return presets.defaults(spec, given)
