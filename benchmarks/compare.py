"""How fastrl is timed beside something else. Each side has a process of its own, and the sides take turns."""

import contextlib
import itertools
import os
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.tables import ROOT, Table, number
from benchmarks.worker import Worker

# Every feature of a CPU with AVX2 that numba's kernels use. XLA has one switch for the same.
_AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2,+f16c,+lzcnt,+popcnt,+sse4.1,+sse4.2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


class Side(NamedTuple):
    """A function of this package that yields samples: numbers, or pairs of a training time and a wall time."""

    label: str
    function: str
    arguments: dict[str, Any]


class Contest(NamedTuple):
    """It makes a row for each of `ours` beside each of `others`."""

    unit: str
    ours: list[Side]
    others: tuple[Side, ...] = ()
    avx2: bool = False  # whether every compiler is held to AVX2


def _ways_to_run(side: Side, variables: dict[str, str]) -> list[dict[str, Any]]:
    """Returns the arguments of each `Worker` that measures a side. JAX's rates are taken on all cores and on one."""
    if not side.function.startswith("peers.compiled."):
        return [{"variables": variables}]
    python = Path(os.environ.get("JAX_PYTHON", ROOT / ".venv-jax/bin/python")).absolute()
    if not python.exists():
        raise FileNotFoundError(f"{python} does not exist. Run `make jax-peers`, or set JAX_PYTHON.")
    way = {"python": python, "variables": variables | {"PYTHONPATH": ""}}
    return [way, way | {"one_core": True}] if side.function.endswith("rates") else [way]


def take_turns(contest: Contest) -> list[list[Any]]:
    """Returns each side's samples. They are taken in turns, so that a drift in the machine's speed meets all sides."""
    with contextlib.ExitStack() as stack:
        groups = [
            [
                stack.enter_context(contextlib.closing(Worker(side.function, side.arguments, **way)))
                for way in _ways_to_run(side, _AVX2 if contest.avx2 else {})
            ]
            for side in (*contest.ours, *contest.others)
        ]
        waiting = list(itertools.chain(*groups))
        while waiting:
            waiting = [worker for worker in waiting if worker.sample()]
    ways = [[worker.samples for worker in group] for group in groups]
    return [max(samples, key=median) if len(samples) > 1 else samples[0] for samples in ways]


def _figure(samples: list[float], unit: str) -> str:
    figure = f"{number(median(samples))} {unit}".replace("missed s", "missed")
    if missed := samples.count(0):
        return f"{figure} ({missed} of {len(samples)} runs did not learn, and count as 0)"
    return figure + f" ({number(min(samples))} to {number(max(samples))})" * (len(samples) > 1)


def _row(title: str, unit: str, ours: list[float], label: str, theirs: list[float]) -> list[str]:
    if not theirs:
        return [title, _figure(ours, unit), "", ""]
    over, under = map(median, (ours, theirs) if unit.endswith("/s") else (theirs, ours))
    ratio = "" if "missed" in (number(over), number(under)) else f"**{number(over / under)}x**"
    return [title, _figure(ours, unit), f"{label}: {_figure(theirs, unit)}", ratio]


def rows(done):
    yield "", "fastrl", "Beside", "Ratio"
    for contest, samples in done:
        sides = [(side.label, some) for side, some in zip((*contest.ours, *contest.others), samples, strict=True)]
        ours, others = sides[: len(contest.ours)], sides[len(contest.ours) :]
        for (title, own), (label, theirs) in itertools.product(ours, others or [("", [])]):
            if isinstance(own[0], list):
                for i, name in enumerate((title, "The same, launch to exit")):
                    yield _row(name, contest.unit, [pair[i] for pair in own], label, [pair[i] for pair in theirs])
            else:
                yield _row(title, contest.unit, own, label, theirs)


def table(name: str, *contests: Contest) -> Table:
    return Table(name, contests, take_turns, rows)
