"""The commands that train."""

import contextlib
import dataclasses
import itertools
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import tomli_w

from fastrl.agents.registry import AGENTS, family
from fastrl.cli.flags import AgentFlag, parse, parse_agent
from fastrl.config import code, options
from fastrl.config.options import option
from fastrl.config.values import read_file, user_path
from fastrl.errors import RunError
from fastrl.runs import start
from fastrl.runs.config import SHARED, overridden, read_config, resolve
from fastrl.runs.folder import CONFIG, SWEEP, TUNE
from fastrl.runs.summary import describe_scores
from fastrl.sweeps import local, statistics
from fastrl.sweeps.plan import SweepConfig, read_grid
from fastrl.tuning import start as tuning
from fastrl.tuning.options import TuneConfig

if TYPE_CHECKING:
    from fastrl.sweeps.start import Sweep

_SET_BY_TUNE = ("eval_every", "eval_episodes", "max_eval_episodes")  # so `--help` does not show train's defaults


@dataclasses.dataclass
class TrainFlags:
    dry_run: bool = option(False, "Print the resolved settings, as config.toml would hold them, and train nothing.")


def train(args: Sequence[str]) -> None:
    """Train an agent."""
    agent, flags = parse_agent("train", str(train.__doc__), args, TrainFlags)
    if flags.pop("dry_run", False):
        file = flags.pop("config", None)
        with contextlib.closing(resolve(agent, flags, file)) as settings:
            from fastrl.runs.build import check_buildable, device_note

            check_buildable(settings)
            _printer(settings.run.quiet)(device_note(settings))
            print(tomli_w.dumps(settings.table()), end="")
    else:
        _report_run(lambda: start.train(agent, **flags), flags.get("quiet", False))


def tune(args: Sequence[str]) -> None:
    """Search over agents and their settings for the best policy within a time."""
    agents, shown = [family(name) for name in _peek(args, "--agents")], options.fields(*SHARED, TuneConfig)
    wants_help = {"-h", "--help"} & set(args)
    fields = options.fields(*(() if wants_help else (agent.options for agent in agents or AGENTS.values()))) | shown
    description = f"{tune.__doc__} Any option of `fastrl train` may be given too, and is then held fixed."
    taken = [x for x in fields.values() if not (wants_help and x.name in tuning.REFUSED)]
    flags = parse("tune", description, args, taken, hints=dict.fromkeys(_SET_BY_TUNE, ""))
    _report_search(lambda: tuning.tune(flags.pop("env", None), **flags), flags.get("quiet", False))


def resume(args: Sequence[str]) -> None:
    """Go on with a run, a sweep or a search."""
    description = (
        f"{resume.__doc__} Budgets are totals; a new one replaces all the old. Other options stay as they were."
    )
    fields = _resume_fields(args)
    flags = parse("resume", description, args, fields.values(), "dir", hints=dict.fromkeys(fields, ""))
    path, quiet = user_path(flags.pop("dir")), flags.get("quiet", False)
    if (path / TUNE).exists() and not (path / CONFIG).exists():
        return _report_search(lambda: tuning.resume(path, flags), quiet)
    if not (path / SWEEP).exists():
        return _report_run(lambda: start.resume(path, **flags), quiet)
    local.preload()
    from fastrl.sweeps import start as sweeps

    _report_sweep(sweeps.resume(path, flags, _printer(quiet)), quiet)


def _resume_fields(args: Sequence[str]) -> dict[str, dataclasses.Field]:
    """Returns the options that a resumed run may change or need again: of any built-in agent, or of `--agent`."""
    agents = [family(name) for name in _peek(args, "--agent")[:1]] or AGENTS.values()
    found = options.fields(AgentFlag)
    for config in (*SHARED, *(agent.options for agent in agents)):
        for name, field in options.fields(config).items():
            if field.metadata.get("resumable"):
                found.setdefault(name, field)
            elif options.takes_code(field):
                again = option(None, "The function that the run was given, as module:function.")
                found.setdefault(name, options.fields(dataclasses.make_dataclass("Code", [(name, str, again)]))[name])
    return found


