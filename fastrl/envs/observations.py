"""Observation spaces as plain data, which can be saved, and the encoding of raw observations for agents.

A layout is a dict whose "type" is "box", "discrete", "multi_discrete" or "parts" (a Dict or a Tuple). A policy is
saved with its layout, and always reads an env by it. The keys `READING` say how, and the others describe the space.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from fastrl.errors import UsageError

Layout = dict[str, Any]

# `stacked` marks a stack of frames with channels. `shared_scale` marks an array whose rows or cells are alike, and so
# must be scaled alike. `mixed` marks a Dict whose images stay images. `sets.py` explains `set`.
READING = ("channels_last", "pixels", "divisor", "stacked", "shared_scale", "mixed", "set")
_TEXT_BYTES = 256  # for a space of strings that sets no length


def describe(name: str, space: Any, channel_axis: str = "auto") -> Layout:
    """Returns the layout of an observation space of the env `name`."""
    if isinstance(space, spaces.MultiBinary):
        return _describe_box(spaces.Box(0, 1, space.shape, np.int8), channel_axis)
    if isinstance(space, spaces.Box):
        return _describe_box(space, channel_axis)
    if isinstance(space, spaces.Discrete):
        return {"type": "discrete", "count": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        counts, starts = space.nvec.ravel().tolist(), space.start.ravel().tolist()
        return {"type": "multi_discrete", "shape": list(space.shape), "counts": counts, "starts": starts}
    if isinstance(space, spaces.Tuple | spaces.Dict):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return {"type": "parts", "parts": [[key, _describe_part(name, part, channel_axis)] for key, part in parts]}
    raise UsageError(
        f"{name} has {type(space).__name__} observations; fastrl takes Box, Discrete, MultiDiscrete, MultiBinary, "
        "Tuple and Dict."
    )


def _describe_part(name: str, space: Any, channel_axis: str) -> Layout:
    """A string, such as MiniGrid's mission, is read as its bytes with zeros after them, which is how envpool has it."""
    if getattr(getattr(space, "dtype", None), "kind", None) != "U":
        return describe(name, space, channel_axis)
    size = getattr(space, "max_length", _TEXT_BYTES)
    return _describe_box(spaces.Box(0, 255, (size,), np.uint8), channel_axis) | {"text": True}


def _describe_box(space: spaces.Box, channel_axis: str) -> Layout:
    shape = [int(side) for side in space.shape]
    has_bytes = space.dtype == np.uint8 and int(space.high.max(initial=0)) == 255
    stacked = len(shape) == 4 and (has_bytes or shape[3] <= 4 < 8 <= min(shape[1:3]))
    image = len(shape) == 3 or stacked
    # Until a run has seen some values, the declared bounds bring an image of a large range to [-1, 1].
    bound = float(np.abs([space.low, space.high], dtype=float).max(initial=0))
    return {
        "type": "box",
        "shape": shape,
        "channels_last": image and has_channels_last(shape[-3:], channel_axis),
        "pixels": image and has_bytes,
        "divisor": bound if image and not has_bytes and 30 < bound < 1e9 else 1.0,
        "stacked": stacked,
        "shared_scale": len(shape) > 1,
        "dtype": str(space.dtype),
    }


def has_channels_last(shape: Sequence[int], channel_axis: str) -> bool:
    """Returns whether an image of this shape is read as (height, width, channels)."""
    if channel_axis in ("first", "last"):
        return channel_axis == "last"
    first, middle, last = shape
    if last <= 4 and last < first:
        return True
    if first <= 4 or middle == last:
        return False
    return first == middle or last < first  # a square is the picture; otherwise the channels are the fewer


def leaves(layout: Layout) -> Iterator[Layout]:
    """Yields the layouts that have no parts, in order."""
    if layout["type"] != "parts":
        yield layout
    for _, part in layout.get("parts", []):
        yield from leaves(part)


def keys_to(layout: Layout, leaf: Layout) -> str:
    """Returns the keys that lead from a layout to one of its leaves, such as "['car'][0]"."""
    holders = ((key, part) for key, part in layout.get("parts", []) if any(x is leaf for x in leaves(part)))
    return "".join(f"[{key!r}]{keys_to(part, leaf)}" for key, part in holders)


