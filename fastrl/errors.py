"""The kinds of failure that fastrl explains in one message."""

import difflib
import importlib
from collections.abc import Iterable
from typing import Any


class UsageError(ValueError):
    """A request that cannot be met as it stands. The command line exits with status 2."""


class RunError(RuntimeError):
    """A run that had to stop, such as on a NaN from its env. The command line exits with status 1."""


class Diverged(RunError):
    """A run whose own state went bad, so that it must not be saved over the last healthy one."""


def suggest(name: str, known: Iterable[str], count: int = 3) -> str:
    """A sentence that offers the known names nearest to a wrong one, or nothing if none is near."""
    folded = {candidate.lower(): candidate for candidate in known}
    near = difflib.get_close_matches(name.lower(), folded, n=count)
    return f" Did you mean {' or '.join(folded[match] for match in near)}?" if near else ""


def require(module: str, extra: str) -> Any:
    """Imports a module that one of the package's extras provides."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"This needs the {extra} extra ({error}). In the checkout: pip install '.[{extra}]'") from None
