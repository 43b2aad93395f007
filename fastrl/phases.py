"""Lap timers for the phases of an iteration.

An agent calls `enter` as it moves on, so every instant belongs to exactly one phase.
"""

from collections.abc import Mapping


class Phases:
    """The timer that is off: `enter` costs one empty call."""

    timed = False  # whether anyone is listening; a kernel need read its clock only then

    def enter(self, name: str) -> None:
        """Ends the running phase and starts `name`."""

    def split(self, ticks: Mapping[str, float]) -> None:
        """Shares the time since the last `enter` among these phases, in proportion to their ticks.

        A kernel that runs several phases counts the ticks of any clock in each, and its caller passes them on here.
        """
