"""The options of Q-learning."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from fastrl.config.options import option
from fastrl.errors import UsageError

if TYPE_CHECKING:
    from fastrl.envs.spec import Spec

CONVOLUTIONAL = ("fruit", "nature", "compact")


@dataclass(frozen=True)
class QOptions:
    net: Literal["mlp", "fruit", "nature", "compact", "mixed"] | Callable[..., Any] = option("mlp", "The network.")
    hidden: tuple[int, ...] = option((64, 64), "Widths of the MLP, or of each head after a convolutional torso.", low=1)
    layer_norm: bool = option(False, "Normalise those layers after a convolutional torso, which keeps ReLUs alive.")
    dueling: bool = option(True, "Learn a value and advantages apart.")
    quantiles: int = option(0, "Learn this many quantiles of the return (QR-DQN); 0 learns its mean.", low=0, high=1024)
    heads: int = option(1, "Bootstrap heads.", low=1, high=1024)
    separate: bool = option(False, "Give each head an MLP of its own.")
    prior_scale: float = option(0.0, "Weight of a frozen random network added to each head; 0 builds none.", low=0)
    mask_probability: float = option(1.0, "Chance that a head learns from a transition.", above=0, high=1)
    normalize: bool = option(False, "Standardise the inputs that the warm-up shows to be very large or small.")

    gamma: float = option(0.99, "Discount.", low=0, high=1)
    n_step: int = option(3, "Rewards summed before bootstrapping.", low=1, high=1000)
    gamma_start: float = option(0.0, "Begin with this discount, and move to gamma; 0 begins at gamma.", low=0, high=1)
    n_step_start: int = option(0, "Begin with this window, and move to n_step; 0 begins at n_step.", low=0, high=1000)
    horizon_steps: int = option(100_000, "Steps from gamma_start and n_step_start to gamma and n_step.", low=1)
    double: bool = option(True, "Let the online network pick the next action.")
    advantage_learning: float = option(
        0.0,
        "Lower an action's target by this share of its gap to the best action, which widens the gaps.",
        low=0,
        high=1,
    )
    loss: Literal["huber", "squared"] | Callable[..., Any] = option("huber", "Loss on the TD error.")
    scale_rewards: bool = option(False, "Learn values in a unit fitted to the rewards. Reports keep the env's units.")
    clip_rewards: bool = option(False, "Learn from rewards clipped to [-1, 1]. Reports stay unclipped.")
    life_loss: bool = option(False, "End the return at a lost Atari life. Reports stay whole games.")
    target_every: int = option(500, "Steps between copies to the target network.", low=1)

    optimizer: Literal["adam", "rmsprop"] = option("adam", "The optimizer.")
    lr: float = option(1e-3, "Learning rate.", low=0, resumable=True)
    lr_halving: int = option(0, "Steps after which the rate is a half, then a third, and so on; 0 keeps it.", low=0)
    optimizer_eps: float = option(1e-8, "Added to the optimizer's denominator.", above=0)
    clip_norm: float = option(10.0, "Largest global gradient norm; 0 for no limit.", low=0, resumable=True)
    clip_value: float = option(0.0, "Largest gradient value; 0 for no limit.", low=0, resumable=True)
    batch_size: int = option(64, "Transitions in an update.", low=1)
    replay_ratio: float = option(8.0, "Samples trained per step collected.", above=0)

    replay: Literal["uniform", "proportional", "rank"] = option("proportional", "How transitions are drawn.")
    capacity: int = option(100_000, "Transitions kept.", low=1, high=2_000_000_000)
    warmup_steps: int = option(1000, "Steps collected before the first update.", low=0)
    alpha: float = option(0.6, "Priority exponent.", low=0, high=4)
    beta_start: float = option(0.4, "First importance-weight exponent.", low=0, high=1)
    beta_end: float = option(1.0, "Last importance-weight exponent.", low=0, high=1)
    beta_steps: int = option(100_000, "Steps from the first beta to the last.", low=1)
    entry: Literal["max", "td"] = option("max", "A new transition's priority: the largest so far, or its TD error.")
    priority_clip: float = option(0.0, "Largest TD error counted for a priority; 0 for no limit.", low=0)
    sort_every: int = option(0, "Steps between full sorts of the rank heap; 0 sorts as it gets mixed.", low=0)

    epsilon_start: float = option(1.0, "First chance of a random action.", low=0, high=1)
    epsilon_end: float = option(0.02, "Last chance of a random action.", low=0, high=1)
    epsilon_steps: int = option(10_000, "Steps from the first epsilon to the last.", low=1)
    epsilon_waits: bool = option(False, "Keep the first epsilon while every step has paid the same, and none ended.")
    epsilon_hold: int = option(1, "Most steps for which a random action is held; long holds are rare.", low=1)
    count_visits: bool = option(False, "Where play goes in circles unpaid, avoid loops and seek rare observations.")
    overlap: bool = option(True, "Step envpool while half of the threads learn. Reproducible.")

    def __post_init__(self) -> None:
        if self.batch_size > self.capacity:
            raise UsageError(f"batch_size ({self.batch_size:,}) cannot exceed capacity ({self.capacity:,}).")
        if self.separate and self.net != "mlp":
            raise UsageError("separate applies to the mlp network only.")
        if self.normalize and self.net in CONVOLUTIONAL:
            raise UsageError(f"normalize applies to vectors, such as the mlp network reads, and not to {self.net}.")
        if self.layer_norm and self.net not in CONVOLUTIONAL:
            raise UsageError(f"layer_norm applies only to these networks: {', '.join(CONVOLUTIONAL)}.")
        if self.advantage_learning and callable(self.loss):
            raise UsageError("advantage_learning applies to the built-in losses. Your own can use batch.q_target.")
        if self.quantiles and self.loss == "squared":
            raise UsageError("quantiles are learned with the Huber loss, so loss cannot be squared.")

    @property
    def longest_window(self) -> int:
        return max(self.n_step, self.n_step_start)

    @staticmethod
    def defaults(spec: "Spec", given: dict[str, Any]) -> dict[str, Any]:
        """Returns the tuned or classic settings for an env, given those that the user has set."""
        from fastrl.agents.dqn import presets  # which checks its values against this class

        return presets.for_dqn(spec, given)


@dataclass(frozen=True)
class BootstrapOptions(QOptions):
    @staticmethod
    def defaults(spec: "Spec", given: dict[str, Any]) -> dict[str, Any]:
        """Returns the tuned or classic settings for an env, given those that the user has set."""
        from fastrl.agents.dqn import presets

        return presets.for_bootdqn(spec, given)
