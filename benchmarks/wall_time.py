"""What a user waits for, from launch to exit, beside the time that goes into training.

python -m benchmarks.wall_time            # or name rows: start evaluation
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.common import choose, parser_for

_LONG_RUNS = [("trpo", "CartpoleBalance-v1"), ("ppo", "Hopper-v5"), ("dqn", "CartPole-v1"), ("es", "Pendulum-v1")]


def launch(*arguments):
    """Returns the seconds that Python takes with these arguments."""
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - began


def train(agent, env, flags):
    """Returns the summary of a run of `fastrl train`, with its "wall" time and that of its "periodic" evaluations."""
    with tempfile.TemporaryDirectory() as out:
        wall = launch("-m", "fastrl", "train", agent, "--env", env, "--out", out, *flags.split())
        summary = json.loads(Path(out, "summary.json").read_text())
    return summary | {"wall": wall, "periodic": summary["eval_seconds"] - summary["final_eval_seconds"]}


def start():
    def sample(seed):
        run = train("es", "CartPole-v1", f"--target-return 475 --seed {seed}")
        return run["wall"], launch("-c", "import torch, numba")

    sample(0)  # fills numba's cache
    solved, imports = map(median, zip(*map(sample, range(5)), strict=True))
    print(f"es solves CartPole in {solved:.2f} s, {solved / imports:.2f} times the imports.")


def evaluation():
    for agent, env in _LONG_RUNS:
        run = train(agent, env, "--seconds 20")
        print(f"{agent} on {env}: periodic evaluations take {run['periodic'] / run['train_seconds']:.0%} of training")


if __name__ == "__main__":
    for row in choose(parser_for(__doc__), start, evaluation)[0]:
        row()
