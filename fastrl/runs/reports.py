"""Where a run's reports go: metrics.csv, TensorBoard, the user's callback and the progress display."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fastrl.runs.folder import EVENTS
from fastrl.runs.metrics import MetricsFile
from fastrl.runs.progress import Progress
from fastrl.runs.tensorboard import EventWriter

Callback = Callable[[dict[str, float]], Any]


@dataclasses.dataclass(frozen=True)
class Reports:
    folder: Path
    metrics: MetricsFile
    events: EventWriter
    progress: Progress
    callback: Callback | None

    def open(self, first_new_step: int) -> None:
        """Drops the reports that a resumed run is about to make again."""
        self.metrics.open()
        self.events.open(self.folder / EVENTS, first_new_step)

    def add(self, row: dict[str, float]) -> None:
        self.metrics.append(row)
        self.events.add(row)

    def callback_stops(self, row: dict[str, float]) -> bool:
        """Only True stops a run, and not the count that a bare `file.write` returns."""
        answer = self.callback and self.callback(row)
        return answer is True or answer is np.True_
