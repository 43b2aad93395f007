"""What the adapters share: arrays come in and tensors go out, and nothing that would spoil a run gets through."""

import contextlib
import pickle
import random
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from torch import Tensor

from fastrl.backend import CPU, Backend
from fastrl.backend.transfer import download, upload
from fastrl.envs import masks
from fastrl.envs.base import BatchedEnv, EnvSource, Request, RowStep, Step
from fastrl.errors import Diverged, RunError, UsageError
from fastrl.seeding import derive

_WATCHED_CALLS = 50  # the first resets and steps of a batch, around which the global generators are compared
_LIBRARIES = tuple(str(Path(file).parent) for file in (Path(__file__).parents[1], gymnasium.__file__, np.__file__))


class View(NamedTuple):
    """What some envs show: their encoded observations and, in a run with masks, their legal actions."""

    obs: Any
    mask: Any = None


class EnvFault(Exception):
    """What an env did wrong, as the end of a sentence that begins with its name. `{}` stands for the step."""


def fault_of(error: Exception) -> EnvFault:
    """Describes an exception that came from an env or from reading its results."""
    if isinstance(error, EnvFault):
        return error
    if isinstance(error, UsageError):
        return EnvFault(f"cannot be used {{}}: {error}")
    frames = [x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith(_LIBRARIES)]
    where = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return EnvFault(f"raised {type(error).__name__} {{}}: {error}{where}")


def unpacked(result: Any, method: str) -> tuple:
    """Returns what an env's `reset` or `step` returned, once it is seen to have Gymnasium's parts."""
    count, parts = (2, "observation") if method == "reset" else (5, "observation, reward, terminated, truncated")
    if type(result) is tuple and len(result) == count and type(result[-1]) is dict:
        return result
    if isinstance(result, tuple | list) and len(result) == count:
        if result[-1] is None or isinstance(result[-1], dict | list) or hasattr(result[-1], "keys"):
            return (*result[:-1], {} if result[-1] is None else result[-1])
        found = f"a {type(result[-1]).__name__} as its info"
    else:
        found = f"{len(result)} values" if isinstance(result, tuple) else f"one {type(result).__name__}"
    raise UsageError(f"{method}() must return ({parts}, info), as Gymnasium's envs do, but it returned {found}.")


