"""What a user waits for, from launch to exit, beside the time that goes into training.

python -m benchmarks.wall_time            # or name rows: start evaluation
"""

from statistics import median

from benchmarks.common import choose, launch_seconds, launched_summary, parser_for

_LONG_RUNS = [("trpo", "CartpoleBalance-v1"), ("ppo", "Hopper-v5"), ("dqn", "CartPole-v1"), ("es", "Pendulum-v1")]


def start():
    def sample(seed):
        run = launched_summary("es", "CartPole-v1", target_return=475, seed=seed)
        return run["wall_seconds"], launch_seconds("-c", "import torch, numba")

    sample(0)  # fills numba's cache
    solved, imports = map(median, zip(*map(sample, range(5)), strict=True))
    print(f"es solves CartPole in {solved:.2f} s, {solved / imports:.2f} times the imports.")


def evaluation():
    for agent, env in _LONG_RUNS:
        run = launched_summary(agent, env, seconds=20)
        periodic = run["eval_seconds"] - run["final_eval_seconds"]
        print(f"{agent} on {env}: periodic evaluations take {periodic / run['train_seconds']:.0%} of training")


if __name__ == "__main__":
    for row in choose(parser_for(__doc__), start, evaluation)[0]:
        row()
