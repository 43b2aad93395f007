"""metrics.csv: a row for each report."""

import contextlib
import csv
import io
import math
from pathlib import Path

from fastrl.errors import RunError, UsageError
from fastrl.runs.files import replacing

METRICS = "metrics.csv"
_ALWAYS = {"env_steps", "train_seconds", "eval_return"}


class MetricsFile:
    """Appends reports to a run's metrics.csv. A report with a new key adds a column."""

    def __init__(self, folder: Path, keep: int) -> None:
        """Reads the first `keep` rows, and writes nothing yet. A resumed run is about to report the others again."""
        self._path, self._file = folder / METRICS, io.StringIO()
        lines = _read(self._path)[: keep + 1] if keep and self._path.exists() else []
        _columns(self._path, lines)  # refuses a damaged file now, and not after the training
        self._names, self._kept = lines[0] if lines else [], lines[1:]
        self.rows = len(self._kept)

    def open(self) -> None:
        """Drops the rows that are not kept."""
        self._rewrite(self._kept)
        self._kept = []

    def _rewrite(self, rows: list[list[str]]) -> None:
        self.close()
        with replacing(self._path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            lines = (row + [""] * (len(self._names) - len(row)) for row in (self._names, *rows))
            csv.writer(file, lineterminator="\n").writerows(lines if self._names else ())
        self._file = self._path.open("a", encoding="utf-8", newline="", buffering=1)  # type: ignore[assignment]

    def append(self, row: dict[str, float]) -> None:
        if added := [name for name in row if name not in self._names]:
            earlier = _read(self._path)[1:]
            self._names += added
            self._rewrite(earlier)
        values = (row.get(name, math.nan) for name in self._names)
        cells = ("" if math.isnan(x) else str(x) if isinstance(x, int) else f"{x:.7g}" for x in values)
        try:
            self._file.write(",".join(cells) + "\n")
        except OSError as error:
            raise RunError(f"Cannot write {self._path}: {error.strerror}.") from error
        self.rows += 1

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a row that could not be written has been reported
            self._file.close()


def read_metrics(folder: Path) -> dict[str, list[float]]:
    """Returns the columns of a run's metrics.csv, with NaN for empty cells."""
    return _columns(folder / METRICS, _read(folder / METRICS))


def _read(path: Path) -> list[list[str]]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            return [row for row in csv.reader(file) if row]
    except (OSError, ValueError, csv.Error) as error:
        raise UsageError(f"Cannot read {path}: {error}") from None


def _columns(path: Path, lines: list[list[str]]) -> dict[str, list[float]]:
    if len(lines) < 2:
        return {}
    remedy = "Restore it, or delete it to go on without the earlier reports."
    names, rows = lines[0], [row for row in lines[1:] if len(row) >= len(lines[0])]  # a kill may cut the last one short
    if not set(names) >= _ALWAYS:
        raise UsageError(f"{path} lacks the comma-separated columns that fastrl wrote. {remedy}")
    try:
        return {name: [float(row[at] or "nan") for row in rows] for at, name in enumerate(names) if rows}
    except ValueError as error:
        raise UsageError(f"Cannot read {path}: {error}. {remedy}") from None
