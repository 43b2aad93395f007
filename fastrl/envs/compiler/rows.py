"""The memory of a batch of compiled envs, and the attributes through which the driver and the env see one row."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastrl.backend.machine import CPU, require_memory
from fastrl.envs.compiled import CompiledEnv, fields
from fastrl.envs.compiler import driver
from fastrl.envs.compiler.canvas import Canvas
from fastrl.envs.compiler.layout import Column, Constant, Gathered, Layout, Method, Table, as_numbers, zeros
from fastrl.envs.compiler.random import Random
from fastrl.envs.compiler.uncompiled import PlainRow, python_class
from fastrl.envs.spec import Spec

NO_LIMIT = 2**62
_COUNTERS = {"rng stream": np.int64, "rng counter": np.int64, "elapsed steps": np.int64, "pending operation": np.int64}
_LARGE = 1024  # bytes; a larger field is not backed up before every step, which would cost more than the step


class Rows:
    """Owns the buffers of `count` envs. `layout` describes one row of them, and `address` locates them all."""

    def __init__(self, env: CompiledEnv, spec: Spec, count: int, time_limit: int | None, info: Sequence[str]) -> None:
        self.env, self.spec, self.table = env, spec, Table()
        size, masks = int(np.prod(spec.shape)), spec.action_size if spec.masked else 0
        self.obs, self.final_obs = (zeros(count, size, dtype=spec.dtype) for _ in range(2))
        self.frame = self.obs if spec.frame_stack == 1 else zeros(count, size // spec.frame_stack, dtype=spec.dtype)
        self.reward = zeros(count, dtype=np.float32)
        self.terminated, self.done, self.chosen = (zeros(count, dtype=bool) for _ in range(3))
        self.action_mask, self.final_action_mask = (zeros(count, masks, dtype=bool) for _ in range(2))
        self.actions = zeros(count, spec.action_width, dtype=np.float64)
        self.info = zeros(count, len(info), dtype=np.float64)
        self.streams, self.stream_backup = (zeros(count, dtype=np.int64) for _ in range(2))
        self.score, self.cap = zeros(count, dtype=np.float64), zeros(count, dtype=np.int64)  # for TALLY
        may_fail = not env._trusted  # such an env fails only on a bad action, before any change
        self.records, self.words, small_words = _records(fields(env), count)
        self.backup = zeros(count, small_words if may_fail else 0, dtype=np.int64)
        self.state = self.words.view(np.uint8)

        table, grid = self.table, len(spec.shape) > 1
        members: dict[str, Any] = {name: table.column(getattr(self, name), grid) for name in ("obs", "final_obs")}
        members["stack"], members["obs"] = members["obs"], table.column(self.frame, grid)
        for name in ("reward", "terminated", "done", "chosen", "action_mask", "final_action_mask", "actions", "info"):
            members[name] = table.column(getattr(self, name))
        for name in ("stream_backup", "backup", "score", "cap"):
            members[name] = table.column(getattr(self, name))
        state = table.fields(self.records)
        stream, counter, members["elapsed"], members["pending"] = (state.pop(name) for name in _COUNTERS)
        draws = {name: Method(x) for name, x in vars(Random).items() if inspect.isfunction(x)}
        public = ", ".join(name for name in draws if not name.startswith("_"))
        members |= {
            "stream": table.column(self.streams),
            "record": table.column(self.words),
            "time_limit": table.shared(time_limit or NO_LIMIT),
            "measures": Gathered(tuple(state[name] for name in info)),
            "rng": Layout("rng", {"stream": stream, "counter": counter} | draws, f"It has {public}.", suggests=False),
            "run": Method(driver.Row.run),
            "call": Method(driver.Row.call),
            "play": Method(driver.Row.play),
            "push": Method(driver.push_nothing if spec.frame_stack == 1 else driver.push_frame),
            "mask": Method(driver.mask_actions if spec.masked else driver.mask_nothing),
        }
        members |= self._action_members(count)
        self.canvas = Canvas(env.observation_space, spec.unstacked, self.frame, table, env._trusted)
        members |= self.canvas.members
        hint = "Declare what changes in `state`, and what does not in `parameters`."
        members["env"] = Layout(type(env).__name__, self._env_members() | state, hint)
        self.layout = Layout("row", members)
        self._words = np.array(table.words, np.int64)
        self.address = self._words.ctypes.data

    @property
    def elapsed(self) -> np.ndarray:
        """The length so far of each env's episode."""
        return self.records["elapsed steps"]

    @property
    def pending(self) -> np.ndarray:
        """The operation that each env was in when it failed, or 0."""
        return self.records["pending operation"]

    def in_python(self, rows: Sequence[int]) -> list[PlainRow]:
        """Returns these rows as Python objects, whose `run` is the uncompiled driver."""
        layout, rng = self.layout.members["env"], python_class(self.layout.members["rng"], Random)
        row, env = python_class(self.layout, driver.Row), python_class(layout, type(self.env), held=True)
        if self.canvas.array.dtype.names:  # numpy's records take keys as the compiled object does
            row.canvas = property(lambda own: self.canvas.array[own._row])  # type: ignore[attr-defined]
        columns = {name: x for name, x in layout.members.items() if isinstance(x, Column) and x.shared}
        arrays = {name: x.array for name, x in columns.items() if isinstance(getattr(self.env, name), np.ndarray)}
        return [PlainRow(row(i, env=env(i, **vars(self.env) | arrays), rng=rng(i)), layout, i) for i in rows]

    def view(self, row: int) -> Any:
        """Returns an instance of the env's class that shows a row's state and may have attributes of its own."""
        members = self.layout.members["env"].members
        state = Layout("state", {name: members[name] for name in self.env.state})
        return python_class(state, type(self.env))(row, **vars(self.env))

    def _action_members(self, count: int) -> dict[str, Any]:
        actions, groups, table = self.spec.actions, self.spec.action_groups, self.table
        if groups:
            decode = driver.decode_discrete if self.spec.discrete else driver.decode_multi_discrete
            low, high = actions.get("starts", [actions.get("start")]), groups
        else:
            decode, low, high = driver.decode_box, actions["low"], actions["high"]
        action = zeros(count, *actions.get("shape") or [1], dtype=np.int64 if groups else np.float64)
        return {
            "decode": Method(decode),
            "action": table.column(action),
            "flat_action": table.column(action.reshape(count, -1)),
            "action_low": table.shared(np.array(low, np.float64), any_size=False),
            "action_high": table.shared(np.array(high, np.float64), any_size=False),
            "action_groups": Constant(groups),
        }

    def _env_members(self) -> dict[str, Any]:
        """Returns all that `self` has besides its state: methods, parameters, class constants and configure's work."""
        members: dict[str, Any] = {}
        for name in dir(self.env):
            value = inspect.getattr_static(self.env, name)
            if name.startswith("__") or name in ("state", "parameters"):
                continue
            if inspect.isfunction(getattr(value, "py_func", value)) and name not in vars(self.env):
                members[name] = Method(value)
            elif isinstance(value, property) and value.fget:
                members[name] = Method(value.fget, is_property=True, setter=value.fset)
            elif isinstance(value, classmethod):
                members[name] = Method(value.__func__)
            else:
                value = getattr(self.env, name)
                members[name] = Constant(value) if as_numbers(value) is None else self.table.shared(value)
        return members


def _records(state: dict[str, np.dtype], count: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Returns the states as a structured array, the same memory as words, and how many words the small fields take."""
    small = {name: np.dtype(dtype) for name, dtype in (_COUNTERS | state).items() if np.dtype(dtype).itemsize <= _LARGE}
    dtype = np.dtype(list((small | state).items()), align=True)
    require_memory(count * dtype.itemsize, CPU, f"The state of {count:,} envs", "Use fewer, or a smaller `state`.")
    words = zeros(count, dtype.itemsize // 8, dtype=np.int64)
    return words.view(dtype)[:, 0], words, np.dtype(list(small.items()), align=True).itemsize // 8
