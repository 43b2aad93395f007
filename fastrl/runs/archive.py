"""Nested state in one safetensors file: tensors as they are, the rest as JSON. Reading it runs no code."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fastrl.errors import UsageError
from fastrl.runs.files import replacing

FORMAT = 2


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
