"""Hands an env's methods to numba as they stand, together with the plain helper functions that they call."""

import builtins
import contextlib
import dis
import enum
import functools
import inspect
import sys
import types
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import compiler
from numba.core.registry import cpu_target
from numba.core.typed_passes import NopythonTypeInference
from numba.core.untyped_passes import InlineClosureLikes, LiteralUnroll, TranslateByteCode
from numba.extending import is_jitted

from fastrl.envs.compiler import driver
from fastrl.envs.compiler.layout import Column, Constant, Layout, Method, as_numbers
from fastrl.envs.compiler.meaning import kinds
from fastrl.envs.compiler.meaning.adapt import Adapt
from fastrl.envs.compiler.meaning.bytecode import Inline, Read
from fastrl.envs.compiler.meaning.inference import Infer
from fastrl.envs.compiler.meaning.writes import Writes
from fastrl.envs.compiler.random import Random
from fastrl.envs.compiler.trail import Trail
from fastrl.kernels import FAST_MATH
from fastrl.kernels.compiling import ForCallers
from fastrl.kernels.fingerprint import Named

_LIBRARIES = {"numba", "numpy", "scipy", "torch", "gymnasium", "pandas"}
_OWN_FILES = (driver.__file__, inspect.getfile(Random))


class Translator:
    """Makes compiled copies of functions, in which every helper is replaced by its own compiled copy.

    Attributes:
        names: Every name that the translated functions mention.
        assigned: The attributes that they bind to another value.
        updated: The attributes that they change by an operator such as `+=`.
        sources: Their code and the constants that they reach, in an order that shows what each name stands for.
        recursive: The code of each function that may call itself.
        arguments: For each `specialised` function, the kinds of number in its arguments.
        failures: The error of each function that numba could not compile, innermost first.
    """

    def __init__(self, env: Layout, trusted: bool, lines: bool = False, trail: Trail | None = None) -> None:
        """The code of a `trusted` env goes to numba as it is, without checks, and is not held to IEEE arithmetic.

        With `lines`, each instruction of the IR has its line number. With a `trail`, the code notes where it is.
        """
        self.env, self.trusted, self.trail, self._lines = env, trusted, trail, lines
        self.names: set[str] = set()
        self.assigned: set[str] = set()
        self.updated: set[str] = set()
        self.sources: list[Any] = []
        self.failures: dict[Any, Exception] = {}
        self.recursive: set[types.CodeType] = set()
        self.arguments: dict[Any, dict[str, kinds.Shape]] = {}
        self.writes = Writes()
        self._copies: dict[Any, Any] = {}
        self._specialised: dict[tuple, Any] = {}
        self._lists: dict[int, tuple[np.ndarray, kinds.Kinds]] = {}  # the arrays that stand for lists, by id
        self._unfinished: set[Any] = set()  # the functions whose helpers are being translated
        self._pipeline = type("Pipeline", (_Pipeline,), {"translator": self})
        self.rebound = functools.cache(self._rebound)
        cpu_target.target_context.refresh()  # so that numba knows every function that it has an implementation of

    @classmethod
    def reaching(cls, env: Layout, *methods: str) -> "Translator":
        """Returns one that has translated just these methods of the env, and all that they call."""
        translator = cls(env, trusted=False)
        translator.names.update(methods)
        translator.reach(env)
        return translator

    def __call__(self, value: Any, names: tuple[str, ...] = ()) -> Any:
        """Returns what numba should see for a value. `names` select the attributes of a module, class or object."""
        if is_jitted(value) and value._compiler.pipeline_class is self._pipeline:
            return value
        if is_jitted(value) and not value.py_func.__module__.startswith("fastrl."):
            value = value.py_func  # numba's own copy has no bounds checks, and its cache may be stale
        if inspect.isfunction(value) and not _from_library(value.__module__) and not _has_overload(value):
            if value in self._unfinished:
                self.recursive.add(self._copies[value].py_func.__code__)
            self.sources.append(("function", [*self._copies, value].index(value)))
            return self._copies.get(value) or self._function(value)
        if isinstance(value, list | np.ndarray) and (array := as_numbers(value)) is not None:
            self._lists[id(array)] = array, (held := kinds.flat(kinds.of_value(value)))
            self.sources.append((array, held))
            return array
        if isinstance(value, list | tuple):
            self.sources.append((type(value), len(value)))
            return getattr(value, "_make", tuple)(self(item, names) for item in value)
        if _is_namespace(value):
            space = types.ModuleType(f"namespace_{uuid.uuid4().hex}")
            present = [name for name in names if hasattr(value, name)]
            self.sources.append(("namespace", present))
            for name in present:
                setattr(space, name, self(getattr(value, name), tuple(x for x in names if x != name)))
            return space
        self.sources.append(Named(value, names))
        return value

    def kinds_in(self, value: Any) -> kinds.Shape:
        """Returns the kinds of number in the value that a translated one was made of."""
        if isinstance(value, tuple):
            return tuple(map(self.kinds_in, value))
        return self._lists[id(value)][1] if id(value) in self._lists else kinds.of_value(value)

    def reach(self, layout: Layout) -> dict[str, Any]:
        """Translates the members of a layout that any translated function mentions, and returns them."""
        reached: dict[str, Any] = {}
        while new := sorted(self.names & layout.members.keys() - reached.keys()):
            for name in new:
                reached[name] = member = layout.members[name]
                if isinstance(member, Method | Constant):
                    self((member.function, member.setter) if isinstance(member, Method) else member.value)
        return reached

    def _rebound(self, method: str) -> tuple[str, ...]:
        """Returns the array fields that a method of the env, or anything that it calls, may bind to other arrays."""
        assigned, members = self.reaching(self.env, method).assigned, self.env.members
        return tuple(name for name in sorted(assigned) if isinstance(x := members.get(name), Column) and x.shape)

    def specialised(self, dispatcher: Any, arguments: dict[str, kinds.Shape]) -> Any:
        """Returns the copy of a translated function for arguments that hold other kinds than their types suggest."""
        function = dispatcher.py_func
        if dispatcher._compiler.pipeline_class is not self._pipeline or function.__code__.co_filename in _OWN_FILES:
            return dispatcher
        if function.__code__ in self.recursive or arguments == self.arguments.get(function, {}):
            return dispatcher
        if (key := (id(function.__globals__), *arguments.items())) not in self._specialised:
            self._specialised[key] = self._dispatcher(function, function.__globals__, function.__closure__)
            self.arguments[self._specialised[key].py_func] = arguments
        return self._specialised[key]

    def _function(self, function: types.FunctionType) -> Any:
        code = _as_written(function.__code__)
        names = tuple(dict.fromkeys(name for inner in _nested(code) for name in inner.co_names))
        known = [name for name in names if name in function.__globals__]
        self.names.update(names)
        for name, in_place in (store for inner in _nested(code) for store in _stores(inner)):
            (self.updated if in_place else self.assigned).add(name)
        self.sources += [code, function.__defaults__, function.__kwdefaults__, known]
        scope = {"__name__": __name__, "__builtins__": vars(builtins)}  # a module that a cache can import
        cells = tuple(types.CellType() for _ in function.__closure__ or ())
        self._copies[function] = self._dispatcher(function, scope, cells)
        self._unfinished.add(function)
        scope |= {name: self(function.__globals__[name], names) for name in known}
        for cell, name, original in zip(cells, code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # a variable that has no value yet
                cell.cell_contents = None if name == "__class__" else self(original.cell_contents, names)
        self._unfinished.remove(function)
        return self._copies[function]

    def _dispatcher(self, function: types.FunctionType, scope: dict[str, Any], cells: Any) -> Any:
        copy = types.FunctionType(
            _as_written(function.__code__), scope, function.__name__, function.__defaults__, cells
        )
        copy.__kwdefaults__ = function.__kwdefaults__
        copy.__qualname__ = f"{function.__name__}_{uuid.uuid4().hex}"  # cached code that shares a name gets mixed up
        ours = function.__code__.co_filename in _OWN_FILES
        checked = not ours and not self.trusted
        return numba.njit(
            copy,
            boundscheck=checked,
            error_model="python" if checked else "numpy",
            fastmath=FAST_MATH if self.trusted and not ours else False,
            forceinline=ours or function.__name__ in ("step", "observe", "action_mask"),
            debug=self._lines,
            no_cpython_wrapper=True,
            no_cfunc_wrapper=True,
            pipeline_class=self._pipeline,
        )


@functools.lru_cache(1024)
def _stores(code: types.CodeType) -> frozenset[tuple[str, bool]]:
    """Returns each attribute that some code assigns to, and whether it does so by an operator such as `+=`."""
    found = set()
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for operation, swap, step in zip(steps, steps[1:], steps[2:], strict=False):
        in_place = operation.opname == "BINARY_OP" and operation.argrepr.endswith("=") and swap.opname == "SWAP"
        if step.opname == "STORE_ATTR":
            found.add((step.argval, in_place))
    return frozenset(found)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yields some code, and all the code that is defined within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _as_written(code: types.CodeType) -> types.CodeType:
    """Undoes pytest's rewriting of `assert`, which numba cannot compile, in an env that a test file defines."""
    if "@pytest_ar" not in code.co_names:
        return code
    module = compile(Path(code.co_filename).read_bytes(), code.co_filename, "exec", dont_inherit=True)
    return next(x for x in _nested(module) if (x.co_name, x.co_firstlineno) == (code.co_name, code.co_firstlineno))


def _from_library(name: str | None) -> bool:
    package = (name or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or sys.base_prefix
    return package in _LIBRARIES or (package in sys.stdlib_module_names and file.startswith(sys.base_prefix))


def _has_overload(function: Any) -> bool:
    """Returns whether numba has been given other code for a function than its own."""
    try:
        templates = cpu_target.typing_context.resolve_value_type(function).templates
    except (ValueError, AttributeError):
        return False
    jitable = all(getattr(getattr(x, "_overload_func", None), "__name__", "") == "ov_wrap" for x in templates)
    return function.__module__.startswith("fastrl.") or not jitable


def _is_namespace(value: Any) -> bool:
    """Returns whether a value is a user's module, class or object that is only there for its attributes."""
    if inspect.ismodule(value):
        return not _from_library(value.__name__)
    if inspect.isclass(value):
        special = issubclass(value, BaseException | enum.Enum | tuple) or hasattr(value, "class_type")
        return not special and not _from_library(value.__module__)
    ours = isinstance(value, types.SimpleNamespace) or not _from_library(type(value).__module__)
    return ours and not callable(value) and not isinstance(value, tuple | enum.Enum | int | float | str)


class _Pipeline(ForCallers):
    translator: Translator

    def define_pipelines(self) -> list[Any]:
        passes = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        ours = {TranslateByteCode: Read, InlineClosureLikes: Inline}
        if self.state.func_id.code.co_filename not in _OWN_FILES and not self.translator.trusted:
            self.state.translator, ours[NopythonTypeInference] = self.translator, Infer
            passes.add_pass_after(Adapt, LiteralUnroll)
        passes.passes = [(ours.get(step, step), description) for step, description in passes.passes]
        passes.finalize()
        return [passes]

    def compile_extra(self, function: Any) -> Any:
        failures, code = self.translator.failures, function.__code__
        try:  # A recursive call finds its function by the address of its machine code.
            result = (compiler.Compiler if self.translator.recursive else ForCallers).compile_extra(self, function)
        except Exception as error:
            failures.setdefault(code, error)
            raise
        failures.pop(code, None)  # numba tried other types first
        if code.co_filename in _OWN_FILES:
            result.metadata["kinds"] = kinds.of_type(result.signature.return_type, numpy=code.co_name == "choice")
        return result
