"""Options: dataclass fields that carry a help line and a range, and the checks that hold values to them."""

import dataclasses
import math
import numbers
import os
import tomllib
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin

from fastrl.errors import UsageError, suggest

T = TypeVar("T")


def option(
    default: T,
    help: str,
    *,
    low: float = -math.inf,
    high: float = math.inf,
    above: float = -math.inf,
    resumable: bool = False,
) -> T:
    """Returns a dataclass field that becomes a flag and a keyword of `train`.

    Args:
        default: The value when neither the user nor the class's `defaults` gives one.
        help: The line that `--help` shows.
        low, high, above: A number must lie in `[low, high]` and exceed `above`.
        resumable: Whether `resume` may change it.
    """
    limits = {"help": help, "low": low, "high": high, "above": above, "resumable": resumable}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata=limits)  # type: ignore[return-value]
    return dataclasses.field(default=default, metadata=limits)


def fields(*configs: Any) -> dict[str, dataclasses.Field]:
    return {field.name: field for config in configs for field in dataclasses.fields(config)}


def values(config: Any) -> dict[str, Any]:
    """The settings of a config, with functions left as they are (`dataclasses.asdict` would copy them)."""
    return {name: getattr(config, name) for name in fields(config)}


def check(given: Mapping[str, Any], *configs: type) -> dict[str, Any]:
    """Settings as people type them, turned into the types that `configs` declare. `None` means not given."""
    known = fields(*configs)
    checked: dict[str, Any] = {}
    for key, value in given.items():
        name = key.replace("-", "_")
        if name not in known:
            raise UsageError(f"Unknown option {key!r}.{suggest(name, known, count=1)}")
        if name in checked:
            raise UsageError(f"{name} is set twice, with a hyphen and with an underscore.")
        if value is not None:
            checked[name] = _convert(known[name], value)
    return checked


def build(config: type[T], settings: Mapping[str, Any]) -> T:
    return config(**{name: settings[name] for name in fields(config) if name in settings})


def kind(field: dataclasses.Field) -> Any:
    """The type that a field takes from a file or a flag: the first member, if it is a union."""
    annotation = field.type
    return annotation if get_origin(annotation) in (None, Literal, tuple, dict) else get_args(annotation)[0]


def _convert(field: dataclasses.Field, value: Any) -> Any:
    name, expected = field.name, kind(field)
    if callable(value) and "Callable" in str(field.type):
        return value
    if get_origin(expected) is Literal:
        if value not in get_args(expected):
            choices = get_args(expected)
            raise UsageError(
                f"{name} must be one of {', '.join(choices)}, not {value!r}.{suggest(str(value), choices)}"
            )
        return value
    if get_origin(expected) is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(str(item) if get_args(expected)[0] is str else _number(field, item, whole=True) for item in items)
    if get_origin(expected) is dict:
        return _table(name, value)
    if expected in (int, float):
        return _number(field, value, whole=expected is int)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, expected):
        raise UsageError(f"{name} must be {'true or false' if expected is bool else 'text'}, not {value!r}.")
    return value


def _number(field: dataclasses.Field, value: Any, whole: bool) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if isinstance(value, bool) or not math.isfinite(number) or (whole and not number.is_integer()):
        raise UsageError(f"{field.name} must be a {'whole' if whole else 'finite'} number, not {value!r}.")
    if whole:  # not through the float where that can be helped: it would round a large seed
        number = int(value) if isinstance(value, numbers.Integral) or str(value).isdigit() else int(number)
    low, high, above = (field.metadata[key] for key in ("low", "high", "above"))
    for broken, rule, limit in (
        (number < low, "at least", low),
        (number > high, "at most", high),
        (number <= above, "above", above),
    ):
        if broken:
            raise UsageError(f"{field.name} must be {rule} {limit:,}, not {value}.")
    return number


def _table(name: str, value: Any) -> dict[str, Any]:
    """A mapping, or `KEY=VALUE` words whose values are TOML or else plain text."""
    if isinstance(value, Mapping):
        return dict(value)
    table = {}
    for word in value if isinstance(value, list | tuple) else [value]:
        key, equals, text = str(word).partition("=")
        if not equals:
            raise UsageError(f"{name} takes KEY=VALUE pairs, not {word!r}.")
        try:
            table[key] = tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")["value"]
        except tomllib.TOMLDecodeError:
            table[key] = text
    return table
