"""The commands that train."""

import collections
import contextlib
import os
import shlex
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fastrl.cli.flags import FileFlag, parse, parse_agent
from fastrl.config import options
from fastrl.errors import RunError
from fastrl.runs import start
from fastrl.runs.config import RunOptions, beneath, read_file
from fastrl.runs.folder import SWEEP
from fastrl.sweeps.plan import SweepConfig, read_grid

if TYPE_CHECKING:
    from fastrl.sweeps.start import Sweep


def train(args: Sequence[str]) -> None:
    """Train an agent."""
    agent, flags = parse_agent("train", str(train.__doc__), args, RunOptions, FileFlag)
    _report_run(lambda: start.train(agent, **flags), flags.get("quiet", False))


def resume(args: Sequence[str]) -> None:
    """Go on with a run or a sweep."""
    fields = [options.fields(RunOptions)[name] for name in start.RESUME_OPTIONS]
    description = f"{resume.__doc__} Budgets are totals; a new one replaces all the old."
    flags = parse("resume", description, args, fields, "dir")
    path, quiet = Path(flags.pop("dir")), flags.get("quiet", False)
    if not (path / SWEEP).exists():
        return _report_run(lambda: start.resume(path, **flags), quiet)
    from fastrl.sweeps import start as sweeps

    _report_sweep(sweeps.resume(path, flags, _teller(quiet)), quiet)


def sweep(args: Sequence[str]) -> None:
    """Train over seeds and a grid of options, several runs at once."""
    agent, flags = parse_agent("sweep", str(sweep.__doc__), args, SweepConfig, RunOptions, FileFlag)
    if "grid" in flags:
        flags["grid"] = read_grid(flags["grid"])
    stored = beneath(flags, read_file(file), agent, file) if (file := flags.pop("config", None)) else {}
    stored.pop("seed", None)
    from fastrl.sweeps import start as sweeps

    quiet = flags.get("quiet", False)
    _report_sweep(sweeps.sweep(agent, stored | flags, _teller(quiet)), quiet)


def _teller(quiet: bool) -> Callable[[str], None]:
    def say(line: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # the runs must still get to save
            print(line, file=sys.stderr)

    return (lambda _: None) if quiet else say


def _tell_how_to_go_on(path: Path) -> None:
    print(f"Stopped and saved. To go on: fastrl resume {shlex.quote(str(path))}", file=sys.stderr)


def _report_run(execute: Callable[[], start.Run], quiet: bool) -> None:
    try:
        run = execute()
    except start.Interrupted as interrupt:
        run = interrupt.run
    summary = run.summary
    if summary["ranks"] > 1 and os.environ["RANK"] != "0":
        return
    if summary["stopped_by"] == "signal":
        _tell_how_to_go_on(run.path)
    if not quiet:
        score = "" if summary["eval_return"] is None else f"eval return {summary['eval_return']:,.2f} after "
        ending = {"target": "Reached the target", "signal": "Stopped"}.get(summary["stopped_by"], "Finished")
        print(
            f"{ending}: {score}{summary['env_steps']:,} steps "
            f"and {summary['train_seconds']:,.2f} s of training ({summary['steps_per_second']:,.0f} steps/s). "
            f"Saved in {run.path}"
        )


def _report_sweep(done: "Sweep", quiet: bool) -> None:
    groups = collections.defaultdict(list)
    for result in done.results:
        if result["status"] == "finished":
            groups[result["run"].rpartition("/")[0] or result["summary"]["env"]].append(result["summary"])
    for name, summaries in () if quiet else groups.items():
        returns, seconds = ([summary[key] for summary in summaries] for key in ("eval_return", "train_seconds"))
        print(
            f"{name:<{max(map(len, groups))}}  median eval return {statistics.median(returns):,.2f} "
            f"({min(returns):,.2f} to {max(returns):,.2f}) over {len(returns)} seed(s), "
            f"median {statistics.median(seconds):,.1f} s of training"
        )
    if any(result["status"] == "unfinished" for result in done.results):
        _tell_how_to_go_on(done.path)
    if failed := [f"{result['run']}: {result['error']}" for result in done.results if result["error"]]:
        raise RunError("\n  ".join([f"{len(failed)} of the {len(done.results)} runs in {done.path} failed.", *failed]))
