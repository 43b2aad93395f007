"""Finds and checks the action masks that an env offers. An action is legal only if every one of them allows it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from fastrl.envs.observations import to_numpy
from fastrl.envs.spec import MASK_KEY, Spec
from fastrl.errors import UsageError

INFO_KEYS = (MASK_KEY, "action_masks", "legal_action_mask")
NO_MASK = (
    'action_mask is on, but it gives no mask. fastrl looks at info["action_mask"], at the "action_mask" of a Dict '
    "observation, and for a method action_masks(). --no-action-mask trains without one."
)
LATE_MASK = (
    "step() gives an action mask, but reset() gives none. Return it from both, or train without it: "
    "--no-action-mask, or action_mask=False in Python."
)


def can_mask(action_space: Any) -> bool:
    """Returns whether the actions of a space are choices, which a mask can rule out."""
    return isinstance(action_space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)


def methods(layers: list[Any]) -> list[Callable[[], Any]]:
    """Returns the `action_masks` methods of an env and its wrappers, given from the outside in.

    The outermost speaks for any that describe other actions, as it is on a wrapper that has changed them.
    """
    owners = [layer for layer in layers if callable(getattr(layer, "action_masks", None))]
    actions = [getattr(layer, "action_space", None) for layer in owners]
    return list(dict.fromkeys(x.action_masks for x, space in zip(owners, actions, strict=True) if space == actions[0]))


def given(obs: Any, info: Any) -> list[Any]:
    """Returns the masks in an observation and an info, of one env or of a batch."""
    return [mask for mask in [in_observation(obs)] if mask is not None] + in_info(info)


def in_observation(obs: Any) -> Any:
    """Returns the mask that a Dict observation holds, or None."""
    return obs.get(MASK_KEY) if isinstance(obs, Mapping) else None


def in_info(info: Any) -> list[Any]:
    """Returns the masks in a dict. From a dict for each env it makes lists, with None where an env gave none."""
    if info is None:
        return []
    if hasattr(info, "keys"):
        return [info[key] for key in INFO_KEYS if key in info and info[key] is not None]
    batches = ([(one or {}).get(key) for one in info] for key in INFO_KEYS)
    return [batch for batch in batches if any(mask is not None for mask in batch)]


def encode(spec: Spec, masks: Any, rows: int, check: bool = True) -> np.ndarray:
    """Returns raw masks as a new bool array [rows, action_size]. With `check`, each must allow some action.

    The mask of a MultiDiscrete action is flat, or has a mask for each part. A tuple holds a batch for each part.
    """
    try:
        by_part = isinstance(masks, tuple) and all(getattr(part, "ndim", 0) == 2 for part in masks)
        flat = _flat_numbers(np.hstack([to_numpy(part) for part in masks]) if by_part else masks)
    except (TypeError, ValueError):
        raise UsageError(f"An action mask holds True and False, or 1 and 0, not {str(masks)[:80]}.") from None
    turned = getattr(masks, "ndim", 1) > 1 and rows > 1 and len(masks) != rows
    if flat.size != rows * spec.action_size or turned:
        shape = tuple(getattr(masks, "shape", flat.shape))
        raise UsageError(f"{spec.name} needs action masks of shape {(rows, spec.action_size)}, not {shape}.")
    mask = flat.astype(bool).reshape(rows, spec.action_size)
    if flat.dtype != bool and (mask.ravel() != flat).any():
        raise UsageError(f"An action mask holds True and False, or 1 and 0, not {np.unique(flat)[:8]}.")
    if check and (stuck := no_legal_action(spec, mask)).any():
        raise UsageError(f"Row {stuck.argmax()} of the action mask allows no action.")
    return mask


def intersect(spec: Spec, masks: list[Any], rows: int) -> np.ndarray:
    """Returns a new bool array [rows, action_size] of the actions that all these raw masks allow."""
    return functools.reduce(np.logical_and, [encode(spec, mask, rows, check=False) for mask in masks])


def no_legal_action(spec: Spec, mask: np.ndarray) -> Any:
    """Takes masks [N, action_size]. Returns [N], True where some part of the action has no legal choice."""
    if spec.discrete:
        return ~mask.any(axis=1)
    return ~np.logical_or.reduceat(mask, np.cumsum([0, *spec.action_groups[:-1]]), axis=1).all(axis=1)


def _flat_numbers(value: Any) -> np.ndarray:
    """Returns all the numbers of an array, or of nested sequences of arrays of any lengths."""
    nested = isinstance(value, list | tuple) and len(value) and not np.isscalar(value[0])
    if nested or getattr(value, "dtype", None) == np.dtype(object):
        return np.concatenate([_flat_numbers(item) for item in value])
    array = to_numpy(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(array.dtype)
    return array.ravel()
