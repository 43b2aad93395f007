"""Lap timers for the phases of an iteration.

An agent calls `enter` as it moves on, so every instant belongs to exactly one phase.
"""

import collections
import time


class Phases:
    """The timer that is off: `enter` costs one empty call."""

    def enter(self, name: str) -> None:
        """Ends the running phase and starts `name`."""


class PhaseTimer(Phases):
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self._name, self._since = "loop", time.perf_counter()

    def enter(self, name: str) -> None:
        now = time.perf_counter()
        self.seconds[self._name] += now - self._since
        self._name, self._since = name, now
