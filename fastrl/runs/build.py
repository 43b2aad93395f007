"""From settings to an agent that is ready to iterate."""

import contextlib
from collections.abc import Iterator

import torch

from fastrl import machine
from fastrl.agents import family
from fastrl.agents.base import Agent, Context
from fastrl.errors import UsageError
from fastrl.graphs import Graphs
from fastrl.phases import Phases
from fastrl.ranks import Ranks
from fastrl.runs.config import RunConfig, Settings


def device_for(run: RunConfig) -> torch.device:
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
    tools = (phases or Phases(), Graphs(run.cuda_graphs, run.compile), ranks)
    context = Context(
        settings.source, run.num_envs or 1, run.seed, device, run.precision, threads, run.subprocesses, *tools
    )
    with machine.gpu_settings(device, run.precision):
        with machine.torch_threads(threads):
            agent = family(settings.agent).module().Agent(settings.config, context)
        with contextlib.closing(agent.env), machine.torch_threads(agent.threads):
            yield context, agent
