"""Splits a run's wall time into start-up, training and evaluation."""

import contextlib
import time
from collections.abc import Iterator

from numba.core import event


class Clock(event.Listener):
    """Every instant counts towards one account. As a numba listener it puts compilation, which is lazy, in start-up."""

    def __init__(self, started: float) -> None:
        self.totals = {"startup": 0.0, "train": 0.0, "eval": 0.0}
        self._account, self._since, self._compiling = "startup", started, 0

    def seconds(self, account: str) -> float:
        self._settle()
        return self.totals[account]

    def _settle(self) -> None:
        now = time.perf_counter()
        self.totals["startup" if self._compiling else self._account] += now - self._since
        self._since = now

    @contextlib.contextmanager
    def counting(self, account: str) -> Iterator[None]:
        self._settle()
        before, self._account = self._account, account
        try:
            yield
        finally:
            self._settle()
            self._account = before

    def listening(self) -> contextlib.AbstractContextManager:
        return event.install_listener("numba:compiler_lock", self)

    def on_start(self, _: object) -> None:
        self._settle()
        self._compiling += 1

    def on_end(self, _: object) -> None:
        self._settle()
        self._compiling -= 1
