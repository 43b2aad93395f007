"""A saved policy as an ONNX model, from an env's raw observations to actions that it accepts."""

import contextlib
import json
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastrl.agents.api import Actor
from fastrl.backend import TORCH_CPU
from fastrl.envs.spec import Spec
from fastrl.errors import UsageError, require
from fastrl.runs import policy as saved
from fastrl.runs.files import check_output, replacing

_OPSET = 18
_EXAMPLE_ROWS = 3  # the tracer would take 1 for a constant


def _leaves(layout: dict[str, Any], name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The inputs: one for a Box or a Discrete, and one for each part of a Tuple or a Dict."""
    if layout["type"] == "parts":
        for key, part in layout["parts"]:
            yield from _leaves(part, f"{name}.{key}")
    else:
        yield name, layout


def _example(layout: dict[str, Any]) -> Tensor:
    if layout["type"] == "discrete":
        return torch.full((_EXAMPLE_ROWS,), layout["start"])
    return torch.zeros(_EXAMPLE_ROWS, *layout["shape"], dtype=torch.uint8 if layout["pixels"] else torch.float32)


class _Graph(nn.Module):
    """`Policy.act` in torch alone: `_encode` and `_decode` are the twins of the spec's."""

    def __init__(self, actor: Actor, spec: Spec) -> None:
        super().__init__()
        self.actor, self.spec, self.leaves = actor, spec, dict(_leaves(spec.observations, "observations"))
        self.low, self.high = (torch.tensor(spec.actions.get(side, [])) for side in ("low", "high"))

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        state = inputs[-1] if len(inputs) > len(self.leaves) else None
        actions, state = self.actor.decide(self._encode(inputs), state)
        return self._decode(actions), *([] if state is None else [state])

    def _encode(self, inputs: list[Tensor]) -> Tensor:
        layout, raw = self.spec.observations, inputs[0]
        if layout["type"] != "box":
            return torch.cat([_flat(leaf, part) for leaf, part in zip(self.leaves.values(), inputs, strict=False)], 1)
        raw = raw if layout["divisor"] == 1 else raw / layout["divisor"]
        return raw.permute(0, 3, 1, 2) if layout["channels_last"] else raw.reshape(raw.shape[0], *self.spec.shape)

    def _decode(self, actions: Tensor) -> Tensor:
        if self.spec.discrete:
            return actions + self.spec.actions["start"]
        return actions.maximum(self.low).minimum(self.high).reshape(actions.shape[0], *self.spec.actions["shape"])


def _flat(layout: dict[str, Any], raw: Tensor) -> Tensor:
    if layout["type"] == "discrete":
        return (raw[:, None] == torch.arange(layout["count"]) + layout["start"]).float()
    return raw.reshape(raw.shape[0], -1) / (255 if layout["pixels"] else 1)


@contextlib.contextmanager
def _hushed() -> Iterator[None]:
    """The exporter warns about its own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def export(
    path: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    best: bool = False,
    net: Callable[..., Any] | None = None,
) -> None:
    """Writes the policy of a run folder as one ONNX file that takes any batch size. The keywords are `load`'s."""
    check_output(Path(out), ".onnx")
    require("onnxscript", "onnx")
    policy = saved.load_on(TORCH_CPU, path, best, net)
    graph, state = _Graph(policy._actor, policy._spec).eval(), policy._actor.blank_state(_EXAMPLE_ROWS)
    inputs = {name: _example(layout) for name, layout in graph.leaves.items()}
    inputs |= {} if state is None else {"state": state}
    batch = torch.export.Dim("batch")
    try:
        with _hushed(), torch.no_grad():
            program = torch.onnx.export(
                graph,
                (list(inputs.values()),),
                input_names=list(inputs),
                output_names=["actions", *["next_state"] * (state is not None)],
                dynamic_shapes=([{0: batch}] * len(inputs),),
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UsageError(
            f"torch cannot export this network: {str(error.__cause__ or error).splitlines()[0]}"
        ) from error
    assert program
    if any(isinstance(value.shape[0], int) for value in program.model.graph.inputs if value.shape):
        raise UsageError("This network fixes the batch size when traced. In it, write x.shape[0] in place of len(x).")
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props["fastrl"] = json.dumps(policy._settings, ensure_ascii=False)
    with replacing(Path(out)) as partial:
        program.save(partial, external_data=False)
