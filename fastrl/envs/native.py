"""A batch of compiled envs on the CPU. Beside a GPU, it hands its results over after each step."""

import functools
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from fastrl.backend import CPU, Backend
from fastrl.backend.transfer import download, upload
from fastrl.envs.base import BatchedEnv, RowStep, Step
from fastrl.envs.compiled import CompiledEnv, defines, describe_error, fields, home
from fastrl.envs.compiler import faults, program
from fastrl.envs.compiler.driver import AUTORESET, CHOSEN_ONLY, OBSERVE, RESET, STEP
from fastrl.envs.compiler.random import NEXT_EPISODE
from fastrl.envs.compiler.rows import Rows
from fastrl.envs.episodes import record_step
from fastrl.envs.kernel import EnvKernel
from fastrl.envs.options import EnvOptions
from fastrl.envs.spec import Spec
from fastrl.errors import RunError, UsageError
from fastrl.kernels.portable import mix, random_bits


class StreamedEnv(BatchedEnv):
    """Envs in which an episode's randomness is one number, its stream. Equal streams give equal episodes."""

    streams: Tensor  # [N] int64: the stream of each env's next episode

    def seed(self, seed: int) -> None:
        """Gives the envs the streams of a seed."""
        self.streams.copy_(random_bits(mix(torch.tensor(seed)), torch.arange(self.num_envs)))

    def _prepare_streams(self, same_seed: int, again: bool) -> Tensor:
        """Sets the streams that a reset starts from, and returns those that are to follow it."""
        self._reset_streams: Tensor = self._reset_streams if again else self.streams.clone()
        rows = torch.arange(self.num_envs, device=self.streams.device)
        self.streams.copy_(self._reset_streams[rows // same_seed * same_seed] if same_seed > 1 else self._reset_streams)
        return random_bits(self._reset_streams, NEXT_EPISODE)

    def resume_at(self, steps: int) -> None:
        super().resume_at(steps)
        self.streams.copy_(random_bits(self.streams, -steps))


class NativeEnv(StreamedEnv):
    """Steps `num_envs` copies of a compiled env, whose episodes time out after `time_limit` steps."""

    def __init__(
        self,
        spec: Spec,
        env: CompiledEnv,
        num_envs: int,
        seed: int,
        backend: Backend,
        time_limit: int | None,
        options: EnvOptions,
    ) -> None:
        super().__init__(spec, num_envs, backend, log_backend=CPU, info_keys=options.info)
        self.env, self.time_limit, self._portable = env, time_limit, getattr(env, "portable", False)
        self.rows = rows = Rows(env, spec, num_envs, time_limit, options.info)
        self.streams, self._healthy, self._started = torch.from_numpy(rows.streams), True, False
        masks = (rows.action_mask, rows.final_action_mask) if spec.masked else ()
        obs, final_obs = (torch.from_numpy(x).view(num_envs, *spec.shape) for x in (rows.obs, rows.final_obs))
        flags = map(torch.from_numpy, (rows.reward, rows.terminated, rows.done))
        self._step = Step(obs, *flags, final_obs, None, *map(torch.from_numpy, masks))  # type: ignore[call-arg]
        self._uploads = self.device.type != "cpu"
        if options.uncompiled and not self._portable:
            self._call = functools.partial(_run_in_python, rows.in_python(range(num_envs)))
        else:
            compiled = program.load(rows)
            self._call = functools.partial(compiled.run, rows.address)
            if backend.kernels:
                buffers = {name: getattr(rows, name) for name in EnvKernel._fields if hasattr(rows, name)}
                self.kernel = EnvKernel(compiled.address, rows.address, *self.episodes.arrays, **buffers)
        self.seed(seed)

    def run(self, operation: int) -> None:
        """Carries out one of the driver's operations on all rows."""
        try:
            self._call(operation, 0, self.num_envs)
        except Exception as error:
            self._healthy = False
            explained = faults.run_error(self.rows, self.steps, error)
            raise explained from explained.__cause__

    def raise_fault(self) -> NoReturn:
        """Raises the error that made `step_envs` or `reset_envs` return False."""
        self._healthy = False
        raise faults.run_error(self.rows, self.steps)

    def reset(self, same_seed: int = 1, again: bool = False) -> Tensor:
        following = self._prepare_streams(same_seed, again)
        self.run(RESET)
        self.streams.copy_(following)
        self.episodes.running.zero_()
        self._healthy = True
        return self._observations()

    def restart(self, chosen: Tensor) -> Tensor:
        self.rows.chosen[:] = download(chosen)
        self.run(RESET | CHOSEN_ONLY)
        self.episodes.running.numpy()[self.rows.chosen] = 0
        return self._observations()

    def _observations(self) -> Tensor:
        self._started = True
        self.action_mask = self._upload(self._step.action_mask)
        return upload(self._step.obs, self.device)

    def _upload(self, data: Any) -> Any:
        return None if data is None else upload(data, self.device)

    def _take(self, actions: Tensor, rows: Any, count: int) -> None:
        if not self._started:
            raise UsageError("Call reset() before the first step.")
        given = download(actions.detach()) if isinstance(actions, Tensor) else np.asarray(actions)
        try:
            self.rows.actions[rows] = given.reshape(count, self.spec.action_width)
        except ValueError:
            shape = (count,) if self.spec.discrete else (count, self.spec.action_width)
            raise RunError(f"{self.spec.name} takes actions of shape {shape}, not {given.shape}.") from None

    def send(self, actions: Tensor) -> None:
        rows = self.rows
        self._take(actions, ..., self.num_envs)
        self.run(STEP | AUTORESET)
        record_step(*self.episodes.arrays, rows.reward, rows.done, rows.info)

    def recv(self) -> Step:
        self.steps += self.num_envs
        step = Step(*map(self._upload, self._step)) if self._uploads else self._step
        self.action_mask = step.action_mask
        return step

    def on_host(self, step: Step) -> Step:
        return self._step

    def step_rows(self, actions: Tensor, rows: Tensor) -> RowStep:
        ids, batch = download(rows), self.rows
        self._take(actions, ids, len(ids))
        batch.chosen[:] = False
        batch.chosen[ids] = True
        self.run(STEP | CHOSEN_ONLY)
        self.steps += len(ids)
        done = batch.done[ids]
        if done.any():  # as an automatic reset would, so that the next episodes do not depend on how these were played
            self.streams[ids[done]] = random_bits(self.streams[ids[done]], NEXT_EPISODE)
        self.action_mask = self._upload(batch.action_mask[ids] if self.spec.masked else None)
        obs, info = batch.obs[ids].reshape(len(ids), *self.spec.shape), batch.info[ids] if self.info_keys else None
        return RowStep(*map(self._upload, (obs, batch.reward[ids], done, info)))

    @functools.cached_property
    def _first(self) -> CompiledEnv:
        return self.rows.view(0)

    def picture(self) -> np.ndarray:
        if not defines(self.env, "render"):
            raise UsageError(f"{self.spec.name} cannot be drawn. Give it a render() that returns an RGB array.")
        problem = f"{home(type(self.env).render)}: {self.spec.name} cannot be drawn: its render()"
        try:
            frame = np.asarray(self._first.render())
        except Exception as error:
            raise UsageError(f"{problem} raised {describe_error(error)}") from error
        if frame.ndim != 3 or frame.shape[2] != 3 or frame.dtype.kind not in "iu":
            raise UsageError(f"{problem} must return uint8 [height, width, 3], not {frame.dtype} {list(frame.shape)}.")
        return frame.astype(np.uint8)

    @property
    def state(self) -> Tensor:
        """[N, fields] float64: the state of a portable env, as `DeviceEnv` has it."""
        return torch.from_numpy(self.rows.words.view(np.float64)[:, -len(self.env.state) :])

    def _saved(self) -> dict[str, Any]:
        """Returns views of all that the episodes under way depend on."""
        rows = self.rows
        common = {"elapsed": torch.from_numpy(rows.elapsed), "streams": self.streams}
        if self._portable:
            return common | {"state": self.state}
        # The state is saved as bits, since an env may well keep a NaN or an infinity in it.
        arrays = {"records": rows.words, "obs": rows.obs, "action_mask": rows.action_mask}
        return common | {name: torch.from_numpy(array) for name, array in arrays.items() if array.size}

    def _fields(self) -> str:
        return ", ".join(f"{name}: {dtype}" for name, dtype in fields(self.env).items())

    def state_dict(self) -> dict[str, Any]:
        if not self._healthy:  # an env stopped in the middle of a step
            return super().state_dict()
        saved = {name: tensor.contiguous() for name, tensor in self._saved().items()}
        return super().state_dict() | saved | ({} if self._portable else {"fields": self._fields()})

    def load_state_dict(self, state: dict[str, Any]) -> Tensor | None:
        super().load_state_dict(state)
        if "streams" not in state or state.get("fields", self._fields()) != self._fields():
            return None  # the env failed, or its `state` has been edited since
        for name, tensor in self._saved().items():
            tensor.copy_(state[name])
        if self._portable:
            self.run(OBSERVE)
        return self._observations()


def _run_in_python(rows: list[Any], operation: int, first: int, last: int) -> None:
    for row in rows[first:last]:
        row.run(operation)
