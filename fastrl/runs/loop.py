"""The one training loop. It owns the budgets, and decides when to evaluate, report and save, for every agent."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastrl.agents.api import Agent, Context
from fastrl.errors import Diverged, UsageError
from fastrl.runs import archive, policy_file
from fastrl.runs.average import WeightAverage
from fastrl.runs.clock import Clock
from fastrl.runs.config import Settings, reaches
from fastrl.runs.deadline import EvalBudget, cutting_short
from fastrl.runs.diagnosis import Watch
from fastrl.runs.evaluator import Evaluator, Score
from fastrl.runs.files import replace_together
from fastrl.runs.folder import BEST, CHECKPOINT, POLICY, SUMMARY
from fastrl.runs.reports import Reports
from fastrl.runs.slow_env import SlowEnvWatch

_FIRST_LOOK_SECONDS = 30.0  # of training, before a run that is still going says that it is not learning
_GRACE_SHARE, _LEAST_GRACE_SECONDS = 0.05, 0.5  # past a budget of seconds, for the last iteration to end


class AlreadyFinished(UsageError):
    """A run was resumed with no budget left."""


class Loop:
    """Trains an agent that has been built, and perhaps restored."""

    def __init__(self, settings: Settings, context: Context, agent: Agent, evaluator: Evaluator, clock: Clock) -> None:
        self.settings, self.context, self.agent, self.evaluator = settings, context, agent, evaluator
        self.config, self.clock = settings.run, clock
        self._average = WeightAverage(agent, settings.run.averaging)
        self.stopped: str | None = None  # why
        self.rows = 0  # of metrics.csv, as far as a resumed run keeps them
        self._signalled = False
        self._owed: dict[str, float] | None = None  # the agent's metrics, while their evaluation has not been completed
        self._rescores_best = False
        self._saved_at: int | None = None  # the steps of the checkpoint on disk
        self._confirming_seconds = self._last_eval_seconds = 0.0  # the last evaluation's, besides its confirmation
        self._watch = Watch(agent, evaluator, from_scratch=not settings.run.init)
        self._next_look, self._warned = _FIRST_LOOK_SECONDS, set[str]()
        self.diagnosis: tuple[str, str] | None = None  # the kind of trouble that the run ended in, and the message
        self._first_step, self._first_second = 0, 0.0  # where this process took over

    def interrupt(self) -> None:
        """Asks the loop to stop. A signal handler may call it."""
        self._signalled, self.stopped = True, self.stopped or "signal"

    def check_budget(self, folder: Path) -> None:
        """Refuses a run that is over. One that was stopped in its last evaluation or before its summary is not."""
        steps = self.agent.env.steps
        closed = self._has_final_score() and (folder / SUMMARY).exists()
        if closed and (self._spent() or self.reached_target()):
            raise AlreadyFinished(
                f"{folder} has finished, at step {steps:,} and {self.clock.seconds('train'):,.1f} s. To go on, give a "
                "larger total --steps or --seconds, or a higher --target-return."
            )

    def run(self, folder: Path, reports: Reports) -> None:
        """Trains until a budget, the target, the callback or a signal stops it, then saves."""
        self.context.budget.steps = self.config.steps or math.inf
        self.context.budget.expired = self._out_of_time
        reports.open(first_new_step=self.agent.env.steps + (self._owed is None))
        watch = SlowEnvWatch(self.settings, self.agent, self.clock, self._on_slow_env)
        with self.clock.counting("train"):
            try:
                try:
                    with watch.timing():
                        self._train(folder, reports)
                except Diverged:
                    raise
                except Exception:  # such as an env's fault, after which the agent is still sound
                    self.stopped = "error"
                    with contextlib.suppress(Exception):
                        self.save(folder)
                    raise
                self.save(folder)
                if self.stopped != "target":
                    self.diagnosis = self._watch.finding(ended=True)
            except Diverged as error:
                self.stopped = "error"
                replace_together(self._best_writer(folder))
                kept = "the start" if self._saved_at is None else f"its checkpoint at step {self._saved_at:,}"
                raise Diverged(f"{error} That state was not saved, so `fastrl resume` goes on from {kept}.") from error

    def _train(self, folder: Path, reports: Reports) -> None:
        config, agent = self.config, self.agent
        periods = (config.eval_every, config.report_every, config.checkpoint_every)
        next_eval, next_report, next_save = (_after(agent.env.steps, period) for period in periods)
        saved_at = self.clock.seconds("train")
        self._catch_up(reports)
        while self._going_on():
            if self.context.ranks.size > 1:  # the ranks agree on whether to go on before each iteration
                agent.iterate()
            else:
                soon = 2 * agent.env.steps if self._watch.needs_first_return else math.inf
                marks = (next_eval, next_report, next_save, self._average.next_sample, max(1, soon))
                with cutting_short(agent, self._overdue) if config.seconds else contextlib.nullcontext():
                    agent.advance(min(*marks, config.steps or math.inf))
            self.context.phases.enter("loop")
            self._average.update()
            steps, seconds = agent.env.steps, self.clock.seconds("train")
            self.stopped = self.stopped or self._spent()
            if steps >= min(next_eval, next_report) or self.stopped:
                metrics = self._metrics()
                due = self._episodes_due(metrics) if steps >= next_eval and self.stopped != "seconds" else 0
                if due:
                    self._evaluate(due, metrics)
                if self.stopped in ("steps", "seconds"):
                    self._finish()
                if due or steps >= next_report or self.stopped:
                    self._report(reports, metrics)
                next_eval, next_report = _after(steps, config.eval_every), _after(steps, config.report_every)
            elif self._watch.needs_first_return:
                self._watch.observe(self._metrics())
            if seconds >= self._next_look and not self.stopped:
                self._next_look = 2 * seconds
                self.warn_once(self._watch.finding(ended=False))
            if reports.progress.due() or self.stopped:
                latest = self.evaluator.latest
                row = self.counters() | self._scores(latest) | self._metrics()
                reports.progress.show(row | {"eval_return_se": latest.standard_error}, self._fraction())
            if not self.stopped and (steps >= next_save or seconds >= saved_at + config.checkpoint_seconds):
                next_save = _after(steps, config.checkpoint_every)
                self.save(folder)
                saved_at = self.clock.seconds("train")

    def _on_slow_env(self) -> None:
        """Only a run whose one budget is seconds may let the clock change its evaluations. Others stay repeatable."""
        if self.config.seconds and not self.config.steps:
            self.evaluator.schedule.expect_slow_steps()

    def _catch_up(self, reports: Reports) -> None:
        """Makes the evaluations that a run needs before it goes on from a saved state, or ends."""
        if self._rescores_best:
            with self.clock.counting("eval"):
                self.evaluator.rescore_best()
        if self.config.init and self.evaluator.best.steps < 0:  # the starting policy is the one to beat
            with self.clock.counting("eval"):
                patience = self.evaluator.schedule.patience(0)
                self.evaluator.run(self.config.eval_episodes, False, patience, lambda: self._signalled, bool)
            self.evaluator.latest = Score()
        if (metrics := self._owed) is not None:
            self._evaluate(self._episodes_due(metrics) or self.config.eval_episodes, metrics)
            self._report(reports, metrics)
        promising = reaches(self.evaluator.latest.mean_return, self.config.target_return)
        if self.agent.env.steps and not self.stopped and (self._spent() or promising):
            self.stopped = "target" if self.reached_target() else self._spent()
            if self.stopped != "target":
                self._finish()

    def _episodes_due(self, metrics: dict[str, float]) -> int:
        return self.evaluator.schedule.episodes_due(self.agent.env.steps, self._training_length(metrics))

    def _training_length(self, metrics: dict[str, float]) -> float:
        env, length = self.agent.env, metrics.get("length_mean", math.nan)
        return length if length > 0 else env.steps / env.num_envs

    def _evaluate(self, episodes: int, owed: dict[str, float]) -> None:
        """Makes a periodic evaluation. A resumed run needs the metrics of its report, if it is cut short."""
        self.agent.check()  # a policy that has diverged must not become the best
        self._owed, marks = owed, []
        patience = self.evaluator.schedule.patience(self._training_length(owed), self.agent.env.steps, episodes)

        def mark() -> None:
            marks.append(self.clock.seconds("eval"))

        mark()
        with self.clock.counting("eval"), self._average.applied():
            completed = self.evaluator.run(episodes, True, patience, lambda: self._signalled, mark)
        mark()
        self._last_eval_seconds = marks[1] - marks[0]
        self._confirming_seconds += marks[-1] - marks[1]
        if not completed:
            self.stopped = "signal"
            return
        self._owed = None
        if self.reached_target():
            self.stopped = "target"

    def _finish(self) -> None:
        """Makes the evaluations whose scores the run reports."""
        self.agent.check()
        before = self.clock.seconds("eval")
        with self.clock.counting("eval"), self._average.applied():
            completed = self.evaluator.finish(lambda: self._signalled, self._eval_budget)
        self._last_eval_seconds = self.clock.seconds("eval") - before
        self.stopped = "signal" if not completed else "target" if self.reached_target() else self.stopped

    def _eval_budget(self) -> EvalBudget | None:
        """A run that the clock has ended also evaluates by the clock, unless the user has set the episodes."""
        config, env, schedule = self.config, self.agent.env, self.evaluator.schedule
        if self.stopped != "seconds" or not config.seconds or not config.max_eval_episodes:
            return None
        length = self._metrics().get("length_mean", math.nan)
        length = length if length > 0 else schedule.env.time_limit or schedule.step_limit
        together = config.subprocesses or not schedule.env.rows_are_independent
        episode_seconds = length * self.clock.seconds("train") / max(1, env.steps)
        return EvalBudget(self.clock, config.seconds, episode_seconds, schedule.env.num_envs if together else 1)

    def _has_final_score(self) -> bool:
        return self.evaluator.latest.final and self.evaluator.latest.steps == self.agent.env.steps

    def _report(self, reports: Reports, metrics: dict[str, float]) -> None:
        latest = self.evaluator.latest
        scores = self._scores(latest if latest.steps == self.agent.env.steps else Score())
        row = self.counters() | scores | metrics
        self._watch.observe(metrics)
        reports.add(row)
        if self._owed is None:  # otherwise a resumed run replaces this row by one with its evaluation
            self.rows = reports.metrics.rows
        if reports.callback_stops(row) and not self.stopped:
            self.stopped = "callback"
            self._finish()

    def warn_once(self, finding: tuple[str, str] | None) -> None:
        """Warns of a kind of trouble with its message, unless the run has warned of that kind before."""
        if finding and finding[0] not in self._warned:
            self._warned.add(finding[0])
            warnings.warn(finding[1], stacklevel=2)

    def _going_on(self) -> bool:
        """Any rank can stop them all, and the others only do so on a signal."""
        if stops := self.context.ranks.total(int(self.stopped is not None)):
            self.stopped = self.stopped or "signal"
        return not stops

    def _out_of_time(self) -> bool:
        return self.clock.seconds("train") >= (self.config.seconds or math.inf)

    def _overdue(self) -> bool:
        seconds = self.config.seconds or math.inf
        return self.clock.seconds("train") >= seconds + max(_LEAST_GRACE_SECONDS, _GRACE_SHARE * seconds)

    def _spent(self) -> str | None:
        """Returns the budget that has run out, if any."""
        if self.agent.env.steps >= (self.config.steps or math.inf):
            return "steps"
        return "seconds" if self._out_of_time() else None

    def reached_target(self) -> bool:
        """Returns whether fresh episodes have confirmed the target for the present policy."""
        return self._has_final_score() and reaches(self.evaluator.latest.confirmed, self.config.target_return)

    def _fraction(self) -> float | None:
        spent = ((self.agent.env.steps, self.config.steps), (self.clock.seconds("train"), self.config.seconds))
        shares = [min(1.0, used / budget) for used, budget in spent if budget]
        return 1.0 if self.stopped == "target" else max(shares, default=None)

    def counters(self) -> dict[str, float]:
        """Returns the first columns of a report."""
        steps, seconds = self.agent.env.steps, self.clock.seconds("train")
        speed = (steps - self._first_step) / max(seconds - self._first_second, 1e-9)
        return {"env_steps": steps, "updates": self.agent.updates, "train_seconds": seconds, "steps_per_second": speed}

    def _scores(self, score: Score) -> dict[str, float]:
        info = {f"eval_info/{key}": score.info.get(key, math.nan) for key in self.settings.env_options.info}
        return {"eval_return": score.mean_return} | info

    def _metrics(self) -> dict[str, float]:
        """Returns the agent's figures as plain numbers. A user's agent may give tensors, or only its own figures."""
        metrics = self.agent.metrics()
        if "return_mean" not in metrics:
            metrics = self.agent.env.episodes.metrics() | metrics
        return {name: x if type(x) in (int, float) else _number(x) for name, x in metrics.items()}

    @property
    def final_eval_seconds(self) -> float:
        """The time of the last evaluation, and of all that confirmed a target."""
        return self._last_eval_seconds + self._confirming_seconds

    def save(self, folder: Path) -> None:
        """Writes the policies and the checkpoint, which goes last so that the others are never older than it is."""
        self.agent.check()
        table, spec = self.settings.table(), self.context.spec
        loop = self.evaluator.state_dict() | {
            "rows": self.rows,
            "owed": self._owed,
            "seconds": {account: self.clock.seconds(account) for account in self.clock.totals},
            "last_eval_seconds": self._last_eval_seconds,
            "confirming_seconds": self._confirming_seconds,
            "watch": self._watch.state_dict(),
            "average": self._average.state_dict(),
        }
        with self._average.applied():
            actor = self.agent.actor.state_dict()
        latest = functools.partial(policy_file.write, table=table, spec=spec, actor=actor, age=self.agent.age)
        state = {"settings": table, "spec": dataclasses.asdict(spec), "loop": loop, "agent": self.agent.state_dict()}
        checkpoint = functools.partial(archive.write, kind="checkpoint", state=state)
        replace_together({folder / POLICY: latest} | self._best_writer(folder) | {folder / CHECKPOINT: checkpoint})
        self.evaluator.best_is_saved, self._saved_at = True, self.agent.env.steps

    def _best_writer(self, folder: Path) -> dict[Path, Callable[[Path], None]]:
        if (actor := self.evaluator.best_actor) is None or self.evaluator.best_is_saved:
            return {}
        table, score = self.settings.table(), dataclasses.asdict(self.evaluator.best)
        age = (self.agent.init_age or 0) + self.evaluator.best.steps
        return {folder / BEST: lambda path: policy_file.write(path, table, self.context.spec, actor, age, score)}

    def restore(self, state: dict[str, Any], same_env: bool) -> None:
        """Goes on from what `save` wrote to the checkpoint."""
        loop = state["loop"]
        self.agent.load_state_dict(state["agent"])
        self.evaluator.load_state_dict(loop, same_env)
        self._average.load_state_dict(loop["average"])
        self.rows, self._owed = loop["rows"], loop["owed"]
        self._last_eval_seconds = loop["last_eval_seconds"]
        self._confirming_seconds = loop["confirming_seconds"]
        self._watch.load_state_dict(loop["watch"] if same_env else None)
        for account, seconds in loop["seconds"].items():
            self.clock.totals[account] += seconds
        self._saved_at = self._first_step = self.agent.env.steps
        self._first_second = self.clock.seconds("train")
        self._next_look += self._first_second

    def restore_best(self, best: policy_file.SavedPolicy | None, rescore: bool) -> None:
        """Takes the best policy on disk, if there is one. With `rescore`, its saved score may no longer hold."""
        self.evaluator.restore_best(best)
        self._rescores_best = rescore and best is not None


def _after(steps: int, period: int) -> float:
    """Returns the first multiple of `period` above `steps`, or infinity if the period is 0."""
    return (steps // period + 1) * period if period else math.inf


def _number(value: Any) -> float:
    return math.nan if value is None else float(value.item() if hasattr(value, "item") else value)
