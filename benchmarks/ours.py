"""fastrl's side of each comparison. Every function yields samples."""

import json
import math
import tempfile
import time
from pathlib import Path

from benchmarks.common import launch_seconds, summary, windows
from fastrl.perf import cases, ceilings
from fastrl.runs.build import build
from fastrl.runs.config import resolve


def _built(agent, env, **options):
    return build(resolve(agent, {"env": env, "device": "cpu"} | options))


def _launch(command, agent, env, *flags, **options):
    """Runs a command of fastrl's. Returns its time from launch to exit, and the summaries of its runs."""
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.toml")
        config.write_text("".join(f"{name} = {json.dumps(value)}\n" for name, value in options.items()))
        flags = ["--env", env, "--config", config, "--device", "cpu", "--out", Path(folder, "out"), *flags]
        seconds = launch_seconds("-m", "fastrl", command, agent, *flags)
        return seconds, [json.loads(path.read_text()) for path in Path(folder).rglob("summary.json")]


def rates(agent, env, steps, score, seeds=5, **options):
    """Yields the steps per second of each seed's whole run, or 0 if none of its evaluations reached the score."""
    for seed in range(seeds):
        run = summary(agent, env, seed=seed, steps=steps, **options)
        yield run["steps_per_second"] if run["best_eval_return"] >= score else 0


def sweep_rate(agent, env, steps, score, seeds, **options):
    """Yields the steps of a sweep's runs that reached the score, over the command's time from launch to exit."""
    summary(agent, env, steps=5000, **options)  # fills numba's cache
    seconds, runs = _launch("sweep", agent, env, "--seeds", *map(str, range(seeds)), steps=steps, **options)
    yield sum(run["env_steps"] for run in runs if run["best_eval_return"] >= score) / seconds


def time_to_score(agent, env, score, seeds, seconds=120, **options):
    """Yields each seed's `train_seconds` and its time from launch to exit. A miss takes for ever."""
    summary(agent, env, seconds=1, **options)  # fills numba's cache
    for seed in range(seeds):
        wall, (run,) = _launch(
            "train", agent, env, "--quiet", seed=seed, target_return=score, seconds=seconds, **options
        )
        yield (run["train_seconds"], wall) if run["reached_target"] else (math.inf, math.inf)


def loop_rates(agent, env, **options):
    """Yields the steps per second of stretches of one run."""
    with cases.training(agent, {"env": env} | options, True, cases.Scale(device="cpu")) as work:
        yield from windows(work)


def bare_rates(agent, env):
    """Yields the steps per second of as many envs as the agent has, with random actions and no agent."""
    with _built(agent, env) as built, ceilings.bare_env(*built) as work:
        yield from windows(work)


def sac_update_rates(width, updates):
    """Yields the updates per second of the paper's SAC on Pendulum, with so many updates after each step."""
    sizes = {"hidden": (width, width), "critic_hidden": (width, width), "replay_ratio": 256 * updates}
    with _built("sac", "Pendulum-v1", preset="classic", **sizes) as (_, agent):
        cases.warm_up(agent)

        def work():
            before = agent.updates
            agent.iterate()
            return agent.updates - before

        yield from windows(work)


def update_milliseconds(agent, env, **options):
    """Each update gets a fresh batch, whose collection is not timed."""
    with _built(agent, env, **options) as (_, trained):
        trained.iterate()
        for _ in range(7):
            trained.collect()
            start = time.perf_counter()
            trained.learn()
            yield 1e3 * (time.perf_counter() - start)


_FIRST_UPDATE = """
import os, sys
from fastrl.runs import loop
from fastrl.runs.config import resolve
from fastrl.runs.build import build
with build(resolve(sys.argv[1], {"env": sys.argv[2], "device": "cpu"})) as (_, agent):
    while not agent.updates:
        agent.iterate()
    os._exit(0)
"""


def first_update_seconds(agent, env, cold):
    """Yields the time from launching Python to the end of the first update. Cold means that nothing is compiled."""
    with tempfile.TemporaryDirectory() as empty:
        for launch in range(1 if cold else 4):
            seconds = launch_seconds("-c", _FIRST_UPDATE, agent, env, **{"NUMBA_CACHE_DIR": empty} if cold else {})
            if cold or launch:
                yield seconds
