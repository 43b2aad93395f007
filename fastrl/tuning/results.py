"""What a search has found, and the run folders that it keeps."""

import dataclasses
import json
import re
import shutil
from pathlib import Path
from typing import Any

from fastrl.errors import UsageError
from fastrl.runs.folder import RunFolder

RESULTS, TRIALS, JOURNAL, PLOT = "trials.json", "trials", "optuna.log", "tune.png"
_LEG = r"\d+-\d+(\.partial)?"  # the name of its folder


@dataclasses.dataclass(frozen=True)
class Leg:
    """A stretch of one trial's training. It has a run folder of its own, which begins as a copy of the last leg's."""

    trial: int
    number: int
    agent: str
    settings: dict[str, Any]  # those that differ from the defaults
    # The rest is known once it has ended.
    wall_seconds: float = 0.0  # of the search until then
    train_seconds: float = 0.0  # of the trial until then
    env_steps: int = 0
    overhead_seconds: float = 0.0  # all but training, from when a worker was free for this leg
    eval_seconds: float = 0.0
    eval_return: float | None = None
    eval_return_se: float | None = None
    error: str | None = None

    @property
    def name(self) -> Path:
        """Its folder, within the search's."""
        return Path(TRIALS, f"{self.trial}-{self.number}")

    def following(self) -> "Leg":
        return Leg(self.trial, self.number + 1, self.agent, self.settings)


class Results:
    """The legs that have ended, as trials.json holds them."""

    def __init__(self, home: RunFolder) -> None:
        self._home, file = home, home.path / RESULTS
        try:
            stored: Any = json.loads(file.read_bytes()) if file.exists() else {"wall_seconds": 0.0, "legs": []}
            self.legs, self.earlier_seconds = [Leg(**leg) for leg in stored["legs"]], float(stored["wall_seconds"])
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{file} is damaged: {error!r}. Choose another --out.") from None
        if not self.best():  # Whatever made all of them fail may have been mended since.
            self.legs, self.earlier_seconds = [], 0.0

    def save(self, wall_seconds: float) -> None:
        stored = {"wall_seconds": wall_seconds, "legs": [vars(leg) for leg in self.legs]}
        self._home.write(RESULTS, json.dumps(stored, ensure_ascii=False) + "\n")

    def latest(self) -> list[Leg]:
        """Returns the last leg of each trial."""
        return list({leg.trial: leg for leg in self.legs}.values())

    def peaks(self) -> list[Leg]:
        """Returns the leg of each trial with its highest score, the best first."""
        found: dict[int, Leg] = {}
        for leg in ranked(self.legs):
            found.setdefault(leg.trial, leg)
        return list(found.values())

    def best(self) -> Leg | None:
        """Returns the leg with the highest score, which need not be its trial's last."""
        return next(iter(ranked(self.legs)), None)

    def is_kept(self, leg: Leg) -> bool:
        return (self._home.path / leg.name).is_dir()

    def keep_only(self, legs: list[Leg], among: set[Path] | None = None) -> None:
        """Deletes the folders of all other legs, or of those that are `among` these."""
        present = {Path(TRIALS, x.name) for x in self._home.path.glob(f"{TRIALS}/*") if re.fullmatch(_LEG, x.name)}
        for name in (present if among is None else present & among) - {leg.name for leg in legs}:
            shutil.rmtree(self._home.path / name, ignore_errors=True)


def ranked(legs: list[Leg]) -> list[Leg]:
    """Returns those that have a score, the best first. Longer training breaks a tie."""
    scored = [leg for leg in legs if leg.eval_return is not None]
    return sorted(scored, key=lambda leg: (leg.eval_return, leg.train_seconds), reverse=True)
