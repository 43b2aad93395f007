"""Launches Triton's kernels, each only after it has agreed with torch on this card.

A kernel that is right in Triton's interpreter can be wrong on a card: with Hopper's wgmma instructions, Triton 3.6 gave
a gradient that was 70% off. Those are turned off here, which costs nothing at these sizes, and so are Blackwell's.
"""

import functools
import importlib
import os
import warnings
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

SWITCHES = dict.fromkeys(("DISABLE_MMA_V3", "DISABLE_MMA_V5"), "1")
_WARPS = {"members.full_rank": 1}  # One warp adds up without waiting for others.
_verdicts: dict[Hashable, bool] = {}


def settings(name: str) -> dict[str, int]:
    """Returns the options with which a kernel has been tried on a card."""
    return {"num_warps": _WARPS.get(name, 4), "num_stages": 1, "enable_fp_fusion": True}


def launch(name: str, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Launches the kernel `module.function` of this package."""
    module, function = name.split(".")
    kernel = getattr(importlib.import_module(f"fastrl.cuda.{module}"), function)
    os.environ.update(unset := {switch: value for switch, value in SWITCHES.items() if switch not in os.environ})
    try:
        kernel[grid](*arguments, **constants, **settings(name))
    finally:
        for switch in unset:
            del os.environ[switch]


def agrees(key: Hashable, trial: Callable[[], Iterable[tuple[Tensor, Tensor]]], tolerance: float) -> bool:
    """Returns whether the kernels that `key` stands for can be used. The first call finds out, and waits for the card.

    `trial` gives pairs of their results and torch's. These may differ by `tolerance`, as a share of torch's norm.
    """
    if (key := (key, torch.cuda.current_device())) not in _verdicts:
        try:
            errors = [float((ours - theirs).norm() / theirs.norm().clamp(min=1e-30)) for ours, theirs in trial()]
            problem = "" if all(error <= tolerance for error in errors) else "differs from torch on this card"
        except (torch.AcceleratorError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            problem = f"cannot be built ({type(error).__name__}: {str(error).strip().partition(chr(10))[0]})"
        _verdicts[key] = not problem
        if problem:
            _say(problem)
    return _verdicts[key]


@functools.cache
def _say(problem: str) -> None:
    warnings.warn(f"A Triton kernel {problem}, so torch stands in for it, more slowly.", stacklevel=1)
