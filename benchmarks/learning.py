"""Figures from whole training runs, which count only if the agent learns.

This module uses fastrl's public names alone, so that it can measure the last release too.
"""

import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fastrl


def _summary(agent, env, **options):
    with tempfile.TemporaryDirectory() as out:
        summary = fastrl.train(agent, env, out=out, device="cpu", quiet=True, **options).summary
    shown = {key: summary[key] for key in ("seed", "env_steps", "train_seconds", "best_eval_return")}
    print("   ", agent, shown, flush=True)
    return summary


def time_to_score(agent, env, score, seeds, seconds, **options):
    """Yields each seed's `train_seconds`, the final save included. A run that misses the score takes for ever."""
    for seed in range(seeds):
        run = _summary(agent, env, seed=seed, target_return=score, seconds=seconds, **options)
        yield run["train_seconds"] if run["reached_target"] else math.inf


def rates(agent, env, steps, score, seeds=5, **options):
    """Yields each seed's `steps_per_second`, or 0 if none of its evaluations reached the score."""
    for seed in range(seeds):
        run = _summary(agent, env, seed=seed, steps=steps, **options)
        yield run["steps_per_second"] if run["best_eval_return"] >= score else 0


def sweep_rate(agent, env, steps, score, seeds, **options):
    """Yields the steps of a sweep's runs that reached the score, over the command's time from launch to exit."""
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.toml")
        config.write_text("".join(f"{name} = {json.dumps(value)}\n" for name, value in options.items()))
        command = [sys.executable, "-m", "fastrl", "sweep", agent, "--env", env, "--config", config, "--device", "cpu"]
        _summary(agent, env, steps=5000, **options)  # fills numba's cache, which lasts from one command to the next
        start = time.perf_counter()
        more = ["--steps", str(steps), "--out", Path(folder, "sweep"), "--seeds", *map(str, range(seeds))]
        subprocess.run([*command, *more], check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start
        runs = [json.loads(path.read_text()) for path in Path(folder).rglob("summary.json")]
    learned = [run for run in runs if run["best_eval_return"] >= score]
    print(f"    {len(learned)} of {seeds} runs learned, in {seconds:.1f} s", flush=True)
    yield sum(run["env_steps"] for run in learned) / seconds