def sweep(args: Sequence[str]) -> None:
    """Train over seeds and a grid of options, several runs at once."""
    agent, flags = parse_agent("sweep", str(sweep.__doc__), args, SweepConfig)
    if "grid" in flags:
        flags["grid"] = read_grid(flags["grid"])
    stored = read_config(file, agent) if (file := flags.pop("config", None)) else {}
    stored.pop("seed", None)
    if not (stored | flags).get("ray"):
        local.preload()
    from fastrl.sweeps import start as sweeps

    quiet = flags.get("quiet", False)
    _report_sweep(sweeps.sweep(agent, overridden(stored, flags) | flags, _printer(quiet)), quiet)


def _peek(args: Sequence[str], flag: str) -> list[str]:
    """Returns the values of a flag before the parse, as they decide which other flags there are."""
    words = [part for word in args for part in word.split("=", 1)]
    following = words[words.index(flag) + 1 :] if flag in words else []
    return list(itertools.takewhile(lambda word: not word.startswith("-"), following))


def _printer(quiet: bool) -> Callable[[str], None]:
    def say(line: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # the runs must still get to save
            print(line, file=sys.stderr, end="\n" if line else "")

    return (lambda _: None) if quiet else say


def _tell_how_to_go_on(path: Path, file: str) -> None:
    """The command names the user's agent and functions again, since their import must be asked for."""
    stored = read_file(path / file)
    settings = [*stored.items(), *(("agent", agent) for agent in stored.get("agents", ()))]
    named = [(key, x) for key, x in settings if code.is_reference(x) and "env" not in key]
    words = [word for key, reference in named for word in (f"--{key.replace('_', '-')}", reference)]
    print(f"Stopped and saved. To go on: {shlex.join(['fastrl', 'resume', str(path), *words])}", file=sys.stderr)


def _report_run(execute: Callable[[], start.Run], quiet: bool) -> None:
    try:
        run = execute()
    except start.Interrupted as interrupt:
        run = interrupt.run
    summary = run.summary
    if summary["ranks"] > 1 and os.environ["RANK"] != "0":
        return
    if summary["stopped_by"] == "signal":
        _tell_how_to_go_on(run.path, CONFIG)
    if not quiet:
        episodes = f"{summary['eval_episodes']:,} episode{'s' * (summary['eval_episodes'] != 1)}"
        scores = "" if summary["eval_return"] is None else f"{describe_scores(summary)} over {episodes}, after "
        usual = "Finished" if summary["updates"] else "Ended before the first update"
        ending = {"target": "Reached the target", "signal": "Stopped"}.get(summary["stopped_by"], usual)
        print(
            f"{ending}: {scores}{summary['env_steps']:,} steps "
            f"and {summary['train_seconds']:,.2f} s of training ({summary['steps_per_second']:,.0f} steps/s). "
            f"Saved in {run.path}"
        )


def _report_search(execute: Callable[[], start.Run], quiet: bool) -> None:
    try:
        run = execute()
    except tuning.Stopped as stop:
        return _tell_how_to_go_on(stop.path, TUNE)
    if not quiet:
        scores = f"{describe_scores(run.summary)} over {run.summary['eval_episodes']:,} fresh episodes"
        print(f"Best: {run.summary['agent']}, with {scores}. Saved in {run.path}")
        print(f"To repeat it:\n{run.summary['command']}")


def _report_sweep(done: "Sweep", quiet: bool) -> None:
    width = max((len(group["group"]) for group in done.groups), default=0)
    for group in () if quiet else done.groups:
        print(f"{group['group']:<{width}}  {statistics.describe(group)}")
    if len(done.groups) > 1 and not quiet:
        print(statistics.verdict(done.groups))
    if any(result["status"] == "unfinished" for result in done.results):
        _tell_how_to_go_on(done.path, SWEEP)
    if failed := [f"{result['run']}: {result['error']}" for result in done.results if result["error"]]:
        raise RunError("\n  ".join([f"{len(failed)} of the {len(done.results)} runs in {done.path} failed.", *failed]))
