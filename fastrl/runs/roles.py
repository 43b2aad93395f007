"""What a process does in a run. A lone process leads; under torchrun, rank 0 leads and the others follow."""

import contextlib
import math
from pathlib import Path
from typing import Any, NamedTuple

from fastrl.backend.distributed import Ranks
from fastrl.config import options
from fastrl.errors import RunError, UsageError
from fastrl.runs import consent, curve, folder, outcome, policy_file, resuming, signals, warm_start
from fastrl.runs.build import build
from fastrl.runs.clock import Clock
from fastrl.runs.config import SHARED, Settings
from fastrl.runs.evaluator import Evaluator
from fastrl.runs.loop import Loop
from fastrl.runs.metrics import MetricsFile
from fastrl.runs.progress import Progress
from fastrl.runs.reports import Callback, Reports
from fastrl.runs.tensorboard import EventWriter


class Ending(NamedTuple):
    path: Path
    summary: dict[str, Any]
    signals: list[int]  # the one that was caught, if any


def lead(settings: Settings, ranks: Ranks, clock: Clock, callback: Callback | None, resume: bool) -> Ending:
    """Owns the run folder and runs the loop. A request that is refused leaves no folder behind, and changes none."""
    run, saved = settings.run, None
    with contextlib.ExitStack() as stack:
        if resume:
            home = stack.enter_context(folder.RunFolder(Path(str(run.out))))
            saved = resuming.read(home.path, settings)
        elif run.out:
            folder.refuse_existing(Path(run.out))
        events = stack.enter_context(contextlib.closing(EventWriter(run.tensorboard)))
        stack.enter_context(clock.listening())
        notes: list[str] = []
        context, agent = stack.enter_context(build(settings, ranks=ranks, say=notes.append))
        evaluator = stack.enter_context(contextlib.closing(Evaluator(settings, context, agent)))
        loop = Loop(settings, context, agent, evaluator, clock)
        notes += _restore(loop, saved)
        if not resume:
            path = Path(run.out) if run.out else folder.fresh_path(settings.agent, context.spec.name)
            home = stack.enter_context(folder.RunFolder(path))
            folder.refuse_existing(path)
        loop.check_budget(home.path)
        metrics = stack.enter_context(contextlib.closing(MetricsFile(home.path, keep=loop.rows)))
        ranks.from_leader((settings.table(), saved and saved.checkpoint and saved.checkpoint["agent"]))
        del saved  # its tensors keep the old file mapped
        home.write_config(settings.table())
        consent.remember(settings.table())
        heading = "\n".join([_title(loop, home.path), *filter(None, notes)])
        progress = Progress(heading, run.quiet, settings.env_options.info)
        with signals.catching(loop.interrupt) as caught:
            try:
                with progress:
                    loop.run(home.path, Reports(home.path, metrics, events, progress, callback))
            except RunError:
                with contextlib.suppress(RunError):
                    home.write_summary(outcome.summary(loop))
                raise
            curve.draw_run(home.path, settings.table(), settings.source.spec.name)
            summary = outcome.summary(loop)
            home.write_summary(summary)
    ranks.from_leader((home.path, summary))
    outcome.warn(loop)
    return Ending(home.path, summary, caught)


def _restore(loop: Loop, saved: resuming.SavedRun | None) -> list[str]:
    """Loads what the run starts from, if anything. Returns what the user should be told."""
    settings, agent, notes = loop.settings, loop.agent, [loop.settings.source.note]
    if saved and saved.checkpoint:
        with policy_file.fitting(f"The checkpoint in {settings.run.out} does not fit this network and env."):
            loop.restore(saved.checkpoint, saved.same_env)
        notes.append(f"Resuming at step {agent.env.steps:,}.")
        if settings.run.backend != "native":
            notes.append(f"{settings.run.backend} cannot save its envs, so their episodes restart.")
    elif saved:
        notes.append("The run ended before its first checkpoint, so it starts again.")
    if settings.run.init and not (saved and saved.checkpoint):
        warm_start.start(agent, settings)
        notes.append(f"Starting from the policy of {settings.run.init}.")
    if saved:
        loop.restore_best(saved.best, rescore=not saved.same_env or resuming.may_have_been_edited(settings))
    if not loop.evaluator.env:
        notes.append("Evaluation uses the training env, whose episodes restart each time.")
    return notes


def _title(loop: Loop, path: Path) -> str:
    setup = [loop.config.backend, loop.context.backend.device.type, loop.agent.precision]
    if loop.context.ranks.size > 1:
        setup.append(f"{loop.context.ranks.size} ranks")
    return f"{loop.settings.agent} on {loop.context.spec.name} ({', '.join(setup)}) -> {path}"


def follow(settings: Settings, ranks: Ranks) -> Ending:
    """Iterates for as long as the leader does, and writes no file."""
    with build(settings, ranks=ranks) as (context, agent):
        context.budget.steps = settings.run.steps or math.inf
        (leaders, state), own = ranks.from_leader(None), settings.table()
        local = options.marked("local", *SHARED, settings.family.options)
        for name in sorted((leaders.keys() | own.keys()).difference(local)):
            if leaders.get(name) != own.get(name):
                raise UsageError(f"Rank {ranks.rank} has {name} = {own.get(name)!r}, but rank 0 {leaders.get(name)!r}.")
        if state:
            agent.load_state_dict(state)
        elif settings.run.init:
            warm_start.start(agent, settings)
        with signals.catching() as caught:
            while not ranks.total(len(caught)):
                agent.iterate()
            path, summary = ranks.from_leader(None)
    return Ending(path, summary, caught)
