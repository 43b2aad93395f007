"""The one training loop. Budgets, evaluation, reports and checkpoints live here, for every agent."""

import contextlib
import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastrl.agents.api import Agent, Context
from fastrl.backend import machine
from fastrl.config import options
from fastrl.errors import Diverged, RunError, UsageError
from fastrl.runs import archive, policy
from fastrl.runs.board import Board
from fastrl.runs.clock import Clock
from fastrl.runs.config import RunOptions, Settings, reaches
from fastrl.runs.evaluate import MOST_ENVS, evaluate
from fastrl.runs.folder import BEST, CHECKPOINT, EVENTS, POLICY, SUMMARY, RunFolder
from fastrl.runs.progress import Progress

Callback = Callable[[dict[str, float]], Any]

# The run's options that shape the state in a checkpoint.
_FIXED = {"env", "env_kwargs", "backend", "num_envs", "seed", "eval_episodes"}
_FREE_TO_CHANGE = options.fields(RunOptions).keys() - _FIXED


class AlreadyFinished(UsageError):
    """A run was resumed with no budget left."""


class Loop:
    def __init__(
        self, settings: Settings, context: Context, agent: Agent, folder: RunFolder, clock: Clock, board: Board
    ) -> None:
        self.settings, self.context, self.agent, self.folder, self.clock = settings, context, agent, folder, clock
        self.config, self.board = settings.run, board
        self.stopped: str | None = None  # why
        self._signalled = False
        most = agent.env.num_envs if self.config.subprocesses else MOST_ENVS
        self._eval_env = context.make_env(min(self.config.eval_episodes, most), "evaluate")
        self._eval_env.reset()  # some backends build on their first reset, and that is start-up
        self._rows = 0
        self._eval_return = self._best_return = math.nan
        self._evaluated_at = -1
        self._unsaved_best: dict[str, Any] | None = None
        self._first_step, self._first_second = 0, 0.0  # where this process took over

    def interrupt(self) -> None:
        self._signalled, self.stopped = True, self.stopped or "signal"

    def _going_on(self) -> bool:
        """Any rank can stop them all, and the others only do so on a signal."""
        if stops := self.context.ranks.total(int(self.stopped is not None)):
            self.stopped = self.stopped or "signal"
        return not stops

    def _spent(self) -> str | None:
        """The budget that has run out, if any."""
        if self.agent.env.steps >= (self.config.steps or math.inf):
            return "steps"
        return "seconds" if self.clock.seconds("train") >= (self.config.seconds or math.inf) else None

    def check_budget(self) -> None:
        """Refuses a run that is over. One that was stopped in its last evaluation or before its summary is not."""
        steps = self.agent.env.steps
        closed = self._evaluated_at == steps and (self.folder.path / SUMMARY).exists()
        if closed and (self._spent() or self._reached_target()):
            raise AlreadyFinished(
                f"{self.folder.path} has finished, at step {steps:,}. To go on, give a larger total --steps or "
                "--seconds, or a higher --target-return."
            )

    def run(self, progress: Progress, callback: Callback | None = None) -> None:
        """Trains until a budget, the target, the callback or a signal stops it, then saves."""
        self.context.budget.steps = self.config.steps or math.inf
        self.context.budget.expired = lambda: self.clock.seconds("train") >= (self.config.seconds or math.inf)
        self.folder.keep_metrics(self._rows)
        self.board.open(self.folder.path / EVENTS, self.agent.env.steps)
        with self.clock.counting("train"):
            try:
                self._train(progress, callback)
            except Diverged:
                self.stopped = "error"
                raise
            except Exception:  # the weights are still the last good ones
                self.stopped = "error"
                with contextlib.suppress(RunError):
                    self.save()
                raise
            self.save()

    def _train(self, progress: Progress, callback: Callback | None) -> None:
        config, env = self.config, self.agent.env
        periods = (config.eval_every, config.report_every, config.checkpoint_every)
        next_eval, next_report, next_save = (_after(env.steps, period) for period in periods)
        saved_at = self.clock.seconds("train")
        if env.steps and (self._spent() or self._reached_target()):
            if self._evaluated_at != env.steps:
                self._evaluate()
            self.stopped = self.stopped or ("target" if self._reached_target() else self._spent())
        while self._going_on():
            if self.context.ranks.size > 1:  # the ranks agree on whether to go on before each iteration
                self.agent.iterate()
            else:
                self.agent.advance(min(next_eval, next_report, next_save, config.steps or math.inf))
            self.context.phases.enter("loop")
            steps, seconds = env.steps, self.clock.seconds("train")
            self.stopped = self.stopped or self._spent()
            if steps >= next_eval or self.stopped in ("steps", "seconds"):
                next_eval = _after(steps, config.eval_every)
                self._evaluate()
            if steps >= next_report or self._evaluated_at == steps or self.stopped:
                next_report = _after(steps, config.report_every)
                row = self._row()
                self.folder.append_metrics(row)
                self.board.add(row)
                self._rows += 1
                answer = callback and callback(row)
                if answer is True or answer is np.True_:  # not the count that a bare `file.write` returns
                    self.stopped = self.stopped or "callback"
            if progress.due() or self.stopped:
                progress.show(self._row() | {"eval_return": self._eval_return}, self._fraction())
            if not self.stopped and (steps >= next_save or seconds >= saved_at + config.checkpoint_seconds):
                next_save = _after(steps, config.checkpoint_every)
                self.save()
                saved_at = self.clock.seconds("train")

    def _evaluate(self) -> None:
        config, actor = self.config, self.agent.actor
        with self.clock.counting("eval"):
            returns = evaluate(
                actor, self._eval_env, config.eval_episodes, config.eval_step_limit, lambda: self._signalled
            )
        if returns is None:
            self.stopped = "signal"
            return
        self._eval_return, self._evaluated_at = float(returns.mean()), self.agent.env.steps
        if not self._eval_return <= self._best_return:
            self._best_return, self._unsaved_best = self._eval_return, copy.deepcopy(actor.state_dict())
        if self._reached_target():
            self.stopped = "target"

    def _reached_target(self) -> bool:
        return reaches(self._eval_return, self.config.target_return)

    def _fraction(self) -> float | None:
        spent = ((self.agent.env.steps, self.config.steps), (self.clock.seconds("train"), self.config.seconds))
        shares = [min(1.0, used / budget) for used, budget in spent if budget]
        return 1.0 if self.stopped == "target" else max(shares, default=None)

    def _counters(self) -> dict[str, float]:
        steps, seconds = self.agent.env.steps, self.clock.seconds("train")
        speed = (steps - self._first_step) / (seconds - self._first_second)
        return {"env_steps": steps, "updates": self.agent.updates, "train_seconds": seconds, "steps_per_second": speed}

    def _row(self) -> dict[str, float]:
        fresh = self._evaluated_at == self.agent.env.steps
        return self._counters() | {"eval_return": self._eval_return if fresh else math.nan} | self.agent.metrics()

    def summary(self) -> dict[str, Any]:
        return {
            "agent": self.settings.agent,
            "env": self.settings.source.spec.name,
            "seed": self.config.seed,
            **self._counters(),
            "startup_seconds": self.clock.seconds("startup"),
            "eval_seconds": self.clock.seconds("eval"),
            "eval_return": None if math.isnan(self._eval_return) else self._eval_return,
            "best_eval_return": None if math.isnan(self._best_return) else self._best_return,
            "reached_target": self._reached_target(),
            "stopped_by": self.stopped,
            "backend": self.config.backend,
            "device": self.context.backend.device.type,
            "precision": self.agent.precision,
            "threads": self.context.backend.threads,
            "ranks": self.context.ranks.size,
            "versions": machine.versions(),
        }

    def save(self) -> None:
        """The checkpoint goes last, so the files that it counts on are never older than it is."""
        path = self.folder.path
        self.agent.check()
        policy.save(path / POLICY, self.settings, self.agent.actor.state_dict())
        if self._unsaved_best:
            policy.save(path / BEST, self.settings, self._unsaved_best)
            self._unsaved_best = None
        loop = {
            "rows": self._rows,
            "seconds": {account: self.clock.seconds(account) for account in self.clock.totals},
            "evaluation": [self._eval_return, self._best_return, self._evaluated_at],
            "eval_env": self._eval_env.state_dict(),
        }
        state = {"settings": self.settings.table(), "loop": loop, "agent": self.agent.state_dict()}
        archive.save(path / CHECKPOINT, "checkpoint", state)

    def restore(self, state: dict[str, Any]) -> None:
        loop, now = state["loop"], self.settings.table()
        for name, then in state["settings"].items():
            if name not in _FREE_TO_CHANGE and now.get(name) != then:
                raise UsageError(
                    f"The checkpoint was made with {name} = {then!r}, but config.toml has {now.get(name)!r}."
                )
        self.agent.load_state_dict(state["agent"])
        self._eval_env.load_state_dict(loop["eval_env"])
        self._rows = loop["rows"]
        self._eval_return, self._best_return, self._evaluated_at = loop["evaluation"]
        for account, seconds in loop["seconds"].items():
            self.clock.totals[account] += seconds
        self._first_step, self._first_second = self.agent.env.steps, self.clock.seconds("train")

    def close(self) -> None:
        self._eval_env.close()


def _after(steps: int, period: int) -> float:
    """The first multiple of `period` above `steps`; never, if the period is 0."""
    return (steps // period + 1) * period if period else math.inf
