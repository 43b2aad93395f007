"""The one store of results: a file for each table, with a line for each sample.

A sample names the code that it measured, its machine and its date. A file holds samples of one code on one machine, as
the first sample of another replaces them all. Earlier results are in git's history.
"""

import ast
import contextlib
import datetime
import functools
import hashlib
import io
import json
import subprocess
import tokenize
from pathlib import Path
from typing import Any, NamedTuple

import torch
from llvmlite.binding import get_host_cpu_name

import fastrl
from fastrl.backend import machine
from fastrl.runs.files import replacing

PACKAGE = Path(fastrl.__file__).parent


class Origin(NamedTuple):
    code: str
    machine: str


def without_prose(source: str) -> str:
    """Returns Python source without its comments, docstrings, blank lines and version number.

    It cuts the text, because a dump of the syntax tree differs from one Python to the next.
    """
    lines = source.split("\n")
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            row, column = token.start
            lines[row - 1] = lines[row - 1][:column]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str):
            lines[node.lineno - 1 : node.end_lineno] = [""] * (node.end_lineno - node.lineno + 1)
    return "\n".join(line.rstrip() for line in lines if line.strip() and not line.startswith("__version__ ="))


@functools.cache
def _code_in(path: Path, modified: int) -> str:
    text = path.read_text(encoding="utf-8")
    return without_prose(text) if path.suffix == ".py" else text


def code_hash() -> str:
    """Returns a digest of the package's source, which a change to docs or comments leaves as it is."""
    paths = sorted(path for suffix in ("py", "ll") for path in PACKAGE.rglob(f"*.{suffix}"))
    code = {path.relative_to(PACKAGE).as_posix(): _code_in(path, path.stat().st_mtime_ns) for path in paths}
    return hashlib.sha256(json.dumps(code).encode()).hexdigest()[:8]


def commit() -> str | None:
    """Returns the commit that the package's source is at, or None if it has been edited or is not under git."""
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        git = functools.partial(subprocess.run, cwd=PACKAGE, check=True, capture_output=True, text=True)
        if not git(["git", "status", "--porcelain", "."]).stdout:
            return git(["git", "rev-parse", "--short", "HEAD"]).stdout.strip()
    return None


def here(device: str = "cpu") -> Origin:
    """Returns this checkout on this machine. A CPU's design is named, as virtual machines give many CPUs one name."""
    found = machine.hardware(machine.pick_device(device))
    cpu = f"{found['cpus']} cores of {found['cpu']} ({get_host_cpu_name()}, {torch.backends.cpu.get_cpu_capability()})"
    return Origin(code_hash(), f"{found['gpu']} with {cpu}" if found["gpu"] else cpu)


class Results:
    """One table's samples. A job says what was measured, with its settings. It and its result are any JSON values."""

    def __init__(self, path: Path) -> None:
        self.path, self.origin, self.samples = path, None, {}
        for line in path.read_text(encoding="utf-8").splitlines() if path.exists() else []:
            self._keep(json.loads(line))

    def _keep(self, sample: dict[str, Any]) -> None:
        if (origin := Origin(sample["code"], sample["machine"])) != self.origin:
            self.origin, self.samples = origin, {}
        self.samples[json.dumps(sample["job"])] = sample

    def _save(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.path) as partial:
            partial.write_text("".join(json.dumps(sample) + "\n" for sample in self.samples.values()), encoding="utf-8")

    def get(self, job: Any) -> Any:
        """Returns a job's result, or None."""
        return self.samples.get(json.dumps(job), {}).get("result")

    def add(self, job: Any, result: Any, origin: Origin) -> None:
        result = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.6g}"))
        self._keep({"job": job, "result": result, **origin._asdict(), "date": str(datetime.date.today())})
        self._save()

    def note_commit(self) -> None:
        """Gives samples of this checkout's code its commit, which the machine that measured them may not have known."""
        unnamed = [sample for sample in self.samples.values() if "commit" not in sample]
        if unnamed and self.origin.code == code_hash() and (name := commit()):
            for sample in unnamed:
                sample["commit"] = name
            self._save()