def leaf_values(layout: Layout, raw: Any) -> Iterator[tuple[Layout, Any]]:
    """Yields each leaf of a layout with its part of the raw observations."""
    if layout["type"] != "parts":
        yield layout, _text_as_bytes(layout, raw)
    for key, part in layout.get("parts", []):
        yield from leaf_values(part, _part(layout, raw, key))


def can_hold_text(leaf: Layout) -> bool:
    """Returns whether a leaf is a row of bytes."""
    return leaf["type"] == "box" and len(leaf["shape"]) == 1 and leaf.get("dtype", "uint8") == "uint8"


def _text_as_bytes(leaf: Layout, raw: Any) -> Any:
    """Returns a string, or a batch of them, as rows of the leaf's length. Anything else stays as it is."""
    if not can_hold_text(leaf):
        return raw
    given, size = to_numpy(raw) if not hasattr(raw, "detach") else raw, leaf["shape"][0]
    if getattr(given.dtype, "kind", None) == "U":
        strings = np.char.encode(given, "utf-8")
        given = strings.reshape(-1).view(np.uint8).reshape(*given.shape, -1)
    elif "text" not in leaf or not isinstance(given, np.ndarray) or not given.ndim:
        return raw
    if given[..., size:].any():
        raise UsageError(f"A text in an observation is longer than {size} bytes. Give it a longer spaces.Text.")
    rows = np.zeros((*given.shape[:-1], size), given.dtype)
    rows[..., : given.shape[-1]] = given[..., :size]
    return rows


def _part(layout: Layout, raw: Any, key: str | int) -> Any:
    try:
        return raw[key]
    except (KeyError, IndexError, TypeError):
        keys = [key for key, _ in layout["parts"]]
        raise UsageError(f"Expected observations with the parts {keys}, but {key!r} is missing.") from None


def width(leaf: Layout) -> int:
    """Returns how many numbers a leaf takes in a flat observation."""
    return math.prod(leaf["shape"]) if leaf["type"] == "box" else sum(categories(leaf)[0])


def categories(leaf: Layout) -> tuple[list[int], list[int]]:
    """Returns the number of values, and the first value, of each element of a discrete leaf."""
    return ([leaf["count"]], [leaf["start"]]) if "count" in leaf else (leaf["counts"], leaf["starts"])


def box_shape(leaf: Layout) -> tuple[int, ...]:
    """Returns the shape of a box as agents see it, with any channels first. Stacked frames join their channels."""
    shape = tuple(leaf["shape"])
    shape = (*shape[:-3], shape[-1], *shape[-3:-1]) if leaf["channels_last"] else shape
    return (shape[0] * shape[1], *shape[2:]) if leaf.get("stacked") else shape or (1,)


def is_image(leaf: Layout) -> bool:
    """Returns whether a part of a Dict is a picture large enough for convolutions to pay."""
    return bool(leaf.get("pixels")) and min(box_shape(leaf)[1:]) >= 8


def to_numpy(value: Any) -> np.ndarray:
    """Returns an array, a tensor on any device, or a sequence of either, as an array."""
    if isinstance(value, np.ndarray):
        return value
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()
    if isinstance(value, list | tuple) and len(value) and hasattr(value[0], "detach"):
        value = [to_numpy(item) for item in value]
    try:
        return np.asarray(value)
    except ValueError:
        raise UsageError("Expected arrays of one shape, but their shapes differ.") from None


def stack(layout: Layout, observations: Sequence[Any]) -> Any:
    """Returns single raw observations as one raw batch, which shares no memory with them."""
    if layout["type"] != "parts":
        return to_numpy(list(observations)) if len(observations) else np.zeros((0, *layout.get("shape", [])), np.uint8)
    keys = [key for key, _ in layout["parts"]]
    try:
        batch = {key: stack(part, [one[key] for one in observations]) for key, part in layout["parts"]}
    except (KeyError, IndexError, TypeError):
        raise UsageError(f"Expected each observation to have the parts {keys}.") from None
    if len(observations) and all(isinstance(one, Mapping) and "action_mask" in one for one in observations):
        batch.setdefault("action_mask", [one["action_mask"] for one in observations])
    return batch


