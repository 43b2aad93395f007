"""Compiles the driver for an env, once: the result is kept in this process and on disk."""

import uuid
import warnings
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import numba
from numba.core import types
from numba.core.compiler_lock import global_compiler_lock

from fastrl.envs.compiled import mistake
from fastrl.envs.compiler import messages
from fastrl.envs.compiler.layout import Column, Gathered, Layout, Several
from fastrl.envs.compiler.objects import ObjectType, constructor
from fastrl.envs.compiler.rows import Rows
from fastrl.envs.compiler.trail import Trail
from fastrl.envs.compiler.translate import Translator
from fastrl.errors import UsageError
from fastrl.kernels.cache import FunctionCache
from fastrl.kernels.compiling import for_callers, linked_ir
from fastrl.kernels.fingerprint import fingerprint

SIGNATURE = types.none(types.int64, types.int64, types.int64, types.int64)
_COMPILER = fingerprint([path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))])


class Program(NamedTuple):
    """The function `run(table, operation, first, last)`, which carries out an operation on a range of rows."""

    run: Any
    address: int  # of its machine code, for other kernels


_programs: dict[str, Program] = {}
# The batches of one run share an instance of the env, and only the first has to translate its code.
_by_instance: dict[int, dict[str, Program]] = {}


def load(rows: Rows, entry: str = "run") -> Program:
    """Returns the program for the driver's `run` or `call`. Raises `UsageError` if the env cannot be compiled."""
    with global_compiler_lock:
        if id(rows.env) not in _by_instance:
            weakref.finalize(rows.env, _by_instance.pop, id(rows.env))
        known = _by_instance.setdefault(id(rows.env), {})
        layout = repr((entry, rows.spec, _describe(rows.layout.members), _describe(rows.layout.members["env"].members)))
        if layout not in known:
            translator, key = translate(rows, entry)
            if key not in _programs:
                _programs[key] = _compile(rows, translator, key, entry)
            known[layout] = _programs[key]
        return known[layout]


def with_trail(rows: Rows, trail: Trail) -> Program:
    """Compiles a program that notes each statement's place."""
    with global_compiler_lock:
        return _compile(rows, translate(rows, "run", trail=trail)[0], None)


def trace(rows: Rows, row: int, operation: int) -> tuple[Exception | None, tuple[str, int] | None]:
    """Carries out an operation in code that is compiled for the purpose. Returns its error, and the file and line."""
    program = with_trail(rows, trail := Trail())
    try:
        program.run(rows.address, operation, row, row + 1)
    except Exception as error:
        return error, trail.latest
    return None, None


def translate(rows: Rows, entry: str, lines: bool = False, trail: Trail | None = None) -> tuple[Translator, str]:
    """Translates all that the driver's method `entry` reaches. Also returns a key that any change to that changes."""
    members = rows.layout.members
    translator = Translator(members["env"], rows.env._trusted, lines, trail)
    translator.names.add(entry)
    layouts = [_describe(translator.reach(x)) for x in (rows.layout, members["env"], members["rng"])]
    return translator, fingerprint(layouts, translator.sources, translator.trusted, _COMPILER)


def _describe(members: dict[str, Any]) -> list[tuple]:
    """Returns what the compiled code knows of some members, which does not include the values in columns."""
    return [(name, *_description(name, member)) for name, member in members.items()]


def _description(name: str, member: Any) -> tuple:
    if isinstance(member, Column | Gathered):
        return repr(member), getattr(member, "kinds", None)
    if isinstance(member, Several):
        return tuple(_describe(layout.members) for layout in member.layouts)
    if isinstance(member, Layout) and name not in ("env", "rng"):  # of those two, only what is reached counts
        return tuple(_describe(member.members))
    return type(member).__name__, getattr(member, "is_property", None)


def _compile(rows: Rows, translator: Translator, key: str | None, entry: str = "run") -> Program:
    """Compiles the driver, or loads it from the cache if there is a `key`."""
    row_type = ObjectType(rows.layout, translator)
    row_at = constructor(row_type)

    def run(table: int, operation: int, first: int, last: int) -> None:
        for row in range(first, last):
            row_at(table, row).run(operation)

    def call(table: int, method: int, first: int, last: int) -> None:
        for row in range(first, last):
            row_at(table, row).call(method)

    function: Any = call if entry == "call" else run
    function.__qualname__ = f"env_{key or uuid.uuid4().hex}"
    dispatcher = numba.njit(function, nogil=True, no_cfunc_wrapper=True)
    if key:
        dispatcher._cache = FunctionCache(lambda: key)
    compiled = _compiled(dispatcher, rows, row_type, translator)
    return Program(dispatcher, compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


def llvm(rows: Rows, translator: Translator) -> tuple[str, str]:
    """Returns the IR of a function `(first, last, table, operation)` that calls the driver's `play`, and its name."""
    row_type = ObjectType(rows.layout, translator)
    row_at = constructor(row_type)

    def play(first: int, last: int, table: int, operation: int) -> None:
        for row in range(first, last):
            row_at(table, row).play(operation)

    return linked_ir(_compiled(for_callers(play), rows, row_type, translator))


def _compiled(dispatcher: Any, rows: Rows, row_type: ObjectType, translator: Translator) -> Any:
    try:
        with warnings.catch_warnings(action="ignore", category=numba.NumbaWarning):
            dispatcher.compile(SIGNATURE)
    except Exception as error:
        raise _explain(rows, row_type, translator, error) from (error if numba.config.DEVELOPER_MODE else None)
    return dispatcher.overloads[SIGNATURE.args]


def _explain(rows: Rows, row_type: ObjectType, translator: Translator, error: Exception) -> UsageError:
    _check_returns(rows, row_type)
    users = (failure for failure in translator.failures.items() if messages.is_users(failure[0].co_filename))
    code, error = next(users, (type(rows.env).step.__code__, error))
    return messages.compile_error(type(rows.env).__name__, code, error)


def _check_returns(rows: Rows, row_type: ObjectType) -> None:
    """Refuses methods that return what a Gymnasium env's would."""
    env_type: Any = row_type.parts["env"]
    for name in ("step", "observe", "action_mask"):
        for signature in env_type.method(name).dispatcher.nopython_signatures:
            result, method = signature.return_type, getattr(type(rows.env), name)
            count = len(result) if isinstance(result, types.BaseTuple) else 1
            if name == "step" and not (count == 2 and all(isinstance(x, types.Number | types.Boolean) for x in result)):
                given = f"{count} values. {messages.NOT_RETURNED}" if count > 2 else f"{types.unliteral(result)}."
                raise mistake(method, f"it must always return two numbers, (reward, terminated), not {given}")
            if name != "step" and result != types.none:
                raise mistake(method, messages.FILL)
