"""Turns option fields into flags. tyro splits the words; `fastrl.config.options` converts and checks the values."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import tyro

from fastrl.agents.registry import AGENTS, family
from fastrl.config import options
from fastrl.config.options import option
from fastrl.errors import UsageError

T = TypeVar("T")

_METAVARS = {int: "N", float: "X", str: "TEXT", tuple: "N [N ...]", dict: "KEY=VALUE [...]"}


@dataclasses.dataclass
class FileFlag:
    config: str | None = option(None, "A TOML file of options. Flags win over it.")


def parse(
    prog: str, description: str, args: Sequence[str], fields: Iterable[dataclasses.Field], *positional: str
) -> dict[str, Any]:
    """The flags that were given, as text, and the positional arguments. A name ending in "..." takes any number."""
    flags: list[Any] = []
    for name in positional:
        argument = tyro.conf.arg(metavar=name.upper(), help_behavior_hint="")
        if name.endswith("..."):
            flags.append((name.removesuffix("..."), Annotated[tyro.conf.Positional[tuple[str, ...]], argument], ()))
        else:
            flags.append((name, Annotated[tyro.conf.Positional[str], argument]))
    for field in fields:
        kind = options.kind(field)
        shown = "TEXT [TEXT ...]" if kind == tuple[str, ...] else _METAVARS.get(get_origin(kind) or kind)
        metavar = "|".join(get_args(kind)) if get_origin(kind) is Literal else shown
        words: Any = bool if kind is bool else list[str] if get_origin(kind) in (tuple, dict) else str
        flag = tyro.conf.arg(help=field.metadata["help"], metavar=metavar, help_behavior_hint="")
        flags.append((field.name, Annotated[words | None, tyro.conf.DisallowNone, flag], None))
    parsed: Any = tyro.cli(
        dataclasses.make_dataclass("Flags", flags), prog=f"fastrl {prog}", description=description, args=args
    )
    return {name: value for name, value in vars(parsed).items() if value is not None}


def parse_into(config: type[T], prog: str, description: str, args: Sequence[str], positional: str) -> tuple[Any, T]:
    """For a command with one positional argument and one dataclass of flags."""
    flags = parse(prog, description, args, options.fields(config).values(), positional)
    return flags.pop(positional.removesuffix("...")), options.build(config, options.check(flags, config))


def parse_agent(prog: str, description: str, args: Sequence[str], *configs: type) -> tuple[str, dict[str, Any]]:
    """For `fastrl PROG AGENT [flags]`, where the agent adds its own flags to those of `configs`."""
    if not args or args[0] in ("-h", "--help"):
        listing = "".join(f"  {name:<9}{agent.summary}\n" for name, agent in AGENTS.items())
        print(f"usage: fastrl {prog} AGENT --env ID [OPTIONS]\n\n{description}\n\n{listing}")
        print(f"`fastrl {prog} AGENT --help` lists an agent's options.")
        raise SystemExit(0 if args else 2)
    if args[0].startswith("-"):
        raise UsageError(f"Name the agent first: fastrl {prog} {{{','.join(AGENTS)}}} --env ID.")
    agent = family(args[0])
    description = f"{agent.summary}. Defaults depend on the env; a run's config.toml lists them."
    return args[0], parse(f"{prog} {args[0]}", description, args[1:], options.fields(*configs, agent.options).values())
