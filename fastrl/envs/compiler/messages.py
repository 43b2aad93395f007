"""Short messages, with the user's file and line, for an env that cannot be compiled."""

import linecache
import re
import types
from pathlib import Path
from typing import Any

import numpy as np

from fastrl.envs.compiler.meaning.sites import READ_ONLY
from fastrl.errors import UsageError

_OURS, _BATCH = str(Path(__file__).parent), str(Path(__file__).parents[1] / "native.py")
FILL = "it must fill its argument in place, as in obs[0] = x, and return nothing."
NOT_RETURNED = "`observe` gives the observation, max_episode_steps truncates, and --info reports numbers in `state`."
_TRANSLATIONS = {
    r"Cannot bind 'args=\(rng": "this method of `rng` does not take these arguments.",
    r"compiler re-entrant": "a method cannot call itself. Write a loop, or a function outside the class.",
    r"scipy .* is required": "numba needs SciPy for this linear algebra: pip install scipy",
    r"imprecise type: DictType": "an empty dict has no type. Note that step returns only (reward, terminated).",
    r"yield in a closure": "numba has no generator expressions. Write a loop, or a list in square brackets.",
    r"Untyped global name '(\w+)'": "numba cannot compile `{0}`.",
    r"NameError: name '(\w+)' is not defined": "`{0}` is not defined.",
    r"Unknown attribute '(\w+)' of type Module\(<module '(?!namespace_)([\w.]+)'": "numba cannot compile {1}.{0}.",
    r"Unknown attribute '(\w+)' of type Module": "`{0}` does not exist, or numba cannot compile it.",
    r"TypingError: (obs has no part.*|a key of obs.*)": "{0}",
    r">>> (?:static_)?setitem\(readonly": READ_ONLY,
    r"[gs]etitem\(array\([^)]*\), (?:\w+\([^)]*)?float": "an index must be a whole number, and this one is a float.",
    r">>> (\w+)\((.*)\)": "numba has no {0}({1}).",
    r"Cannot unify (.*) and (.*) for '(\w+)": "`{2}` must keep one type, but is {0} and also {1}.",
    r"Can't unify return type from the following types: (.*)": "every path must return the same types, not {0}.",
    r"Use of unsupported opcode \((\w+)\)|(The 'with \(context manager\) as)": "numba cannot compile this statement.",
}


def place(file: str, line: int, problem: str) -> str:
    """Returns a message that starts with a place in the user's code, and shows that line."""
    source = linecache.getline(file, line).strip()
    return f"{file}:{line}: {problem}" + (f"\n    {source}" if source else "")


def compile_error(name: str, code: types.CodeType, error: Exception) -> UsageError:
    """Returns the gist of numba's error about the function with this code, in the env `name`."""
    text = re.sub(r"\x1b\[[\d;]*m| [0-9a-f]{32}|_[0-9a-f]{32}", "", str(error))
    text = re.sub(r"Literal\[(\w+)\]\(.*?\)", r"\1", text).replace("unicode_type", "str")
    lines = re.findall(rf'{re.escape(Path(code.co_filename).name)}(?:", line | \()(\d+)', text)
    loc: Any = getattr(error, "loc", None)
    line = loc.line if getattr(loc, "filename", None) == code.co_filename else int([*lines, code.co_firstlineno][0])
    problem = next((form.format(*m.groups()) for x, form in _TRANSLATIONS.items() if (m := re.search(x, text))), "")
    if not problem:
        noise = ("Failed in", "- Resolution failure", "Internal error")
        said = [row.strip() for row in text.splitlines() if row.strip() and not row.strip().startswith(noise)]
        problem = (said or [type(error).__name__])[0][:300]
    return UsageError(place(code.co_filename, line, f"cannot compile {name}: {problem}"))


def unreadable(name: str, value: Any) -> str:
    """Says what to make of an attribute that compiled code cannot read."""
    kind, remedy = f"a {type(value).__name__}", "make it a number or an array"
    if isinstance(value, np.ndarray):
        kind, remedy = "an array of Python objects", "leave out any text or dates, and convert it by .astype(float)"
    elif hasattr(value, "to_numpy"):
        remedy = 'take the columns that you need as arrays, as in table["price"].to_numpy(float)'
    elif isinstance(value, dict):
        remedy = "give each entry an attribute of its own"
    return f"{name} is {kind}. In configure(), {remedy}."


def is_users(file: str) -> bool:
    """Returns whether a file is neither the compiler's nor a library's."""
    return not file.startswith((_OURS, _BATCH)) and not re.search(r"[/\\]num(py|ba)[/\\]", file)
