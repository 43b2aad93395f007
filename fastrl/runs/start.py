"""`train` and `resume`: set a run up, hand it to the loop, and put the process back as it was."""

import contextlib
import dataclasses
import os
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastrl.agents import family
from fastrl.errors import RunError, UsageError
from fastrl.runs.config import Settings, read_file, resolve

if TYPE_CHECKING:
    from fastrl.agents.base import Agent, Context
    from fastrl.phases import Phases
    from fastrl.runs.loop import Callback, Loop

# What a resumed run may change. The rest shaped the state in its checkpoint.
_BUDGETS = ("steps", "seconds", "target_return")
RESUME_OPTIONS = (
    *_BUDGETS,
    "eval_every",
    "eval_step_limit",
    "device",
    "precision",
    "cuda_graphs",
    "compile",
    "threads",
    "quiet",
)


@dataclasses.dataclass(frozen=True)
class Run:
    path: Path
    summary: dict[str, Any]  # the contents of summary.json


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, passed on once the run has been saved."""

    def __init__(self, run: Run) -> None:
        super().__init__(f"the run is saved in {run.path}")
        self.run = run


def train(
    agent: str,
    env: Any = None,
    *,
    config: str | os.PathLike[str] | None = None,
    callback: "Callback | None" = None,
    **options: Any,
) -> Run:
    """Trains an agent and writes its run folder. The keywords are the flags of `fastrl train`.

    `env` may also be a function that returns a Gymnasium env, and `net` one that returns a `torch.nn.Module`.
    `callback` gets each report as a dict, and stops the run by returning True. Ctrl-C saves, then raises as usual.
    """
    started = time.perf_counter()
    return _execute(resolve(agent, options | {"env": env}, config), started, callback, resuming=False)


def resume(path: str | os.PathLike[str], *, callback: "Callback | None" = None, **options: Any) -> Run:
    """Goes on from a run's checkpoint. `steps` and `seconds` are totals, and any new budget replaces all the old ones.

    A run whose `env` or `net` was a function needs that function again.
    """
    started, file = time.perf_counter(), Path(path, "config.toml")
    if not file.is_file():
        raise UsageError(f"{path} holds no run.")
    for name, value in options.items():
        if name not in (*RESUME_OPTIONS, "env_kwargs") and not callable(value):
            raise UsageError(f"resume can change {', '.join(RESUME_OPTIONS)}, but not {name}.")
    settings = resolve(str(read_file(file).get("agent")), options | {"out": path}, file)
    if any(options.get(name) is not None for name in _BUDGETS):
        dropped: dict[str, Any] = {name: None for name in _BUDGETS if options.get(name) is None}
        settings = dataclasses.replace(settings, run=dataclasses.replace(settings.run, **dropped))
    return _execute(settings, started, callback, resuming=True)


@contextlib.contextmanager
def build(settings: Settings, phases: "Phases | None" = None) -> Iterator[tuple["Context", "Agent"]]:
    """The agent of these settings, with torch held to its share of the threads."""
    from fastrl import machine
    from fastrl.agents.base import Context
    from fastrl.graphs import Graphs
    from fastrl.phases import Phases

    run = settings.run
    device, threads = machine.pick_device(run.device), run.threads or machine.usable_cpus()
    for_gpus = {"cuda_graphs": run.cuda_graphs, "compile": run.compile, "tf32": run.precision == "tf32"}
    for name, asked in for_gpus.items():
        if asked and device.type != "cuda":
            raise UsageError(f"{name} needs a GPU, and this run is on the CPU. Turn it off, or use --device cuda.")
    tools = (phases or Phases(), Graphs(run.cuda_graphs, run.compile))
    context = Context(
        settings.source, run.num_envs or 1, run.seed, device, run.precision, threads, run.subprocesses, *tools
    )
    with machine.gpu_settings(device, run.precision):
        with machine.torch_threads(threads):
            agent = family(settings.agent).module().Agent(settings.config, context)
        with contextlib.closing(agent.env), machine.torch_threads(agent.threads):
            yield context, agent


def _execute(settings: Settings, started: float, callback: "Callback | None", resuming: bool) -> Run:
    from fastrl.runs import archive, folder
    from fastrl.runs.clock import Clock
    from fastrl.runs.loop import Loop
    from fastrl.runs.progress import Progress

    run, name, clock = settings.run, settings.source.spec.name, Clock(started)
    with contextlib.ExitStack() as stack:
        if resuming:
            home = stack.enter_context(folder.RunFolder(Path(str(run.out))))
        elif run.out:
            folder.refuse_existing(Path(run.out))
        stack.enter_context(clock.listening())
        context, agent = stack.enter_context(build(settings))
        if not resuming:  # only now, so that a refused request leaves no folder behind
            path = Path(run.out) if run.out else folder.fresh_path(settings.agent, name)
            home = stack.enter_context(folder.RunFolder(path))
            folder.refuse_existing(path)
        loop = stack.enter_context(contextlib.closing(Loop(settings, context, agent, home, clock)))
        setup = f"{run.backend}, {context.device.type}, {agent.precision}"
        lines = [f"{settings.agent} on {name} ({setup}) -> {home.path}", settings.source.note]
        if resuming and (home.path / folder.CHECKPOINT).exists():
            loop.restore(archive.load(home.path / folder.CHECKPOINT, "checkpoint"))
            lines.append(f"Resuming at step {agent.env.steps:,}.")
            if run.backend != "native":
                lines.append(f"{run.backend} cannot save its envs, so their episodes restart.")
        elif resuming and (home.path / folder.SUMMARY).exists():
            raise UsageError(f"{home.path} has no {folder.CHECKPOINT}, so it cannot be resumed.")
        elif resuming:
            lines.append("The run was killed before its first checkpoint, so it starts again.")
        loop.check_budget()
        home.write_config(settings.table())
        with _catching_signals(loop) as caught:
            try:
                with Progress("\n".join(filter(None, lines)), run.quiet) as progress:
                    loop.run(progress, callback)
            except RunError:
                with contextlib.suppress(RunError):
                    home.write_summary(loop.summary())
                raise
            if metrics := folder.read_metrics(home.path):  # a signal may have come before the first report
                from fastrl.runs import curve  # the first step does not wait for matplotlib

                curve.draw(home.path / folder.CURVE, metrics, settings.table(), name)
            summary = loop.summary()
            home.write_summary(summary)
    if signal.SIGTERM in caught and signal.getsignal(signal.SIGTERM) is not signal.default_int_handler:
        signal.raise_signal(signal.SIGTERM)
    if caught:
        raise Interrupted(Run(home.path, summary))
    return Run(home.path, summary)


@contextlib.contextmanager
def _catching_signals(loop: "Loop") -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM stop the loop, so that it saves. A second one reaches the usual handler at once."""
    caught: list[int] = []

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def stop(number: int, _: object) -> None:
        loop.stopped = "signal"
        caught.append(number)
        restore()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield caught
    finally:
        restore()
