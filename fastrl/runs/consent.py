"""Decides whether code that a saved run names may be imported. The run's files alone are never enough.

An env given as `module:Name` may be if the user names it again, or has trained on that very module on this machine.
A function that is one of the agent's options must always be given again. For agents, see `registry.saved_agent`.
"""

import contextlib
import hashlib
import importlib.util
import os
import shlex
from pathlib import Path
from typing import Any

import gymnasium

import fastrl
from fastrl.agents.registry import Family
from fastrl.config import code, options
from fastrl.config.values import user_path
from fastrl.errors import UsageError


def remember(settings: dict[str, Any]) -> None:
    """Notes the envs that the user has asked for. If the note cannot be written, they will have to name them again."""
    for env in (settings.get("env"), settings.get("eval_env")):
        if code.is_reference(env):
            with contextlib.suppress(OSError):
                (note := _note(str(env))).parent.mkdir(parents=True, exist_ok=True)
                note.touch()


def require_all(stored: dict[str, Any], given: dict[str, Any], chosen: Family, where: object) -> None:
    """Refuses saved settings that name any code which the user has not asked for, in `given` or before."""
    for name in ("env", "eval_env"):
        if name not in given:
            require_env(stored.get(name), name, where)
    for name, field in options.fields(chosen.options).items():
        if name not in given and options.takes_code(field) and code.is_reference(stored.get(name)):
            raise _refusal(stored[name], name, where)


def require_env(env: Any, option: str, where: object) -> None:
    """Refuses the env of a saved run if building it would run code that the user has not asked for.

    Args:
        env: What the run's files call it.
        option: The option with which the user can name it.
        where: The run, for the message.
    """
    if not code.is_reference(env) or _is_env_class(code.already_imported(env)) or _note(env).exists():
        return  # `module:Name-v0` is an id, which can only reach an env that its module registers with Gymnasium
    raise _refusal(env, option, where)


def _refusal(reference: str, option: str, where: object) -> UsageError:
    """Returns the error that asks the user to name a piece of code again."""
    return UsageError(
        f"The {option} of {where} is {reference}, and fastrl imports no code that only a run's files name. "
        f"If you trust that code, name it: --{option.replace('_', '-')} {shlex.quote(reference)}, "
        f"or in Python {option}={reference!r}.{'' if _place(reference) else f' {code.WHERE_TO_RUN}'}"
    )


def _is_env_class(found: Any) -> bool:
    kinds = (gymnasium.Env, gymnasium.vector.VectorEnv, getattr(fastrl, "CompiledEnv", gymnasium.Env))
    return isinstance(found, type) and issubclass(found, kinds)


def _place(reference: str) -> Path | None:
    """Returns where a name's module or package would be found from here, if anywhere."""
    code.look_in_working_folder()
    try:
        found = importlib.util.find_spec(reference.partition(":")[0].partition(".")[0])  # imports nothing
    except (ImportError, ValueError):
        found = None
    place = found and (found.origin or next(iter(found.submodule_search_locations or ()), None))
    return Path(place).resolve() if place else None


def _note(reference: str) -> Path:
    """Returns the path of the empty file that stands for this name, as it would be found from here."""
    digest = hashlib.sha256(os.fsencode(f"{reference} {_place(reference)}")).hexdigest()
    return user_path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "fastrl" / "named-envs" / digest
