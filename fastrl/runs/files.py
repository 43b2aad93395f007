"""Writing a file so that it is either whole or as it was."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from fastrl.errors import RunError, UsageError


def check_output(path: Path, *suffixes: str) -> None:
    """Refuses a bad name before the work, not after it."""
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"{path} must end in {' or '.join(suffixes)}.")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"Cannot write {path}: it must be a file in a writable folder that exists.")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which then replaces `path` in one step. A crash or a full disk leaves the old file."""
    # A folder, because safetensors makes a temporary file of its own. The next write clears what a crash left in it.
    partial = path.parent / f".partial-{path.name}" / path.name
    try:
        partial.parent.mkdir(exist_ok=True)
        partial.touch()
        usual_mode = partial.stat().st_mode
        yield partial
        partial.chmod(usual_mode)
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write {path}, which is left as it was: {error}") from error
    finally:
        shutil.rmtree(partial.parent, ignore_errors=True)