class HostEnv(BatchedEnv):
    """Envs whose results are numpy arrays. A subclass steps them, and passes what it gets to the `_finish` methods."""

    def __init__(self, source: EnvSource, request: Request, log_backend: Backend = CPU) -> None:
        super().__init__(source.spec.unstacked, request.num_envs, request.backend, log_backend, source.options.info)
        self._notices, self._seed = source.notices, request.seed
        self._restack = self.spec.stack > 1 and self.backend.static_shapes  # only the newest frame crosses to a GPU
        self._view = View(None)  # what all the envs show, after a reset or a whole step
        self._failed = self.closed = False
        self._calls = 0

    @contextlib.contextmanager
    def _blame(self) -> Iterator[None]:
        """Turns whatever goes wrong inside into a `RunError` that names the env."""
        self._calls += 1
        before = _global_generators() if self._calls <= _WATCHED_CALLS else {}
        try:
            self._failed = True
            yield
            self._failed = False
        except RunError:
            raise
        except Exception as error:
            fault = str(fault_of(error)).replace("{}", f"at step {self.steps:,}", 1)
            raise RunError(f"{self.spec.name} {fault}") from error
        for name, state in _global_generators().items() if before else ():
            if state != before[name]:
                self._notices.global_generator(name)

    def _reset_seed(self, again: bool) -> int:
        if not again:
            self._seed = derive(self._seed, "reset")
        return self._seed

    def _decode(self, actions: Tensor, rows: int) -> Any:
        if self._view.obs is None:
            raise UsageError("Call reset() before the first step.")
        given = download(actions.detach()) if isinstance(actions, Tensor) else np.asarray(actions)
        try:
            return self.spec.decode(given, rows)
        except ValueError as error:
            kind = RunError if np.isfinite(given).all() else Diverged
            raise kind(f"Bad actions at step {self.steps:,}: {error}") from None

    def _refuse(self, bad: Any, problem: str, rows: np.ndarray | None = None) -> None:
        """Raises for the first env where `bad` is set. `rows` says which envs these are, if not all."""
        if bad.any():
            row = int(bad.argmax())
            env = row if rows is None else int(rows[row])
            raise RunError(f"Env {env} of {self.spec.name} {problem.format(f'at step {self.steps:,}')}")

    def _finite(self, what: str, batch: Any, rows: np.ndarray | None = None) -> Any:
        if batch.dtype.kind == "f" and not np.isfinite(batch).all():
            bad = ~np.isfinite(batch).reshape(len(batch), -1).all(1)
            self._refuse(bad, f"returned a NaN or infinite {what} {{}}.", rows)
        return batch

    def _encode(self, raw: Any, rows: np.ndarray | None = None) -> Any:
        obs = self.spec.encode(raw)
        self._finite("observation", self.spec.floats(obs), rows)
        return obs

    def _no_legal_action(self, mask: Any) -> Any:
        return masks.no_legal_action(self.spec, mask)

    def _playable(self, mask: Any, over: Any = None, rows: np.ndarray | None = None) -> Any:
        """Returns masks that an agent can act on. Only an env whose episode is `over` may allow nothing."""
        if mask is None:
            return None
        stuck = self._no_legal_action(mask)
        problem = "has no legal action {}, in an unfinished episode. Leave one legal, or end the episode there."
        self._refuse(stuck if over is None else stuck & ~over, problem, rows)
        return mask if over is None else mask | stuck[:, None]

    def _tensor(self, array: Any) -> Any:
        return None if array is None else upload(array, self.device)

    def _finish_reset(self, view: View, chosen: Tensor | None = None) -> Tensor:
        """Takes what all the envs show after a reset of the `chosen` ones, or of all. Returns the observations."""
        self._view = View(view.obs, self._playable(view.mask))
        self.action_mask = self._tensor(self._view.mask)
        running = self.episodes.running
        _ = running.zero_() if chosen is None else running.masked_fill_(chosen.to(running.device)[:, None], 0)
        if not self._restack:
            return self._tensor(view.obs)
        self._stacks = self._new_stacks(view.obs, None if chosen is None else chosen.to(self.device))
        return self._stacks

    def _finish(
        self, view: View, final: View, reward: Any, terminated: Any, done: Any, valid: Any = None, over: Any = None
    ) -> Step:
        """Checks, counts and logs a step of all the envs, and returns it on the device.

        Args:
            view, final: What the envs show next, and what those that are done showed last. They may be one object.
            valid: As in `Step`.
            over: Where `view` is still the end of an episode.
        """
        self._finite("reward", reward)
        if final.mask is not None:  # a timeout that leaves no legal action has no future to bootstrap from
            terminated = terminated | (done & self._no_legal_action(final.mask))
        self._view = View(view.obs, self._playable(view.mask, over))
        step = self._deliver(Step(view.obs, reward, terminated, done, final.obs, valid, self._view.mask, final.mask))
        self.action_mask = step.action_mask
        return step

    def _deliver(self, arrays: Any) -> Step:
        self.steps += self.num_envs if arrays.valid is None else int(arrays.valid.sum())
        step = self._on_host = Step._make(None if x is None else torch.from_numpy(x) for x in arrays)
        self.episodes.record(step.reward, step.done, step.valid)
        if self.device.type == "cpu" and not self._restack:
            return step
        moved = Step._make(map(self._tensor, step._replace(obs=None, final_obs=None)))  # type: ignore[arg-type]
        obs = final_obs = self._next_obs(arrays.final_obs)
        if arrays.obs is not arrays.final_obs and self._restack:
            obs = self._stacks = self._new_stacks(arrays.obs, moved.done)
        elif arrays.obs is not arrays.final_obs:
            obs = self._tensor(arrays.obs)
        return moved._replace(obs=obs, final_obs=final_obs)

    def _finish_rows(self, rows: Tensor, ids: np.ndarray, view: View, reward: Any, done: Any, info: Any) -> RowStep:
        """Checks and counts a step of the envs `rows`, which are `ids` on the host, and returns it."""
        self._finite("reward", reward, ids)
        self.action_mask = self._tensor(self._playable(view.mask, done, ids))
        self.steps += len(rows)
        return RowStep.beside(rows, self._next_obs(view.obs, rows), reward, done, info)

    def _note_info(self, done: np.ndarray, read: Callable[[np.ndarray], Any], offered: Iterable[str]) -> Any:
        """Returns [len(done), keys]: the values of `info=` where done, from `read(positions)`. None without keys."""
        if not self.info_keys:
            return None
        table = np.full((len(done), len(self.info_keys)), np.nan)
        if len(ended := done.nonzero()[0]):
            table[ended] = read(ended)
            self._notices.count_info(self.info_keys, table[ended], offered)
            self.episodes.record_info(table[ended])
        return table

    def _next_obs(self, obs: np.ndarray, rows: Tensor | None = None) -> Tensor:
        """Returns on the device the observations after a step of these envs, or of all."""
        if not self._restack:
            return self._tensor(obs)
        frame, rows = self._newest(obs), self._tensor(rows)
        stacks = torch.cat([(self._stacks if rows is None else self._stacks[rows])[:, frame.shape[1] :], frame], 1)
        self._stacks = stacks if rows is None else self._stacks.index_copy(0, rows, stacks)
        return stacks

    def _new_stacks(self, obs: np.ndarray, chosen: Tensor | None) -> Tensor:
        """Returns the stacks of frames, with those of the `chosen` envs, or of all, filled by their first frame."""
        stacks = self._newest(obs).repeat(1, self.spec.stack, 1, 1)
        return stacks if chosen is None else torch.where(chosen[:, None, None, None], stacks, self._stacks)

    def _newest(self, obs: np.ndarray) -> Tensor:
        return self._tensor(obs[:, -(obs.shape[1] // self.spec.stack) :])

    def on_host(self, step: Step) -> Step:
        return self._on_host

    def resume_at(self, steps: int) -> None:
        super().resume_at(steps)
        self._seed = derive(self._seed, f"after {steps}")

    def close(self) -> None:
        self.closed = True
        self._notices.missing_info(self.info_keys)


def _global_generators() -> dict[str, Any]:
    """Returns the state of each global generator, in a form that can be compared."""
    states = {"np.random": np.random.get_state(legacy=False), "torch": torch.get_rng_state().numpy()}
    return {"random": random.getstate()} | {name: pickle.dumps(state) for name, state in states.items()}


def replaced(view: View, rows: Any, new: View) -> View:
    """Returns a copy of `view` whose `rows` are `new`."""
    copies = [old if old is None else old.clone() if isinstance(old, Tensor) else old.copy() for old in view]
    for copy, part in zip(copies, new, strict=True):
        if copy is not None:
            copy[rows] = part
    return View(*copies)
