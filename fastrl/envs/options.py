"""The options of a run that shape its env. Importing them loads neither torch nor numba."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from fastrl.config.options import option
from fastrl.errors import UsageError


@dataclasses.dataclass(frozen=True)
class EnvOptions:
    action_mask: bool = option(False, "Take only the actions that the env's action mask allows.")
    info: tuple[str, ...] = option((), "Keys of each episode's last info, or a CompiledEnv's fields, to report.")
    channel_axis: Literal["auto", "first", "last", "legacy"] = option(
        "legacy", "Where an image has its channels. auto goes by the shape; legacy takes last only for up to 4."
    )
    dict_images: Literal["encode", "flatten"] = option(
        "flatten", "Whether the images in a Dict observation get convolutions, or join the vector."
    )
    vector_entry_point: bool = option(False, "Build a Gymnasium id through its own vector env.")
    single_instance: bool = option(False, "Never build a second env, and evaluate on the training env.")
    uncompiled: bool = option(False, "Run a CompiledEnv as ordinary Python, for a debugger.", resumable=True)

    def __post_init__(self) -> None:
        keys = (self.info,) if isinstance(self.info, str) else self.info
        object.__setattr__(self, "info", tuple(dict.fromkeys(keys)))
        if "" in self.info:
            raise UsageError("info takes the names of keys, and one of them is empty.")

    @staticmethod
    def defaults(given: Mapping[str, Any], built_in_agent: bool = True) -> dict[str, Any]:
        """Returns the values that a new run starts from, for the settings that the user has `given`.

        A user's own network keeps the reading of observations that it was written for.
        """
        net = given.get("net", "auto")
        if not isinstance(net, str):
            return {}
        encode = built_in_agent and net in ("auto", "mixed") and given.get("preset") != "classic"
        return {"channel_axis": "auto", "dict_images": "encode" if encode or net == "mixed" else "flatten"}
