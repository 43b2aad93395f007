"""Trains `dqn` on Atari with its defaults, and rewrites its tables in benchmarks/README.md: `make atari`.

Each run's result is saved as it ends. A later call does only the runs that have no result at the present settings, so
the command can be stopped and continued.

    games      the 26 games of Atari-100k, three minutes each (about an hour and a half)
    pong       the time to a score of 18, and what that policy scores in Gymnasium's Atari (a quarter of an hour)
    five       five games that the defaults were tuned on, five minutes each for three seeds (an hour and a half)
    ablation   three games with one part of the agent changed, two minutes each (45 minutes)

Another device, time or preset has results of its own. Its tables are printed, and the README's stay as they are.
"""

import contextlib
import hashlib
import json
import math
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

import fastrl
from benchmarks.common import cpu_name, parser_for
from benchmarks.report import PAGE, fill
from fastrl.backend import machine
from fastrl.envs.source import find
from fastrl.runs.config import resolve
from fastrl.runs.files import replacing
from fastrl.runs.scoring import score

RESULTS = Path(__file__).with_name("atari-results.jsonl")
EPISODES, SEEDS, PONG_SCORE = 10, range(1, 4), 18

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
FIVE = ("Breakout", "Boxing", "Seaquest", "Qbert", "BattleZone")
ABLATED_GAMES = ("Pong", "Breakout", "Seaquest")
ABLATED_AGENT = {"replay": "uniform"}  # what each row then changes in one part
CHANGES: dict[str, dict[str, Any]] = {
    "": {},
    "--no-double": {"double": False},
    "--no-dueling": {"dueling": False},
    "--replay proportional": {"replay": "proportional"},
    "--replay rank": {"replay": "rank"},
    "--quantiles 0": {"quantiles": 0},
}


class Job(NamedTuple):
    study: str
    game: str
    seconds: float
    seed: int = 0
    change: str = ""
    device: str = "cpu"  # or a card's name, with the number of cores beside it
    preset: str = "tuned"

    @property
    def options(self) -> dict[str, Any]:
        ending = {"target_return": PONG_SCORE} if self.study == "pong" else {"eval_every": 0, "eval_episodes": EPISODES}
        options = {"env": f"{self.game}-v5", "seconds": self.seconds, "seed": self.seed, "preset": self.preset}
        options["device"] = "cpu" if self.device == "cpu" else "cuda"
        return options | ending | (ABLATED_AGENT if self.study == "ablation" else {}) | CHANGES[self.change]

    @property
    def settings(self) -> str:
        """A digest of the agent's settings, defaults included."""
        resolved = resolve("dqn", self.options)
        return hashlib.sha256(
            repr((resolved.config, resolved.run.num_envs, resolved.run.averaging)).encode()
        ).hexdigest()[:12]


STUDIES = {
    "games": [Job("games", game, 180) for game in BASELINES],
    "pong": [Job("pong", "Pong", 400, seed) for seed in SEEDS],
    "five": [Job("five", game, 300, seed) for seed in SEEDS for game in FIVE],
    "ablation": [Job("ablation", game, 120, change=change) for change in CHANGES for game in ABLATED_GAMES],
}
Results = dict[Job, dict[str, Any]]


def device_name(device: str) -> str:
    """Returns what a job calls a device. The cores beside a card step the emulators, and so set its rate."""
    found = machine.hardware(machine.pick_device(device))
    return f"{found['gpu']} with {found['cpus']} cores" if found["gpu"] else "cpu"


def attempt(job: Job) -> dict[str, Any]:
    """Trains in a new process, whose peak memory is then that of this run alone."""
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_train, (job, folder, time.time()))


