"""What several benchmarks share."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings

import fastrl
from fastrl.perf import measure


def summary(agent, env, **options):
    """Trains quietly in a temporary folder, by default on the CPU, and returns the run's summary."""
    with tempfile.TemporaryDirectory() as out, warnings.catch_warnings(action="ignore"):
        return fastrl.train(agent, env, out=out, quiet=True, **{"device": "cpu"} | options).summary


def launch_seconds(*arguments, **variables):
    """Returns the time that Python takes from launch to exit, with these arguments and extra environment variables."""
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL, env=os.environ | variables)
    return time.perf_counter() - start


def windows(work, count=5, seconds=0.6):
    """Yields the work per second in successive windows. Each follows one that warms the caches again."""
    for _ in range(count):
        yield measure.rates(work, 1, seconds)[0]


def grouped(pairs, key):
    """Returns the results of (job, result) pairs in lists, by each job's key."""
    groups = {}
    for job, result in pairs:
        groups.setdefault(key(job), []).append(result)
    return groups


def parser_for(doc):
    return argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
