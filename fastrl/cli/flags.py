"""Turns option fields into flags. tyro splits the words; `fastrl.config.options` converts and checks the values."""

import collections.abc
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import tyro

from fastrl.agents.registry import AGENTS, family, require_memory_option
from fastrl.cli import defaults
from fastrl.config import options
from fastrl.config.options import option
from fastrl.errors import UsageError
from fastrl.runs.config import SHARED

T = TypeVar("T")

_POSITIONALS = {"dir": "The folder that a command saved in.", "dir...": "The folders of runs or sweeps."}
_METAVARS = {int: "N", float: "X", collections.abc.Callable: "MODULE:FUNCTION"}


@dataclasses.dataclass
class FileFlag:
    config: str | None = option(None, "A TOML file of options. Flags win over it.")


@dataclasses.dataclass
class AgentFlag:
    agent: str | None = option(None, "The run's agent, as module:Class, if it is your own. This allows its import.")


def parse(
    prog: str,
    description: str,
    args: Sequence[str],
    fields: Iterable[dataclasses.Field],
    *positional: str,
    hints: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Returns the flags that were given, as text, and the positional arguments.

    Args:
        prog, description: What `--help` begins with.
        args: The words after the command's name.
        fields: The options that become flags.
        positional: The names of the arguments. One that ends in "..." takes any number.
        hints: What `--help` says of the defaults, in place of those of the fields.
    """
    flags: list[Any] = []
    for name in positional:
        argument = tyro.conf.arg(metavar=name.upper(), help=_POSITIONALS.get(name), help_behavior_hint="")
        if name.endswith("..."):
            flags.append((name.removesuffix("..."), Annotated[tyro.conf.Positional[tuple[str, ...]], argument], ()))
        else:
            flags.append((name, Annotated[tyro.conf.Positional[str], argument]))
    for field in fields:
        kind = options.kind(field)
        words: Any = bool if kind is bool else list[str] if options.container(kind) else str
        hint = (hints or {}).get(field.name, defaults.hint(options.default_of(field)))
        or_code = "|MODULE:FUNCTION" if get_origin(kind) is Literal and options.takes_code(field) else ""
        metavar = (usual := _metavar(kind)) and usual + or_code
        flag = tyro.conf.arg(help=field.metadata.get("help", ""), metavar=metavar, help_behavior_hint=hint)
        flags.append((field.name, Annotated[words | None, tyro.conf.DisallowNone, flag], None))
    parsed: Any = tyro.cli(
        dataclasses.make_dataclass("Flags", flags), prog=f"fastrl {prog}", description=description, args=args
    )
    return {name: value for name, value in vars(parsed).items() if value is not None}


def _metavar(kind: Any) -> str | None:
    if get_origin(kind) is Literal:
        return "|".join(map(str, get_args(kind)))
    if options.container(kind) is dict:
        return "KEY=VALUE [...]"
    if options.container(kind):
        item = _metavar((*get_args(kind), str)[0])
        return f"{item} [{item} ...]"
    return None if kind is bool else _METAVARS.get(kind, "TEXT")


def parse_into(config: type[T], prog: str, description: str, args: Sequence[str], positional: str) -> tuple[Any, T]:
    """Returns the one positional argument of a command, and its flags as an instance of `config`."""
    flags = parse(prog, description, args, options.fields(config).values(), positional)
    return flags.pop(positional.removesuffix("...")), options.build(config, options.check(flags, config))


def parse_agent(prog: str, description: str, args: Sequence[str], *configs: type) -> tuple[str, dict[str, Any]]:
    """Returns the agent and the flags of `fastrl PROG AGENT [flags]`: those of `configs`, the run's and the agent's."""
    if not args or args[0] in ("-h", "--help"):
        listing = "".join(f"  {name:<14}{agent.summary}\n" for name, agent in AGENTS.items())
        print(f"usage: fastrl {prog} AGENT --env ID [OPTIONS]\n\n{description}\n")
        print(f"{listing}  {'module:Class':<14}Your own subclass of fastrl.Agent\n")
        print(f"`fastrl {prog} AGENT --help` lists an agent's options.")
        raise SystemExit(0 if args else 2)
    if args[0].startswith("-"):
        raise UsageError(f"Name the agent first: fastrl {prog} {{{','.join(AGENTS)}}} --env ID.")
    agent = family(args[0])
    if "--memory" in args:
        require_memory_option(agent)
    description = (
        f"{agent.summary}. Where a default depends on the task, the one shown is for a task like CartPole. "
        "`fastrl train ... --dry-run` prints those for yours."
    )
    hints = defaults.hints(agent) if {"-h", "--help"} & set(args) else None
    fields = options.fields(*configs, *SHARED, FileFlag, agent.options).values()
    return args[0], parse(f"{prog} {args[0]}", description, args[1:], fields, hints=hints)
