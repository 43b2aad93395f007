"""The adapter for envs that are already batched, in any auto-reset mode."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from torch import Tensor

from fastrl.backend import CPU, Backend
from fastrl.backend.transfer import upload
from fastrl.envs import masks
from fastrl.envs import observations as layouts
from fastrl.envs.adapters import infos
from fastrl.envs.adapters.conventions import Conventions, is_per_env, of_single_envs
from fastrl.envs.adapters.host import HostEnv, View, replaced, unpacked
from fastrl.envs.adapters.instance import layers
from fastrl.envs.adapters.singles import drawn
from fastrl.envs.base import EnvSource, Request, RowStep, Step
from fastrl.errors import UsageError
from fastrl.seeding import seeds

_FINAL_KEYS = ("final_obs", "final_observation")


class VectorAdapter(HostEnv):
    """Copies all that it keeps, because an env may write every step into the same arrays.

    Its logic uses only what numpy and torch have in common. `TensorAdapter` replaces the methods that convert.
    """

    rows_are_independent = False

    def __init__(
        self, source: EnvSource, request: Request, envs: Any, conventions: Conventions, log_backend: Backend = CPU
    ) -> None:
        super().__init__(source, request, log_backend)
        self.envs, self.time_limit, self._conventions, self._mode = (
            envs,
            request.time_limit,
            conventions,
            conventions.mode,
        )
        self._mask_methods = batch_mask_methods(envs)
        self._expects_no_mask = source.options.action_mask is None and bool(self.spec.action_groups)
        self._none = self._per_env(np.zeros(self.num_envs), bool, "")
        self._resetting = self._none  # the envs that will spend the next step on a reset
        self._info: np.ndarray | None = None
        self._life_loss = request.life_loss

    def _per_env(self, values: Any, dtype: type, what: str) -> Any:
        """Returns a copy of a number for each env."""
        array = layouts.to_numpy(values)
        if array.size != self.num_envs:
            raise UsageError(f"step() must return {what} of shape ({self.num_envs},), not {array.shape}.")
        return array.astype(dtype).reshape(self.num_envs)

    def _copy_obs(self, raw: Any, rows: Any = None) -> Any:
        obs = self._encode(raw, rows)
        return obs.copy() if self.spec.observations["type"] == "box" else obs

    def _copy_mask(self, raw: Any, count: int) -> Any:
        return masks.encode(self.spec, raw, count, check=False)

    def _where(self, flags: Any) -> Any:
        """Returns the numbers of the envs whose flags are set."""
        return flags.nonzero()[0]

    def _for_env(self, array: Any) -> Any:
        device = self._conventions.tensor_device
        return array if device is None else torch.as_tensor(array).to(device)

    def _read(self, raw: Any, info: Any, rows: Any = None, ask: bool = True) -> View:
        """Returns what the envs `rows`, or all, show. The mask is None if they give none, even when we may `ask`."""
        spec, count = self.spec, self.num_envs if rows is None else len(rows)
        raw = self._select(raw, rows)
        raw = layouts.stack(spec.observations, list(raw)) if is_per_env(raw) else raw
        obs = self._copy_obs(raw, rows)
        if len(obs) != count:
            raise UsageError(f"Expected observations of {count} envs, not of {len(obs)}.")
        if not spec.masked:
            if self._expects_no_mask and masks.in_info(info):
                raise UsageError(masks.LATE_MASK)
            return View(obs)
        of_all = masks.in_info(info) + [method() for method in self._mask_methods if ask]
        found = masks.given(raw, None) + [self._select(mask, rows) for mask in of_all]
        nothing = np.zeros(spec.action_size, bool)
        found = [[nothing if one is None else one for one in mask] if is_per_env(mask) else mask for mask in found]
        copies = [self._copy_mask(mask, count) for mask in found]
        return View(obs, functools.reduce(operator.and_, copies) if copies else None)

    def _select(self, batch: Any, rows: Any) -> Any:
        """Returns some rows of a batch of any structure. One that is shorter than N holds only those already."""
        if rows is None or np.isscalar(batch) or batch is None:
            return batch
        if isinstance(batch, Mapping):
            return {key: self._select(part, rows) for key, part in batch.items()}
        if isinstance(batch, tuple) and isinstance(batch[0], str):  # Gymnasium's batch of texts
            batch = list(batch)
        if isinstance(batch, tuple):
            return tuple(self._select(part, rows) for part in batch)
        if len(batch) != self.num_envs:
            return batch
        return batch[rows] if isinstance(batch, Tensor) else _pick(batch, layouts.to_numpy(rows))

    def _reset(self, seed: Any = None, chosen: Any = None) -> View:
        """Resets the `chosen` envs or all, and returns what they show."""
        rows, arguments = None, {} if seed is None else {"seed": seed}
        if chosen is not None:
            rows, option = self._where(chosen), self._conventions.reset_option
            arguments = {"options": {option: self._for_env(rows if option == "env_idx" else chosen | self._none)}}
        raw, info = unpacked(self.envs.reset(**arguments), "reset")
        view = self._read(raw, info, rows)
        if self.spec.masked and view.mask is None:
            raise UsageError(masks.NO_MASK)
        return view

    def reset(self, same_seed: int = 1, again: bool = False) -> Tensor:
        seed: Any = self._reset_seed(again)
        if of_single_envs(self.envs):  # others take one seed for all
            seed = seeds(seed, "envs", self.num_envs)[np.arange(self.num_envs) // same_seed].tolist()
        with self._blame():
            view = self._reset(seed)
        self._resetting = self._none
        return self._finish_reset(view)

    def restart(self, chosen: Tensor) -> Tensor | None:
        if not self._conventions.reset_option:
            return None
        view, flags = self._view, self._per_env(chosen, bool, "")
        if len(rows := self._where(flags)):
            with self._blame():
                view = replaced(view, rows, self._reset(chosen=flags))
        self._resetting = self._resetting & ~flags
        return self._finish_reset(view, chosen)

    def send(self, actions: Tensor) -> None:
        self._actions = self._for_env(self._decode(actions, self.num_envs))

    def recv(self) -> Step:
        with self._blame():
            raw, reward, terminated, truncated, info = unpacked(self.envs.step(self._actions), "step")
            reward = self._per_env(reward, np.float32, "rewards")
            terminated = self._per_env(terminated, bool, "`terminated`")
            done = terminated | self._per_env(truncated, bool, "`truncated`")
            view = final = self._read(raw, info)
            if self.spec.masked and view.mask is None:
                if self._mode == AutoresetMode.SAME_STEP or not done.all():
                    raise UsageError(masks.NO_MASK)
                view = final = View(view.obs, self._view.mask & self._none[:, None])
            if not self._conventions.declared and self._mode == AutoresetMode.NEXT_STEP:
                self._check_guess(reward, done, info)
            valid = ~self._resetting if self._conventions.mode == AutoresetMode.NEXT_STEP else None
            if self._mode == AutoresetMode.SAME_STEP and len(rows := self._where(done)):
                final = replaced(view, rows, self._final_view(info, rows, terminated))
            cut, chosen = self._to_reset(done)
            self._read_info(info, done, cut)
            if chosen is not None and self._conventions.reset_option:
                view = replaced(view, self._where(chosen), self._reset(chosen=chosen))
            elif chosen is not None:
                view = self._reset()
        if self._life_loss and "lives" in info:
            self._life_loss = False
            self._notices.warn(
                f"life_loss has no effect on the vector env {self.spec.name}. Give a single env or an Atari id."
            )
        over = None
        if self._mode == AutoresetMode.NEXT_STEP:
            over = self._resetting = done & ~(self._none if chosen is None else chosen)
        return self._finish(view, final, reward, terminated, done if cut is None else done | cut, valid, over)

    def _check_guess(self, reward: Any, done: Any, info: Any) -> None:
        """Sees whether an env that declares no mode resets within a step after all, unlike Gymnasium's default."""
        if _final_obs(info) is not None or (self._resetting & (done | (reward != 0))).any():
            self._mode, self._resetting = AutoresetMode.SAME_STEP, self._none

    def _final_view(self, info: Any, rows: Any, terminated: Any) -> View:
        """Returns what the envs `rows` showed before they reset themselves, or else what stands in for it."""
        if (raw := _final_obs(info)) is None:
            self._notices.stand_in("final observation")
        elif (
            view := self._read(raw, info.get("final_info"), rows, ask=False)
        ).mask is not None or not self.spec.masked:
            return view
        elif not terminated[rows].all():
            self._notices.stand_in("final action mask")
        return View(*(None if part is None else part[rows] for part in self._view))

    def _to_reset(self, done: Any) -> tuple[Any, Any]:
        """Returns the envs whose episodes our time limit cuts, and those that we must reset. Either may be None.

        Envs that can only be reset together all time out with the first of them.
        """
        cut, by_us = None, self._mode == AutoresetMode.DISABLED
        if self.time_limit:
            playing = ~(done | self._resetting)
            late = playing & self._per_env(self.episodes.running[:, 1] >= self.time_limit - 1, bool, "")
            if late.any():
                cut = late if self._conventions.reset_option else playing
        if cut is None:
            return None, done if by_us and done.any() else None
        return cut, (cut | done if by_us else cut) if self._conventions.reset_option else ~self._none

    def _read_info(self, info: Any, done: Any, cut: Any) -> None:
        if not self.info_keys:
            return
        last = info
        if self._mode == AutoresetMode.SAME_STEP and isinstance(info, Mapping):
            last = info.get("final_info", info)
        ended = layouts.to_numpy(done)

        def read(rows: np.ndarray) -> np.ndarray:
            table = np.empty((len(rows), len(self.info_keys)))
            for source, part in ((last, ended[rows]), (info, ~ended[rows])):
                if part.any():
                    table[part] = infos.batch_values(source, self.info_keys, rows[part])
            if last is not info:  # a vector wrapper adds its keys beside `final_info`, and not inside it
                for column, key in enumerate(self.info_keys):
                    if not infos.has(last, key):
                        table[:, column] = infos.batch_values(info, [key], rows)[:, 0]
            return table

        offered = last if isinstance(last, Mapping) else ()
        self._info = self._note_info(ended if cut is None else ended | layouts.to_numpy(cut), read, offered)

    def step_rows(self, actions: Tensor, rows: Tensor) -> RowStep:
        """The other envs must step too, so they take a legal action whose result is dropped."""
        steps, chosen = self.steps + len(rows), self._tensor(rows)
        everyones = actions.new_zeros(self.num_envs, *actions.shape[1:])
        if self.spec.masked:
            groups = self._tensor(self._view.mask).byte().split(self.spec.action_groups, 1)
            everyones.copy_(torch.stack([group.argmax(1) for group in groups], 1).view_as(everyones))
        step = self.step(everyones.index_copy_(0, chosen, actions))
        self.steps, self.action_mask = steps, None if step.action_mask is None else step.action_mask[chosen]
        info = None if self._info is None else upload(self._info, rows.device)[rows]
        outcome = step if rows.is_cuda else self.on_host(step)
        return RowStep(step.obs[chosen], outcome.reward[rows], outcome.done[rows], info)

    def picture(self) -> np.ndarray:
        return drawn(self.spec.name, self.envs.render)

    def close(self) -> None:
        if self.closed:
            return
        if self._failed and isinstance(inner := layers(self.envs)[-1], AsyncVectorEnv):
            for process in inner.processes:  # its own `close` would wait for a dead worker
                process.kill()
            inner.closed = True
        self.envs.close()
        super().close()


def _pick(batch: Any, rows: np.ndarray) -> Any:
    return [batch[row] for row in rows] if isinstance(batch, list) else batch[rows]


def _final_obs(info: Any) -> Any:
    if isinstance(info, Mapping):
        return next((info[key] for key in _FINAL_KEYS if info.get(key) is not None), None)
    return None


def batch_mask_methods(envs: Any) -> list[Callable[[], Any]]:
    """Returns the functions that give the masks of all the envs. Those inside a `SyncVectorEnv` come in its info."""
    found, inner = masks.methods(layers(envs)), layers(envs)[-1]
    if isinstance(inner, AsyncVectorEnv) and all(inner.call("has_wrapper_attr", "action_masks")):
        found.append(lambda: list(inner.call("action_masks")))
    return found
