"""Checks that each agent's defaults learn a table of standard tasks in time: `make suite`.

An agent gets nothing but the env, a seed and the score. A seed passes if

- the run reaches the score within the row's seconds of training;
- its saved policy holds the score on fresh episodes, within noise; and
- trained on to twice as many steps, its last evaluation keeps nine tenths of its gain over random play.

A row passes on 4 of 5 seeds, or on 2 of 3 where it may take a minute or more. Each seed's result is saved as it ends,
and a later call does only the seeds that have no result for this code on this machine.

    python -m benchmarks.suite --agents ppo trpo --tasks Hopper Walker
"""

import argparse
import contextlib
import functools
import hashlib
import json
import math
import statistics
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

import fastrl
from benchmarks.common import cpu_name
from fastrl.backend import CPU, machine
from fastrl.envs.source import EnvSource, find
from fastrl.perf.cases import random_actions
from fastrl.runs.evaluate import evaluate
from fastrl.runs.files import replacing
from fastrl.runs.scoring import find_env, score

RESULTS = Path(__file__).with_name("suite-results")
FRESH_EPISODES = 50
KEPT_GAIN = 0.9


class Row(NamedTuple):
    agent: str
    task: str
    score: float
    seconds: float
    env: Any = None  # if it is not the task's name
    env_kwargs: dict[str, Any] | None = None

    @property
    def seeds(self) -> int:
        return 3 if self.seconds >= 60 or self in HELD_OUT else 5


def treasure_grid() -> gymnasium.Env:
    """Deep Sea as a user's env, so that no default can recognise it by its name."""
    return gymnasium.make("fastrl/DeepSea-v0", size=20)


