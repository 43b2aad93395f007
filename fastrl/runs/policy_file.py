"""The file of a saved policy: the run's settings, the env's spaces and the actor's state."""

import contextlib
import dataclasses
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastrl.config.values import from_table, user_path
from fastrl.envs.spec import Spec
from fastrl.errors import UsageError
from fastrl.runs import archive
from fastrl.runs.folder import BEST, POLICY, SWEEP


@dataclasses.dataclass(frozen=True)
class SavedPolicy:
    path: Path
    settings: dict[str, Any]
    spec: Spec
    actor: dict[str, Any]
    age: int  # the steps for which it had been trained on its env
    score: dict[str, Any] | None  # the evaluation that made it a run's best


def write(path: Path, table: dict[str, Any], spec: Spec, actor: dict[str, Any], age: int, score: Any = None) -> None:
    """Writes a policy. `table` is what the run's config.toml holds."""
    state = {"settings": table, "spec": dataclasses.asdict(spec), "actor": actor, "age": age, "score": score}
    archive.write(path, "policy", state)


def read(path: str | os.PathLike[str], best: bool = False) -> SavedPolicy:
    """Reads a policy file, or the latest or the best policy of a run folder."""
    path = user_path(path)
    if (path / SWEEP).exists():
        one = min((x.parent for x in path.rglob(POLICY)), default=path / "seed-0")
        raise UsageError(f"{path} is a sweep. Name one of its runs, such as {shlex.quote(str(one))}.")
    file = path if path.is_file() else path / (BEST if best else POLICY)
    saved = archive.load(file, "policy")
    settings, spec = from_table(saved["settings"]), Spec(**saved["spec"])
    return SavedPolicy(file, settings, spec, saved["actor"], saved["age"], saved["score"])


@contextlib.contextmanager
def fitting(message: str) -> Iterator[None]:
    """Explains the errors of loading saved state into an object that it was not saved from."""
    try:
        yield
    except UsageError:
        raise
    except (RuntimeError, LookupError, ValueError, TypeError) as error:
        raise UsageError(f"{message} ({type(error).__name__}: {error})") from error
