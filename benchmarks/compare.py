"""Runs fastrl beside its peers, then rewrites the tables and the chart in docs/performance.md.

Run nothing else meanwhile. Every side gets a process of its own, and the samples are kept in results.json.
"""

import argparse
import importlib
import json
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.contests import CONTESTS

RESULTS = Path(__file__).with_name("results.json")


def _call(side):
    module, _, function = side.function.rpartition(".")
    return getattr(importlib.import_module(f"benchmarks.{module}"), function)(**side.arguments)


def main():
    names = sorted({contest.name for contest in CONTESTS})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"some of {', '.join(names)}; by default all",
    )
    parser.add_argument(
        "--side",
        choices=["fastrl", "peers", "none"],
        help="measure one side only, or neither",
    )
    args = parser.parse_args()
    if unknown := set(args.names) - set(names):
        parser.error(f"unknown names: {', '.join(unknown)}")

    chosen = [contest for name in args.names or names for contest in CONTESTS if contest.name == name]
    sides = {side.key: side for contest in chosen for side in (contest.ours, contest.other) if side}
    for key, side in sides.items():
        if args.side in (None, "peers" if key.startswith("peers.") else "fastrl"):
            print(key, flush=True)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                samples = process.submit(_call, side).result()
            print(
                f"    median {statistics.median(samples):,.4g}, from {min(samples):,.4g} to {max(samples):,.4g}",
                flush=True,
            )
            _save({key: [float(f"{sample:.4g}") for sample in samples]})

    from benchmarks.report import write

    write(_save({}))


def _save(new):
    results = (json.loads(RESULTS.read_text()) if RESULTS.exists() else {}) | new
    wanted = {side.key for contest in CONTESTS for side in (contest.ours, contest.other) if side}
    lines = [f" {json.dumps(key)}: {json.dumps(results[key])}" for key in sorted(results) if key in wanted]
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return results


if __name__ == "__main__":
    main()
