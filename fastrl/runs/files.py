"""Writing files so that each is either whole or as it was."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from safetensors import SafetensorError

from fastrl.config.values import user_path
from fastrl.errors import RunError, UsageError


def output_path(name: str | os.PathLike[str], *suffixes: str) -> Path:
    """Returns the path of a file that is to be written. A bad one is refused before the work, not after it."""
    path = user_path(name)
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"{path} must end in {' or '.join(suffixes)}.")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"Cannot write {path}: it must be a file in a writable folder that exists.")
    return path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which then replaces `path` in one step. A crash or a full disk leaves the old file."""
    with _scratch(path) as partial, _explained(path):
        with _flushed(partial):
            yield partial
        partial.replace(path)


def replace_together(writers: dict[Path, Callable[[Path], None]]) -> None:
    """Writes several files, then puts them in place one right after another, in their order.

    If one cannot be written, those before it are still put in place.
    """
    with contextlib.ExitStack() as stack:
        written = {}
        try:
            for path, write in writers.items():
                partial = stack.enter_context(_scratch(path))
                with _explained(path), _flushed(partial):
                    write(partial)
                written[path] = partial
        finally:
            for path, partial in written.items():
                with _explained(path):
                    partial.replace(path)


@contextlib.contextmanager
def _scratch(path: Path) -> Iterator[Path]:
    # A folder, because safetensors makes a temporary file of its own. The next write clears what a crash left in it.
    folder = path.parent / f".partial-{path.name}"
    try:
        yield folder / path.name
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _flushed(partial: Path) -> Iterator[None]:
    partial.parent.mkdir(exist_ok=True)
    partial.touch()
    usual_mode = partial.stat().st_mode
    yield
    partial.chmod(usual_mode)
    with partial.open("r+b") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write {path}, which is left as it was: {error}") from error
