"""Values as people type them, and as config.toml keeps them."""

import ast
import contextlib
import datetime
import os
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fastrl.errors import UsageError

FUNCTION = "<function>"  # stands in a saved file for a setting that was Python code

# A value that TOML or JSON would change is saved as a table with one of these keys.
_READERS: dict[str, Callable[[Any], Any]] = {
    "$none": lambda _: None,
    "$tuple": tuple,
    "$set": set,
    "$dict": dict,
    "$path": Path,
    "$time": lambda text: tomllib.loads(f"value = {text}")["value"],
    "$array": lambda parts: np.array(parts["values"], parts["dtype"]).reshape(parts["shape"]),
}


def user_path(path: str | os.PathLike[str]) -> Path:
    """Returns the path with a leading ~ expanded, as a shell would have done."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path's own method raises on an unknown ~name


def parse(text: str) -> Any:
    """Returns what a word on the command line means: a TOML or Python value, or else the text itself."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    with contextlib.suppress(tomllib.TOMLDecodeError):
        if "#" not in text or text[0] in "\"'[{":  # TOML would drop the rest as a comment
            return tomllib.loads(f"value = {text}")["value"]
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        if text == "None" or text.startswith(("[", "(", "{", ".", "-.")):
            return ast.literal_eval(text)
    return text


def detached(value: Any) -> Any:
    """Returns a copy of the lists, dicts and arrays in a value. Other objects are shared."""
    if type(value) is dict:
        return {key: detached(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(detached, value))
    return value.copy() if type(value) is np.ndarray and value.flags.writeable else value


def to_table(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns settings as TOML and JSON can hold them. Those that are None are left out."""
    # An option's type says whether it is a tuple, so that one is written as an ordinary list.
    return {name: _write(list(x) if isinstance(x, tuple) else x) for name, x in settings.items() if x is not None}


def _write(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool | int | float | str):
        return value
    if value is None:
        return {"$none": True}
    if isinstance(value, dict):
        if all(isinstance(key, str) and key not in _READERS for key in value):
            return {key: _write(item) for key, item in value.items()}
        return {"$dict": [[_write(key), _write(item)] for key, item in value.items()]}
    if isinstance(value, list):
        return [_write(item) for item in value]
    if type(value) in (tuple, set):
        return {f"${type(value).__name__}": [_write(item) for item in value]}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufU":
        return {"$array": {"dtype": str(value.dtype), "shape": list(value.shape), "values": value.ravel().tolist()}}
    names = value.dtype.names if type(value) is np.ndarray else None
    if names and all(value[name].dtype.kind in "biufU" for name in names):
        columns = [(name, str(value[name].dtype), value.dtype[name].shape) for name in names]
        return {"$array": _write({"dtype": columns, "shape": list(value.shape), "values": value.ravel().tolist()})}
    if isinstance(value, Path):
        return {"$path": str(value)}
    if type(value) in (datetime.date, datetime.datetime, datetime.time):
        return {"$time": value.isoformat()}
    return FUNCTION


def from_table(table: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that `to_table` was given. Hyphens in their names become underscores."""
    settings = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) in settings:
            raise UsageError(f"{name} is set twice, with a hyphen and with an underscore.")
        try:
            settings[name] = _read(value)
        except (TypeError, ValueError, KeyError) as error:
            raise UsageError(f"The saved value of {name} is damaged: {error}") from None
    return settings


def _read(value: Any) -> Any:
    if isinstance(value, list):
        return [_read(item) for item in value]
    if not isinstance(value, dict):
        return value
    if len(value) == 1 and (tag := next(iter(value))) in _READERS:
        return _READERS[tag](_read(value[tag]))
    return {key: _read(item) for key, item in value.items()}


def holds_code(value: Any) -> bool:
    """Returns whether a saved value, or any part of it, was Python code and so is missing."""
    if isinstance(value, dict | list | tuple | set):
        return any(map(holds_code, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and value == FUNCTION


def read_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns the table in a TOML file."""
    try:
        return tomllib.loads(user_path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not UTF-8 TOML: {error}.") from None
