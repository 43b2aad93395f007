"""One side of a comparison, in a process of its own. It takes a sample each time that it is asked, and idles between.

This module uses the standard library alone, because the JAX peers' environment has little else in common with ours.
"""

import ast
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path


class Worker:
    """Runs a function of this package, which yields samples.

    Args:
        function: Its name, as `module.function`.
        python: The interpreter.
        variables: Extra environment variables.
        one_core: Whether to pin the process to one core.
    """

    def __init__(self, function, arguments, python=sys.executable, variables=None, one_core=False):
        self.function, self.samples = function, []
        self._process = subprocess.Popen(
            [python, "-m", __name__, repr((function, arguments, one_core))],
            cwd=Path(__file__).parents[1],
            env=os.environ | (variables or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        if not self._process.stdout.readline():  # Its imports must not run beside another side's sample.
            self.close()
            raise RuntimeError(f"{function} did not start; its error is above. `make peers` installs the peers.")

    def sample(self):
        """Adds one to `samples`. Returns False if there are no more."""
        print(file=self._process.stdin, flush=True)
        if line := self._process.stdout.readline():
            self.samples.append(json.loads(line))
        elif self._process.wait():
            raise RuntimeError(f"{self.function} failed; its error is above.")
        return bool(line)

    def close(self):
        self._process.kill()
        self._process.communicate()


def _serve(function, arguments, one_core):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever the function prints goes to the terminal.
    if one_core:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    module, _, name = function.rpartition(".")
    measure = getattr(importlib.import_module(f"benchmarks.{module}"), name)
    print("ready", file=answers, flush=True)
    input()
    for sample in measure(**arguments):
        print(json.dumps(sample, default=float), file=answers, flush=True)
        input()


if __name__ == "__main__":
    _serve(*ast.literal_eval(sys.argv[1]))
