"""Chooses a run's device. `auto` takes a GPU only where a rough count of the work says that it will be faster."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastrl.agents.api import Actor
from fastrl.backend import TORCH_CPU, machine
from fastrl.backend.distributed import Ranks
from fastrl.config import options
from fastrl.errors import UsageError
from fastrl.nets.plain import PlainMlp
from fastrl.runs.actors import build_actor
from fastrl.runs.config import Settings
from fastrl.trees import tree_leaves

# The rates of a CPU are fastrl's on a Zen 3 and on 16 cores of a Xeon. Those of a GPU are an H100's.
_CPU_FLOPS, _GPU_FLOPS = 50e9, 20e12  # for each thread, and in all
_ROWS_FOR_A_THREAD, _MOST_GAIN = 128, 5  # from threads, for an agent that follows a gradient; es gains from them all
_LAUNCH_SECONDS = 3e-6  # for one kernel in a graph, however small
_ROUND_TRIP_SECONDS = 1e-4  # for each step of an env on the host
_LAUNCHES = {"small": (6, 6), "dense": (20, 40), "other": (60, 200)}  # for a step and for an update, by the network
_START_SECONDS = 10  # an allowance for starting CUDA and for capturing
_CLEARLY = 1.5  # times as fast, which outweighs the errors of these figures


class Choice(NamedTuple):
    gpu: bool
    reason: str  # it completes the words "Using the CPU, because"


def needs_gpu(settings: Settings) -> str | None:
    """Returns the name of an option that is set and that only a GPU can serve, if there is one."""
    return "tf32" if settings.run.precision == "tf32" else None


def choose(settings: Settings, threads: int, ranks: Ranks) -> tuple[torch.device, str]:
    """Returns the device of a run with this many threads and, if it was chosen by `auto`, a sentence that says why."""
    if settings.run.device != "auto":
        device, why = machine.pick_device(settings.run.device), "that was asked for"
    else:
        gpu, why = on_this_machine(settings, threads, ranks.neighbours)
        if ranks.total(gpu) < ranks.size and gpu:
            gpu, why = False, "another rank does"
        device = torch.device("cuda" if gpu else "cpu")
    if device.type != "cuda" and (option := needs_gpu(settings)):
        remedy = "Turn it off, or use a GPU with --device cuda"
        raise UsageError(f"{option} needs a GPU, and this run is on the CPU, because {why}. {remedy}.")
    name = "GPU" if device.type == "cuda" else "CPU"
    return device, f"Using the {name}, because {why}." if settings.run.device == "auto" else ""


def on_this_machine(settings: Settings, threads: int, ranks_here: int) -> Choice:
    """Returns what `auto` takes here, for a run with this many threads in each of so many processes."""
    if not torch.cuda.is_available():
        return Choice(False, machine.gpu_fault())
    wanted = preference(settings, threads)  # first, as trying the GPU takes seconds
    if wanted.gpu and (fault := machine.gpu_fault()):
        return Choice(False, fault)
    if wanted.gpu and ranks_here > max(1, gpus := torch.cuda.device_count()):
        return Choice(False, f"{ranks_here} ranks cannot share {gpus} GPU(s)")
    return wanted


def preference(settings: Settings, threads: int) -> Choice:
    """Returns the device that would be faster for a run with this many threads, whether or not this machine has it."""
    if option := needs_gpu(settings):
        return Choice(True, f"{option} needs one")
    source = settings.source
    if source.device.type == "cuda":
        return Choice(True, "the env's tensors are there")
    actor = build_actor(settings.family, settings.config, source.spec, TORCH_CPU)
    flops, run, values = _flops(actor), settings.run, options.values(settings.config)
    envs = values.get("population") or run.num_envs or 1
    batch = values.get("batch_size") or values.get("minibatch") or envs
    reuse = values.get("replay_ratio") or values.get("epochs") or 0
    work = flops * (1 + 3 * reuse)  # for each step collected; a backward pass costs twice a forward one
    useful = threads if "population" in values else min(threads, _MOST_GAIN, max(2, batch // _ROWS_FOR_A_THREAD))
    on_cpu = work / (_CPU_FLOPS * useful)

    dense = values.get("net", "mlp") in ("mlp", "linear")
    widths = [width for width in tree_leaves(values.get("hidden")) if isinstance(width, int)]  # a user's may be None
    if actor._averaged_model and isinstance(module := actor._averaged_model.module, PlainMlp):
        dense, widths = True, [len(weight) for weight in module.parameters() if weight.ndim == 2]
    small = dense and max([*widths, math.prod(source.spec.shape)]) <= 64
    to_step, to_update = _LAUNCHES["small" if small else "dense" if dense else "other"]
    if values.get("memory"):  # two networks take two launches for each step of a sequence, either way
        to_step, to_update = to_step + 10, to_update + 8 * values.get("sequence_length", 0)
    each_step = to_step * _LAUNCH_SECONDS + _ROUND_TRIP_SECONDS * (not source.compiled)
    on_gpu = work / _GPU_FLOPS + each_step / envs + to_update * _LAUNCH_SECONDS * reuse / batch

    size = f"{flops:,} FLOP an observation with {envs:,} envs and batches of {batch:,}"
    if on_cpu < _CLEARLY * on_gpu:
        return Choice(False, f"{size} would not keep a GPU busy")
    seconds = min(run.seconds or math.inf, (run.steps or math.inf) * on_cpu)
    if seconds * (1 - on_gpu / on_cpu) < _START_SECONDS or (seconds == math.inf and on_cpu < 3 * on_gpu):
        return Choice(False, "the run is too short to repay the start of a GPU")
    return Choice(True, f"{size} can keep it busy")


@torch.no_grad()
def _flops(actor: Actor) -> int:
    """Returns the work of acting on one observation."""
    # Dense layers use each weight once, and the counter takes seconds to import.
    if actor.spec.kind == "vector" and not actor.spec.entities:
        return max(1, 2 * sum(part.numel() for part in tree_leaves(actor.state_dict()) if isinstance(part, Tensor)))
    from torch.utils.flop_counter import FlopCounterMode

    obs = torch.zeros(2, *actor.spec.shape, dtype=getattr(torch, actor.spec.dtype))
    with FlopCounterMode(display=False) as counter:
        actor.decide(obs, actor.blank_state(len(obs)))
    return max(1, counter.get_total_flops() // len(obs))