_ON_POLICY = [
    ("Pendulum-v1", -200, 1),
    ("Acrobot-v1", -90, 3),
    ("LunarLander-v3", 200, 10),
    ("InvertedDoublePendulum-v5", 8000, 20),
    ("CartpoleSwingup-v1", 750, 30),
    ("BipedalWalker-v3", 280, 60),
    ("Hopper-v5", 3000, 60),
    ("HalfCheetah-v5", 4000, 60),
    ("Walker2d-v5", 3500, 90),
    ("Taxi-v3", 7, 10),
    ("CliffWalking-v1", -17, 10),
    ("MiniGrid-DoorKey-8x8-v0", 0.9, 20),
]
ROWS = [
    Row("dqn", "CartPole-v1", 475, 1),
    Row("dqn", "Acrobot-v1", -90, 3),
    Row("dqn", "FrozenLake-v1", 0.7, 3),
    Row("dqn", "MountainCar-v0", -120, 10),
    Row("dqn", "Taxi-v3", 7, 10),
    Row("dqn", "MiniGrid-DoorKey-5x5-v0", 0.9, 10),
    Row("dqn", "LunarLander-v3", 200, 15),
    Row("bootdqn", "Fruit-v0", 0.95, 2),
    Row("bootdqn", "DeepSea-v0, size 20", 0.9, 10, "DeepSea-v0", {"size": 20}),
    Row("bootdqn", "DeepSea as a user's env", 0.9, 10, treasure_grid),
    Row("bootdqn", "MountainCar-v0", -120, 20),
    Row("bootdqn", "MiniGrid-Dynamic-Obstacles-5x5-v0", 0.8, 20),
    Row("bootdqn", "CliffWalking-v1", -15, 10),
    Row("bootdqn", "MiniGrid-GoToObject-6x6-N2-v0", 0.8, 60),
    Row("bootdqn", "Taxi-v3", 7, 10),
    *(Row("trpo", *task) for task in _ON_POLICY),
    *(Row("ppo", *task) for task in _ON_POLICY),
    Row("ppo", "Fruit-v0", 0.9, 30),
    Row("ppo", "BallInCupCatch-v1", 800, 30),
    Row("ppo", "WalkerStand-v1", 800, 60),
    Row("ppo", "FishUpright-v1", 700, 60),
    Row("es", "Pendulum-v1", -200, 1),
    Row("es", "Acrobot-v1", -90, 3),
    Row("es", "Swimmer-v5", 300, 20),
    Row("es", "Fruit-v0", 0.9, 30),
    Row("es", "LunarLander-v3", 200, 40),
    Row("es", "InvertedDoublePendulum-v5", 8000, 40),
    Row("es", "Reacher-v5", -7, 40),
    Row("es", "CartpoleBalanceSparse-v1", 900, 30),
    Row("es", "MiniGrid-Empty-Random-6x6-v0", 0.9, 30),
    Row("es", "MiniGrid-DistShift2-v0", 0.9, 40),
]
# Their scores and times were written down before their first run. benchmarks/README.md names those that have been used
# in tuning since.
HELD_OUT = [
    Row("dqn", "MiniGrid-LavaGapS6-v0", 0.8, 20),
    Row("bootdqn", "FrozenLake8x8-v1", 0.7, 20),
    Row("ppo", "Pusher-v5", -40, 30),
    Row("trpo", "FingerSpin-v1", 500, 30),
    Row("dqn", "MiniGrid-DistShift1-v0", 0.9, 20),
    Row("ppo", "ReacherEasy-v1", 800, 60),
    Row("trpo", "PointMassEasy-v1", 600, 30),
    Row("es", "CheetahRun-v1", 200, 60),
    Row("dqn", "MiniGrid-Unlock-v0", 0.8, 60),
    Row("bootdqn", "MiniGrid-Empty-8x8-v0", 0.9, 20),
    Row("ppo", "FingerTurnEasy-v1", 500, 60),
    Row("trpo", "ReacherHard-v1", 500, 60),
    Row("es", "InvertedPendulum-v5", 950, 20),
    Row("ppo", "WalkerWalk-v1", 500, 90),
    Row("ppo", "LunarLanderContinuous-v3", 200, 30),
    Row("trpo", "Humanoid-v5", 600, 60),
    Row("dqn", "MiniGrid-LavaCrossingS9N1-v0", 0.7, 60),
    Row("ppo", "MiniGrid-SimpleCrossingS9N1-v0", 0.7, 60),
    Row("trpo", "WalkerRun-v1", 150, 60),
    Row("ppo", "HumanoidStandup-v5", 80_000, 60),
    Row("dqn", "Blackjack-v1", -0.08, 10),
    Row("bootdqn", "Catch-v0", 0.9, 10),
    Row("dqn", "MiniGrid-KeyCorridorS3R1-v0", 0.8, 60),
    Row("bootdqn", "MiniGrid-MultiRoom-N2-S4-v0", 0.6, 60),
    Row("trpo", "PendulumSwingup-v1", 600, 30),
    Row("trpo", "QuadrupedWalk-v1", 300, 90),
    Row("ppo", "CartpoleSwingupSparse-v1", 500, 60),
    Row("es", "CartpoleTwoPoles-v1", 250, 60),
    Row("dqn", "MiniGrid-DoorKey-6x6-v0", 0.9, 60),
    Row("bootdqn", "MiniGrid-LavaGapS7-v0", 0.8, 60),
    Row("ppo", "AcrobotSwingup-v1", 50, 60),
    Row("ppo", "MiniGrid-Empty-16x16-v0", 0.9, 60),
    Row("trpo", "SwimmerSwimmer6-v1", 250, 60),
    Row("es", "HopperStand-v1", 100, 60),
    Row("ppo", "QuadrupedRun-v1", 200, 90),  # CleanRL publishes 180 for its PPO
    Row("trpo", "PointMassHard-v1", 150, 60),  # and 143
    Row("ppo", "FetchReach-v4", -10, 60),
    Row("dqn", "MiniGrid-RedBlueDoors-6x6-v0", 0.8, 60),
    Row("bootdqn", "CliffWalkingSlippery-v1", -80, 20),
    Row("es", "BabyAI-GoToRedBallNoDists-v0", 0.8, 60),
    Row("ppo", "CartpoleThreePoles-v1", 170, 60),  # CleanRL publishes 165 for its PPO
    Row("trpo", "FishSwim-v1", 120, 90),  # and 88, which is little more than random play
    Row("ppo", "PointMaze_UMaze-v3", 120, 60),
    Row("dqn", "BabyAI-UnlockLocal-v0", 0.8, 60),
    Row("es", "MiniGrid-LavaGapS5-v0", 0.8, 60),
    Row("dqn", "BabyAI-PickupDist-v0", 0.8, 60),
    Row("bootdqn", "BabyAI-OpenDoorColor-v0", 0.8, 60),
    Row("ppo", "FingerTurnHard-v1", 250, 60),
    Row("ppo", "MiniGrid-FourRooms-v0", 0.5, 60),
    Row("trpo", "PointMaze_Medium-v3", 200, 60),
    Row("es", "MiniGrid-Dynamic-Obstacles-Random-5x5-v0", 0.8, 60),
    Row("ppo", "HopperHop-v1", 20, 90),  # CleanRL publishes 0.5 for its PPO
    Row("trpo", "PointMaze_Large-v3", 200, 60),
    Row("ppo", "MiniGrid-SimpleCrossingS11N5-v0", 0.7, 60),
    Row("dqn", "MiniGrid-KeyCorridorS3R3-v0", 0.8, 60),
    Row("bootdqn", "MiniGrid-Dynamic-Obstacles-8x8-v0", 0.8, 60),
    Row("es", "PointMaze_Open-v3", 200, 60),
]


