"""The commands. Each takes the words after its name."""

import dataclasses
import json
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fastrl import options
from fastrl.cli.flags import parse, parse_agent
from fastrl.errors import RunError, UsageError
from fastrl.options import option
from fastrl.perf.options import BenchConfig, ProfileConfig
from fastrl.runs import start
from fastrl.runs.config import RunConfig, resolve


@dataclasses.dataclass
class FileFlag:
    config: str | None = option(None, "A TOML file of options. Flags win over it.")


def train(args: Sequence[str]) -> None:
    """Train an agent."""
    agent, flags = parse_agent("train", str(train.__doc__), args, RunConfig, FileFlag)
    _report(lambda: start.train(agent, **flags), flags.get("quiet", False))


def resume(args: Sequence[str]) -> None:
    """Go on from a run's checkpoint."""
    fields = [options.fields(RunConfig)[name] for name in start.RESUME_OPTIONS]
    flags = parse(
        "resume", f"{resume.__doc__} Budgets are totals; a new one replaces all the old.", args, fields, "dir"
    )
    _report(lambda: start.resume(flags.pop("dir"), **flags), flags.get("quiet", False))


def _report(execute: Callable[[], start.Run], quiet: bool) -> None:
    try:
        run = execute()
    except start.Interrupted as interrupt:
        run = interrupt.run
        print(f"Stopped and saved. To go on: fastrl resume {shlex.quote(str(run.path))}", file=sys.stderr)
    if not quiet:
        summary = run.summary
        score = "" if summary["eval_return"] is None else f"eval return {summary['eval_return']:,.2f} after "
        print(
            f"{'Reached the target' if summary['reached_target'] else 'Finished'}: "
            f"{score}{summary['env_steps']:,} steps "
            f"and {summary['train_seconds']:,.2f} s of training ({summary['steps_per_second']:,.0f} steps/s). "
            f"Saved in {run.path}"
        )


@dataclasses.dataclass
class EvalFlags:
    episodes: int = option(20, "Episodes to play (20).", low=1)
    seed: int = option(0, "Seeds the envs (0).", low=0)
    best: bool = option(False, "Take the policy that evaluated best, not the latest.")
    json: bool = option(False, "Print JSON.")


def _parse_into(
    config: type, command: Callable[..., None], name: str, args: Sequence[str], positional: str
) -> tuple[Any, Any]:
    flags = parse(name, str(command.__doc__), args, options.fields(config).values(), positional)
    return flags.pop(positional.removesuffix("...")), options.build(config, options.check(flags, config))


def evaluate(args: Sequence[str]) -> None:
    """Score a saved policy."""
    path, flags = _parse_into(EvalFlags, evaluate, "eval", args, "dir")
    from fastrl.runs.policy import score

    returns = score(path, flags.episodes, flags.seed, flags.best)
    result = {"episodes": len(returns), "mean_return": returns.mean(), "std_return": returns.std()}
    if flags.json:
        print(json.dumps(result | {"eval_return": returns.mean(), "returns": returns.tolist()}))
    else:
        spread = f"deviation {returns.std():,.2f}, from {returns.min():,.2f} to {returns.max():,.2f}"
        print(f"Mean return {returns.mean():,.2f} over {len(returns)} episodes ({spread})")


@dataclasses.dataclass
class EnvsFlags:
    match: str = option("", "List only the ids that hold this text.")


def envs(args: Sequence[str]) -> None:
    """List the env ids of each backend."""
    match = parse("envs", str(envs.__doc__), args, options.fields(EnvsFlags).values()).get("match", "")
    from fastrl.envs.source import catalogue

    for backend, ids in catalogue().items():
        for name in ids:
            if match.lower() in name.lower():
                print(f"{backend:<10} {name}")


def bench(args: Sequence[str]) -> None:
    """Measure the throughput of envs, samplers, noise, updates and whole loops."""
    names, config = _parse_into(BenchConfig, bench, "bench", args, "case...")
    if config.plot and not Path(config.plot).parent.is_dir():
        raise UsageError(f"Cannot write {config.plot}: its folder does not exist.")
    from rich.console import Console

    from fastrl.perf import cases, display
    from fastrl.perf.bench import run

    if config.list:
        for name, case in cases.catalogue(config.env, config.env_kwargs).items():
            print(f"{name:<22}{case.unit:<11}{case.env or '':<16}{'' if case.default else '(on request)'}".strip())
        return
    with Console(stderr=True).status("") as status:
        report = run(names, config, status.update)
    print(json.dumps(report, indent=2)) if config.json else display.print_bench(report)
    if config.plot:
        display.plot_bench(report, Path(config.plot))
    if slower := [result["case"] for result in report["results"] if result.get("slower")]:
        raise RunError(f"Slower than {config.compare}: {', '.join(dict.fromkeys(slower))}.")


def profile(args: Sequence[str]) -> None:
    """Show where a training loop spends its time, beside what this machine can do."""
    agent, flags = parse_agent("profile", str(profile.__doc__), args, RunConfig, FileFlag, ProfileConfig)
    file, trace, as_json = (flags.pop(name, None) for name in ("config", "trace", "json"))
    settings = resolve(agent, flags, file)
    from fastrl.perf import display
    from fastrl.perf.profile import run

    report = run(settings, settings.run.steps if "steps" in flags else None, trace)
    print(json.dumps(report, indent=2)) if as_json else display.print_profile(report)


COMMANDS = {"train": train, "resume": resume, "eval": evaluate, "envs": envs, "bench": bench, "profile": profile}
