"""What an agent needs to know of an env, and how raw observations and actions map to what agents use.

Agents see float32 arrays, or uint8 images with channels first. They give indices from 0, or flat float32 vectors.
"""

import dataclasses
import functools
import math
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from fastrl.envs import observations as layouts
from fastrl.envs import sets
from fastrl.envs.options import EnvOptions
from fastrl.errors import UsageError

__all__ = ["Spec"]

Kind = Literal["vector", "grid", "image", "atari", "mixed"]
MASK_KEY = "action_mask"


@dataclasses.dataclass(frozen=True)
class Spec:
    """An env's observations and actions as agents see them. Its fields are plain data, so that it can be saved."""

    name: str
    observations: dict[str, Any]
    actions: dict[str, Any]
    stack: int = 1  # an observation is this many frames, oldest first
    masked: bool = False  # whether the run uses action masks
    frame_stack: int = 1  # the same as `stack` if the env gives single frames, which the run stacks

    @classmethod
    def of(
        cls, name: str, observation_space: Any, action_space: Any, stack: int = 1, options: EnvOptions | None = None
    ) -> "Spec":
        """Returns the spec of an env with these Gymnasium spaces, read as `options` say."""
        options, actions = options or EnvOptions(), _describe_actions(name, action_space)
        if options.action_mask and "low" in actions:
            raise UsageError(f"action_mask needs discrete actions, and those of {name} are continuous.")
        if options.action_mask and isinstance(observation_space, spaces.Dict) and len(observation_space) > 1:
            parts = [(key, part) for key, part in observation_space.items() if key != MASK_KEY]
            observation_space = spaces.Dict(parts)
        layout = layouts.describe(name, observation_space, options.channel_axis)
        has_images = layout["type"] == "parts" and any(map(layouts.is_image, layouts.leaves(layout)))
        if has_images and options.dict_images:
            layout["mixed"] = True
        saved = options.saved_layout and sets.resized_like(options.saved_layout, layout)
        if saved and not _difference(saved, layout, ignored=layouts.READING):
            layout = saved
        if options.as_set and options.frame_stack > 1:
            raise UsageError("The set network takes no frame_stack. Give each entity its past as features of its own.")
        if options.as_set:
            sets.mark(name, layout, actions)
        if options.frame_stack > 1 and stack > 1:
            raise UsageError(
                f"{name} gives stacks of {stack} frames already. Leave out frame_stack; on envpool, "
                f"--env-kwargs stack_num={options.frame_stack} sets their size."
            )
        return cls(name, layout, actions, stack * options.frame_stack, bool(options.action_mask), options.frame_stack)

    @functools.cached_property
    def unstacked(self) -> "Spec":
        """The spec of what the env gives at each step, before any `frame_stack`. Only that one can `encode`."""
        return self if self.frame_stack == 1 else dataclasses.replace(self, stack=1, frame_stack=1)

    @property
    def pixels(self) -> bool:
        """Whether an observation is one uint8 image."""
        return self.observations.get("pixels", False)

    @property
    def dtype(self) -> Literal["uint8", "float32"]:
        """The type of the observations that agents get."""
        return "uint8" if self.pixels or "mixed" in self.observations else "float32"

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of one observation as agents see it.

        A mixed one is a row of bytes: `vector_size` float32 values, then the images, padded to a multiple of 4.
        `frame_stack` joins observations along their first axis.
        """
        if self.frame_stack > 1:
            return (self.frame_stack * self.unstacked.shape[0], *self.unstacked.shape[1:])
        if self.observations["type"] == "box":
            return layouts.box_shape(self.observations)
        if not self.image_shapes:
            return (self.vector_size,)
        return (4 * (self.vector_size + math.ceil(sum(map(math.prod, self.image_shapes)) / 4)),)

    @functools.cached_property
    def vector_size(self) -> int:
        """How many numbers an observation has, besides the images of a mixed one."""
        total = sum(map(layouts.width, layouts.leaves(self.observations)))
        return self.frame_stack * total - sum(map(math.prod, self.image_shapes))

    @functools.cached_property
    def image_shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shape, with channels first, of each image of a mixed observation."""
        leaves = layouts.leaves(self.observations) if "mixed" in self.observations else []
        shapes = (layouts.box_shape(leaf) for leaf in leaves if layouts.is_image(leaf))
        return tuple((self.frame_stack * channels, *sides) for channels, *sides in shapes)

    @property
    def kind(self) -> Kind:
        """The family of envs whose tuned defaults apply."""
        if self.image_shapes:
            return "mixed"
        if len(self.shape) != 3 or min(self.shape[1:]) < 3:
            return "vector"
        if self.pixels and self.shape[1:] == (84, 84) and self.unstacked.stack > 1:
            return "atari"
        return "grid" if max(self.shape[1:]) <= 20 else "image"

    @property
    def one_hot(self) -> bool:
        """Whether the observations are made of Discrete and MultiDiscrete values alone, which agents see one-hot."""
        return all(leaf["type"] != "box" for leaf in layouts.leaves(self.observations))

    @functools.cached_property
    def entities(self) -> int:
        """The rows of the set that the set network reads, padding included. It is 0 in a run with another network."""
        leaf = sets.find(self.observations)
        return leaf["shape"][0] if leaf else 0

    @functools.cached_property
    def acts_on_entities(self) -> bool:
        """Whether an action chooses one of those rows, or has a part for each."""
        leaf = sets.find(self.observations)
        return leaf is not None and leaf["set"] != "none"

    @property
    def resizable(self) -> bool:
        """Whether a policy serves any number of those rows. It does unless an action has a part for each."""
        return bool(self.entities) and (self.discrete or not self.acts_on_entities)

    def with_entities(self, count: int) -> "Spec":
        """Returns the spec of the same task with `count` rows in its set, if it is `resizable` and there are any."""
        if not self.resizable or count in (0, self.entities):
            return self
        actions = self.actions | ({"count": count} if self.acts_on_entities else {})
        return dataclasses.replace(self, observations=sets.resized(self.observations, count), actions=actions)

    def sized_for(self, observations: Any) -> "Spec":
        """Returns `with_entities` for the set in raw observations, in any form that `batch` takes."""
        if not self.resizable:
            return self
        layout = self.observations
        listed = layout["type"] == "parts" and isinstance(observations, list)
        values = (x for raw in (observations if listed else [observations]) for x in layouts.leaf_values(layout, raw))
        shape = next((layouts.to_numpy(value).shape for leaf, value in values if "set" in leaf), ())
        return self.with_entities(shape[-2] if len(shape) > 1 else 0)

    @property
    def discrete(self) -> bool:
        """Whether the action space is Discrete."""
        return "count" in self.actions

    @property
    def multi_discrete(self) -> bool:
        """Whether the action space is MultiDiscrete or MultiBinary."""
        return "counts" in self.actions

    @functools.cached_property
    def action_groups(self) -> tuple[int, ...]:
        """The number of choices in each part of an action. It is empty for continuous actions."""
        return (self.actions["count"],) if self.discrete else tuple(self.actions.get("counts", ()))

    @functools.cached_property
    def action_size(self) -> int:
        """The number of discrete choices, over all parts, or of continuous dimensions."""
        return sum(self.action_groups) or len(self.actions["low"])

    @property
    def action_width(self) -> int:
        """How many numbers one action has."""
        return len(self.action_groups) or self.action_size

    def difference(self, other: "Spec", any_size: bool = True) -> str:
        """Returns a phrase that says how the spaces of `other` differ from these, or "" if they do not.

        With `any_size`, its set may have another number of rows.
        """
        own = self.with_entities(other.entities * any_size)
        for what in ("observations", "actions"):
            if found := _difference(getattr(own, what), getattr(other, what), ignored=("set",)):
                return f"its {what} have {found}"
        return "" if self.stack == other.stack else f"it stacks {other.stack} frames, not {self.stack}"

    def batch(self, observations: Any) -> tuple[Any, bool]:
        """Takes one raw observation, a list of them or a raw batch. Returns a raw batch, and whether it was one."""
        layout = self.observations
        if layout["type"] == "parts" and isinstance(observations, list):
            return layouts.stack(layout, observations), False
        leaf, value = next(layouts.leaf_values(layout, observations))
        array, shape = layouts.to_numpy(value), tuple(leaf.get("shape", ()))
        if array.shape == shape:
            return layouts.stack(layout, [observations]), True
        return layouts.stack(layout, []) if array.shape == (0,) else observations, False

    def encode(self, raw: Any) -> np.ndarray:
        """Returns a raw batch of observations as agents see it. The result may share memory with `raw`."""
        if self.observations["type"] == "box":
            return layouts.encode_box(self.observations, raw)
        vectors, images = [], []
        for leaf, value in layouts.leaf_values(self.observations, raw):
            try:
                if self.image_shapes and layouts.is_image(leaf):
                    image = layouts.encode_box(leaf, value)
                    images.append(image.reshape(len(image), layouts.width(leaf)))
                else:
                    vectors.append(layouts.encode_flat(leaf, value))
            except UsageError as error:
                keys = layouts.keys_to(self.observations, leaf)
                raise UsageError(f"{error}{f' That is in obs{keys}.' * bool(keys)}") from None
        if len(sizes := {len(part) for part in vectors + images}) > 1:
            raise UsageError(f"The parts of a batch of observations must have one length, not {sorted(sizes)}.")
        if not images:
            return np.concatenate(vectors, axis=1)
        packed = np.zeros((sizes.pop(), *self.shape), np.uint8)
        parts = [np.ascontiguousarray(vector).view(np.uint8) for vector in vectors] + images
        np.concatenate(parts, axis=1, out=packed[:, : sum(part.shape[1] for part in parts)])
        return packed

    def floats(self, encoded: np.ndarray) -> np.ndarray:
        """Returns the part of an encoded batch that can hold a NaN."""
        return encoded.view(np.float32)[:, : self.vector_size] if self.image_shapes else encoded

    def decode(self, actions: np.ndarray, rows: int) -> np.ndarray:
        """Returns an agent's actions as the env takes them. Bad ones stop here, because envpool crashes on them."""
        shape = (rows,) if self.discrete else (rows, self.action_width)
        if actions.shape != shape:
            raise ValueError(f"{self.name} takes actions of shape {shape}, not {actions.shape}")
        if self.discrete:
            if actions.dtype.kind not in "iu" or actions.astype(np.uint64).max(initial=0) >= self.action_size:
                raise ValueError(f"{self.name} takes whole actions from 0 to {self.action_size - 1}, not {actions}")
            return actions + self.actions["start"]
        if self.multi_discrete:
            if actions.dtype.kind not in "iu" or ((actions < 0) | (actions >= self.action_groups)).any():
                raise ValueError(f"{self.name} takes whole actions from 0 to below {self.action_groups}, not {actions}")
            actions = actions + self.actions["starts"]
        elif np.isfinite(actions).all():
            actions = np.minimum(np.maximum(actions, self.actions["low"]), self.actions["high"])
        else:
            raise ValueError(f"{self.name} takes finite actions, not {actions}")
        return actions.astype(self.actions["dtype"], copy=False).reshape(rows, *self.actions["shape"])


