"""What a process does in a run. A lone process leads; under torchrun, rank 0 leads and the others follow."""

import contextlib
import math
from pathlib import Path
from typing import Any

from fastrl.backend.distributed import Ranks
from fastrl.errors import RunError, UsageError
from fastrl.runs import archive, folder, signals
from fastrl.runs.board import Board
from fastrl.runs.build import build
from fastrl.runs.clock import Clock
from fastrl.runs.config import Settings
from fastrl.runs.loop import Callback, Loop
from fastrl.runs.progress import Progress

Ending = tuple[Path, dict[str, Any], list[int]]  # the folder, the summary, and the signal that was caught, if any

_EACH_RANKS_OWN = ("threads", "checkpoint_every", "checkpoint_seconds", "tensorboard")


def lead(settings: Settings, ranks: Ranks, clock: Clock, callback: Callback | None, resuming: bool) -> Ending:
    """Owns the run folder and runs the loop."""
    run, name = settings.run, settings.source.spec.name
    with contextlib.ExitStack() as stack:
        if resuming:
            home = stack.enter_context(folder.RunFolder(Path(str(run.out))))
        elif run.out:
            folder.refuse_existing(Path(run.out))
        board = stack.enter_context(contextlib.closing(Board(run.tensorboard)))
        stack.enter_context(clock.listening())
        context, agent = stack.enter_context(build(settings, ranks=ranks))
        if not resuming:  # only now, so that a refused request leaves no folder behind
            path = Path(run.out) if run.out else folder.fresh_path(settings.agent, name)
            home = stack.enter_context(folder.RunFolder(path))
            folder.refuse_existing(path)
        loop = stack.enter_context(contextlib.closing(Loop(settings, context, agent, home, clock, board)))
        setup = f"{run.backend}, {context.backend.device.type}, {agent.precision}" + f", {ranks.size} ranks" * (
            ranks.size > 1
        )
        lines = [f"{settings.agent} on {name} ({setup}) -> {home.path}", settings.source.note]
        state = _checkpoint(home.path) if resuming else None
        if state:
            loop.restore(state)
            lines.append(f"Resuming at step {agent.env.steps:,}.")
            if run.backend != "native":
                lines.append(f"{run.backend} cannot save its envs, so their episodes restart.")
        elif resuming:
            lines.append("The run was killed before its first checkpoint, so it starts again.")
        loop.check_budget()
        ranks.from_leader((settings.table(), state and state["agent"]))
        del state  # its tensors keep the old file mapped
        home.write_config(settings.table())
        with signals.catching(loop.interrupt) as caught:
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
    ranks.from_leader((home.path, summary))
    return home.path, summary, caught


def _checkpoint(path: Path) -> dict[str, Any] | None:
    if (path / folder.CHECKPOINT).exists():
        return archive.load(path / folder.CHECKPOINT, "checkpoint")
    if (path / folder.SUMMARY).exists():
        raise UsageError(f"{path} has no {folder.CHECKPOINT}, so it cannot be resumed.")
    return None


def follow(settings: Settings, ranks: Ranks) -> Ending:
    """Iterates for as long as the leader does, and touches no file."""
    with build(settings, ranks=ranks) as (context, agent):
        context.budget.steps = settings.run.steps or math.inf
        (leaders, state), own = ranks.from_leader(None), settings.table()
        for name in sorted((leaders.keys() | own.keys()).difference(_EACH_RANKS_OWN)):
            if leaders.get(name) != own.get(name):
                raise UsageError(f"Rank {ranks.rank} has {name} = {own.get(name)!r}, but rank 0 {leaders.get(name)!r}.")
        if state:
            agent.load_state_dict(state)
        with signals.catching() as caught:
            while not ranks.total(len(caught)):
                agent.iterate()
            path, summary = ranks.from_leader(None)
    return path, summary, caught
