"""Hands an env's methods to numba as they stand, together with the plain helper functions that they call."""

import contextlib
import enum
import inspect
import random
import sys
import types
import uuid
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
from numba.core import compiler, errors, ir, ir_utils
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.registry import cpu_target
from numba.core.untyped_passes import IRProcessing
from numba.extending import is_jitted, overload

from fastrl.envs.compiler import driver
from fastrl.envs.compiler.objects import Column, Constant, Layout, Method, read_only
from fastrl.envs.compiler.random import Random
from fastrl.envs.compiler.rows import as_numbers

_LIBRARIES = {"numba", "numpy", "scipy", "torch", "gymnasium", "pandas"}
_FAST_MATH = {"reassoc", "contract", "nsz", "arcp"}
_OWN_MODULES = (driver.__name__, Random.__module__)


class Translator:
    """Makes compiled copies of functions, in which every helper is replaced by its own compiled copy.

    Attributes:
        names: Every name that the translated functions mention.
        sources: Their code and the constants that they reach, on which the compiled code depends.
        failures: The error of each function that numba could not compile, innermost first.
    """

    def __init__(self, env: Layout, trusted: bool) -> None:
        """The code of a `trusted` env is neither checked for bad indices nor held to IEEE arithmetic."""
        self.env, self._trusted = env, trusted
        self.names: set[str] = set()
        self.sources: list[Any] = []
        self.failures: dict[Any, Exception] = {}
        self._copies: dict[Any, Any] = {}
        self._pipeline = type("Pipeline", (_Pipeline,), {"translator": self})
        cpu_target.target_context.refresh()  # so that numba knows every function that it has an implementation of

    def __call__(self, value: Any, names: tuple[str, ...] = ()) -> Any:
        """Returns what numba should see for a value. `names` select the attributes of a module, class or object."""
        if is_jitted(value) and not value.py_func.__module__.startswith("fastrl."):
            value = value.py_func  # numba's own copy has no bounds checks, and its cache may be stale
        if inspect.isfunction(value) and not _from_library(value.__module__) and not _has_overload(value):
            return self._copies.get(value) or self._function(value)
        if isinstance(value, list) and (array := as_numbers(value)) is not None:
            value = array
        elif isinstance(value, list) or type(value) is tuple:
            return tuple(self(item, names) for item in value)
        elif _is_namespace(value):
            space = types.ModuleType(f"namespace_{uuid.uuid4().hex}")
            for name in names:
                with contextlib.suppress(AttributeError):
                    setattr(space, name, self(getattr(value, name), tuple(x for x in names if x != name)))
            return space
        self.sources.append(value)
        return value

    def reach(self, layout: Layout) -> dict[str, Any]:
        """Translates the members of a layout that any translated function mentions, and returns them."""
        reached: dict[str, Any] = {}
        while new := sorted(self.names & layout.members.keys() - reached.keys()):
            for name in new:
                reached[name] = member = layout.members[name]
                if isinstance(member, Method | Constant):
                    self(member.function if isinstance(member, Method) else member.value)
        return reached

    def _function(self, function: types.FunctionType) -> Any:
        names = tuple(dict.fromkeys(_names(function.__code__)))
        self.names.update(names)
        self.sources += [function.__code__, function.__defaults__, function.__kwdefaults__]
        scope = {"__name__": __name__, "__builtins__": function.__builtins__}  # a module that a cache can import
        cells = tuple(types.CellType() for _ in function.__closure__ or ())
        copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        copy.__qualname__ = f"{function.__name__}_{uuid.uuid4().hex}"  # cached code that shares a name gets mixed up
        ours = function.__module__ in _OWN_MODULES
        checked = not ours and not self._trusted
        self._copies[function] = numba.njit(
            copy,
            boundscheck=checked,
            error_model="python" if checked else "numpy",
            fastmath=_FAST_MATH if self._trusted and not ours else False,
            forceinline=ours or function.__name__ in ("step", "observe", "action_mask"),
            no_cpython_wrapper=True,
            no_cfunc_wrapper=True,
            pipeline_class=self._pipeline,
        )
        scope |= {name: self(function.__globals__[name], names) for name in names if name in function.__globals__}
        for cell, name, original in zip(cells, copy.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # a variable that has no value yet
                cell.cell_contents = None if name == "__class__" else self(original.cell_contents, names)
        return self._copies[function]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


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


class _Pipeline(compiler.CompilerBase):
    translator: Translator

    def define_pipelines(self) -> list[Any]:
        self.state.env = self.translator.env
        passes = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.add_pass_after(_Adapt, IRProcessing)
        passes.finalize()
        return [passes]

    def compile_extra(self, function: Any) -> Any:
        failures, code = self.translator.failures, function.__code__
        try:
            result = super().compile_extra(function)
        except Exception as error:
            failures.setdefault(code, error)
            raise
        failures.pop(code, None)  # numba tried other types first
        return result


@register_pass(mutates_CFG=False, analysis_only=False)
class _Adapt(FunctionPass):
    """Makes `self.array = value` copy into the state, and refuses what numba would get silently wrong."""

    _name = "adapt_compiled_env"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        if state.func_id.func.__code__.co_filename in [sys.modules[name].__file__ for name in _OWN_MODULES]:
            return False
        for block in state.func_ir.blocks.values():
            block.body = [new for statement in block.body for new in self._adapt(state, block.scope, statement)]
        state.func_ir._definitions = ir_utils.build_definitions(state.func_ir.blocks)
        return True

    def _adapt(self, state: Any, scope: Any, statement: Any) -> list[Any]:
        if isinstance(statement, ir.Assign) and (problem := _refusal(state, statement.value)):
            raise errors.TypingError(problem, loc=statement.loc)
        if not isinstance(statement, ir.SetAttr) or statement.attr not in state.env.members:
            return [statement]
        column, loc = state.env.members[statement.attr], statement.loc
        if not isinstance(column, Column) or column.shared:
            raise errors.TypingError(read_only(statement.attr), loc=loc)
        if not column.shape:
            return [statement]
        function, array, result = (scope.redefine("$assign", loc) for _ in range(3))
        return [
            ir.Assign(ir.Global("assign", assign, loc), function, loc),
            ir.Assign(ir.Expr.getattr(statement.target, statement.attr, loc), array, loc),
            ir.Assign(ir.Expr.call(function, [array, statement.value], (), loc), result, loc),
        ]


def _refusal(state: Any, value: Any) -> str:
    """Returns why compiled code must not use a value, or ""."""
    named = value.value if isinstance(value, ir.Global | ir.FreeVar) else None
    if isinstance(value, ir.Expr) and value.op == "getattr":
        owner = ir_utils.guard(ir_utils.get_definition, state.func_ir, value.value)
        named = getattr(np, value.attr, None) if getattr(owner, "value", None) is np else None
        if value.attr == "flat":
            return "`flat` does not check its index. Use ravel() or reshape(-1)."
    generator = getattr(named, "__self__", None)
    if named is random or named is np.random or isinstance(generator, random.Random | np.random.RandomState):
        return "a global random generator follows no seed and is not saved. Draw from `rng`."
    if named is super:
        return "super() cannot be compiled. Name the base class, as in Base.step(self, action, rng)."
    return ""


def assign(array: np.ndarray, value: Any) -> None:
    """Copies a number, a sequence or an array into an array."""
    array[...] = value


@overload(assign, strict=False)
def _compiled_assign(array: Any, value: Any) -> Any:
    """numba's own `array[...] = value` takes seconds to compile."""

    def fill(array: Any, value: Any) -> None:
        array.fill(value)

    def copy(array: Any, value: Any) -> None:
        given = np.asarray(value)
        if given.shape != array.shape:
            raise ValueError("the shapes differ")
        source = (
            given if given.flags.c_contiguous else given.copy()
        )  # a reversed view of `array` would overwrite itself
        for index in np.ndindex(array.shape):
            array[index] = source[index]

    return fill if isinstance(value, numba.types.Number | numba.types.Boolean) else copy
