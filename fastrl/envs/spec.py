"""What an agent needs to know of an env, and how raw observations and actions map to what agents use.

Agents see float32 arrays, or uint8 images with channels first. They give indices from 0, or flat float32 vectors.
"""

import dataclasses
import math
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from fastrl.errors import UsageError

Kind = Literal["vector", "grid", "image", "atari"]


@dataclasses.dataclass(frozen=True)
class Spec:
    name: str
    observations: dict[str, Any]  # a space as plain data, so that it can be saved
    actions: dict[str, Any]
    stack: int = 1  # an observation is this many frames, oldest first

    @classmethod
    def of(cls, name: str, observation_space: Any, action_space: Any, stack: int = 1) -> "Spec":
        return cls(name, _describe_observations(name, observation_space), _describe_actions(name, action_space), stack)

    @property
    def pixels(self) -> bool:
        return self.observations.get("pixels", False)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one observation as agents see it."""
        if self.observations["type"] != "box":
            return (_width(self.observations),)
        shape = tuple(self.observations["shape"])
        return (shape[2], *shape[:2]) if self.observations["channels_last"] else shape or (1,)

    @property
    def kind(self) -> Kind:
        """The family of envs whose tuned defaults apply."""
        if self.pixels:
            return "atari" if self.shape[1:] == (84, 84) and self.stack > 1 else "image"
        if len(self.shape) != 3 or min(self.shape[1:]) < 3:
            return "vector"
        return "grid" if max(self.shape[1:]) <= 20 else "image"

    @property
    def discrete(self) -> bool:
        return "count" in self.actions

    @property
    def action_size(self) -> int:
        """The number of discrete actions, or of continuous dimensions."""
        return self.actions["count"] if self.discrete else len(self.actions["low"])

    def encode(self, raw: Any) -> np.ndarray:
        """A raw batch of observations as agents see it."""
        if self.observations["type"] != "box":
            return _flatten(self.observations, raw)
        batch = _box(self.observations, raw, np.uint8 if self.pixels else np.float32)
        if self.observations["divisor"] != 1:
            batch = batch / np.float32(self.observations["divisor"])
        if self.observations["channels_last"]:
            batch = batch.transpose(0, 3, 1, 2)
        return np.ascontiguousarray(batch if batch.ndim > 1 else batch[:, None])

    def decode(self, actions: np.ndarray, rows: int) -> np.ndarray:
        """An agent's actions as the env takes them. Bad ones stop here, because envpool crashes or hangs on them."""
        shape = (rows,) if self.discrete else (rows, self.action_size)
        if actions.shape != shape:
            raise ValueError(f"{self.name} takes actions of shape {shape}, not {actions.shape}")
        if self.discrete:
            if actions.dtype.kind not in "iu" or actions.astype(np.uint64).max(initial=0) >= self.action_size:
                raise ValueError(f"{self.name} takes whole actions from 0 to {self.action_size - 1}, not {actions}")
            return actions + self.actions["start"]
        if not np.isfinite(actions).all():
            raise ValueError(f"{self.name} takes finite actions, not {actions}")
        clipped = np.minimum(np.maximum(actions, self.actions["low"]), self.actions["high"])
        return clipped.astype(self.actions["dtype"], copy=False).reshape(rows, *self.actions["shape"])


def _describe_observations(name: str, space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Box):
        shape = [int(side) for side in space.shape]
        channels_last = len(shape) == 3 and shape[2] <= 4 and shape[2] < shape[0]
        pixels = len(shape) == 3 and space.dtype == np.uint8 and int(space.high.max()) == 255
        # Convolutional networks have no normaliser, so other images of a large range are brought to [-1, 1].
        bound = float(np.abs([space.low, space.high], dtype=float).max(initial=0))
        divisor = bound if len(shape) == 3 and not pixels and 30 < bound < 1e9 else 1.0
        return {"type": "box", "shape": shape, "channels_last": channels_last, "pixels": pixels, "divisor": divisor}
    if isinstance(space, spaces.Discrete):
        return {"type": "discrete", "count": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.Tuple | spaces.Dict):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return {"type": "parts", "parts": [[key, _describe_observations(name, part)] for key, part in parts]}
    raise UsageError(f"{name} has {type(space).__name__} observations; fastrl takes Box, Discrete, Tuple and Dict.")


def _describe_actions(name: str, space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Discrete):
        return {"count": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        low, high = space.low.ravel().tolist(), space.high.ravel().tolist()
        return {"low": low, "high": high, "shape": [int(side) for side in space.shape], "dtype": str(space.dtype)}
    what = f"{space.dtype} Box" if isinstance(space, spaces.Box) else type(space).__name__
    raise UsageError(f"{name} has {what} actions; fastrl takes Discrete and floating-point Box.")


def _width(layout: dict[str, Any]) -> int:
    if layout["type"] == "parts":
        return sum(_width(part) for _, part in layout["parts"])
    return layout["count"] if layout["type"] == "discrete" else math.prod(layout["shape"])


def _box(layout: dict[str, Any], raw: Any, dtype: type) -> np.ndarray:
    batch: np.ndarray = np.asarray(raw, dtype)
    if batch.ndim == 0 or list(batch.shape[1:]) != layout["shape"]:
        expected = ", ".join(["N", *map(str, layout["shape"])])
        raise UsageError(f"Expected a batch of observations of shape ({expected}), not {batch.shape}.")
    return batch


def _flatten(layout: dict[str, Any], raw: Any) -> np.ndarray:
    """[N, width] float32: boxes flat, pixels in [0, 1], discrete values one-hot, and parts side by side."""
    if layout["type"] == "parts":
        return np.concatenate([_flatten(part, raw[key]) for key, part in layout["parts"]], axis=1)
    if layout["type"] == "box":
        batch = _box(layout, raw, np.float32)
        return batch.reshape(len(batch), -1) / np.float32(255 if layout["pixels"] else 1)
    hot = np.reshape(raw, (-1, 1)) == np.arange(layout["count"]) + layout["start"]
    if not hot.any(axis=1).all():
        raise UsageError(f"Expected observations among {layout['count']} values from {layout['start']}, not {raw}.")
    return hot.astype(np.float32)
