"""Lets a generation give up when it runs far past the run's budget."""

import time

import torch

from fastrl.agents.api import Context

_SECONDS_BETWEEN_CHECKS = 0.1  # a generation that is shorter than this is never given up for lack of time


class OutOfBudget(Exception):
    """The generation in play has to be given up."""


class Allowance:
    """Counts one generation's steps on all processes, and raises `OutOfBudget` on all of them together.

    A generation is given up for its steps if, and only if, it needs more than `limit`. So that does not depend on
    chunks, threads or processes.
    """

    def __init__(self, limit: float, context: Context) -> None:
        self.limit = limit
        self.total = 0  # of all processes, at the last check
        self._own = 0
        self._ranks, self._expired = context.ranks, context.budget.expired
        self._next_check = time.perf_counter() + _SECONDS_BETWEEN_CHECKS

    @property
    def left(self) -> float:
        """The most steps that this process may still take."""
        return self.limit - self._own

    def spend(self, steps: int) -> None:
        """Counts this process's latest steps."""
        self._own += steps
        if self.left < 0 or time.perf_counter() >= self._next_check:
            self._check(playing=True)

    def finish(self) -> None:
        """Waits for the other processes, and takes part in their checks meanwhile."""
        while self._check(playing=False):
            pass

    def _check(self, playing: bool) -> bool:
        """Returns whether any process is still playing."""
        report = [self._own, int(playing), int(self._expired())]
        if self._ranks.size > 1:
            report = self._ranks.sum(torch.tensor(report)).tolist()
        self.total, anyone_playing, expired = report
        if self.total > self.limit or (expired and anyone_playing):
            raise OutOfBudget
        self._next_check = time.perf_counter() + _SECONDS_BETWEEN_CHECKS
        return bool(anyone_playing)
