"""Measures the named tables, and rewrites every table in the docs with a mark on those that are for older code.

Run nothing else meanwhile. It can be stopped, and then goes on from the samples of the same code and machine.
"""

import sys
import traceback

from benchmarks import atari, contests, frugal, gpu, optima, sac, store, suite, tables, threads, tune
from benchmarks.common import parser_for

QUICK = [*contests.QUICK, optima.TABLE, sac.TABLE]  # the most important first
ON_MORE_HARDWARE = [threads.TABLE, gpu.TABLE, atari.ON_GPU]
SLOW = [contests.MUJOCO, tune.TABLE, frugal.TABLE, suite.TABLE, suite.HELD_OUT_TABLE, *atari.TABLES]
TABLES = {table.name: table for table in QUICK + ON_MORE_HARDWARE + SLOW}


def status(table: tables.Table) -> str:
    if not (done := table.done()):
        return "not measured"
    code = "this" if table.results().origin.code == store.code_hash() else "older"
    return f"{len(done)} of {len(table.jobs)} done, for {code} code"


def main(argv: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("names", nargs="*", metavar="TABLE", help=f"some of {', '.join(TABLES)}; or quick")
    parser.add_argument("--again", action="store_true", help="also repeat what has been measured")
    args = parser.parse_args(argv)
    groups = {name: [table] for name, table in TABLES.items()} | {"quick": QUICK}
    if unknown := set(args.names) - set(groups):
        parser.error(f"unknown tables: {', '.join(sorted(unknown))}")
    failed = []
    for table in (table for name in args.names for table in groups[name]):
        try:
            tables.run(table, args.again)
        except Exception:  # One table's fault should not cost the others their hour.
            traceback.print_exc()
            failed.append(table.name)
    for name, table in TABLES.items():
        tables.publish(table)
        print(f"{name}: {status(table)}")
    if failed:
        sys.exit(f"These tables failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
