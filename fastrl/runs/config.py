"""A run's own options, and how flags, a config file and a preset become one set of settings."""

import dataclasses
import os
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastrl.agents.registry import family
from fastrl.config import options
from fastrl.config.run import BUDGETS, RunOptions
from fastrl.errors import UsageError

if TYPE_CHECKING:
    from fastrl.envs.source import EnvSource

FUNCTION = "<function>"  # stands in a saved file for a setting that was Python code
_UNSAVED = ("out", "quiet", "rank_timeout")


@dataclasses.dataclass(frozen=True)
class Settings:
    """Everything about a run, resolved."""

    agent: str
    run: RunOptions
    config: Any  # the agent's
    source: "EnvSource"

    def table(self) -> dict[str, Any]:
        """What config.toml holds. The folder is left out, so that the file can repeat the run in another."""
        merged = {"agent": self.agent} | options.values(self.run) | options.values(self.config)
        return {key: plain(value) for key, value in merged.items() if value is not None and key not in _UNSAVED}


def reaches(score: float | None, target: float | None) -> bool:
    """To within the rounding of float32 rewards, in which a perfect Deep Sea episode may pay 0.98999998."""
    return score is not None and target is not None and score >= target - 1e-6 * abs(target)


def plain(value: Any) -> Any:
    """A setting as TOML and JSON can hold it."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if isinstance(value, bool | int | float | str) else FUNCTION


def read_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not UTF-8 TOML: {error}.") from None


def beneath(flags: dict[str, Any], stored: dict[str, Any], agent: str, file: object) -> dict[str, Any]:
    """The settings of a file that the flags do not replace."""
    if (named := stored.get("agent", agent)) != agent:
        raise UsageError(f"{file} is for the agent {named}, not {agent}.")
    return {key: value for key, value in stored.items() if key.replace("-", "_") not in (*flags, "agent")}


def resolve(
    agent: str, flags: dict[str, Any], file: str | os.PathLike[str] | None = None, stored: dict[str, Any] | None = None
) -> Settings:
    """Flags win over the file, and the file over the preset. `stored` is the file's table, if it has been read."""
    chosen = family(agent)
    flags = options.check(flags, RunOptions, chosen.options)
    stored = beneath(flags, read_file(file) if stored is None and file else stored or {}, agent, file)
    for key, value in stored.items():
        if FUNCTION in (value.values() if isinstance(value, dict) else [value]):
            raise UsageError(f"In {file}, {key} was Python code, which is not saved. Pass {key}= again, from Python.")
    given = options.check(stored, RunOptions, chosen.options) | flags
    if not given.get("env"):
        raise UsageError("Name an env, such as --env CartPole-v1. `fastrl envs` lists them.")

    from fastrl.envs.source import find  # brings in torch, which a mistyped option should not have to wait for

    backend = given.get("backend", "auto")
    source = find(
        given["env"],
        "gymnasium" if backend == "auto" and given.get("subprocesses") else backend,
        given.get("env_kwargs"),
    )
    if source.fixed_size and given.setdefault("num_envs", source.fixed_size) != source.fixed_size:
        raise UsageError(f"num_envs is {given['num_envs']}, but the vector env has {source.fixed_size} envs.")
    merged = chosen.options.defaults(source.spec, given) | given | {"backend": source.backend}
    if not given.keys() & set(BUDGETS):
        merged["steps"] = merged["default_steps"]
    return Settings(agent, options.build(RunOptions, merged), options.build(chosen.options, merged), source)
