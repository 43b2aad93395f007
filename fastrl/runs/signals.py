"""Ctrl-C and SIGTERM as requests to stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

STOPS = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def catching(on_signal: Callable[[], object] = bool) -> Iterator[list[int]]:
    """Lists the first signal that arrives, and calls `on_signal`. A second one reaches the usual handler at once."""
    caught: list[int] = []

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def stop(number: int, _: object) -> None:
        caught.append(number)
        restore()
        on_signal()

    numbers = STOPS if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield caught
    finally:
        restore()
