"""Measures what a user's own env costs: python -m benchmarks.own_envs [ROW ...]

The release's side of a comparison imports this module too, so what is newer is imported where it is used.
"""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

import fastrl
from benchmarks.common import choose, parser_for, summary
from benchmarks.worker import ROOT, Worker
from fastrl.perf import measure

RELEASED_AGENTS = ("dqn", "bootdqn", "trpo", "es")
_QUIET = {"device": "cpu", "eval_every": 0, "quiet": True}


def training_rates(agent, env, config=None, keep_config=None):
    """Yields steps/s of one second of training, for three seeds. `keep_config` is where to copy the settings."""
    for seed in (0, 0, 1, 2):
        with tempfile.TemporaryDirectory() as folder:
            run = fastrl.train(agent, env, out=Path(folder, "run"), config=config, seed=seed, seconds=1, **_QUIET)
            if keep_config:
                Path(keep_config).write_bytes((run.path / "config.toml").read_bytes())
        yield run.summary["steps_per_second"]


def alone(_):
    """The inventory env with random orders, on one core."""
    from examples.inventory import Inventory

    for num_envs in (256, 4096):
        with fastrl.make_envs(Inventory, num_envs) as envs:
            envs.reset()
            orders = itertools.cycle(torch.randint(11, (64, num_envs)).unbind())
            rate = median(measure.rates(lambda envs=envs, orders=orders: len(envs.step(next(orders)).done), 5, 0.3))
        print(f"Inventory alone, {num_envs} envs: {rate / 1e6:.1f}M steps/s")


def cartpole(agents):
    """Training on CartPole in a user's file, beside the release on its built-in one."""
    from benchmarks.compare import release_folder

    for agent in (name for name in agents if name in RELEASED_AGENTS):
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            config, ours = str(Path(folder, "config.toml")), {"agent": agent, "env": "benchmarks.user_envs:CartPole"}
            sides = [
                ({"agent": agent, "env": "CartPole-v1", "keep_config": config}, release_folder()),
                (ours | {"config": config}, ROOT),
                (ours, ROOT),
            ]
            workers = [
                stack.enter_context(contextlib.closing(Worker("own_envs.training_rates", arguments, folder=where)))
                for arguments, where in sides
            ]
            while all([worker.sample() for worker in workers]):  # noqa: C419  They take turns to the end.
                pass
        release, same, default = (median(worker.samples[1:]) for worker in workers)  # the first compiles
        print(
            f"{agent} on a user's CartPole: {same:,.0f} steps/s with the release's settings ({same / release:.0%} of "
            f"its {release:,.0f}), and {default:,.0f} with today's ({default / release:.0%})"
        )


def es(_):
    """Evolution Strategies on the inventory task, with a 64x64 network."""
    options = {"hidden": (64, 64), "seconds": 1, "device": "cpu", "eval_every": 0}
    runs = [summary("es", "examples.inventory:Inventory", seed=seed, **options) for seed in range(3)]
    print(f"es on Inventory, 64x64: {median(run['steps_per_second'] for run in runs) / 1e6:.1f}M steps/s")


def startup(_):
    """What a run on a user's CartPole takes beyond one on the built-in, from launch to exit."""
    source, seconds = (ROOT / "benchmarks/user_envs.py").read_text(), {"built-in": [], "edited": [], "unchanged": []}
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(3):
            Path(folder, "mine.py").write_text(source.replace("9.8", repr(9.8 + time.time() * 1e-12)))
            for case, samples in seconds.items():
                env, start = "CartPole-v1" if case == "built-in" else "mine:CartPole", time.perf_counter()
                command = [sys.executable, "-m", "fastrl", "train", "es", "--env", env, "--steps", "1", "--quiet"]
                subprocess.run(command, cwd=folder, check=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
                samples.append(time.perf_counter() - start)
    built_in, edited, unchanged = map(median, seconds.values())
    print(f"Start-up beyond {built_in:.2f} s: {edited - built_in:+.2f} s edited, {unchanged - built_in:+.2f} s not")


def collection(_):
    """PPO's collection from a torch env, beside a loop that only samples from the same network and steps."""
    from benchmarks.user_envs import TorchCartPole
    from fastrl.runs.build import build
    from fastrl.runs.config import resolve

    for num_envs in (64, 1024, 4096):
        options = {"env": TorchCartPole, "num_envs": num_envs, "batch_steps": 32 * num_envs, "hidden": (64, 64)}
        linear, tanh = torch.nn.Linear, torch.nn.Tanh
        policy, envs = (
            torch.nn.Sequential(linear(4, 64), tanh(), linear(64, 64), tanh(), linear(64, 2)),
            TorchCartPole(num_envs),
        )
        envs.reset()

        @torch.inference_mode()
        def bare(envs=envs, policy=policy):
            return len(envs.step(policy(envs.state).argmax(1))[1])

        with build(resolve("ppo", options | {"device": "cpu"})) as (_, agent):
            pairs = [
                (
                    measure.rates(lambda: agent.collect() or agent.rollout.done.numel(), 1, 0.2),
                    measure.rates(bare, 1, 0.2),
                )
                for _ in range(5)
            ]
        ours, theirs = (median(rates[0] for rates in side) for side in zip(*pairs, strict=True))
        print(f"Collection from {num_envs} torch envs: {ours:,.0f} steps/s, {ours / theirs:.0%} of {theirs:,.0f}")


def inventory(agents, seeds=(0, 1, 2)):
    """The long-run cost of a period after 10 s at the default settings, over a million periods of a fresh seed."""
    for agent in agents:
        costs = []
        for seed in seeds:
            with tempfile.TemporaryDirectory() as folder:
                env, out = "examples.inventory:Inventory", Path(folder, "run")
                policy = fastrl.load(fastrl.train(agent, env, seconds=10, seed=seed, out=out, quiet=True).path)
            with fastrl.make_envs(env, 1000, seed=1000 + seed, env_kwargs={"max_episode_steps": 2000}) as envs:
                obs, rewards = envs.reset(), []
                for _ in range(1100):
                    step = envs.step(policy.act(obs))
                    obs = step.obs
                    rewards.append(step.reward.mean().item())
            costs.append(-sum(rewards[100:]) / 1000)
        print(f"{agent} on Inventory after 10 s: {median(costs):.3f} a period ({', '.join(f'{x:.3f}' for x in costs)})")


def main():
    parser = parser_for(__doc__.partition(":")[0])
    parser.add_argument("--agents", nargs="+", default=[*RELEASED_AGENTS, "ppo"], help="for cartpole and inventory")
    rows, args = choose(parser, alone, cartpole, es, startup, collection, inventory)
    for row in rows:
        row(args.agents)


if __name__ == "__main__":
    main()
