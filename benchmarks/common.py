"""What several benchmarks share."""

import argparse
import tempfile

import torch

import fastrl


def cpu_name():
    """Returns the CPU's name with its instruction set, as virtual machines give one name to several CPUs."""
    from fastrl.backend import machine  # The release imports this module too, and has no such package.

    return f"{machine.hardware(torch.device('cpu'))['cpu']}, {torch.backends.cpu.get_cpu_capability()}"


def summary(agent, env, **options):
    """Trains quietly in a temporary folder, and returns the run's summary."""
    with tempfile.TemporaryDirectory() as out:
        return fastrl.train(agent, env, out=out, quiet=True, **options).summary


def parser_for(doc):
    return argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)


def choose(parser, *rows):
    """Returns the functions that the command line names, or all of them, and its other arguments."""
    by_name = {row.__name__: row for row in rows}
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"some of {', '.join(by_name)}; by default all")
    args = parser.parse_args()
    if unknown := set(args.rows) - by_name.keys():
        parser.error(f"unknown rows: {', '.join(sorted(unknown))}")
    return [by_name[name] for name in args.rows or by_name], args
