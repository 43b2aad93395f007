"""Lap timers for the phases of an iteration.

An agent calls `enter` as it moves on, so every instant belongs to exactly one phase.
"""


class Phases:
    """The timer that is off: `enter` costs one empty call."""

    def enter(self, name: str) -> None:
        """Ends the running phase and starts `name`."""
