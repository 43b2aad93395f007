"""What a sweep asks for, and the runs that it comes to."""

import dataclasses
import itertools
import tomllib
import urllib.parse
from pathlib import Path
from typing import Any

from fastrl.agents.registry import family
from fastrl.config import options
from fastrl.config.options import option
from fastrl.errors import UsageError
from fastrl.runs.config import RunOptions, Settings, resolve
from fastrl.sweeps.job import Job

_NOT_IN_A_GRID = ("out", "quiet", "threads", "rank_timeout")


@dataclasses.dataclass(frozen=True)
class SweepConfig:
    seeds: tuple[int, ...] = option((0, 1, 2), "A run for each (0 1 2).", low=0, high=2**63 - 1)
    grid: dict[str, Any] = option(
        {}, "Options to vary, such as lr=1e-3,3e-3 replay=uniform,rank env-kwargs.size=10,20."
    )
    jobs: int | None = option(
        None, "Runs at once; by default one for each thread, or as many as Ray has room for.", low=1
    )
    ray: str | None = option(
        None, "Run on the Ray cluster at this address, or auto, or local. --threads is then per run."
    )

    def __post_init__(self) -> None:
        if not self.seeds or len(set(self.seeds)) < len(self.seeds):
            raise UsageError(f"seeds must be one or more different numbers, not {list(self.seeds)}.")
        for name, values in self.grid.items():
            if name in _NOT_IN_A_GRID:
                raise UsageError(f"A grid cannot vary {name}.")
            if not isinstance(values, list) or not values:
                raise UsageError(f"The grid needs a list of values for {name}, not {values!r}.")


def widened(config: SweepConfig, earlier: SweepConfig) -> SweepConfig:
    """With the seeds and grid values that its folder already has, so that no run is forgotten."""
    if list(config.grid) != list(earlier.grid):
        raise UsageError(f"This folder's sweep varies {', '.join(earlier.grid) or 'only seeds'}. Choose another --out.")
    grid = {
        key: [*old, *(value for value in config.grid[key] if value not in old)] for key, old in earlier.grid.items()
    }
    return dataclasses.replace(config, seeds=tuple(dict.fromkeys(earlier.seeds + config.seeds)), grid=grid)


def read_grid(words: list[str]) -> dict[str, list[Any]]:
    """`KEY=A,B` words. The values are the inside of a TOML array, or else plain text."""
    grid: dict[str, list[Any]] = {}
    for word in words:
        key, _, text = word.partition("=")
        name, dot, argument = key.partition(".")
        key = name.replace("-", "_") + dot + argument
        try:
            values = tomllib.loads(f"values = [{text.replace('True', 'true').replace('False', 'false')}]")["values"]
        except tomllib.TOMLDecodeError:
            values = [part.strip() for part in text.split(",") if part.strip()]
        if not values:
            raise UsageError(f"grid takes KEY=A,B words with no spaces in them, not {word!r}.")
        if key in grid or any(value in values[:index] for index, value in enumerate(values)):
            raise UsageError(f"The grid repeats {key}, or one of its values.")
        grid[key] = values
    return grid


def jobs(agent: str, config: SweepConfig, shared: dict[str, Any]) -> list[Job]:
    """Every combination with every seed. All are checked now, so that a mistake does not wait for its turn."""
    if "seed" in (*shared, *config.grid):
        raise UsageError("A sweep takes its seeds from --seeds.")
    found = []
    for values in itertools.product(*config.grid.values()):
        point = dict(zip(config.grid, values, strict=True))
        given = shared | _as_options(agent, point, shared.get("env_kwargs", {}))
        table = _checked(resolve(agent, given), here=not config.ray).table()
        group = ",".join(f"{key.removeprefix('env_kwargs.')}={_word(value)}" for key, value in point.items())
        found += [Job(Path(group, f"seed-{seed}"), table | {"seed": seed}) for seed in config.seeds]
    if len({job.name for job in found}) < len(found):
        raise UsageError("Two of the grid's values are written alike.")
    return found


def _checked(settings: Settings, here: bool) -> Settings:
    """Raises what a run would on choosing its device and building its network."""
    from fastrl.backend import CPU
    from fastrl.runs.build import device_for

    if here:
        device_for(settings.run)
    family(settings.agent).load().Actor(settings.config, settings.source.spec, CPU)
    return settings


def _as_options(agent: str, point: dict[str, Any], env_kwargs: dict[str, Any]) -> dict[str, Any]:
    for_env = {key: key.removeprefix("env_kwargs.") for key in point if key.startswith("env_kwargs.")}
    given = {key: value for key, value in point.items() if key not in for_env}
    if for_env:
        given["env_kwargs"] = env_kwargs | {argument: point[key] for key, argument in for_env.items()}
    return options.check(given, RunOptions, family(agent).options)


def _word(value: Any) -> str:
    """A value as part of a folder's name."""
    text = "x".join(map(str, value)) if isinstance(value, list) else str(value)
    return urllib.parse.quote(text.lower() if isinstance(value, bool) else text, safe="+")
