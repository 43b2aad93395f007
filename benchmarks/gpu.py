"""Checks and times a GPU in under ten minutes, and prints one table to paste into a bug report: `make gpu`.

Each part has a process of its own, because a CUDA error spoils the process in which it happens.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fastrl
from fastrl.backend import machine

_WIDE = {"preset": "wide", "hidden": (64, 64)}
WORKLOADS = {
    "es, CartPole, wide": ("es", "CartPole-v1", _WIDE),
    "ppo, Pendulum, wide": ("ppo", "Pendulum-v1", _WIDE),
    "trpo, Pendulum, wide": ("trpo", "Pendulum-v1", _WIDE),
    "dqn, CartPole, wide": ("dqn", "CartPole-v1", _WIDE),
    "dqn, CartPole": ("dqn", "CartPole-v1", {}),
    "dqn, Pong": ("dqn", "Pong-v5", {"eval_episodes": 1}),
}
MODES = {"cpu": {"device": "cpu"}, "eager": {"device": "cuda"}, "graphs": {"device": "cuda", "cuda_graphs": True}}
TRAINING_SECONDS, SECONDS_FOR_A_RUN, SECONDS_FOR_TESTS, SECONDS_IN_ALL = 6, 90, 240, 570


def measure(workload: str, mode: str, seconds: float = TRAINING_SECONDS) -> dict[str, float]:
    """Returns the steps per second of a whole run, its warm-up and captures included, and its last return."""
    agent, env, options = WORKLOADS[workload]
    with tempfile.TemporaryDirectory() as out:
        summary = fastrl.train(agent, env, seconds=seconds, out=out, quiet=True, **options, **MODES[mode]).summary
    return {"rate": summary["env_steps"] / summary["train_seconds"], "return": summary["eval_return"]}


def run(arguments: list[str], seconds: float) -> tuple[bool, str]:
    """Runs a Python module. Returns whether it succeeded in time, and what it wrote."""
    if seconds < TRAINING_SECONDS:
        return False, "Not run, as the ten minutes were over."
    try:
        command, root = [sys.executable, "-m", *arguments], Path(__file__).parents[1]
        result = subprocess.run(command, capture_output=True, text=True, timeout=seconds, cwd=root)
    except subprocess.TimeoutExpired:
        return False, f"Stopped after {seconds:.0f} s."
    return not result.returncode, (result.stderr + result.stdout).strip() or f"Exit status {result.returncode}."


def report() -> tuple[str, bool]:
    """Returns the report, and whether everything passed."""
    deadline = time.monotonic() + SECONDS_IN_ALL
    tests = "pytest -q -m cuda --tb=line --numprocesses 4 -p no:benchmark tests/gpu".split()
    passed, output = run(tests, SECONDS_FOR_TESTS)
    failures = [line for line in output.splitlines() if line.startswith(("FAILED", "ERROR"))]
    lines = ["| Steps/s (return) | CPU | GPU, eager | GPU, graphs |", "|---|--:|--:|--:|"]
    for workload in WORKLOADS:
        cells = [workload]
        for mode in MODES:
            print(f"{workload}: {mode}", file=sys.stderr, flush=True)
            seconds = min(SECONDS_FOR_A_RUN, deadline - time.monotonic())
            ran, said = run(["benchmarks.gpu", "--measure", workload, mode], seconds)
            last = said.splitlines()[-1]
            cells.append("{rate:,.0f} ({return:.4g})".format_map(json.loads(last)) if ran else "FAILED")
            failures += [] if ran else [f"{workload}, {mode}: {last}"]
        lines.append(f"| {' | '.join(cells)} |")
    lines.append(f"| Tests | | {'passed' if passed else 'FAILED'} | {output.splitlines()[-1]} |")
    return "\n".join([*lines, "", *failures]), passed and not failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", nargs=2, metavar=("WORKLOAD", "MODE"), help="do one run, and print it as JSON")
    if one := parser.parse_args().measure:
        return print(json.dumps(measure(*one)))
    try:
        device = machine.pick_device("cuda")
    except fastrl.UsageError as error:
        parser.error(str(error))
    text, passed = report()
    setup = machine.hardware(device) | machine.versions()
    print(", ".join(f"{name} {value}" for name, value in setup.items()), text, sep="\n\n")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
