"""`tune`, and going on with a search. The arguments are checked before torch is loaded."""

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli_w

from fastrl.agents.registry import AGENTS, family, name_of, saved_agent
from fastrl.config import options as known
from fastrl.config.run import RunOptions
from fastrl.config.values import from_table, holds_code, read_file, to_table, user_path
from fastrl.errors import RunError, UsageError
from fastrl.runs import consent, folder, migrations, signals
from fastrl.runs.config import SHARED
from fastrl.runs.folder import EVENTS, TUNE
from fastrl.runs.start import Run
from fastrl.sweeps import cluster, local, plan
from fastrl.sweeps.job import HUNG
from fastrl.tuning.options import TuneConfig
from fastrl.tuning.results import JOURNAL, PLOT, RESULTS, TRIALS, Results

if TYPE_CHECKING:
    from fastrl.agents.api import Agent

REFUSED = ("steps", "target_return")
_FREE = ("format", "seconds", "jobs", "ray", "threads", "device")  # A search may be continued with others.


class Stopped(KeyboardInterrupt):
    """Ctrl-C, passed on once the search has been saved."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"the search is saved in {path}")
        self.path = path


def tune(
    env: Any,
    seconds: float = TuneConfig.seconds,
    *,
    agents: "Sequence[str | type[Agent]] | str | type[Agent] | None" = None,
    out: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Run:
    """Searches over agents and their settings, and returns the best run. Ctrl-C saves the search, then raises.

    Args:
        env: As `train` takes it.
        seconds: The wall time for all of it.
        agents: Names or classes. By default they are all the built-in ones that take the env and the options.
        out: The folder. If it holds the same search, that goes on until it has had `seconds` in all.
        options: `jobs` and `ray` as for a sweep, and any options of `train`, which are then held fixed.

    Returns:
        The winner, scored on fresh episodes. `summary["command"]` trains it again.

    Example:
        best = fastrl.tune("Acrobot-v1", seconds=10)
    """
    started = time.perf_counter()
    chosen: list[Any] = list(agents) if isinstance(agents, list | tuple) else [agents] if agents else []
    every = [family(agent).options for agent in chosen or AGENTS]
    given = {key.replace("-", "_"): x for key, x in (options | {"env": env}).items() if x is not None}
    for name in given.keys() - known.fields(TuneConfig, *SHARED, *every).keys():
        known.check({name: None}, TuneConfig, *SHARED, *every)
    for name in given.keys() & set(REFUSED):
        raise UsageError(f"tune looks for the best policy within --seconds, so it takes no {name}.")
    own = {name: given.pop(name, None) for name in ("jobs", "ray", "threads", "quiet")} | {"seconds": seconds}
    own = known.check(own, RunOptions, TuneConfig)
    if given.get("init"):  # so that `resume` finds it from any folder
        given["init"] = str(user_path(given["init"]).absolute())
    if not own.get("ray"):
        local.preload()
    return _search(chosen, given, own, user_path(out) if out else None, started)


def resume(path: Path, changes: dict[str, Any]) -> Run:
    """Goes on with a search that was stopped, with `changes`."""
    stored, changes = from_table(_stored(path)), dict(changes)
    del stored["format"]
    own = changes.pop("agent", None)
    agents = [saved_agent(name, own if ":" in name else None, path) for name in stored.pop("agents")]
    for agent in agents:
        consent.require_all(stored, changes, family(agent), path)
    if missing := [name for name, value in (stored | changes).items() if holds_code(value)]:
        raise UsageError(f"In {path}, {missing[0]} was Python code. Call fastrl.tune again, with this folder as out.")
    return tune(**stored | changes, agents=agents, out=path)


def _search(agents: list[Any], given: dict[str, Any], own: dict[str, Any], out: Path | None, started: float) -> Run:
    from fastrl.backend import distributed
    from fastrl.tuning import display, space, winner
    from fastrl.tuning.search import Search

    if distributed.launched() > 1:
        raise UsageError("tune starts its own processes, so run it without torchrun.")
    config = known.build(TuneConfig, own)
    spaces = space.spaces(agents, given | {"seconds": config.seconds / 2}, here=not config.ray)
    first = next(iter(spaces.values()))
    request = {"format": migrations.FORMAT, "agents": list(map(name_of, spaces))} | first.fixed | own | {"quiet": None}
    _require_same(out, request := to_table(request))
    gpu, needs_gpu = first.devices
    workers, threads = plan.share(config, own.get("threads"), plan.MOST_RUNS, gpu)

    with contextlib.ExitStack() as stack:
        if config.ray:
            stack.enter_context(cluster.connected(config.ray, threads, needs_gpu))
            workers = config.jobs or cluster.room(threads, gpu)
        path = out or folder.fresh_path("tune", first.env)
        results = Results(home := stack.enter_context(folder.RunFolder(path)))
        winner.remove(home, results.best())
        home.write(TUNE, tomli_w.dumps(request))
        consent.remember(request)

        def clock() -> float:
            return results.earlier_seconds + time.perf_counter() - started

        search = Search(path, spaces, results, workers, config.seconds, clock)
        title = f"Tuning {', '.join(spaces)} on {first.env} for {config.seconds:g} s, {workers} at once -> {path}"
        with signals.catching() as caught, display.watching(search, title, own.get("quiet", False)) as show:
            pool = cluster if config.ray else local
            for job, error in pool.run(
                search.waiting, path, workers, threads, lambda: bool(caught) or search.is_overdue()
            ):
                search.take(job, None if caught and error == HUNG else error)  # It may only have been slow to stop.
                show()
            results.save(clock())
        if caught:
            signals.pass_on(caught)
            raise Stopped(path)
        if not (best := results.best()):
            errors = dict.fromkeys(f"{leg.agent}: {leg.error}" for leg in results.legs[: len(spaces)])
            raise RunError("\n  ".join([f"All {len(results.legs)} trials in {path} failed.", *errors]))
        summary = winner.install(home, best, spaces[best.agent], None if config.ray else own.get("threads"))
        results.keep_only(search.needed())
        display.plot(path / PLOT, results.legs, summary["env"], summary["eval_return"])
    return Run(path, summary)


def _require_same(out: Path | None, request: dict[str, Any]) -> None:
    """Refuses a folder that holds a run, a sweep or another search, or files that this one would replace."""
    if out and not (out / TUNE).exists():
        folder.refuse_existing(out)
        if taken := [name for name in (TRIALS, RESULTS, JOURNAL, PLOT, EVENTS) if (out / name).exists()]:
            raise UsageError(f"{out} already holds {taken[0]}, which a search would replace. Choose another --out.")
    elif out:
        stored = _stored(out)
        for key in sorted((stored.keys() | request.keys()).difference(_FREE)):
            if (old := stored.get(key)) != (new := request.get(key)):
                raise UsageError(f"The search in {out} has {key} = {old!r}, not {new!r}. Choose another --out.")


def _stored(path: Path) -> dict[str, Any]:
    if (table := read_file(path / TUNE)).get("format") != migrations.FORMAT:
        raise UsageError(f"{path / TUNE} is damaged, or from a newer version of fastrl.")
    return table
