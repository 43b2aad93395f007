"""Runs fastrl beside its peers, then rewrites the tables and the chart in docs/performance.md.

Run nothing else meanwhile. Every side gets a process of its own, and the samples are kept in results.json.
"""

import argparse
import importlib
import json
import multiprocessing
import re
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.contests import CONTESTS
from fastrl.backend import machine

RESULTS = Path(__file__).with_name("results.json")


def _call(side):
    module, _, function = side.function.rpartition(".")
    return getattr(importlib.import_module(f"benchmarks.{module}"), function)(**side.arguments)


def main():
    names = sorted({contest.name for contest in CONTESTS})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of {', '.join(names)}; by default all")
    parser.add_argument("--side", choices=["fastrl", "peers", "none"], help="measure one side only, or neither")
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
    """{CPU: {side: samples}}. A ratio is only ever taken between samples from one kind of CPU."""
    results, cpu = json.loads(RESULTS.read_text()), machine.hardware(machine.CPU)["cpu"]
    if new:
        results[cpu] = results.pop(cpu, {}) | new  # the latest goes last
    wanted = {side.key for contest in CONTESTS for side in (contest.ours, contest.other) if side}
    results = {cpu: {key: found[key] for key in sorted(found.keys() & wanted)} for cpu, found in results.items()}
    RESULTS.write_text(re.sub(r"\n {3}|\n {2}(?=])", "", json.dumps(results, indent=1)) + "\n")  # a side to a line
    return results


if __name__ == "__main__":
    main()
