"""The run folder: its files, and the lock that gives it one writer."""

import csv
import itertools
import json
import math
import re
import time
from pathlib import Path
from typing import Any

import filelock
import tomli_w

from fastrl.errors import RunError, UsageError
from fastrl.runs.archive import replacing

CONFIG, METRICS, SUMMARY, CURVE = "config.toml", "metrics.csv", "summary.json", "curve.png"
POLICY, BEST, CHECKPOINT = "policy.safetensors", "best.safetensors", "checkpoint.safetensors"


def fresh_path(agent: str, env: str) -> Path:
    """Makes a new folder under runs/."""
    stem = re.sub(r"[^\w.-]+", "_", f"{agent}-{env}") + time.strftime("-%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise UsageError(f"Cannot make {path}: {error.strerror}. Name a folder with --out.") from None
        break
    return path


def refuse_existing(path: Path) -> None:
    for name in (CONFIG, METRICS, SUMMARY, CURVE, POLICY, BEST, CHECKPOINT):
        if (path / name).exists():
            raise UsageError(f"{path} already holds a run ({name}). Choose another --out, or use `fastrl resume`.")


class RunFolder:
    """Holds the folder's lock while entered. The system frees it if the process dies."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = filelock.FileLock(path / ".lock", blocking=False)

    def __enter__(self) -> "RunFolder":
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout:
            raise UsageError(f"Another process is writing to {self.path}.") from None
        except OSError as error:
            raise UsageError(f"Cannot write to the folder {self.path}: {error.strerror}.") from None
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _write(self, name: str, text: str) -> None:
        with replacing(self.path / name) as partial:
            partial.write_text(text, encoding="utf-8")

    def write_config(self, table: dict[str, Any]) -> None:
        self._write(CONFIG, tomli_w.dumps(table))

    def write_summary(self, summary: dict[str, Any]) -> None:
        self._write(SUMMARY, json.dumps(summary, indent=2, ensure_ascii=False) + "\n")

    def append_metrics(self, row: dict[str, float]) -> None:
        cells = ("" if math.isnan(x) else str(x) if isinstance(x, int) else f"{x:.7g}" for x in row.values())
        try:
            with (self.path / METRICS).open("a", encoding="utf-8") as file:
                file.write(("" if file.tell() else ",".join(row) + "\n") + ",".join(cells) + "\n")
        except OSError as error:
            raise RunError(f"Cannot write {self.path / METRICS}: {error.strerror}.") from error

    def keep_metrics(self, rows: int) -> None:
        """Drops what was reported after the first `rows` rows, which a resumed run is about to report again."""
        path = self.path / METRICS
        lines = path.read_text(encoding="utf-8-sig").splitlines() if rows and path.exists() else []
        self._write(METRICS, "".join(f"{line}\n" for line in lines[: rows + 1]))


def read_metrics(path: Path) -> dict[str, list[float]]:
    """The columns of a run's metrics.csv, with NaN for empty cells."""
    with (path / METRICS).open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    return {name: [float(row[name] or "nan") for row in rows] for name in (rows[0] if rows else ())}
