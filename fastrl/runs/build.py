"""From settings to an agent that is ready to iterate."""

import contextlib
from collections.abc import Iterator

import torch

from fastrl.agents.api import Agent, Context
from fastrl.agents.registry import family
from fastrl.backend import Backend, machine
from fastrl.backend.distributed import Ranks
from fastrl.backend.graphs import Graphs
from fastrl.errors import UsageError
from fastrl.phases import Phases
from fastrl.runs.config import RunOptions, Settings


def device_for(run: RunOptions) -> torch.device:
    device = machine.pick_device(run.device)
    for_gpus = {"cuda_graphs": run.cuda_graphs, "compile": run.compile, "tf32": run.precision == "tf32"}
    for name, asked in for_gpus.items():
        if asked and device.type != "cuda":
            raise UsageError(f"{name} needs a GPU, and this run is on the CPU. Turn it off, or use --device cuda.")
    return device


@contextlib.contextmanager
def build(
    settings: Settings, phases: Phases | None = None, ranks: Ranks | None = None
) -> Iterator[tuple[Context, Agent]]:
    """The agent of these settings, with torch held to its share of the threads."""
    run, ranks = settings.run, ranks or Ranks()
    device, threads = device_for(run), run.threads or max(1, machine.usable_cpus() // ranks.neighbours)
    if device.type == "cuda":
        ranks.take_gpu()
    backend = Backend.of(device, threads, Graphs(run.cuda_graphs, run.compile))
    context = Context(
        settings.source,
        run.num_envs or 1,
        run.seed,
        backend,
        run.precision,
        run.subprocesses,
        phases or Phases(),
        ranks,
    )
    with machine.gpu_settings(device, run.precision):
        with machine.torch_threads(threads):
            agent = family(settings.agent).load()(settings.config, context)
        with contextlib.closing(agent.env), machine.torch_threads(agent.threads):
            yield context, agent
