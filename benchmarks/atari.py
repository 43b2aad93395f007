"""Trains `dqn` on Atari with its defaults: `make atari`.

    atari   the 26 games of Atari-100k, three minutes each
    pong    the time to a score of 18, and what that policy scores in Gymnasium's Atari

With another device, time or preset, the results are only printed.
"""

import contextlib
import math
import multiprocessing
import resource
import tempfile
import time
from statistics import mean, median
from typing import Any, NamedTuple

import fastrl
from benchmarks import tables
from benchmarks.common import parser_for
from fastrl.backend import machine
from fastrl.envs.source import find
from fastrl.runs.scoring import score

EPISODES = 10

# fmt: off
# The scores of random play and of a human tester, as Wang et al. (2016) give them.
BASELINES = {
    "Alien": (227.8, 7127.7), "Amidar": (5.8, 1719.5), "Assault": (222.4, 742.0), "Asterix": (210.0, 8503.3),
    "BankHeist": (14.2, 753.1), "BattleZone": (2360.0, 37187.5), "Boxing": (0.1, 12.1), "Breakout": (1.7, 30.5),
    "ChopperCommand": (811.0, 7387.8), "CrazyClimber": (10780.5, 35829.4), "DemonAttack": (152.1, 1971.0),
    "Freeway": (0.0, 29.6), "Frostbite": (65.2, 4334.7), "Gopher": (257.6, 2412.5), "Hero": (1027.0, 30826.4),
    "Jamesbond": (29.0, 302.8), "Kangaroo": (52.0, 3035.0), "Krull": (1598.0, 2665.5),
    "KungFuMaster": (258.5, 22736.3), "MsPacman": (307.3, 6951.6), "Pong": (-20.7, 14.6),
    "PrivateEye": (24.9, 69571.3), "Qbert": (163.9, 13455.0), "RoadRunner": (11.5, 7845.0),
    "Seaquest": (68.4, 42054.7), "UpNDown": (533.4, 11693.2),
}
# fmt: on


class Job(NamedTuple):
    game: str
    seconds: int
    seed: int = 0
    target: int | None = None
    device: str = "cpu"
    preset: str = "tuned"


def attempt(job: Job) -> dict[str, Any]:
    """Trains in a new process, whose peak memory is then that of this run alone."""
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_train, (job, folder, time.time()))


def _train(job: Job, folder: str, launched: float) -> dict[str, Any]:
    options = {name: getattr(job, name) for name in ("seconds", "seed", "device", "preset")}
    options |= {"target_return": job.target} if job.target else {"eval_every": 0, "eval_episodes": EPISODES}
    summary = fastrl.train("dqn", f"{job.game}-v5", out=folder, quiet=True, **options).summary
    result = {key: summary[key] for key in ("eval_return", "env_steps", "train_seconds", "reached_target")}
    result["wall_seconds"] = time.time() - launched
    result["peak_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    if job.target and job.device == "cpu":
        with contextlib.closing(find(f"{job.game}NoFrameskip-v4", "gymnasium")) as source:
            result["gymnasium_return"] = float(score(fastrl.load(folder), source, EPISODES, job.seed).returns.mean())
    return result


def normalised(game: str, points: float) -> float:
    random, human = BASELINES[game]
    return (points - random) / (human - random)


def _points(x: float) -> str:
    return f"{x:,.0f}" if abs(x) >= 100 else f"{x:.1f}"


def games_rows(done):
    yield "Game", "Steps", "Score", "Normalised"
    shares = [normalised(job.game, run["eval_return"]) for job, run in done]
    for (job, run), share in zip(done, shares, strict=True):
        yield job.game, tables.number(run["env_steps"]), _points(run["eval_return"]), f"{share:.2f}"
    yield "**Median**", tables.number(median(run["env_steps"] for _, run in done)), "", f"**{median(shares):.2f}**"
    yield "Mean", "", "", f"{mean(shares):.2f}"


def pong_rows(done):
    checked = ["In Gymnasium"] * ("gymnasium_return" in done[0][1])
    yield "Seed", "Training, s", "Launch to exit, s", "Steps", "Score", *checked, "Peak memory, GB"
    for job, run in done:
        costs = run["train_seconds"] if run["reached_target"] else math.inf, run["wall_seconds"], run["env_steps"]
        scores = [_points(run[key]) for key in ("eval_return", "gymnasium_return") if key in run]
        yield job.seed, *map(tables.number, costs), *scores, tables.number(run["peak_gb"])


TABLES = [
    tables.Table("atari", [Job(game, 180) for game in BASELINES], attempt, games_rows),
    tables.Table("pong", [Job("Pong", 400, seed, target=18) for seed in (1, 2, 3)], attempt, pong_rows),
]
ON_GPU = TABLES[1]._replace(name="gpu-pong", jobs=[x._replace(device="cuda") for x in TABLES[1].jobs], device="cuda")


def main(argv: list[str] | None = None) -> None:
    parser, by_name = parser_for(__doc__), {table.name: table for table in TABLES}
    parser.add_argument("names", nargs="*", metavar="TABLE", help="by default, atari")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--seconds", type=int, help="of training in each run; for pong, its limit")
    parser.add_argument("--preset", choices=("tuned", "wide"), default="tuned")
    args = parser.parse_args(argv)
    if unknown := set(args.names) - set(by_name):
        parser.error(f"unknown tables: {', '.join(sorted(unknown))}")
    if args.seconds is not None and args.seconds < 1:
        parser.error(f"--seconds must be at least 1, not {args.seconds}")
    try:
        machine.pick_device(args.device)
    except fastrl.UsageError as error:
        parser.error(str(error))
    setup = {"device": args.device, "preset": args.preset} | ({"seconds": args.seconds} if args.seconds else {})
    for table in map(by_name.get, args.names or ["atari"]):
        tables.run(table.with_jobs([job._replace(**setup) for job in table.jobs])._replace(device=args.device))


if __name__ == "__main__":
    main()
