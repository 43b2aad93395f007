"""Short messages, with the user's file and line, for what goes wrong while a compiled env runs.

Compiled code knows no line numbers. So after a fault, the row is put back as it was and its step runs again in Python.
If Python has no complaint, it runs once more in code that is compiled to leave a trail.
"""

import itertools
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastrl.envs.compiled import describe_error, fields, home
from fastrl.envs.compiler import driver, program
from fastrl.envs.compiler.messages import FILL, is_users, place
from fastrl.envs.compiler.rows import Rows
from fastrl.errors import Diverged, RunError


def run_error(rows: Rows, steps: int, error: Exception | None = None, arena: int = 0) -> RunError:
    """Returns the error for the first row whose operation failed.

    `error` is what Python or numba raised, if known. `arena` is the row's room for temporary arrays, on a GPU.
    """
    row = int(np.flatnonzero(rows.pending)[0])
    operation, watch = int(rows.pending[row]), _Watch(rows, row)
    rows.pending[:] = 0
    who = f"Env {row} of {rows.spec.name}, at step {steps:,},"
    where = None
    if error is None or not _frames(error):
        restore = _restorer(rows, row)
        if (repeated := watch.repeat(operation)) is None:
            restore()
            repeated, where = program.trace(rows, row, operation)
        error = repeated or error
    rows.pending[:] = 0
    if where and error and type(error).__module__ != driver.__name__:
        return RunError(place(*where, f"{who} raised {describe_error(error)}"))
    if arena and error is None:
        problem = f"{who} failed on the GPU and not in Python. Its temporary arrays may need over the {arena:,} bytes"
        remedy = "Make them smaller, lower --num-envs, or use --device cpu."
        return RunError(f"{home(type(rows.env).step)}: {problem} that it has there. {remedy}")
    explained = _explain(rows, row, who, error, watch)
    explained.__cause__ = error if error and _frames(error) and not isinstance(error, RecursionError) else None
    return explained


def _restorer(rows: Rows, row: int) -> Callable[[], None]:
    """Puts a row back as it was before its operation, and returns a function that does so again."""
    rows.words[row, : rows.backup.shape[1]], rows.streams[row] = rows.backup[row], rows.stream_backup[row]
    words, stream = rows.words[row].copy(), rows.streams[row]

    def restore() -> None:
        rows.words[row], rows.streams[row] = words, stream

    return restore


def _explain(rows: Rows, row: int, who: str, error: Exception | None, watch: "_Watch") -> RunError:
    env = type(rows.env)
    match error:
        case driver.BadAction() if not np.isfinite(rows.actions[row]).all():
            return Diverged(f"{who} was given the action {rows.actions[row]}, but {rows.spec.name} takes finite ones.")
        case driver.BadAction():
            return RunError(f"{who} was given action {rows.actions[row]}, but it takes {rows.env.action_space}.")
        case driver.BadReward():
            problem, where = f"{who} returned a NaN or infinite reward.{watch.note}", watch.returns.get("step")
            return RunError(place(*where, problem) if where else f"{home(env.step)}: {problem}")
        case driver.BadObservation():
            value = rows.canvas.outsider(row)
            entry = next(_non_finite(rows.canvas.observation(row), "obs"), "obs")
            what = f"{value}, outside its observation space"
            what = f"a NaN or infinite observation, in {entry}" if value is None else what
            problem, where = f"{who} gave {what}.{watch.note}", watch.spoiled or watch.returns.get("observe")
            return RunError(place(*where, problem) if where else f"{home(env.observe)}: {problem}")
        case driver.NoLegalAction():
            remedy = "Leave one legal, or end the episode there."
            return RunError(f"{home(env.action_mask)}: {who} has no legal action in an unfinished episode. {remedy}")
        case driver.BadResult():
            return RunError(f"{home(getattr(env, list(watch.returns)[-1]))}: in {env.__name__}: {FILL}")
    if error and (frames := _frames(error)):
        frame = frames[-2:][0] if isinstance(error, RecursionError) else frames[-1]  # the last had only just begun
        return RunError(place(frame.filename, frame.lineno or 0, f"{who} raised {describe_error(error)}"))
    if isinstance(error, TypeError | ValueError) and "step" in watch.returns:
        return RunError(place(*watch.returns["step"], "step must return two numbers, (reward, terminated)."))
    said = describe_error(error) if error else "an error"
    return RunError(f"{home(env.step)}: {who} raised {said.rstrip('.')}. Run it with --uncompiled to find the line.")


def _non_finite(observation: Any, name: str) -> Iterator[str]:
    """Yields the entries of an observation that are NaN or infinite, as `observe` would write them."""
    if isinstance(observation, dict):
        for key, part in observation.items():
            yield from _non_finite(part, f"{name}[{key!r}]")
    else:
        yield from (f"{name}{index}" for index in np.argwhere(~np.isfinite(np.atleast_1d(observation))).tolist())


def _frames(error: Exception) -> list[traceback.FrameSummary]:
    frames = traceback.extract_tb(error.__traceback__)
    traced = itertools.takewhile(lambda frame: (frame.filename, frame.name) != (__file__, "_trace"), frames)
    return [frame for frame in traced if is_users(frame.filename)]


class _Watch:
    """Follows a row's operation line by line, to see where each method returns and where a NaN first appears."""

    def __init__(self, rows: Rows, row: int) -> None:
        self._rows, self._row = rows, row
        self._floats = [name for name, dtype in fields(rows.env).items() if dtype.base.kind == "f"]
        self._line: tuple[str, int] | None = None
        self.returns: dict[str, tuple[str, int]] = {}  # in the order of the latest returns
        self.spoiled: tuple[str, int] | None = None  # the line that wrote a NaN or an infinity into the observation
        self.note = ""  # on the first field of the state to hold a NaN

    def repeat(self, operation: int) -> Exception | None:
        """Runs the operation in Python, and returns what it raises."""
        (row,), debugger = self._rows.in_python([self._row]), sys.gettrace()
        self._env, self._rows.canvas.array[self._row] = row.driver.env, 0
        sys.settrace(self._trace)
        try:
            with np.errstate(all="ignore"):
                row.run(operation)
        except Exception as error:
            return error
        finally:
            sys.settrace(debugger)
        return None

    def _trace(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if not is_users(frame.f_code.co_filename):
            return None
        if self._line and not self.spoiled and not self._rows.canvas.is_finite(self._row):
            self.spoiled = self._line
        for name in self._floats:
            if self._line and not self.note and np.isnan(getattr(self._env, name, 0.0)).any():
                self.note = f" self.{name} is NaN after {self._line[0]}:{self._line[1]}."
        self._line = frame.f_code.co_filename, frame.f_lineno
        if event == "return":
            self.returns.pop(frame.f_code.co_name, None)
            self.returns[frame.f_code.co_name] = self._line
        return self._trace