class RandomPlay(fastrl.Actor):
    def act(self, obs, action_mask=None):
        return next(self.options)[: len(obs)]


def random_return(source: EnvSource) -> float:
    with contextlib.closing(source.make(20, seed=0)) as env:
        player = RandomPlay(random_actions(source.spec, env.num_envs), source.spec, CPU)
        return float(evaluate(player, env, env.num_envs, 30_000).returns.mean())


def holds(returns: np.ndarray, wanted: float) -> bool:
    """Returns whether the mean of the returns is at most two standard errors below the score."""
    return bool(returns.mean() + 2 * returns.std(ddof=1) / math.sqrt(len(returns)) >= wanted - 1e-6 * abs(wanted))


def keeps_its_gain(reached: float, later: float, random: float) -> bool:
    return later - random >= KEPT_GAIN * (reached - random)


def attempt(row: Row, seed: int, threads: int | None) -> dict[str, Any]:
    """Trains one seed of a row. Returns its figures, and under "missed" the first rule that it broke, or None."""
    env = row.env or row.task
    common = {"env": env, "env_kwargs": row.env_kwargs, "device": "cpu", "threads": threads, "quiet": True}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        try:
            run = fastrl.train(row.agent, seed=seed, target_return=row.score, seconds=row.seconds, out=folder, **common)
            first = run.summary
            result = {key: first[key] for key in ("train_seconds", "eval_seconds", "env_steps", "eval_return")}
            if first["stopped_by"] != "target" or first["train_seconds"] > row.seconds:
                return result | {"best_return": first["best_eval_return"], "missed": "time"}
            policy = fastrl.load(folder)
            with contextlib.closing(find_env(policy, env, row.env_kwargs)) as source:
                fresh = score(policy, source, FRESH_EPISODES, seed=10**6 + seed).returns
            with contextlib.closing(find(env, "auto", row.env_kwargs)) as source:
                random = random_return(source)
            later = fastrl.resume(folder, steps=2 * first["env_steps"], **common).summary["eval_return"]
        except fastrl.RunError as error:
            return {"missed": "error", "error": str(error)}
    missed = None if keeps_its_gain(row.score, later, random) else "later"
    result |= {"fresh_return": float(fresh.mean()), "later_return": later, "random_return": random}
    return result | {"missed": missed if holds(fresh, row.score) else "fresh"}


