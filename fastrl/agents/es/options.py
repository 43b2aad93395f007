"""The options of Evolution Strategies, and their tuned and classic values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from fastrl.config.options import option
from fastrl.errors import UsageError

if TYPE_CHECKING:
    from fastrl.envs.spec import Spec


@dataclass(frozen=True)
class EsOptions:
    net: Literal["linear", "mlp", "conv-lstm"] | Callable[..., Any] = option("mlp", "The policy.")
    hidden: tuple[int, ...] = option((32,), "Widths of the MLP, or the one size of the LSTM.", low=1)
    activation: Literal["relu", "tanh", "selu"] = option("tanh", "The MLP's activation.")
    bias: bool = option(True, "Evolve the biases too; otherwise they stay 0.")
    normalize: bool = option(True, "Standardise observations by their running statistics.")
    scale_actions: bool = option(True, "Let outputs of -1 to 1 span bounded continuous actions.")

    population: int = option(64, "Perturbed policies in a generation; an even number.", low=2, high=2**24 - 2)
    sigma: float = option(0.1, "Standard deviation of the perturbations.", above=0)
    rank: int = option(0, "Rank of each layer's perturbation; 0 is full rank.", low=0, high=4096)
    shaping: Literal["log-rank", "centred"] = option("centred", "How ranks become utilities.")
    step_cost: float = option(0.0, "Taken off each step's reward for ranking only; cancels a bonus for staying alive.")
    chunk: int = option(0, "Members held in memory at once, an even number; 0 picks what fits.", low=0)

    optimizer: Literal["sgd", "adam"] = option("adam", "The optimizer.")
    lr: float = option(0.05, "Learning rate.", low=0)
    lr_decay: float = option(1.0, "Factor on the learning rate after each generation.", above=0, high=1)
    weight_decay: float = option(0.0, "Adds this times the weights to the gradient of the cost.", low=0)

    episode_cap: int = option(100_000, "Most steps in a member's episode.", low=1)
    adaptive_cap: bool = option(False, "Cap each generation's episodes at twice the last one's mean length.")

    def __post_init__(self) -> None:
        for name in ("population", "chunk"):
            if (count := getattr(self, name)) % 2:
                raise UsageError(f"{name} must be even, as members come in mirrored pairs, but it is {count}.")
        if (self.rank or not self.bias) and callable(self.net):
            raise UsageError("rank and bias apply to the built-in policies only.")
        if self.net == "conv-lstm" and len(self.hidden) != 1:
            raise UsageError(f"For conv-lstm, hidden is the one size of the LSTM, not {self.hidden}.")

    @staticmethod
    def defaults(spec: "Spec", given: dict[str, Any]) -> dict[str, Any]:
        return _defaults(spec, given.get("preset") == "classic", given)


# fmt: off
_CLASSIC = {
    "hidden": (64, 64), "activation": "selu", "normalize": False, "scale_actions": False, "population": 40,
    "sigma": 0.05, "shaping": "log-rank", "optimizer": "sgd", "lr": 0.1,
}
_CONTROL = {"default_steps": 2_000_000, "eval_every": 100_000, "report_every": 50_000}
_SMALL = {"activation": "relu", "population": 128, "sigma": 0.2, "lr": 0.1, "weight_decay": 0.005}
_LOCOMOTION = {"net": "linear", "bias": False, "population": 128, "sigma": 0.05, "lr": 0.03, "eval_every": 200_000}
_FEW_JOINTS = _LOCOMOTION | {"normalize": False, "population": 16, "sigma": 0.3, "lr": 0.2, "eval_every": 50_000}
_PIXELS = {"population": 40, "sigma": 0.05, "lr": 0.01, "default_steps": 5_000_000, "eval_every": 250_000}
# fmt: on


def _defaults(spec: "Spec", classic: bool, given: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = dict(_CONTROL)
    if spec.kind in ("image", "atari"):
        settings |= _PIXELS | {"net": "conv-lstm"}
    elif spec.kind == "grid" or spec.name.endswith("DeepSea-v0"):
        settings |= {"population": 1024, "normalize": False, "eval_episodes": 200}
    elif not classic and not spec.discrete and spec.shape[0] >= 8 and given.get("net", "linear") == "linear":
        settings |= _LOCOMOTION if spec.action_size > 2 else _FEW_JOINTS
    elif not classic and (spec.discrete or spec.shape[0] < 8):
        settings |= _SMALL
    if classic:
        settings |= _CLASSIC
    if (settings | given).get("net") == "conv-lstm":
        settings |= {"hidden": (256,), "normalize": True, "rank": 0 if classic else 1}
    if "num_envs" in given:  # one env for each member, and one for the unperturbed policy
        settings["population"] = given.get("population", max(2, (given["num_envs"] - 1) // 2 * 2))
        if not 0 <= given["num_envs"] - settings["population"] <= 2:
            raise UsageError(
                f"es runs one env for each member, so {given['num_envs']} envs do not suit that population."
            )
    return settings
