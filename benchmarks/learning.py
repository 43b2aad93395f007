"""Figures from whole training runs, which count only if the agent learns.

This module uses fastrl's public names alone, so that it can measure the last release too.
"""

import json
import math
import tempfile
from pathlib import Path

from benchmarks.common import launch_seconds, launched_summary, summary


def _summary(agent, env, train=summary, **options):
    run = train(agent, env, device="cpu", **options)
    shown = {key: run[key] for key in ("seed", "env_steps", "train_seconds", "best_eval_return")}
    print("   ", agent, shown, flush=True)
    return run


def time_to_score(agent, env, score, seeds, seconds, **options):
    """Yields each seed's `train_seconds` and its time from launch to exit. A miss takes for ever."""
    summary(agent, env, device="cpu", seconds=1, **options)  # fills numba's cache
    for seed in range(seeds):
        run = _summary(agent, env, launched_summary, seed=seed, target_return=score, seconds=seconds, **options)
        yield (run["train_seconds"], run["wall_seconds"]) if run["reached_target"] else (math.inf, math.inf)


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
        command = ["-m", "fastrl", "sweep", agent, "--env", env, "--config", config, "--device", "cpu"]
        _summary(agent, env, steps=5000, **options)  # fills numba's cache, which lasts from one command to the next
        more = ["--steps", str(steps), "--out", Path(folder, "sweep"), "--seeds", *map(str, range(seeds))]
        seconds = launch_seconds(*command, *more)
        runs = [json.loads(path.read_text()) for path in Path(folder).rglob("summary.json")]
    learned = [run for run in runs if run["best_eval_return"] >= score]
    print(f"    {len(learned)} of {seeds} runs learned, in {seconds:.1f} s", flush=True)
    yield sum(run["env_steps"] for run in learned) / seconds