@functools.cache
def code_version() -> str:
    sources = sorted(Path(fastrl.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


class Results:
    """One file for each agent, with a line for each task and seed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        lines = (line for file in folder.glob("*.jsonl") for line in file.read_text(encoding="utf-8").splitlines())
        self.by_run = {(run["agent"], run["task"], run["seed"]): run for run in map(json.loads, lines)}

    def get(self, row: Row, seed: int) -> dict[str, Any]:
        return self.by_run.get((row.agent, row.task, seed), {})

    def add(self, row: Row, seed: int, result: dict[str, Any]) -> None:
        rounded = {key: round(value, 3) if isinstance(value, float) else value for key, value in result.items()}
        self.by_run[row.agent, row.task, seed] = {"agent": row.agent, "task": row.task, "seed": seed} | rounded
        lines = (json.dumps(run) + "\n" for key, run in sorted(self.by_run.items()) if key[0] == row.agent)
        self.folder.mkdir(parents=True, exist_ok=True)
        with replacing(self.folder / f"{row.agent}.jsonl") as partial:
            partial.write_text("".join(lines), encoding="utf-8")


def verdict(runs: list[dict[str, Any]], seeds: int) -> str:
    """Takes the results that a row has so far. It may miss on one of its seeds."""
    misses = sum(run["missed"] is not None for run in runs)
    return "FAIL" if misses > 1 else "pass" if len(runs) - misses >= max(1, seeds - 1) else "not run"


def _median_time(times: list[float]) -> str:
    return f"{statistics.median(times):.3g}".replace("inf", "missed") if times else ""


def table(rows: list[Row], results: Results, chosen_seeds: list[int] | None) -> str:
    lines = ["| Agent | Task | Score | Limit, s | Median, s | Seeds | Missed | Result |", "|---" * 8 + "|"]
    for row in rows:
        seeds = chosen_seeds or range(row.seeds)
        runs = [run for seed in seeds if (run := results.get(row, seed))]
        times = [math.inf if run["missed"] in ("time", "error") else run["train_seconds"] for run in runs]
        misses = [run["missed"] for run in runs if run["missed"]]
        outcome = verdict(runs, len(seeds)) if len(seeds) > 2 or not misses else "FAIL"
        cells = [row.agent, row.task, f"{row.score:,}", row.seconds, _median_time(times)]
        cells += [f"{len(runs) - len(misses)} of {len(runs)}", ", ".join(misses), outcome]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    passed = sum(line.endswith("| pass |") for line in lines)
    return "\n".join([*lines, "", f"{passed} of {len(rows)} rows pass."])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--agents", nargs="+", choices=sorted({row.agent for row in ROWS}))
    parser.add_argument("--tasks", nargs="+", help="only the tasks whose names hold one of these words")
    parser.add_argument("--held-out", action="store_true", help="run the tasks that no default was tuned on")
    parser.add_argument("--seeds", nargs="+", type=int, help="in place of 0 to 4, or 0 to 2; tune on seeds from 100")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder of results")
    parser.add_argument("--again", action="store_true", help="also repeat the seeds that have a result")
    parser.add_argument("--report", action="store_true", help="print the saved results and run nothing")
    args = parser.parse_args(argv)
    rows = [row for row in (HELD_OUT if args.held_out else ROWS) if row.agent in (args.agents or [row.agent])]
    rows = [row for row in rows if any(word.lower() in row.task.lower() for word in args.tasks or [""])]
    if not rows:
        parser.error("no row has such an agent and task")
    results = Results(args.out)
    setup = {"code": code_version(), "cpu": cpu_name()}
    setup["threads"] = args.threads or machine.usable_cpus()
    try:
        for row in () if args.report else rows:
            for seed in args.seeds or range(row.seeds):
                if args.again or not results.get(row, seed).items() >= setup.items():
                    results.add(row, seed, attempt(row, seed, args.threads) | setup)
                    print({key: x for key, x in results.get(row, seed).items() if key not in setup}, file=sys.stderr)
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
    print(table(rows, results, args.seeds))


if __name__ == "__main__":
    main()
