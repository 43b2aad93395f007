"""Runs jobs on a Ray cluster. Run folders travel through Ray in pieces, so the machines need share no disk."""

import collections
import contextlib
import dataclasses
import logging
import signal
import socket
import tempfile
import time
import urllib.parse
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from fastrl.errors import RunError, UsageError, require
from fastrl.runs.folder import CHECKPOINT, SUMMARY
from fastrl.sweeps.job import HUNG, Job

Piece = tuple[str, bytes]  # a file's name, and its next bytes

_PIECE_BYTES = 1 << 26
_SECONDS_BETWEEN_LOOKS = 1.0  # at the stop flag, each of which is a round trip


@contextlib.contextmanager
def connected(address: str, threads: int, gpu: bool) -> Iterator[None]:
    """Connects to a cluster, and refuses one with no room for such a run, for which Ray would wait for ever."""
    ray, on_sigterm = require("ray", "ray"), signal.getsignal(signal.SIGTERM)
    try:
        if address not in ("auto", "local"):  # Ray would retry for minutes
            place = urllib.parse.urlsplit(f"//{address}")
            if "://" in address or not place.port:
                raise UsageError(f"ray takes the head's HOST:PORT, or auto, or local, not {address!r}.")
            socket.create_connection((place.hostname, place.port), timeout=5).close()
        own = {"include_dashboard": False} if address == "local" else {}
        ray.init(address, logging_level=logging.ERROR, **own)
    except UsageError:
        raise
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot reach a Ray cluster at {address}: {error}") from None
    signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler would exit before the folders were back
    try:
        if 0 < (most := max(node["Resources"].get("CPU", 0) for node in ray.nodes())) < threads:
            raise UsageError(f"Each run is to have {threads} threads, but the largest Ray node has {most:g} CPUs.")
        if gpu and not ray.cluster_resources().get("GPU"):
            raise UsageError("These runs need a GPU, but the Ray cluster has no GPU. Use --device cpu.")
        yield
    finally:
        ray.shutdown()


def room(threads: int, gpu: bool) -> int:
    """Returns how many such runs the cluster can hold at once."""
    import ray

    fitting = sum(int(node["Resources"].get("CPU", 0) // threads) for node in ray.nodes() if node["Alive"])
    cards = int(ray.cluster_resources().get("GPU", 0))
    return max(1, min(fitting, cards) if gpu and cards else fitting)


def run(
    waiting: collections.deque[Job], home: Path, at_once: int, threads: int, stopping: Callable[[], bool]
) -> Iterator[tuple[Job, str | None]]:
    """Yields each job as its folder comes back, with its error. Once `stopping`, all save and come back.

    The caller may add to the `waiting` jobs whenever it is given one that has ended.
    """
    import ray

    has_gpus, told = bool(ray.cluster_resources().get("GPU")), None
    # A process keeps to the cards that it first saw, so where there are any, each run needs a new one.
    max_calls = int(has_gpus and any(job.gpu for job in waiting))
    task = ray.remote(num_cpus=threads, max_retries=0, max_calls=max_calls)(_carry_out)
    flag = ray.remote(num_cpus=0)(_Flag).remote()
    running: dict[Any, Job] = {}
    while running or (waiting and not stopping()):
        while waiting and len(running) < at_once and not stopping():
            job = dataclasses.replace(first := waiting.popleft(), gpu=first.gpu and has_gpus)
            sent = [ray.put(piece) for piece in _pieces(home / job.name)]
            running[task.options(num_gpus=int(job.gpu)).remote(job, threads, sent, flag)] = job
        if stopping() and told is None:
            flag.set.remote()
            told = time.monotonic()
        for results in ray.wait(list(running), timeout=0.2)[0]:
            job = running.pop(results)
            try:
                error = ray.get(next(results))
                _assemble(map(ray.get, results), home / job.name)
            except (ray.exceptions.RayError, RunError) as lost:
                error = f"The run did not come back: {str(lost).strip().splitlines()[-1]}"
            yield job, error
        for results in [results for results, job in running.items() if job.hangs(told)]:
            ray.cancel(results, force=True)
            yield running.pop(results), HUNG


class _Flag:
    raised = False

    def set(self) -> None:
        self.raised = True

    def get(self) -> bool:
        return self.raised


def _carry_out(job: Job, threads: int, sent: list[Any], flag: Any) -> Iterator[Any]:
    """Runs a job on a node. Yields its error or None, and then its folder."""
    import ray

    looked, stop = 0.0, False

    def should_stop() -> bool:
        nonlocal looked, stop
        if time.time() > looked + _SECONDS_BETWEEN_LOOKS:
            looked, stop = time.time(), ray.get(flag.get.remote())
        return stop

    if should_stop():
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="fastrl-") as scratch:
        folder = Path(scratch, "run")
        _assemble(map(ray.get, sent), folder)
        yield job.advance(folder, threads, should_stop)
        yield from _pieces(folder)


def _pieces(folder: Path) -> Iterator[Piece]:
    for path in folder.rglob("[!.]*"):
        if path.is_file() and not path.parent.name.startswith(".partial"):
            with path.open("rb") as file:
                yield (name := path.relative_to(folder).as_posix()), b""
                while data := file.read(_PIECE_BYTES):
                    yield name, data


def _assemble(pieces: Iterable[Piece], folder: Path) -> None:
    """Nothing is replaced until all has arrived, and then in the order that a run writes: the summary last."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".arriving-", dir=folder.parent) as scratch:
            names = set()
            for name, data in pieces:
                names.add(name)
                Path(scratch, name).parent.mkdir(exist_ok=True)
                with Path(scratch, name).open("ab") as file:
                    file.write(data)
            for name in sorted(names, key=lambda name: (name == SUMMARY, name == CHECKPOINT)):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, name).replace(folder / name)
    except OSError as error:
        raise RunError(f"Cannot write {folder}: {error}") from error
