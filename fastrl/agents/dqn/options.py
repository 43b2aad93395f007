"""The Q-learning options, and their tuned and classic values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from fastrl.config.options import option
from fastrl.errors import UsageError

if TYPE_CHECKING:
    from fastrl.envs.spec import Spec


@dataclass(frozen=True)
class QOptions:
    net: Literal["mlp", "fruit", "nature", "compact"] | Callable[..., Any] = option("mlp", "The network.")
    hidden: tuple[int, ...] = option((64, 64), "Widths of the MLP, or of each head after a convolutional torso.", low=1)
    dueling: bool = option(True, "Learn a value and advantages apart.")
    heads: int = option(1, "Bootstrap heads.", low=1, high=1024)
    separate: bool = option(False, "Give each head an MLP of its own.")
    prior_scale: float = option(0.0, "Weight of a frozen random network added to each head; 0 builds none.", low=0)
    mask_probability: float = option(1.0, "Chance that a head learns from a transition.", above=0, high=1)
    normalize: bool = option(False, "Standardise the inputs that the warm-up shows to be very large or small.")

    gamma: float = option(0.99, "Discount.", low=0, high=1)
    n_step: int = option(3, "Rewards summed before bootstrapping.", low=1, high=1000)
    double: bool = option(True, "Let the online network pick the next action.")
    loss: Literal["huber", "squared"] = option("huber", "Loss on the TD error.")
    clip_rewards: bool = option(False, "Learn from rewards clipped to [-1, 1]. Reports stay unclipped.")
    life_loss: bool = option(False, "End the return at a lost Atari life. Reports stay whole games.")
    target_every: int = option(500, "Steps between copies to the target network.", low=1)

    optimizer: Literal["adam", "rmsprop"] = option("adam", "The optimizer.")
    lr: float = option(1e-3, "Learning rate.", low=0, resumable=True)
    lr_halving: int = option(0, "Steps after which the rate is a half, then a third, and so on; 0 keeps it.", low=0)
    optimizer_eps: float = option(1e-8, "Added to the optimizer's denominator.", above=0)
    clip_norm: float = option(10.0, "Largest global gradient norm; 0 for no limit.", low=0)
    clip_value: float = option(0.0, "Largest gradient value; 0 for no limit.", low=0)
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
    overlap: bool = option(True, "Step envpool on half of the threads while the rest learn. Reproducible.")

    def __post_init__(self) -> None:
        if self.batch_size > self.capacity:
            raise UsageError(f"batch_size ({self.batch_size:,}) cannot exceed capacity ({self.capacity:,}).")
        for name in ("separate", "normalize"):
            if getattr(self, name) and self.net != "mlp" and not (name == "normalize" and callable(self.net)):
                raise UsageError(f"{name} applies to the mlp network only.")

    @staticmethod
    def defaults(spec: "Spec", given: dict[str, Any]) -> dict[str, Any]:
        return dqn_defaults(spec, given.get("preset") == "classic", given)


@dataclass(frozen=True)
class BootstrapOptions(QOptions):
    @staticmethod
    def defaults(spec: "Spec", given: dict[str, Any]) -> dict[str, Any]:
        return bootdqn_defaults(spec, given.get("preset") == "classic", given)


# fmt: off
_CLASSIC_DQN = {
    "n_step": 1, "replay": "rank", "entry": "td", "priority_clip": 1.0, "capacity": 1_000_000, "warmup_steps": 50_000,
    "batch_size": 32, "replay_ratio": 8.0, "optimizer": "rmsprop", "lr": 6.25e-5, "target_every": 10_000,
    "epsilon_end": 0.1, "epsilon_steps": 1_000_000, "beta_steps": 50_000_000, "clip_rewards": True, "life_loss": True,
    "overlap": False, "num_envs": 1, "default_steps": 50_000_000, "eval_every": 250_000, "report_every": 10_000,
    "checkpoint_every": 250_000,
}
_CLASSIC_BOOTDQN = {
    "heads": 5, "prior_scale": 1.0, "dueling": False, "n_step": 1, "gamma": 0.8, "loss": "squared", "clip_norm": 0.0,
    "clip_value": 1.0, "batch_size": 128, "replay_ratio": 128.0, "replay": "uniform", "capacity": 5000,
    "warmup_steps": 128, "target_every": 80, "epsilon_start": 0.0, "epsilon_end": 0.0, "overlap": False, "num_envs": 1,
    "default_steps": 8000, "eval_every": 80, "eval_episodes": 100, "report_every": 80,
}
_CLASSIC_DEEP_SEA = _CLASSIC_BOOTDQN | {  # bsuite's agent
    "heads": 20, "separate": True, "hidden": (50, 50), "prior_scale": 5.0, "gamma": 0.99, "double": False,
    "clip_value": 0.0, "capacity": 10_000, "target_every": 4, "default_steps": 100_000, "eval_every": 1000,
    "eval_episodes": 20, "report_every": 100,
}

_PIXELS = {
    "n_step": 8, "lr": 4e-4, "optimizer_eps": 1e-5, "replay_ratio": 5.0, "alpha": 0.5, "capacity": 200_000,
    "warmup_steps": 3000, "target_every": 2000, "epsilon_end": 0.01, "epsilon_steps": 30_000, "beta_steps": 1_000_000,
    "num_envs": 32, "default_steps": 1_000_000, "eval_every": 25_000, "report_every": 5000,
}
_TUNED: dict[str, dict[str, Any]] = {
    "vector": {
        "n_step": 8, "lr": 3e-3, "target_every": 128, "epsilon_steps": 3000, "num_envs": 16,
        "normalize": True, "default_steps": 100_000, "eval_every": 2000, "report_every": 500,
    },
    "grid": {
        "gamma": 0.9, "n_step": 5, "lr": 3e-3, "replay": "uniform", "capacity": 20_000, "warmup_steps": 256,
        "target_every": 128, "epsilon_steps": 2000, "replay_ratio": 3.0, "num_envs": 32, "default_steps": 20_000,
        "eval_every": 256, "eval_episodes": 200, "report_every": 256,
    },
    "image": _PIXELS,
    "atari": _PIXELS | {"clip_rewards": True, "life_loss": True, "replay": "uniform"},
}
_BOOTSTRAP = {"heads": 5, "prior_scale": 1.0, "replay": "uniform"}
_TUNED_BOOTDQN: dict[str, dict[str, Any]] = {
    "vector": {},
    "grid": {"prior_scale": 3.0, "dueling": False, "double": False, "epsilon_start": 0.0, "epsilon_end": 0.0},
    "image": {"prior_scale": 0.1},
    "atari": {"prior_scale": 0.1},
}
_TUNED_DEEP_SEA = {
    "heads": 20, "separate": True, "hidden": (32,), "prior_scale": 5.0, "dueling": False, "n_step": 1, "double": False,
    "loss": "squared", "target_every": 32, "warmup_steps": 128, "replay_ratio": 16.0, "epsilon_start": 0.0,
    "epsilon_end": 0.0, "normalize": False, "num_envs": 8, "eval_every": 1000,
}
# fmt: on


def _network(spec: "Spec", classic: bool, given: dict[str, Any]) -> dict[str, Any]:
    """The network that suits the observations, and the settings that go with it or with the one that was named."""
    if not spec.discrete:
        raise UsageError(f"{spec.name} has continuous actions, and Q-learning needs discrete ones. Use trpo or es.")
    large = "nature" if classic else "compact"
    net = given.get("net", "mlp" if spec.kind == "vector" else "fruit" if min(spec.shape[1:]) < 36 else large)
    if net == "mlp":
        return {"net": net}
    settings = {"net": net, "separate": False, "normalize": False}
    if net == "nature":  # its updates, not the env, take the time, so they get every thread
        return settings | {"hidden": (512,), "overlap": False}
    return settings | ({} if callable(net) else {"hidden": (100,) if net == "fruit" else (256,)})


def _priorities(settings: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    return {"alpha": 0.7, "beta_start": 0.5} if (settings | given).get("replay") == "rank" else {}


def dqn_defaults(spec: "Spec", classic: bool, given: dict[str, Any]) -> dict[str, Any]:
    settings = _TUNED[spec.kind]
    if classic:
        settings = _CLASSIC_DQN | {"sort_every": max(1, given.get("capacity", 1_000_000) // 2)}
    return settings | _network(spec, classic, given) | _priorities(settings, given)


def bootdqn_defaults(spec: "Spec", classic: bool, given: dict[str, Any]) -> dict[str, Any]:
    settings = _CLASSIC_BOOTDQN if classic else _TUNED[spec.kind] | _BOOTSTRAP | _TUNED_BOOTDQN[spec.kind]
    if spec.name.endswith("DeepSea-v0"):
        settings = _CLASSIC_DEEP_SEA if classic else settings | _TUNED_DEEP_SEA
    return settings | _network(spec, classic, given) | _priorities(settings, given)