def _describe_actions(name: str, space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Discrete):
        return {"count": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiBinary):
        space = spaces.MultiDiscrete(np.full(space.shape, 2), np.int8)
    if isinstance(space, spaces.MultiDiscrete):
        values = {"counts": space.nvec.ravel().tolist(), "starts": space.start.ravel().tolist()}
    elif isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        values = {"low": space.low.ravel().tolist(), "high": space.high.ravel().tolist()}
    else:
        what = f"{space.dtype} Box" if isinstance(space, spaces.Box) else type(space).__name__
        raise UsageError(
            f"{name} has {what} actions; fastrl takes Discrete, MultiDiscrete, MultiBinary and floating-point Box."
        )
    return values | {"shape": [int(side) for side in space.shape], "dtype": str(space.dtype)}


def _difference(old: Any, new: Any, key: str = "", ignored: tuple[str, ...] = ()) -> str:
    """Describes the first difference between two layouts. A number's type changes nothing that an agent sees."""
    if isinstance(old, dict) and isinstance(new, dict):
        if ("text" in old or "text" in new) and layouts.can_hold_text(old) and layouts.can_hold_text(new):
            return ""
        keys = [key for key in dict.fromkeys(["type", *old, *new]) if key not in ("dtype", *ignored)]
        return next(filter(None, (_difference(old.get(key), new.get(key), key, ignored) for key in keys)), "")
    if key == "parts" and old and new:
        if (found := _difference([name for name, _ in old], [name for name, _ in new], "the parts")) != "":
            return found
        pairs = zip(old, new, strict=True)
        return next(filter(None, (_difference(a, b, ignored=ignored) for (_, a), (_, b) in pairs)), "")
    if key in ("low", "high") and old and new:
        with np.errstate(over="ignore"):
            return "" if np.array_equal(np.float32(old), np.float32(new)) else f"{key} {new}, not {old}"
    return "" if old == new else f"{key} {new}, not {old}"
