"""A user's function from observations to actions, as an actor."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl.agents.api import Actor
from fastrl.backend import CPU
from fastrl.envs import observations as layouts
from fastrl.envs.spec import Spec
from fastrl.errors import UsageError


class Rule(Actor):
    """Undoes the encoding that agents get, so that the function deals in the env's own spaces."""

    def __init__(self, function: Callable[..., Any], spec: Spec) -> None:
        super().__init__(None, spec, CPU)
        self._function = function
        self._takes_mask = spec.masked and _takes_mask(function)

    def act(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        layout, rows = self.spec.observations, len(obs)
        raw = _box(layout, obs.numpy()) if layout["type"] == "box" else _parts(layout, obs.numpy())[0]
        mask = [action_mask.numpy().copy()] if self._takes_mask and action_mask is not None else []
        try:
            chosen = self._function(raw, *mask)
        except Exception as error:
            error.add_note(f"A rule gets a batch of observations, here {rows}, and must return an action for each.")
            raise
        actions = self._encoded(layouts.to_numpy(chosen), rows)
        if action_mask is not None:
            places = actions.reshape(rows, -1) + torch.tensor(np.cumsum([0, *self.spec.action_groups[:-1]]))
            if not action_mask.gather(1, places).all():
                raise UsageError(
                    "The rule chose an action that the mask forbids. It gets the mask as a second argument."
                )
        return actions

    def _encoded(self, actions: np.ndarray, rows: int) -> Tensor:
        spec, shape = self.spec, (rows, *self.spec.actions.get("shape", ()))
        if actions.shape[:1] != (rows,) or actions.size != rows * spec.action_width or actions.dtype.kind not in "biuf":
            raise UsageError(
                f"A rule gets a batch of observations, here {rows}, and must return numbers of shape {shape}, "
                f"not {actions.dtype} of shape {actions.shape}."
            )
        values = actions.reshape(rows, -1).astype(np.float64)
        if not spec.action_groups:
            if not np.isfinite(values).all():
                raise UsageError("The rule returned a NaN or an infinity.")
            return torch.tensor(values, dtype=torch.float32)
        values -= spec.actions["start" if spec.discrete else "starts"]
        if (wrong := ~((values >= 0) & (values < spec.action_groups) & (values == np.floor(values))).all(1)).any():
            raise UsageError(f"The rule returned {actions[wrong.argmax()]}, which is no action of {spec.name}.")
        return torch.tensor(values[:, 0] if spec.discrete else values, dtype=torch.int64)


def _takes_mask(function: Callable[..., Any]) -> bool:
    """A second argument with a default of its own, as in `lambda obs, level=3: ...`, is not for the mask."""
    return any(
        x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD) and (x.default is x.empty or "mask" in x.name)
        for x in list(inspect.signature(function).parameters.values())[1:2]
    )


def _box(leaf: layouts.Layout, encoded: np.ndarray) -> np.ndarray:
    """The inverse of `encode_box`."""
    shape = leaf["shape"]
    if leaf["channels_last"]:
        encoded = np.moveaxis(encoded.reshape(-1, *shape[:-3], shape[-1], *shape[-3:-1]), -3, -1)
    return _cast(leaf, encoded * leaf["divisor"] if leaf["divisor"] != 1 else encoded)


def _parts(layout: layouts.Layout, flat: np.ndarray) -> tuple[Any, np.ndarray]:
    """The inverse of `encode_flat`, for each leaf in turn. Also returns the columns that are left."""
    if layout["type"] == "parts":
        parts = {}
        for key, part in layout["parts"]:
            parts[key], flat = _parts(part, flat)
        return tuple(parts.values()) if 0 in parts else parts, flat
    own, rest = np.hsplit(flat, [layouts.width(layout)])
    if layout["type"] == "box":
        return _cast(layout, own * 255 if layout["pixels"] else own), rest
    counts, starts = layouts.categories(layout)
    indices = np.stack([hot.argmax(1) for hot in np.hsplit(own, np.cumsum(counts[:-1]))], 1)
    return (indices + starts).reshape(len(flat), *layout.get("shape", ())), rest


def _cast(leaf: layouts.Layout, values: np.ndarray) -> np.ndarray:
    dtype = np.dtype(leaf["dtype"])
    return (values if dtype.kind == "f" else values.round()).astype(dtype).reshape(len(values), *leaf["shape"])