def _train(job: Job, folder: str, launched: float) -> dict[str, Any]:
    summary = fastrl.train("dqn", out=folder, quiet=True, **job.options).summary
    result = {key: summary[key] for key in ("eval_return", "env_steps", "train_seconds", "reached_target", "threads")}
    result["wall_seconds"] = time.time() - launched
    result["peak_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    if job.study == "pong":
        with contextlib.closing(find("PongNoFrameskip-v4", "gymnasium")) as source:
            result["gymnasium_return"] = float(score(fastrl.load(folder), source, EPISODES, job.seed).returns.mean())
    rounded = {key: round(value, 2) if isinstance(value, float) else value for key, value in result.items()}
    return rounded | {"cpu": cpu_name()}


def load(path: Path) -> Results:
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    runs = (Job._field_defaults | json.loads(line) for line in lines)
    return {Job._make(run.pop(field) for field in Job._fields): run for run in runs}


def save(path: Path, results: Results) -> None:
    lines = (json.dumps(job._asdict() | run) + "\n" for job, run in sorted(results.items()))
    with replacing(path) as partial:
        partial.write_text("".join(lines), encoding="utf-8")


def normalised(game: str, points: float) -> float:
    random, human = BASELINES[game]
    return (points - random) / (human - random)


def _points(x: float) -> str:
    return f"{x:,.0f}" if abs(x) >= 100 else f"{x:.1f}"


def _steps(runs: list[dict[str, Any]]) -> str:
    return f"{median(run['env_steps'] for run in runs) / 1000:,.0f}k"


def _cpus(runs: list[dict[str, Any]]) -> str:
    return "; ".join(dict.fromkeys(run["cpu"].partition(" ")[2] for run in runs))


def games_table(results: Results) -> list[list[str]]:
    rows, shares = [["Game", "Steps", "Score", "Random", "Human", "Normalised", "CPU"]], []
    for job, run in results.items():
        shares.append(normalised(job.game, run["eval_return"]))
        scores = map(_points, (run["eval_return"], *BASELINES[job.game]))
        rows.append([job.game, _steps([run]), *scores, f"{shares[-1]:.2f}", _cpus([run])])
    middle = [f"**Median of {len(shares)}**", _steps([*results.values()]), "", "", "", f"**{median(shares):.2f}**", ""]
    return [*rows, middle, ["Mean", "", "", "", "", f"{mean(shares):.2f}", ""]]


def pong_table(results: Results) -> list[list[str]]:
    rows = [["Seed", "Training", "Launch to exit", "Steps", "Score", "In Gymnasium", "Peak memory", "CPU"]]
    times = []
    for job, run in results.items():
        times.append(run["train_seconds"] if run["reached_target"] else math.inf)
        seconds = (f"{x:.0f} s".replace("inf s", "missed") for x in (times[-1], run["wall_seconds"]))
        scores = map(_points, (run["eval_return"], run["gymnasium_return"]))
        rows.append([str(job.seed), *seconds, _steps([run]), *scores, f"{run['peak_gb']:.2f} GB", _cpus([run])])
    return [*rows, ["**Median**", f"**{median(times):.0f} s**".replace("inf s", "missed"), *[""] * 6]]


def five_table(results: Results) -> list[list[str]]:
    rows = [["Game", "Steps", "Median", "Seeds", "CPU"]]
    for game in FIVE:
        if runs := [run for job, run in results.items() if job.game == game]:
            scores = [run["eval_return"] for run in runs]
            cells = f"**{_points(median(scores))}**", "; ".join(map(_points, scores))
            rows.append([game, _steps(runs), *cells, _cpus(runs)])
    return rows


def ablation_table(results: Results) -> list[list[str]]:
    cells = {(job.change, job.game): f"{_points(run['eval_return'])} ({_steps([run])})" for job, run in results.items()}
    rows = [["", *ABLATED_GAMES, "CPU"]]
    for change in CHANGES:
        scores = (cells.get((change, game), "") for game in ABLATED_GAMES)
        runs = [run for job, run in results.items() if job.change == change]
        rows.append([f"`{change}`" if change else "Nothing changed", *scores, _cpus(runs)])
    return rows


TABLES = {"games": games_table, "pong": pong_table, "five": five_table, "ablation": ablation_table}


def main(argv: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help="by default, games")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--seconds", type=int, help="of training in each run, in place of its study's; pong's limit")
    parser.add_argument("--preset", choices=("tuned", "wide"), default="tuned")
    parser.add_argument("--out", type=Path, default=RESULTS, help="the file of results; another rewrites no table")
    parser.add_argument("--report", action="store_true", help="print the saved results and run nothing")
    args = parser.parse_args(argv)
    if unknown := set(args.studies) - set(STUDIES):
        parser.error(f"unknown studies: {', '.join(sorted(unknown))}")
    if args.seconds is not None and args.seconds < 1:
        parser.error(f"--seconds must be at least 1, not {args.seconds}")
    try:
        setup = {"device": device_name(args.device), "preset": args.preset}
    except fastrl.UsageError as error:
        parser.error(str(error))
    args.out.parent.mkdir(parents=True, exist_ok=True)
    results, wanted = load(args.out), {}
    for study in args.studies or ["games"]:
        chosen = (job._replace(seconds=args.seconds or job.seconds, **setup) for job in STUDIES[study])
        wanted[study] = {job: job.settings for job in chosen}

    def current(jobs: dict[Job, str]) -> Results:
        return {job: results[job] for job in jobs if results.get(job, {}).get("settings") == jobs[job]}

    try:
        for jobs in () if args.report else wanted.values():
            for job in (job for job in jobs if job not in current(jobs)):
                results[job] = attempt(job) | {"settings": jobs[job]}
                save(args.out, results)
                print(*job, results[job], file=sys.stderr)
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
    for study, jobs in wanted.items():
        if done := current(jobs):
            rows = TABLES[study](done)
            print(*(" | ".join(row) for row in rows), sep="\n")
            if args.out == RESULTS and list(jobs) == STUDIES[study]:
                fill(PAGE, study, rows)
        first = next(iter(jobs))
        title = f"{study}, {first.preset}, {first.seconds} s a run on {first.device}"
        print(f"{title}: {len(done)} of {len(jobs)} runs are done.\n")


if __name__ == "__main__":
    main()
