"""What a run says of itself once its loop has ended: its summary, and any warnings about its result."""

import math
from typing import Any

from fastrl.backend import machine
from fastrl.runs.evaluator import Score
from fastrl.runs.loop import Loop
from fastrl.runs.summary import describe_cut


def summary(loop: Loop) -> dict[str, Any]:
    """Returns what summary.json holds."""
    latest, best = loop.evaluator.latest, loop.evaluator.best if loop.evaluator.best.final else Score()
    keys = loop.settings.env_options.info
    return {
        "agent": loop.settings.agent,
        "env": loop.settings.source.spec.name,
        "seed": loop.config.seed,
        **loop.counters(),
        "startup_seconds": loop.clock.seconds("startup"),
        "eval_seconds": loop.clock.seconds("eval"),
        "final_eval_seconds": loop.final_eval_seconds,
        "eval_episodes": latest.episodes if latest.steps >= 0 else 0,
        "eval_return": _or_none(latest.mean_return),
        "eval_return_se": _or_none(latest.standard_error),
        "eval_cut_episodes": latest.cut,
        "eval_info": {key: _or_none(latest.info.get(key, math.nan)) for key in keys},
        "best_eval_return": _or_none(best.mean_return),
        "best_eval_return_se": _or_none(best.standard_error),
        "best_eval_info": {key: _or_none(best.info.get(key, math.nan)) for key in keys},
        "reached_target": loop.reached_target(),
        "stopped_by": loop.stopped,
        "diagnosis": loop.diagnosis and loop.diagnosis[1],
        "backend": loop.config.backend,
        "device": loop.context.backend.device.type,
        "precision": loop.agent.precision,
        "threads": loop.context.backend.threads,
        "ranks": loop.context.ranks.size,
        "versions": machine.versions(),
    }


def warn(loop: Loop) -> None:
    """Call it when the run's files are complete, since a warning may have been made an error."""
    if not loop.agent.updates and loop.stopped in ("steps", "seconds"):
        message = f"the budget ended after {loop.agent.env.steps:,} steps, before the first update"
        loop.warn_once(("no update", f"Nothing was learned: {message}. Give more --{loop.stopped}."))
    latest = loop.evaluator.latest
    if latest.final and not latest.episodes:
        message = "The run has no score, as its evaluation would have taken far longer than --seconds allows for."
        loop.warn_once(("no score", f"{message} `fastrl eval` scores the saved policy."))
    elif latest.final and latest.cut:
        loop.warn_once(("cut", describe_cut(latest.cut, latest.episodes, loop.evaluator.schedule.step_limit)))
    loop.warn_once(loop.diagnosis)


def _or_none(value: float) -> float | None:
    """JSON has no NaN and no infinity."""
    return value if math.isfinite(value) else None
