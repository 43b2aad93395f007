"""From settings to an agent that is ready to iterate."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from fastrl.agents.api import Actor, Agent, Context
from fastrl.agents.registry import Family
from fastrl.backend import CPU, Backend, machine
from fastrl.backend.distributed import Ranks
from fastrl.backend.graphs import Graphs
from fastrl.envs.spec import Spec
from fastrl.errors import UsageError
from fastrl.nets.model import seeded
from fastrl.phases import Phases
from fastrl.runs import archive
from fastrl.runs.config import RunOptions, Settings
from fastrl.seeding import derive


def device_for(run: RunOptions) -> torch.device:
    """Returns the run's device, and refuses the options that it cannot serve."""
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
    """Gives the agent of these settings and its context, with torch held to the agent's share of the threads."""
    run, ranks = settings.run, ranks or Ranks()
    device, threads = device_for(run), run.threads or max(1, machine.usable_cpus() // ranks.neighbours)
    if device.type == "cuda":
        ranks.take_gpu()
    context = Context(
        source=settings.source,
        num_envs=run.num_envs or 1,
        seed=run.seed,
        backend=Backend.of(device, threads, Graphs(run.cuda_graphs, run.compile)),
        precision=run.precision,
        subprocesses=run.subprocesses,
        phases=phases or Phases(),
        ranks=ranks,
    )
    with machine.gpu_settings(device, run.precision):
        with machine.torch_threads(threads), _seeded_if_own(settings.family, run.seed):
            agent = settings.family.load()(settings.config, context)
        if settings.family.own:
            _check_own(agent)
        with contextlib.closing(agent.env), machine.torch_threads(agent.threads):
            yield context, agent


def check_buildable(settings: Settings, on_this_machine: bool) -> None:
    """Raises what a run would on building its network and, `on_this_machine`, on choosing its device."""
    if on_this_machine:
        device_for(settings.run)
    build_actor(settings.family, settings.config, settings.source.spec, CPU)


def build_actor(chosen: Family, config: Any, spec: Spec, backend: Backend) -> Actor:
    """Returns a new actor of an agent, to load saved state into."""
    with _seeded_if_own(chosen, 0):
        return chosen.load().Actor(config, spec, backend)


def _seeded_if_own(chosen: Family, seed: int) -> contextlib.AbstractContextManager:
    """A user's modules draw their first weights from torch's global generator, so it is seeded while they are built."""
    return seeded(derive(seed, "weights")) if chosen.own else contextlib.nullcontext()


def _check_own(agent: Agent) -> None:
    """Finds now the mistakes in a user's agent that would otherwise show only when it is first saved."""
    name = type(agent).__name__
    if not hasattr(agent, "context"):
        raise UsageError(f"{name}.__init__ must call super().__init__(options, context).")
    for part, how in (("env", "context.make_env()"), ("actor", "self.Actor(options, context.spec, context.backend)")):
        if not hasattr(agent, part):
            raise UsageError(f"{name}.__init__ must set self.{part}, as in self.{part} = {how}.")
    state = agent.actor.state_dict()
    unsaved = [key for key, part in vars(agent.actor).items() if isinstance(part, torch.nn.Module)]
    if unsaved and not state:
        raise UsageError(f"{type(agent.actor).__name__} saves nothing. Name its state, as in saved = {tuple(unsaved)}.")
    archive.check({"actor": state, "agent": agent.state_dict()})
