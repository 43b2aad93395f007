"""The commands that look at this machine: which envs it has, and how fast it is."""

import contextlib
import dataclasses
import json
from collections.abc import Sequence

from fastrl.cli.flags import parse, parse_agent, parse_into
from fastrl.config import options
from fastrl.config.options import option
from fastrl.errors import RunError
from fastrl.perf.options import BenchConfig, ProfileConfig
from fastrl.runs.config import resolve
from fastrl.runs.files import output_path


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
    names, config = parse_into(BenchConfig, "bench", str(bench.__doc__), args, "case...")
    picture = output_path(config.plot, ".png", ".svg", ".pdf") if config.plot else None
    from rich.console import Console

    from fastrl.perf import cases, display
    from fastrl.perf.bench import run

    if config.list:
        for name, case in cases.catalogue(config.env, config.env_kwargs, config.agent).items():
            print(f"{name:<22}{case.unit:<11}{case.env or '':<16}{'' if case.default else '(on request)'}".strip())
        return
    with Console(stderr=True).status("") as status:
        report = run(names, config, status.update)
    print(json.dumps(report, indent=2)) if config.json else display.print_bench(report)
    if picture:
        display.plot_bench(report, picture)
    if slower := [result["case"] for result in report["results"] if result.get("slower")]:
        raise RunError(f"Slower than {config.compare}: {', '.join(dict.fromkeys(slower))}.")


def profile(args: Sequence[str]) -> None:
    """Show where a training loop spends its time, beside what this machine can do."""
    agent, flags = parse_agent("profile", str(profile.__doc__), args, ProfileConfig)
    file, trace, as_json = (flags.pop(name, None) for name in ("config", "trace", "json"))
    settings = resolve(agent, flags, file)
    from fastrl.perf import display
    from fastrl.perf.profile import run

    with contextlib.closing(settings):
        report = run(settings, settings.run.steps if "steps" in flags else None, trace)
    print(json.dumps(report, indent=2)) if as_json else display.print_profile(report)