def copy_of(layout: Layout, raw: Any) -> Any:
    """Returns a copy of one raw observation in numpy arrays. A single number may come with or without an axis."""
    if layout["type"] == "parts":
        return {key: copy_of(part, _part(layout, raw, key)) for key, part in layout["parts"]}
    array, shape = np.array(to_numpy(_text_as_bytes(layout, raw))), tuple(layout.get("shape", ()))
    if array.shape == shape:
        return array
    if array.size != 1 or math.prod(shape) != 1:
        raise UsageError(f"An observation must have the shape {shape} of its space, not {array.shape}.")
    return array.reshape(shape)


def encode_box(leaf: Layout, raw: Any) -> np.ndarray:
    """Returns a raw batch of a box as float32, or as uint8 if it holds pixels, with any channels first."""
    batch: Any = _checked_box(leaf, raw).astype(np.uint8 if leaf["pixels"] else np.float32, copy=False)
    if leaf["divisor"] != 1:
        batch = batch / np.float32(leaf["divisor"])
    if leaf["channels_last"]:
        batch = np.moveaxis(batch, -1, -3)
    return np.ascontiguousarray(batch).reshape(len(batch), *box_shape(leaf))


def encode_flat(leaf: Layout, raw: Any) -> np.ndarray:
    """Returns [N, width] float32: a box flat, with pixels in [0, 1], and discrete values one-hot."""
    if leaf["type"] == "box":
        batch = _checked_box(leaf, raw).astype(np.float32, copy=False)
        return batch.reshape(len(batch), width(leaf)) / np.float32(255 if leaf["pixels"] else 1)
    (counts, starts), batch = categories(leaf), _numbers(raw)
    shape = leaf.get("shape", [])
    if batch.ndim == 0 or list(batch.shape[1:]) not in (shape, shape or [1]):
        raise wrong_shape(shape, batch.shape)
    index = batch.reshape(len(batch), len(counts)) - np.array(starts)
    if not (inside := (index >= 0) & (index < counts) & (index == np.floor(index))).all():
        among = f"{counts[0]} values from {starts[0]}" if len(counts) == 1 else f"{counts} values from {starts}"
        raise UsageError(f"Expected observations among {among}, not {batch[inside.all(1).argmin()]}.")
    hot = np.zeros((len(batch), sum(counts)), np.float32)
    np.put_along_axis(hot, index.astype(np.int64) + np.cumsum([0, *counts[:-1]]), 1, axis=1)
    return hot


def _numbers(raw: Any) -> np.ndarray:
    batch = to_numpy(raw)
    if batch.dtype.kind in "biuf":
        return batch
    try:
        return np.array(batch.tolist(), np.float64)
    except (TypeError, ValueError):
        raise UsageError(f"Expected observations that are numbers, not {str(raw)[:80]}.") from None


def _checked_box(leaf: Layout, raw: Any) -> np.ndarray:
    """Returns a raw batch as an array, and refuses one that the space's integer type cannot hold."""
    batch = _numbers(raw)
    if batch.ndim == 0 or list(batch.shape[1:]) != leaf["shape"]:
        raise wrong_shape(leaf["shape"], batch.shape)
    dtype = np.dtype("uint8" if leaf["pixels"] else leaf.get("dtype", "float32"))
    if batch.dtype != dtype and dtype.kind in "iu" and batch.size:
        limits = np.iinfo(dtype)
        fractions = leaf["pixels"] and batch.dtype.kind == "f" and (batch != np.floor(batch)).any()
        if fractions or batch.min() < limits.min or batch.max() > limits.max:
            raise UsageError(
                f"Expected {dtype} observations, whole numbers from {limits.min} to {limits.max}, not {batch.dtype} "
                f"values from {batch.min():g} to {batch.max():g}. Give them in the units of the observation space."
            )
    return batch


def wrong_shape(shape: list[int], given: tuple[int, ...]) -> UsageError:
    """Returns the error for a batch of the shape `given`, whose observations should have `shape`."""
    expected = ", ".join(["N", *map(str, shape)])
    return UsageError(f"Expected a batch of observations of shape ({expected}), not {given}.")
