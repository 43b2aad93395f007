"""Counts the steps that `--preset frugal` and `--preset tuned` need to reach the scores of the suite's vector rows.

A run's own evaluations lie too far apart for this, and differ between the presets. Here both are scored at the same
marks, which lie 9% apart. Every fourth mark is scored first, and once one passes, the three before it are too. A mark
passes if the policy that a run would save reaches the score on 5 episodes, and then on 20 fresh ones.

`tuned` may take a million steps, and `frugal` as many as `tuned` needed at the median.

    python -m benchmarks.frugal --agents dqn ppo --tasks Acrobot Lunar
"""

import contextlib
import copy
import itertools
import math
from statistics import median

from benchmarks import suite, tables
from benchmarks.common import parser_for
from fastrl.runs.actors import build_actor
from fastrl.runs.average import WeightAverage
from fastrl.runs.build import build
from fastrl.runs.config import reaches, resolve
from fastrl.runs.evaluate import evaluate

MOST_STEPS = 1_000_000
FIRST_MARK, MARKS_PER_DOUBLING, STRIDE = 500, 8, 4
EPISODES = (5, 20)
LONGEST_EPISODE = 1000  # where the env has no time limit
# The suite's quick rows whose observations are vectors or states.
_ON_POLICY = "Pendulum Acrobot LunarLander InvertedDoublePendulum Taxi CliffWalking"
_TASKS = {"dqn": "CartPole Acrobot FrozenLake MountainCar Taxi MiniGrid", "bootdqn": "CliffWalking Taxi"}
_TASKS |= {"trpo": _ON_POLICY, "ppo": _ON_POLICY}
ROWS = [row for row in suite.ROWS if row.task.partition("-")[0] in _TASKS.get(row.agent, "").split()]


def steps_needed(row: suite.Row, preset: str, seed: int, most: float) -> int | None:
    """Returns the steps at the first mark that passes, or None if none does within `most`."""
    flags = row.source | {"preset": preset, "seed": seed}
    with (
        contextlib.closing(resolve(row.agent, flags | {"device": "cpu", "threads": 1})) as settings,
        build(settings) as (context, agent),
        context.make_env(max(EPISODES), "evaluate") as env,
    ):
        average = WeightAverage(agent, settings.run.averaging)
        actor = build_actor(settings.family, settings.config, context.spec, context.backend)
        limit = env.time_limit or LONGEST_EPISODE

        def passes(state: dict) -> bool:
            actor.load_state_dict(state)
            return all(reaches(evaluate(actor, env, count, limit).returns.mean(), row.score) for count in EPISODES)

        unscored = {}  # by their steps; one batch can pass several marks
        for mark in itertools.count():
            steps = min(most, FIRST_MARK * 2 ** (mark / MARKS_PER_DOUBLING))
            while agent.env.steps < steps:
                agent.advance(min(steps, average.next_sample))
                average.update()
            with average.applied():
                unscored[agent.env.steps] = copy.deepcopy(agent.actor.state_dict())
            if mark % STRIDE and steps < most:
                continue
            if passes(unscored.pop(agent.env.steps)):
                return next((at for at, state in unscored.items() if passes(state)), agent.env.steps)
            if steps >= most:
                return None
            unscored.clear()


def both_presets(job: tuple[suite.Row, list[int]]) -> dict[str, list[float]]:
    row, seeds = job
    tuned = [steps_needed(row, "tuned", seed, MOST_STEPS) or math.inf for seed in seeds]
    most = min(MOST_STEPS, median(tuned))
    return {"tuned": tuned, "frugal": [steps_needed(row, "frugal", seed, most) or math.inf for seed in seeds]}


def rows(done):
    """A row in which frugal misses counts as a ratio over 1. One in which both miss does not count."""
    yield "Agent", "Task", "`tuned`", "`frugal`", "Ratio"
    ratios = []
    for (row, _), steps in done:
        tuned, frugal = median(steps["tuned"]), median(steps["frugal"])
        ratio = frugal / min(tuned, MOST_STEPS)
        ratios += [ratio] * (min(tuned, frugal) < math.inf)
        yield row.agent, row.task, tables.number(tuned), tables.number(frugal), f"{ratio:.2f}".replace("inf", "")
    yield "**Median**", "", "", "", f"**{median(ratios or [math.inf]):.2f}**".replace("inf", "over 1")


TABLE = tables.Table("frugal", [(row, [0, 1, 2]) for row in ROWS], both_presets, rows, parallel=True)


def main(argv: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--agents", nargs="+", choices=_TASKS, default=_TASKS)
    parser.add_argument("--tasks", nargs="+", default=[""], help="only the tasks whose names hold one of these words")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="tune on seeds from 100")
    args = parser.parse_args(argv)
    chosen = [row for row in ROWS if any(word.lower() in row.task.lower() for word in args.tasks)]
    tables.run(TABLE.with_jobs([(row, args.seeds) for row in chosen if row.agent in args.agents]))


if __name__ == "__main__":
    main()
