"""`train` and `resume`: the two ways to start a run. Their arguments are checked before torch is loaded."""

import dataclasses
import os
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastrl.agents.registry import family
from fastrl.config import options as known
from fastrl.errors import UsageError
from fastrl.runs.config import BUDGETS, RunOptions, Settings, read_file, resolve

if TYPE_CHECKING:
    from fastrl.backend.distributed import Ranks
    from fastrl.runs.loop import Callback

# What a resumed run may change. The rest shaped the state in its checkpoint.
RESUME_OPTIONS = (
    *BUDGETS,
    "eval_every",
    "eval_step_limit",
    "device",
    "precision",
    "cuda_graphs",
    "compile",
    "threads",
    "rank_timeout",
    "tensorboard",
    "quiet",
)


@dataclasses.dataclass(frozen=True)
class Run:
    path: Path
    summary: dict[str, Any]  # the contents of summary.json


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, passed on once the run has been saved."""

    def __init__(self, run: Run) -> None:
        super().__init__(f"the run is saved in {run.path}")
        self.run = run


def train(
    agent: str,
    env: Any = None,
    *,
    config: str | os.PathLike[str] | None = None,
    callback: "Callback | None" = None,
    **options: Any,
) -> Run:
    """Trains an agent and writes its run folder. The keywords are the flags of `fastrl train`.

    `env` may also be a function that returns a Gymnasium env, and `net` one that returns a `torch.nn.Module`.
    `callback` gets each report as a dict, and stops the run by returning True. Ctrl-C saves, then raises as usual.
    """
    started, settings = time.perf_counter(), resolve(agent, options | {"env": env}, config)
    from fastrl.backend.distributed import joined

    with joined(settings.run.rank_timeout) as ranks:
        return _execute(settings, ranks, started, callback, resuming=False)


def resume(path: str | os.PathLike[str], *, callback: "Callback | None" = None, **options: Any) -> Run:
    """Goes on from a run's checkpoint. `steps` and `seconds` are totals, and any new budget replaces all the old ones.

    A run whose `env` or `net` was a function needs that function again.
    """
    started, file = time.perf_counter(), Path(path, "config.toml")
    for name, value in options.items():
        if name not in (*RESUME_OPTIONS, "env_kwargs") and not callable(value):
            raise UsageError(f"resume can change {', '.join(RESUME_OPTIONS)}, but not {name}.")
    timeout = known.check({"rank_timeout": options.get("rank_timeout") or RunOptions.rank_timeout}, RunOptions)
    from fastrl.backend.distributed import joined

    with joined(timeout["rank_timeout"]) as ranks:
        stored = ranks.from_leader(read_file(file) if not ranks.rank and file.is_file() else None)
        if stored is None:
            raise UsageError(f"{path} holds no run.")
        # An option that is newer than the run takes its field's default, which is the old behaviour, not a tuned one.
        agent, stored = str(stored.get("agent")), {key.replace("-", "_"): value for key, value in stored.items()}
        settings = resolve(agent, options | {"out": path}, file, known.values(family(agent).options()) | stored)
        if any(options.get(name) is not None for name in BUDGETS):
            dropped: dict[str, Any] = {name: None for name in BUDGETS if options.get(name) is None}
            settings = dataclasses.replace(settings, run=dataclasses.replace(settings.run, **dropped))
        return _execute(settings, ranks, started, callback, resuming=True)


def _execute(settings: Settings, ranks: "Ranks", started: float, callback: "Callback | None", resuming: bool) -> Run:
    from fastrl.runs import roles
    from fastrl.runs.clock import Clock

    if ranks.size > 1 and not family(settings.agent).load().supports_ranks:
        raise UsageError(
            f"{settings.agent} runs in one process; torchrun can split trpo and es. "
            "To use more cores or machines, run several seeds with `fastrl sweep`."
        )
    if ranks.rank:
        path, summary, caught = roles.follow(settings, ranks)
    else:
        path, summary, caught = roles.lead(settings, ranks, Clock(started), callback, resuming)
    if signal.SIGTERM in caught and signal.getsignal(signal.SIGTERM) is not signal.default_int_handler:
        signal.raise_signal(signal.SIGTERM)
    if caught or summary["stopped_by"] == "signal":
        raise Interrupted(Run(path, summary))
    return Run(path, summary)
