"""Python code that is named as text, `module:Name`."""

import functools
import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from fastrl.errors import UsageError, suggest

WHERE_TO_RUN = "Work in the folder that holds the module, or add that to PYTHONPATH."


def is_reference(value: Any) -> bool:
    """Returns whether `value` has the form `module:Name`. An id such as `module:Name-v0` has not."""
    return isinstance(value, str) and ":" in value and all(map(str.isidentifier, value.replace(":", ".", 1).split(".")))


def look_in_working_folder() -> None:
    """Lets the `fastrl` command import the modules that `python -m fastrl` could."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def import_module(name: str, reference: str) -> ModuleType:
    """Imports the module of a `reference` that the user has given."""
    look_in_working_folder()
    try:
        return importlib.import_module(name)
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == name.partition(".")[0]
        hint = " Leave out the .py." if name.endswith(".py") else f" {WHERE_TO_RUN}" * missing
        raise UsageError(f"Cannot import {name!r} for {reference}: {type(error).__name__}: {error}.{hint}") from error


def imported(reference: str) -> Any:
    """Imports and returns what `module:Name` names. Call it only for a name that the user has given."""
    module_name, _, name = reference.partition(":")
    module = import_module(module_name, reference)
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise UsageError(f"{module_name} has no {name!r}.{suggest(name, vars(module))}") from None


def already_imported(reference: str) -> Any:
    """Returns what `module:Name` names if its module has been imported, and otherwise None. It runs no code."""
    module_name, _, name = reference.partition(":")
    found: Any = sys.modules.get(module_name)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def reference_to(kind: type) -> str:
    """Returns the `module:Name` of a class. One in the running script is named after the script's file."""
    script = getattr(sys.modules.get(kind.__module__), "__file__", None) if kind.__module__ == "__main__" else None
    return f"{Path(script).stem if script else kind.__module__}:{kind.__qualname__}"
