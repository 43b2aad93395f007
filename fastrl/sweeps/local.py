"""Runs jobs in processes on this machine. A process takes one job after another."""

import collections
import contextlib
import multiprocessing
import signal
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from fastrl.runs.signals import STOPS
from fastrl.sweeps.job import Job

# A fork server imports torch once for all the workers. Elsewhere than on Linux, forking is not safe.
_START_METHOD = "forkserver" if sys.platform == "linux" else "spawn"


def preload() -> None:
    """Starts the imports that the workers need, so that they run beside those of the sweep's own process."""
    if _START_METHOD == "forkserver":
        from multiprocessing import forkserver

        forkserver.set_forkserver_preload(["fastrl.sweeps.preload"])
        forkserver.ensure_running()


def run(
    jobs: list[Job], home: Path, at_once: int, threads: int, stopping: Callable[[], bool]
) -> Iterator[tuple[Job, str | None]]:
    """Yields each job as it ends, with its error. Once `stopping`, those that are running save and no more start."""
    waiting, idle, told = collections.deque(jobs), list[_Worker](), False
    busy: dict[Any, tuple[_Worker, Job]] = {}
    try:
        while busy or (waiting and not stopping()):
            while waiting and len(busy) < at_once and not stopping():
                worker, job = idle.pop() if idle else _Worker(), waiting.popleft()
                with contextlib.suppress(ConnectionError):  # it has died, as `recv` will find
                    worker.pipe.send((job, home / job.name, threads))
                busy[worker.pipe] = worker, job
            if stopping() and not told:
                told = True
                for worker, _ in busy.values():
                    worker.process.terminate()
            for pipe in wait(list(busy), timeout=0.2):
                worker, job = busy.pop(pipe)
                try:
                    error = worker.pipe.recv()
                    idle.append(worker)
                except (EOFError, ConnectionError):
                    worker.end()
                    error = None if told else f"Its process died, with exit code {worker.process.exitcode}."
                yield job, error
    finally:
        for worker in [*idle, *(worker for worker, _ in busy.values())]:
            worker.end()


class _Worker:
    def __init__(self) -> None:
        context: Any = multiprocessing.get_context(_START_METHOD)
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,))
        self.process.start()
        theirs.close()

    def end(self) -> None:
        self.pipe.close()
        self.process.kill()
        self.process.join()


def _serve(pipe: Connection) -> None:
    """Signals are only noted, so the terminal's Ctrl-C and then the sweep's SIGTERM cannot cut a save short."""
    import numpy as np
    import torch

    np.random.seed()  # or all the workers would draw the numbers of the process that they were forked from
    torch.default_generator.seed()
    signals: list[int] = []
    for number in STOPS:
        signal.signal(number, lambda caught, _: signals.append(caught))
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            job, folder, threads = pipe.recv()
            # During a job, the pipe stirs only if the sweep's own process has died.
            pipe.send(job.advance(folder, threads, lambda: bool(signals) or pipe.poll()))
