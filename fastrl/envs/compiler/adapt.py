"""Closes the gaps between what an env's author expects of Python and what numba does with the same code."""

import inspect
import operator
import random
from typing import Any

import numba
import numpy as np
from llvmlite import ir as llvm
from numba.core import errors, ir, ir_utils
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.extending import intrinsic

from fastrl.envs.compiler import arrays
from fastrl.envs.compiler.objects import Column, read_only

_DEEPEST = 4000  # recursive calls, summed over threads; many more would overflow a stack and end the process


@register_pass(mutates_CFG=False, analysis_only=False)
class Adapt(FunctionPass):
    """Makes `self.array = value` copy into the state, bounds recursion, and refuses what numba would get wrong."""

    _name = "adapt_compiled_env"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        blocks = state.func_ir.blocks
        for block in blocks.values():
            block.body = [new for statement in block.body for new in _adapted(state, block.scope, statement)]
            if state.recursive and isinstance(block.terminator, ir.Return):
                block.body[-1:-1] = _call(block.scope, block.loc, _ascend)
        if state.recursive:
            first = blocks[min(blocks)]
            first.body[-1:-1] = _call(first.scope, first.loc, _descend)
        state.func_ir._definitions = ir_utils.build_definitions(blocks)
        return True


def _call(scope: Any, loc: Any, function: Any, *arguments: Any, result: Any = None) -> list[Any]:
    """Returns the statements that call a function, and that assign its value to the variable `result`."""
    name, result = scope.redefine("$function", loc), result or scope.redefine("$result", loc)
    return [
        ir.Assign(ir.Global(function.__name__, function, loc), name, loc),
        ir.Assign(ir.Expr.call(name, list(arguments), (), loc), result, loc),
    ]


def _adapted(state: Any, scope: Any, statement: Any) -> list[Any]:
    if isinstance(statement, ir.Assign) and (problem := _refusal(state, statement.value)):
        raise errors.TypingError(problem, loc=statement.loc)
    if isinstance(statement, ir.Assign) and (call := _linear_algebra(state, statement.value)):
        return _call(scope, statement.loc, *call, result=statement.target)
    if not isinstance(statement, ir.SetAttr) or statement.attr not in state.env.members:
        return [statement]
    column, loc = state.env.members[statement.attr], statement.loc
    if not isinstance(column, Column) or column.shared:
        raise errors.TypingError(read_only(statement.attr), loc=loc)
    if not column.shape:
        return [statement]
    array = scope.redefine("$array", loc)
    fetch = ir.Assign(ir.Expr.getattr(statement.target, statement.attr, loc), array, loc)
    return [fetch, *_call(scope, loc, arrays.assign, array, statement.value)]


def _refusal(state: Any, value: Any) -> str:
    """Returns why compiled code must not use a value, or ""."""
    named = _named(state, value)
    if isinstance(named, dict | set) and not isinstance(value, ir.Expr):
        return f"`{value.name}` is a {type(named).__name__}, which compiled code cannot read. Use a tuple or an array."
    if isinstance(value, ir.Expr) and value.op == "getattr" and value.attr == "flat":
        return "`flat` does not check its index. Use ravel() or reshape(-1)."
    generator = getattr(named, "__self__", None)
    if named is random or named is np.random or isinstance(generator, random.Random | np.random.RandomState):
        return "a global random generator follows no seed and is not saved. Draw from `rng`."
    if named is super:
        return "super() cannot be compiled. Name the base class, as in Base.step(self, action, rng)."
    return ""


def _linear_algebra(state: Any, value: Any) -> tuple:
    """Returns our function and its arguments for `a @ b`, `np.dot(a, b)` or `np.linalg.norm(x)`, or else ()."""
    if isinstance(value, ir.Expr) and value.op == "binop" and value.fn is operator.matmul:
        return arrays.dot, value.lhs, value.rhs
    if isinstance(value, ir.Expr) and value.op == "call" and not value.kws and not value.vararg:
        function = _named(state, _definition(state, value.func))
        for theirs, ours, count in ((np.dot, arrays.dot, 2), (np.linalg.norm, arrays.norm, 1)):
            if function is theirs and len(value.args) == count:
                return ours, *value.args
    return ()


def _definition(state: Any, variable: Any) -> Any:
    return ir_utils.guard(ir_utils.get_definition, state.func_ir, variable)


def _named(state: Any, value: Any) -> Any:
    """Returns the object that is a global name, or an attribute of a module, or else None."""
    if isinstance(value, ir.Expr) and value.op == "getattr":
        owner = _named(state, _definition(state, value.value))
        return getattr(owner, value.attr, None) if inspect.ismodule(owner) else None
    return value.value if isinstance(value, ir.Global | ir.FreeVar) else None


def _count(context: Any, builder: Any, change: int) -> tuple[Any, Any]:
    """Changes the number of recursive calls under way. Returns the counter, and its value before."""
    word, name = llvm.IntType(64), "fastrl.recursion_depth"
    if (counter := builder.module.globals.get(name)) is None:
        counter = llvm.GlobalVariable(builder.module, word, name)
        counter.linkage, counter.initializer = "linkonce_odr", word(0)
    return counter, builder.atomic_rmw("add", counter, word(change), "monotonic")


@intrinsic
def _descend(typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        counter, depth = _count(context, builder, 1)
        with builder.if_then(builder.icmp_signed(">", depth, depth.type(_DEEPEST)), likely=False):
            builder.store(depth.type(0), counter)
            context.call_conv.return_user_exc(builder, RecursionError, ("maximum recursion depth exceeded",))
        return context.get_dummy_value()

    return numba.types.none(), generate


@intrinsic
def _ascend(typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _count(context, builder, -1)
        return context.get_dummy_value()

    return numba.types.none(), generate
