"""How a table is declared, measured, and written into the docs."""

import concurrent.futures
import contextlib
import math
import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import store
from fastrl.backend import machine
from fastrl.perf.display import short

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "benchmarks" / "README.md", ROOT / "docs" / "benchmarks.md")
PUBLISHED, SCRATCH = ROOT / "benchmarks" / "results", ROOT / "runs" / "benchmarks"


class Table(NamedTuple):
    """A table of results, which stands in the docs between `<!-- name -->` and `<!-- end -->`.

    Args:
        jobs: What to measure, as JSON values or named tuples of them. A job whose settings change is measured again.
        measure: Returns a job's result as a JSON value, or None if there is none to keep.
        rows: Takes the (job, result) pairs that there are so far, and yields the header and then each row.
        parallel: Whether jobs may share the cores, as they are not timed.
        device: Where it is measured.
        command: What repeats it, if not `python -m benchmarks name`.
        published: False for a variant, which is only printed and is kept outside git.
    """

    name: str
    jobs: Sequence[Any]
    measure: Callable[[Any], Any]
    rows: Callable[[list[tuple[Any, Any]]], Iterator[Sequence[Any]]]
    parallel: bool = False
    device: str = "cpu"
    command: str = ""
    published: bool = True

    def with_jobs(self, jobs: Sequence[Any]) -> "Table":
        """Returns the table with these jobs. Any but its own make it a variant."""
        return self._replace(jobs=jobs, published=self.published and list(jobs) == list(self.jobs))

    def results(self) -> store.Results:
        return store.Results((PUBLISHED if self.published else SCRATCH) / f"{self.name}.jsonl")

    def done(self) -> list[tuple[Any, Any]]:
        results = self.results()
        return [(job, result) for job in self.jobs if (result := results.get(job)) is not None]


def number(x: float) -> str:
    return "missed" if x == math.inf else short(x) if x >= 1000 else f"{x:.3g}"


def measure(table: Table, again: bool = False) -> None:
    """Does the jobs that have no result for this code on this machine, and saves each as it ends."""
    results, origin = table.results(), store.here(table.device)
    jobs = [job for job in table.jobs if again or results.origin != origin or results.get(job) is None]
    with contextlib.ExitStack() as stack:
        each = map
        if table.parallel:
            pool = concurrent.futures.ProcessPoolExecutor(machine.usable_cpus(), multiprocessing.get_context("spawn"))
            stack.callback(pool.shutdown, cancel_futures=True)
            each = pool.map
        for count, (job, result) in enumerate(zip(jobs, each(table.measure, jobs), strict=True), 1):
            if store.code_hash() != origin.code:
                sys.exit("fastrl's source changed while it was being measured.")
            if result is not None:
                results.add(job, result, origin)
            print(f"{table.name}, {count} of {len(jobs)}: {results.get(job)}", file=sys.stderr, flush=True)


def render(table: Table) -> str:
    """Returns the table in Markdown, with a caption that says what it was measured on."""
    command = table.command or f"python -m benchmarks {table.name}"
    if not (done := table.done()):
        return f"This has not been measured. `{command}` does so.\n"
    header, *body = table.rows(done)
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *body)]
    last = max(table.results().samples.values(), key=lambda sample: sample["date"])
    code = f"commit {last['commit']}" if "commit" in last else f"code {last['code']}"
    caption = [
        "**These figures are for older code.**" * (last["code"] != store.code_hash()),
        f"Measured on {last['date']} at {code}, with {last['machine']}.",
        f"Only {len(done)} of {len(table.jobs)} measurements are done." * (len(done) < len(table.jobs)),
        f"`{command}` repeats it." * table.published,
    ]
    return "\n".join([*filter(None, caption), "", *lines, ""])


def publish(table: Table) -> None:
    """Rewrites the table in whichever page has its marks."""
    table.results().note_commit()
    first, last = f"<!-- {table.name} -->\n", "<!-- end -->"
    for page in PAGES:
        before, found, rest = page.read_text(encoding="utf-8").partition(first)
        if found:
            page.write_text(before + first + render(table) + rest[rest.index(last) :], encoding="utf-8")


def run(table: Table, again: bool = False) -> None:
    """Measures a table, and then prints and publishes as much of it as is done."""
    try:
        measure(table, again)
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on from here.")
    finally:
        if table.published:
            publish(table)
        print(render(table), flush=True)
