"""Splits a run's wall time into start-up, training and evaluation."""

import contextlib
import threading
import time
from collections.abc import Iterator

from numba.core import event

_RUN_THREADS: set[int] = set()  # the threads that are running a loop, each with a clock of its own


class Clock(event.Listener):
    """Every instant counts towards one account. As a numba listener it puts compilation, which is lazy, in start-up."""

    def __init__(self, started: float) -> None:
        self.totals = {"startup": 0.0, "train": 0.0, "eval": 0.0}
        self._account, self._since = "startup", started
        self._thread = threading.get_ident()
        self._compiling: list[int] = []  # a thread for each compilation in progress; they nest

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

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Hears of compilation in this run's thread and in helper threads, but not in other runs."""
        _RUN_THREADS.add(self._thread)
        try:
            with event.install_listener("numba:compiler_lock", self):
                yield
        finally:
            _RUN_THREADS.discard(self._thread)

    def on_start(self, _: object) -> None:
        if (thread := threading.get_ident()) == self._thread or thread not in _RUN_THREADS:
            self._settle()
            self._compiling.append(thread)

    def on_end(self, _: object) -> None:
        if (thread := threading.get_ident()) in self._compiling:
            self._settle()
            self._compiling.remove(thread)
