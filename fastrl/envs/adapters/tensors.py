"""The adapter for batched envs whose tensors are on the agent's GPU. They stay there."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl.backend.transfer import upload
from fastrl.envs import observations as layouts
from fastrl.envs.adapters.conventions import Conventions
from fastrl.envs.adapters.host import View
from fastrl.envs.adapters.vector import VectorAdapter
from fastrl.envs.base import EnvSource, Request, Step, downloaded
from fastrl.errors import Diverged, RunError, UsageError

_DTYPES: dict[Any, torch.dtype] = {bool: torch.bool, np.float32: torch.float32}


class TensorAdapter(VectorAdapter):
    """Gathers the checks of a step on the device, and reads back all their verdicts at once."""

    def __init__(self, source: EnvSource, request: Request, envs: Any, conventions: Conventions) -> None:
        super().__init__(source, request, envs, conventions, log_backend=request.backend)
        self._checks: list[tuple[Tensor, str, Any]] = []
        self._constant = functools.cache(lambda values, dtype: upload(torch.tensor(values, dtype=dtype), self.device))

    def _tensor(self, array: Any) -> Any:
        if array is None or (isinstance(array, Tensor) and array.device.type == self.device.type):
            return None if array is None else array.detach()
        return upload(np.array(layouts.to_numpy(array)), self.device)

    def _per_env(self, values: Any, dtype: type, what: str) -> Tensor:
        tensor = self._tensor(values)
        if tensor.numel() != self.num_envs:
            raise UsageError(f"step() must return {what} of shape ({self.num_envs},), not {tuple(tensor.shape)}.")
        return tensor.reshape(self.num_envs).to(_DTYPES[dtype], copy=True)

    def _where(self, flags: Tensor) -> Tensor:
        return flags.nonzero()[:, 0]

    def _copy_mask(self, raw: Any, count: int) -> Tensor:
        if isinstance(raw, Tensor) and len(raw) == count and raw.numel() == count * self.spec.action_size:
            return self._tensor(raw).reshape(count, -1).to(torch.bool, copy=True)
        return self._tensor(super()._copy_mask(raw, count))

    def _no_legal_action(self, mask: Tensor) -> Tensor:
        legal = [group.any(1) for group in mask.split(self.spec.action_groups, 1)]
        return ~functools.reduce(torch.logical_and, legal)

    def _copy_obs(self, raw: Any, rows: Any = None) -> Tensor:
        """The twin of `Spec.encode`."""
        spec = self.spec
        if spec.observations["type"] == "box":
            return self._finite("observation", self._box(spec.observations, raw), rows)
        vectors, images = [], []
        for leaf, value in layouts.leaf_values(spec.observations, raw):
            if spec.image_shapes and layouts.is_image(leaf):
                images.append(self._box(leaf, value).flatten(1))
            else:
                vectors.append(self._flat(leaf, value, rows))
        parts = [self._finite("observation", torch.cat(vectors, 1), rows)] if vectors else []
        if not images:
            return parts[0]
        packed = torch.cat([*(part.view(torch.uint8) for part in parts), *images], 1)
        return torch.nn.functional.pad(packed, (0, spec.shape[0] - packed.shape[1]))

    def _shaped(self, leaf: layouts.Layout, raw: Any) -> Tensor:
        batch, shape = self._tensor(raw), leaf.get("shape", [])
        if batch.dim() == 0 or list(batch.shape[1:]) not in (shape, shape or [1]):
            raise layouts.wrong_shape(shape, tuple(batch.shape))
        if leaf.get("pixels") and batch.dtype != torch.uint8:
            raise UsageError(f"Expected uint8 observations, as the observation space says, not {batch.dtype}.")
        return batch

    def _box(self, leaf: layouts.Layout, raw: Any) -> Tensor:
        batch = self._shaped(leaf, raw)
        batch = (batch.movedim(-1, -3) if leaf["channels_last"] else batch).reshape(-1, *layouts.box_shape(leaf))
        dtype = torch.uint8 if leaf["pixels"] else torch.float32
        batch = batch.to(dtype, copy=True, memory_format=torch.contiguous_format)
        return batch if leaf["divisor"] == 1 else batch.div_(leaf["divisor"])

    def _flat(self, leaf: layouts.Layout, raw: Any, rows: Any) -> Tensor:
        batch = self._shaped(leaf, raw)
        batch = batch.reshape(len(batch), -1)
        if leaf["type"] == "box":
            return batch / 255 if leaf["pixels"] else batch.float()
        counts, starts = layouts.categories(leaf)
        element = self._constant(tuple(i for i, count in enumerate(counts) for _ in range(count)), torch.int64)
        values = tuple(start + i for count, start in zip(counts, starts, strict=True) for i in range(count))
        hot = (batch.index_select(1, element) == self._constant(values, torch.int64)).float()
        self._refuse(hot.sum(1) != len(counts), "returned an observation outside its space {}.", rows)
        return hot

    def _decode(self, actions: Tensor, rows: int) -> Tensor:
        """The twin of `Spec.decode`."""
        if self._view.obs is None:
            raise UsageError("Call reset() before the first step.")
        spec, space, actions = self.spec, self.spec.actions, self._tensor(actions)
        if actions.shape != (shape := (rows,) if spec.discrete else (rows, spec.action_width)):
            raise RunError(f"{spec.name} takes actions of shape {shape}, not {tuple(actions.shape)}.")
        if spec.discrete:
            return actions + space["start"]
        if spec.multi_discrete:
            decoded = actions + self._constant(tuple(space["starts"]), torch.int64)
        else:
            self._refuse(~actions.isfinite().all(1), "was given a NaN or infinite action {}.")
            decoded = actions.clamp(*(self._constant(tuple(space[end]), actions.dtype) for end in ("low", "high")))
        return decoded.to(getattr(torch, space["dtype"])).reshape(rows, *space["shape"])

    def _finite(self, what: str, batch: Any, rows: Any = None) -> Any:
        if batch.is_floating_point():  # 0 * x is NaN for an infinity too, and this takes fewer launches than isfinite
            bad = (batch * 0).reshape(len(batch), -1).sum(1).isnan()
            self._refuse(bad, f"returned a NaN or infinite {what} {{}}.", rows)
        return batch

    def _refuse(self, bad: Any, problem: str, rows: Any = None) -> None:
        self._checks.append((bad, problem, rows))

    def _settle(self, valid: Tensor | None = None) -> int:
        """Raises for the first check that failed. Returns how many envs took a real step."""
        checks, self._checks = self._checks, []
        failed = torch.cat([self._none, *(bad for bad, _, _ in checks)]).sum()
        failures, count = (int(failed), self.num_envs) if valid is None else torch.stack([failed, valid.sum()]).tolist()
        for bad, problem, rows in checks if failures else ():
            try:
                super()._refuse(layouts.to_numpy(bad), problem, rows)
            except RunError as error:
                raise (Diverged(*error.args) if "was given" in problem else error) from None
        return count

    def _finish_reset(self, view: View, chosen: Tensor | None = None) -> Tensor:
        obs = super()._finish_reset(view, chosen)
        self._settle()
        return obs

    def _deliver(self, arrays: Any) -> Step:
        self.steps += self._settle(arrays.valid)
        self.episodes.record(arrays.reward, arrays.done, arrays.valid)
        return arrays

    def on_host(self, step: Step) -> Step:
        return downloaded(step)
