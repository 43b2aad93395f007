"""Measuring a rate, and the memory that it takes."""

import contextlib
import re
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

Work = Callable[[], float]  # does a little work, and says how much


def rates(work: Work, repeats: int, seconds: float, device: torch.device | None = None) -> list[float]:
    """Work per second in each of `repeats` windows, after one window of warm-up."""

    def now() -> float:
        if device and device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    def window() -> float:
        start, done = now(), work()
        while time.perf_counter() - start < seconds:
            done += work()
        return done / (now() - start)

    work()  # compiles
    return [window() for _ in range(repeats + 1)][1:]


def reset_peak_memory() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory() -> int:
    """Resident bytes: on Linux the peak since `reset_peak_memory`, elsewhere the present figure."""
    with contextlib.suppress(OSError):
        if peak := re.search(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text()):
            return 1024 * int(peak[1])
    return psutil.Process().memory_info().rss
