"""How a Q agent uses the machine: the precision of its networks, and the threads that it shares with the envs."""

from fastrl.agents.api import Context
from fastrl.agents.dqn.network import QFunction
from fastrl.agents.dqn.options import CONVOLUTIONAL, QOptions
from fastrl.backend.machine import gains_from_bf16
from fastrl.nets.compact import CompactModel
from fastrl.nets.images import Blocks
from fastrl.nets.mlp import MlpModel

_MOST_LEARNERS = 8  # threads beside an emulator's, whose steps on pictures cost about as much as the updates on them


def precision(options: QOptions, context: Context) -> str:
    """Returns the precision that was asked for, or else the fastest that suits the network."""
    if options.net not in CONVOLUTIONAL:
        return context.float_precision("This network")
    in_kernels = options.net == "compact" and Blocks.has_kernels(context.spec, context.backend)  # see `CompactModel`
    gains = gains_from_bf16(context.backend.device) and not in_kernels
    return context.precision.replace(
        "auto", "bf16" if gains else "tf32" if context.backend.device.type == "cuda" else "float32"
    )


def share_threads(options: QOptions, context: Context) -> tuple[bool, int]:
    """Returns whether the envs step while the agent learns, and the learner's share of the threads."""
    threads = context.backend.threads
    if context.backend.device.type == "cuda":
        return not context.source.steps_on(context.backend.device), 1
    large = options.net in ("nature", "impala")  # their updates need every thread
    overlap = context.source.has_threads and threads > 1 and not large
    return overlap, min(threads // 2, _MOST_LEARNERS) if overlap else threads


def settle_threads(function: QFunction, threads: int, budget: int, overlap: bool) -> tuple[int, int]:
    """Returns torch's threads and the envs', once it is known how many of the learner's `threads` a network can use."""
    online, batch_size = function.online, function.options.batch_size
    compact = isinstance(online, CompactModel)
    if isinstance(online, MlpModel):
        threads = min(threads, online.room().shares(batch_size))
    elif function.backend.kernels and not compact:
        threads = online.useful_threads(function.spec.shape, batch_size)
    # An emulator's step and an update on it take turns at being the longer, so each may use the other's core.
    env_threads = max(1, budget - threads + compact) if overlap else budget
    # Idle torch threads would spin, and the kernels have a team of their own.
    return 1 if isinstance(online, MlpModel | CompactModel) else threads, env_threads
