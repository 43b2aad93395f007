"""Shows what a setting is worth: the steps to each quick row's score with it changed, beside those of the defaults.

    python -m benchmarks.ablation dqn:epsilon_hold=1 ppo:stagger=false,held_noise=0

It takes the rows of the suite whose limit is 30 s or less, and skips those on which a change changes nothing. A run
that misses its score within the limit counts as twice the steps that it took. Steps are compared and times are not, so
the runs share the cores.
"""

import contextlib
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks import tables
from benchmarks.common import grouped, parser_for, summary
from benchmarks.suite import ROWS, Row
from fastrl.config.values import parse
from fastrl.runs.config import resolve

LONGEST_LIMIT = 30


class Job(NamedTuple):
    row: Row
    seed: int
    change: str


def options_of(change: str) -> dict:
    return {name: parse(text) for name, text in (pair.split("=") for pair in change.split(",") if pair)}


def applies(row: Row, change: str) -> bool:
    with contextlib.closing(resolve(row.agent, row.source)) as usual:
        table = usual.table()
    return any(table.get(name, value) != value for name, value in options_of(change).items())


def attempt(job: Job) -> dict:
    budget = {"target_return": job.row.score, "seconds": job.row.seconds, "threads": 1, "seed": job.seed}
    run = summary(job.row.agent, **job.row.source, **budget, **options_of(job.change))
    missed = run["stopped_by"] != "target"
    return {"cost": run["env_steps"] * (1 + missed), "missed": missed}


def rows(done):
    yield "Agent", "Change", "Steps, beside the defaults", "Misses", "By row"
    usual = {(job.row.agent, job.row.task, job.seed): run for job, run in done if not job.change}
    pairs = [(job, (job, run, usual[job.row.agent, job.row.task, job.seed])) for job, run in done if job.change]
    for (agent, change), runs in grouped(pairs, lambda job: (job.row.agent, job.change)).items():
        by_task = grouped([(job, run["cost"] / other["cost"]) for job, run, other in runs], lambda job: job.row.task)
        ratios = {task: geometric_mean(some) for task, some in by_task.items()}
        misses = ", beside ".join(str(sum(pair[side]["missed"] for pair in runs)) for side in (1, 2))
        by_row = ", ".join(f"{task} {ratio:.2f}" for task, ratio in ratios.items())
        yield agent, change, f"{geometric_mean(ratios.values()):.2f}", misses, by_row


def main(argv: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("changes", nargs="+", metavar="AGENT:NAME=VALUE,...")
    parser.add_argument("--seeds", type=int, default=3, help="rows with a limit of 3 s get four times as many")
    args = parser.parse_args(argv)
    changes = [text.partition(":")[::2] for text in args.changes]
    jobs = []
    for row in (row for row in ROWS if row.seconds <= LONGEST_LIMIT):
        some = [change for agent, change in changes if agent == row.agent and applies(row, change)]
        seeds = range(100, 100 + args.seeds * (4 if row.seconds <= 3 else 1)) if some else ()
        jobs += [Job(row, seed, change) for seed in seeds for change in ("", *some)]
    if not jobs:
        parser.error("that changes no setting of any quick row")
    tables.run(tables.Table("ablation", jobs, attempt, rows, parallel=True, published=False))


if __name__ == "__main__":
    main()
