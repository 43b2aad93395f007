"""Nested state in one safetensors file: tensors as they are, the rest as JSON. Reading it runs no code."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fastrl.errors import RunError, UsageError

FORMAT = 1


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which then replaces `path` in one step. A crash or a full disk leaves the old file."""
    # A folder, because safetensors makes a temporary file of its own. The next write clears what a crash left in it.
    partial = path.parent / ".partial" / path.name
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


def save(path: Path, kind: str, state: dict[str, Any]) -> None:
    tensors: dict[str, Tensor] = {}

    def strip(value: Any, key: str) -> Any:
        if isinstance(value, Tensor):
            tensors[key] = value.contiguous()
            return {"$tensor": key}
        if isinstance(value, dict):
            return {name: strip(item, f"{key}/{name}" if key else name) for name, item in value.items()}
        return value

    metadata = {"fastrl": kind, "format": str(FORMAT), "state": json.dumps(strip(state, ""))}
    with replacing(path) as partial:
        save_file(tensors, partial, metadata)


def load(path: Path, kind: str) -> dict[str, Any]:
    """Tensors come back on the CPU, mapped from the file."""
    if not path.is_file():
        raise UsageError(f"There is no {kind} at {path}.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("fastrl") != kind:
                raise UsageError(f"{path} is not a fastrl {kind}.")
            if int(metadata["format"]) > FORMAT:
                raise UsageError(
                    f"{path} has format {metadata['format']}, and this fastrl reads up to {FORMAT}. Upgrade."
                )
            return json.loads(
                metadata["state"], object_hook=lambda x: file.get_tensor(x["$tensor"]) if "$tensor" in x else x
            )
    except UsageError:
        raise
    except (SafetensorError, OSError, KeyError, ValueError) as error:
        raise UsageError(f"{path} is truncated, damaged or not a fastrl {kind}: {error}") from None
