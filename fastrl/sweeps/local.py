"""Runs jobs in processes on this machine. A process takes one job after another."""

import collections
import contextlib
import math
import multiprocessing
import signal
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from fastrl.runs.signals import STOPS
from fastrl.sweeps.job import HUNG, Job

# A fork server imports torch once for all the workers. Elsewhere than on Linux, forking is not safe.
_START_METHOD = "forkserver" if sys.platform == "linux" else "spawn"


def preload() -> None:
    """Starts the imports that the workers need, so that they run beside those of the sweep's own process."""
    if _START_METHOD == "forkserver":
        from multiprocessing import forkserver

        forkserver.set_forkserver_preload(["fastrl.sweeps.preload"])
        forkserver.ensure_running()


def run(
    waiting: collections.deque[Job], home: Path, at_once: int, threads: int, stopping: Callable[[], bool]
) -> Iterator[tuple[Job, str | None]]:
    """Yields each job as it ends, with its error. Once `stopping`, those that are running save and no more start.

    The caller may add to the `waiting` jobs whenever it is given one that has ended.
    """
    from fastrl.backend import machine

    memory = machine.free_memory(machine.CPU) / at_once if at_once > 1 else math.inf
    idle, told = list[_Worker](), None
    cards: list[Any] = _cards(at_once) if any(job.gpu for job in waiting) else [None] * at_once  # of workers to start
    busy: dict[Any, tuple[_Worker, Job]] = {}
    try:
        while busy or (waiting and not stopping()):
            while waiting and len(busy) < at_once and not stopping():
                worker, job = idle.pop() if idle else _Worker(cards.pop(), memory), waiting.popleft()
                with contextlib.suppress(ConnectionError):  # it has died, as `recv` will find
                    worker.pipe.send_bytes(cloudpickle.dumps((job, home / job.name, threads)))
                busy[worker.pipe] = worker, job
            if stopping() and told is None:
                told = time.monotonic()
                for worker, _ in busy.values():
                    worker.lifeline.close()
            for pipe in wait(list(busy), timeout=0.2):
                worker, job = busy.pop(pipe)
                try:
                    error = worker.pipe.recv()
                    idle.append(worker)
                except (EOFError, ConnectionError):
                    worker.end()
                    cards.append(worker.card)
                    error = None if stopping() else f"Its process died, with exit code {worker.process.exitcode}."
                yield job, error
            for pipe in [pipe for pipe, (_, job) in busy.items() if job.hangs(told)]:
                worker, job = busy.pop(pipe)
                worker.end()
                yield job, HUNG
    finally:
        for worker in [*idle, *(worker for worker, _ in busy.values())]:
            worker.end()


class Card(NamedTuple):
    """A worker's GPU."""

    number: int
    share: float  # of its memory


def _cards(workers: int) -> list[Card | None]:
    """Deals the workers out to the GPUs. Those that get the same one share its memory."""
    import torch

    numbers = [worker % torch.cuda.device_count() for worker in range(workers)]
    return [Card(number, 1 / numbers.count(number)) for number in reversed(numbers)]


class _Worker:
    """Closing its `lifeline` asks it to save and stop. A signal could not, as on Windows that kills a process."""

    def __init__(self, card: Card | None, memory: float) -> None:
        self.card = card
        context: Any = multiprocessing.get_context(_START_METHOD)
        self.pipe, theirs = context.Pipe()
        lifeline, self.lifeline = context.Pipe(duplex=False)
        self.process = context.Process(target=_serve, args=(theirs, lifeline, card, memory))
        # Its jobs bring their own code. If it knew of the user's script, it would run that again.
        script, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
        try:
            self.process.start()
        finally:
            sys.modules["__main__"] = script
        theirs.close()
        lifeline.close()

    def end(self) -> None:
        self.pipe.close()
        self.lifeline.close()
        self.process.kill()
        self.process.join()


def _serve(pipe: Connection, lifeline: Connection, card: Card | None, memory: float) -> None:
    """Takes jobs until the pipe closes. It only notes signals, so that a second one cannot cut a save short."""
    import numpy as np
    import torch

    from fastrl.backend import machine

    np.random.seed()  # or all the workers would draw the numbers of the process that they were forked from
    torch.default_generator.seed()
    if card:
        torch.cuda.set_device(card.number)
        torch.cuda.set_per_process_memory_fraction(card.share)
    signals: list[int] = []
    for number in STOPS:
        signal.signal(number, lambda caught, _: signals.append(caught))
    threading.Thread(target=_stop_once_closed, args=(lifeline,), daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError), machine.memory_share(memory):
        while True:
            job, folder, threads = pipe.recv()
            pipe.send(None if wait([lifeline], 0) else job.advance(folder, threads, lambda: bool(signals)))


def _stop_once_closed(lifeline: Connection) -> None:
    """The line also closes if the sweep's own process dies."""
    wait([lifeline])
    signal.raise_signal(signal.SIGTERM)
