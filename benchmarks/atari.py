"""Trains `dqn` with its unchanged Atari defaults on games that they were not tuned on, for docs/performance.md."""

import argparse
import tempfile

import torch
from matplotlib.figure import Figure

import fastrl
from benchmarks.report import DOCS, fill
from fastrl.agents.api import Actor
from fastrl.backend.machine import usable_cpus
from fastrl.envs.source import find
from fastrl.runs.evaluate import evaluate
from fastrl.runs.metrics import read_metrics

GAMES = ("Breakout-v5", "Boxing-v5", "Seaquest-v5")
EPISODES = 10


class RandomPlay(Actor):
    def __init__(self, actions):
        self.actions, self.generator = actions, torch.Generator().manual_seed(0)

    def act(self, obs):
        return torch.randint(self.actions, (len(obs),), generator=self.generator)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=360, help="of training on each game")
    seconds, figure = parser.parse_args().seconds, Figure(figsize=(10, 3), layout="constrained")
    table = [["", "Steps", "Random play", "Last 100 training games", "Greedy"]]
    for game, axes in zip(GAMES, figure.subplots(1, len(GAMES)), strict=True):
        env = find(game).make(EPISODES, 0, threads=usable_cpus())
        chance = evaluate(RandomPlay(env.spec.action_size), env, EPISODES, 30_000).returns.mean()
        with tempfile.TemporaryDirectory() as out:
            run = fastrl.train("dqn", game, seconds=seconds, eval_every=0, eval_episodes=EPISODES, out=out, quiet=True)
            metrics, summary = read_metrics(run.path), run.summary
        scores = (chance, metrics["return_mean"][-1], summary["eval_return"])
        table.append([game, f"{summary['env_steps']:,}", *(f"{score:.1f}" for score in scores)])
        print(*table[-1], flush=True)
        minutes = [elapsed / 60 for elapsed in metrics["train_seconds"]]
        axes.plot(minutes, metrics["return_mean"], label="last 100 training games")
        axes.plot(minutes[-1], summary["eval_return"], "o", label="greedy")
        axes.axhline(chance, color="grey", linestyle=":", label="random play")
        axes.set(title=game, xlabel="minutes of training", xlim=0)
    figure.axes[0].set_ylabel("score")
    figure.axes[0].legend(fontsize="small")
    figure.savefig(DOCS / "atari.png", dpi=110)
    fill(DOCS / "performance.md", "atari", table)


if __name__ == "__main__":
    main()
