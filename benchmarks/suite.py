"""Checks that each agent's defaults learn a table of standard tasks in time: `make suite`.

An agent gets nothing but the env, a seed and the score. A seed passes if

- the run reaches the score within the row's seconds of training;
- its saved policy holds the score on fresh episodes, within noise; and
- trained on to twice as many steps, its last evaluation keeps nine tenths of its gain over random play.

A row passes on 4 of 5 seeds, or on 2 of 3 where it may take a minute or more. A choice of rows, seeds or threads is
only printed, and leaves the published table as it is.

    python -m benchmarks.suite --agents ppo trpo --tasks Hopper Walker
"""

import contextlib
import math
import statistics
import tempfile
import warnings
from typing import Any, NamedTuple

import numpy as np

import fastrl
from benchmarks import tables
from benchmarks.common import grouped, parser_for
from fastrl.backend import CPU
from fastrl.envs.source import EnvSource, find
from fastrl.perf.cases import random_actions
from fastrl.runs.evaluate import evaluate
from fastrl.runs.scoring import find_env, score

FRESH_EPISODES = 50
KEPT_GAIN = 0.9


class Row(NamedTuple):
    agent: str
    task: str
    score: float
    seconds: float
    env: str | None = None  # if it is not the task's name
    env_kwargs: dict[str, Any] | None = None

    @property
    def source(self) -> dict[str, Any]:
        return {"env": self.env or self.task, "env_kwargs": self.env_kwargs}

    @property
    def seeds(self) -> int:
        return 3 if self.seconds >= 60 or self in HELD_OUT else 5


class Job(NamedTuple):
    row: Row
    seed: int
    threads: int | None = None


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
    Row("bootdqn", "DeepSea as a user's env", 0.9, 10, "benchmarks.tasks:treasure_grid"),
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


def attempt(job: Job) -> dict[str, Any]:
    """Trains one seed of a row. Returns its figures, and under "missed" the first rule that it broke, or None."""
    row, seed, threads = job
    env, common = row.source["env"], row.source | {"device": "cpu", "threads": threads, "quiet": True}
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


def verdict(runs: list[dict[str, Any]], seeds: int) -> str:
    """Takes the results that a row has so far. Of three seeds or more, it may miss on one."""
    misses, allowed = sum(run["missed"] is not None for run in runs), seeds > 2
    return "FAIL" if misses > allowed else "pass" if len(runs) - misses >= seeds - allowed else "not run"


def table(name: str, chosen: list[Row], seeds: list[int] | None = None, threads: int | None = None) -> tables.Table:
    def rows(done):
        yield "Agent", "Task", "Score", "Limit, s", "Median, s", "Seeds", "Missed", "Result"
        by_row, verdicts = grouped(done, lambda job: job.row[:2]), []
        for row in chosen:
            if runs := by_row.get(row[:2]):
                times = [math.inf if run["missed"] in ("time", "error") else run["train_seconds"] for run in runs]
                misses = [run["missed"] for run in runs if run["missed"]]
                verdicts.append(verdict(runs, len(seeds) if seeds else row.seeds))
                cells = tables.number(statistics.median(times)), f"{len(runs) - len(misses)} of {len(runs)}"
                yield row.agent, row.task, f"{row.score:,}", row.seconds, *cells, ", ".join(misses), verdicts[-1]
        yield "**All**", *[""] * 6, f"**{verdicts.count('pass')} of {len(verdicts)}**"

    jobs = [Job(row, seed, threads) for row in chosen for seed in seeds or range(row.seeds)]
    return tables.Table(name, jobs, attempt, rows)


TABLE, HELD_OUT_TABLE = table("suite", ROWS), table("held-out", HELD_OUT)


def main(argv: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--agents", nargs="+", choices=sorted({row.agent for row in ROWS}))
    parser.add_argument("--tasks", nargs="+", help="only the tasks whose names hold one of these words")
    parser.add_argument("--held-out", action="store_true", help="run the held-out tasks")
    parser.add_argument("--seeds", nargs="+", type=int, help="in place of 0 to 4, or 0 to 2; tune on seeds from 100")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--again", action="store_true", help="also repeat the seeds that have a result")
    args = parser.parse_args(argv)
    whole, rows = (HELD_OUT_TABLE, HELD_OUT) if args.held_out else (TABLE, ROWS)
    rows = [row for row in rows if row.agent in (args.agents or [row.agent])]
    rows = [row for row in rows if any(word.lower() in row.task.lower() for word in args.tasks or [""])]
    if not rows:
        parser.error("no row has such an agent and task")
    chosen = table(whole.name, rows, args.seeds, args.threads)
    tables.run(chosen._replace(published=chosen.jobs == whole.jobs), args.again)


if __name__ == "__main__":
    main()
