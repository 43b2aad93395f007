"""The file of a saved policy: the run's settings, the env's spaces and the actor's state."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastrl.config.values import from_table, user_path
from fastrl.envs.spec import Spec
from fastrl.errors import UsageError
from fastrl.runs import archive
from fastrl.runs.folder import BEST, POLICY


@dataclasses.dataclass(frozen=True)
class SavedPolicy:
    path: Path
    settings: dict[str, Any]
    spec: Spec
    actor: dict[str, Any]
    score: dict[str, Any] | None  # the evaluation that made it a run's best


def write(path: Path, table: dict[str, Any], spec: Spec, actor: dict[str, Any], score: Any = None) -> None:
    """Writes a policy. `table` is what the run's config.toml holds."""
    archive.write(path, "policy", {"settings": table, "spec": dataclasses.asdict(spec), "actor": actor, "score": score})


def read(path: str | os.PathLike[str], best: bool = False) -> SavedPolicy:
    """Reads a policy file, or the latest or the best policy of a run folder."""
    path = user_path(path)
    file = path if path.is_file() else path / (BEST if best else POLICY)
    saved = archive.load(file, "policy")
    return SavedPolicy(file, from_table(saved["settings"]), Spec(**saved["spec"]), saved["actor"], saved.get("score"))


@contextlib.contextmanager
def fitting(message: str) -> Iterator[None]:
    """Explains the errors of loading saved state into an object that it was not saved from."""
    try:
        yield
    except UsageError:
        raise
    except (RuntimeError, LookupError, ValueError, TypeError) as error:
        raise UsageError(f"{message} ({type(error).__name__}: {error})") from error
