"""One run of a sweep, wherever it is carried out."""

import contextlib
import copyreg
import dataclasses
import json
import math
import pkgutil
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastrl.config import code, options
from fastrl.config.run import ENVS
from fastrl.config.values import from_table, holds_code, read_file, to_table
from fastrl.errors import RunError, UsageError, plain_warnings
from fastrl.runs import migrations, start
from fastrl.runs.config import SHARED, reaches
from fastrl.runs.folder import CONFIG, SUMMARY

# What a sweep may change in the runs that its folder holds. Any other difference makes it another experiment.
CHANGEABLE = frozenset(options.marked("resumable", *SHARED)).difference(ENVS)

HUNG = "It did not stop when it was told to, and was killed. Its env may hang, or it was still compiling."
_PATIENCE = 30.0  # seconds for a trial to stop, as it may be compiling kernels

# A script's own dataclass is pickled by value, and its fields would otherwise arrive with copies of this sentinel.
copyreg.pickle(type(dataclasses.MISSING), lambda _: (pkgutil.resolve_name, ("dataclasses:MISSING",)))


@dataclasses.dataclass(frozen=True)
class Job:
    name: Path  # its folder, within the sweep's
    table: dict[str, Any]  # what its config.toml is to hold, or in place of a value the Python code itself
    gpu: bool = False  # whether it is to have a GPU
    needs_gpu: bool = False  # whether it cannot run without one
    registered: tuple[bytes, ...] = ()  # the Gymnasium ids that it needs, which another process may lack
    is_trial: bool = False  # whether it is one of many that nobody reads, and so gives no warning and draws no curve

    def hangs(self, told: float | None) -> bool:
        """Returns whether to kill a job that was told to stop at this `time.monotonic()`. Only a trial is ever lost."""
        return self.is_trial and told is not None and time.monotonic() > told + _PATIENCE

    def check(self, folder: Path) -> None:
        """Refuses a folder that holds some other run."""
        stored = migrations.settings(read_file(folder / CONFIG)) if (folder / CONFIG).exists() else {}
        for key, value in stored.items():
            if key not in CHANGEABLE and self.table.get(key) != value:
                raise UsageError(
                    f"{folder} has {key} = {value!r}, but this sweep asks for {self.table.get(key)!r}. "
                    "Choose another --out."
                )

    def finished_summary(self, folder: Path) -> dict[str, Any] | None:
        """Returns the run's summary, if it has used up one of this job's budgets."""
        try:
            summary = json.loads((folder / SUMMARY).read_text(encoding="utf-8-sig"))
        except (OSError, ValueError):
            return None
        spent = (
            summary["env_steps"] >= self.table.get("steps", math.inf)
            or summary["train_seconds"] >= self.table.get("seconds", math.inf)
            or reaches(summary["eval_return"], self.table.get("target_return"))
        )
        return summary if spent and summary["stopped_by"] in ("steps", "seconds", "target") else None

    def advance(self, folder: Path, threads: int, should_stop: Callable[[], bool]) -> str | None:
        """Starts or resumes the run. Returns what went wrong, if anything did."""
        import torch

        from fastrl.envs.adapters.groups import register
        from fastrl.runs import curve
        from fastrl.runs.loop import AlreadyFinished

        settings: dict[str, Any] = from_table(self.table) | {"threads": threads, "quiet": True}
        if not self.gpu and torch.cuda.is_available():  # or `auto` could take a card that another run was given
            settings["device"] = "cpu"
        try:
            warning = warnings.catch_warnings(action="ignore") if self.is_trial else plain_warnings(f"{self.name}: ")
            with contextlib.suppress(start.Interrupted, AlreadyFinished), warning, curve.drawing(not self.is_trial):
                register(self.registered)
                if (folder / CONFIG).exists():
                    named = [key for key, x in to_table(settings).items() if code.is_reference(x) or holds_code(x)]
                    changes = {key: x for key, x in settings.items() if key in CHANGEABLE or key in named}
                    start.resume(folder, callback=lambda _: should_stop(), **changes)
                else:
                    start.train(out=folder, callback=lambda _: should_stop(), **settings)
        except (UsageError, RunError) as error:
            return str(error)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None
