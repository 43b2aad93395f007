"""Keeps the keywords that editors see in step with the options. `make generated` writes them anew."""

import collections
from pathlib import Path
from typing import Literal, get_args, get_origin

from fastrl.agents.registry import AGENTS
from fastrl.config import keywords, options
from fastrl.runs.config import SHARED

HEAD = '''"""The keywords of `fastrl.train`, for editors and type checkers. `make generated` writes this file."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

Count = int | float  # a whole number, which may be written 1e6


class Keywords(TypedDict, total=False):
    """The options of a run and of the built-in agents. `fastrl train AGENT --help` explains each."""

'''


def annotations(field):
    kind = options.kind(field)
    if get_origin(kind) is Literal:
        yield from (f'"{choice}"' for choice in get_args(kind))
    elif options.container(kind) is dict:
        yield "Mapping[str, Any]"
    elif options.container(kind):
        item = get_args(kind)[0].__name__
        yield from (f"Sequence[{item}]", item)
    else:
        yield "Count" if kind is int else kind.__name__
    if field.name in ("out", "init"):
        yield "os.PathLike[str]"
    if options.takes_code(field):
        yield "Callable[..., Any]"
    if options.default_of(field) is None:
        yield "None"


def source():
    types = collections.defaultdict(dict)
    for config in (*SHARED, *(agent.options for agent in AGENTS.values())):
        for name, field in options.fields(config).items():
            types[name] |= dict.fromkeys(annotations(field))
    del types["env"]
    lines = []
    for name, parts in types.items():
        choices = [part for part in parts if part.startswith('"')]
        members = [f"Literal[{', '.join(choices)}]"] * bool(choices) + [part for part in parts if part not in choices]
        lines.append(f"    {name}: {' | '.join(members)}\n")
    return HEAD + "".join(lines)


def test_the_keywords_of_train_are_the_options():
    written = Path(keywords.__file__).read_text()
    assert written == source(), "run `make generated`"


if __name__ == "__main__":
    Path(keywords.__file__).write_text(source())
