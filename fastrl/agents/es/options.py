"""The options of Evolution Strategies."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from fastrl.config.options import option
from fastrl.errors import UsageError

if TYPE_CHECKING:
    from fastrl.envs.spec import Spec


@dataclass(frozen=True)
class EsOptions:
    net: Literal["linear", "mlp", "conv-lstm", "mixed"] | Callable[..., Any] = option("mlp", "The policy.")
    hidden: tuple[int, ...] = option((32,), "Widths of the MLP, or the one size of the LSTM.", low=1)
    activation: Literal["relu", "tanh", "selu"] = option("tanh", "The MLP's activation.")
    first_gain: float = option(1.0, "Factor on the initial weights of the MLP's first layer.", low=0)
    last_gain: float = option(0.1, "Factor on the initial weights of its last layer.", low=0)
    bias: bool = option(True, "Evolve the biases too; otherwise they stay 0.")
    normalize: bool = option(True, "Standardise observations by their running statistics.")
    scale_actions: bool = option(True, "Let outputs of -1 to 1 span bounded continuous actions.")

    population: int = option(64, "Perturbed policies in a generation; an even number.", low=2, high=2**24 - 2)
    sigma: float = option(0.1, "Standard deviation of the perturbations.", above=0, resumable=True)
    bias_scale: float = option(1.0, "Factor on the biases' perturbations, and so on their gradient.", low=0)
    adaptive_sigma: bool = option(False, "Scale sigma and lr together, by how well successive gradients agree.")
    success_rate: float = option(
        0.0, "With adaptive_sigma, also shrink it while a smaller share of members beats the policy.", low=0, high=0.5
    )
    rank: int = option(0, "Rank of each layer's perturbation; 0 is full rank.", low=0, high=4096)
    shaping: Literal["log-rank", "centred"] = option("centred", "How the members' order becomes their utilities.")
    step_cost: float = option(0.0, "Taken off each step's reward for ranking only; cancels a bonus for staying alive.")
    seek_variety: bool = option(False, "While no member earns anything, rank by how much their observations vary.")
    chunk: int = option(0, "Members held in memory at once, an even number; 0 picks what fits.", low=0, resumable=True)

    optimizer: Literal["sgd", "adam", "normalized"] = option("adam", "normalized is SGD with steps of one size.")
    lr: float = option(0.05, "Learning rate.", low=0, resumable=True)
    lr_decay: float = option(1.0, "Factor on the learning rate after each generation.", above=0, high=1, resumable=True)
    lr_halving: int = option(0, "Generations until lr halves, as 1 / sqrt(time); 0 is never.", low=0, resumable=True)
    weight_decay: float = option(0.0, "Adds this times the weights to the gradient of the cost.", low=0, resumable=True)

    same_episode: bool = option(False, "Give all members of a generation one env seed, in place of one for each pair.")
    episode_cap: int = option(100_000, "Most steps in a member's episode.", low=1, high=2**62, resumable=True)
    adaptive_cap: bool = option(False, "Cap each generation's episodes at twice the last one's mean length.")
    adaptive_horizon: bool = option(False, "Cut episodes short while most of them earn nothing after their start.")

    def __post_init__(self) -> None:
        for name in ("population", "chunk"):
            if (count := getattr(self, name)) % 2:
                raise UsageError(f"{name} must be even, as members come in mirrored pairs, but it is {count}.")
        if (self.rank or not self.bias or self.bias_scale != 1) and not self.perturbs_layers:
            raise UsageError("rank, bias and bias_scale apply only to the built-in policies linear, mlp and conv-lstm.")
        if self.seek_variety and (not self.normalize or self.net in ("conv-lstm", "mixed")):
            raise UsageError("seek_variety needs the statistics of each feature: normalize, and a net for vectors.")
        if self.net == "conv-lstm" and len(self.hidden) != 1:
            raise UsageError(f"For conv-lstm, hidden is the one size of the LSTM, not {self.hidden}.")

    @property
    def perturbs_layers(self) -> bool:
        """Whether the policy runs a population layer by layer. Other networks are mapped over the members' weights."""
        return self.net in ("linear", "mlp", "conv-lstm")

    @staticmethod
    def defaults(spec: "Spec", given: dict[str, Any]) -> dict[str, Any]:
        """Returns the tuned or classic settings for an env, given those that the user has set."""
        from fastrl.agents.es import presets  # which checks its values against this class

        return presets.defaults(spec, given)
