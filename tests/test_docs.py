"""Runs the docs' `python` blocks, and their `sh` blocks of fastrl commands. Those too long to run are marked `bash`."""

import re
import shlex
from pathlib import Path

import pytest

from fastrl.cli import main

ROOT = Path(__file__).parent.parent


def examples(pattern):
    return [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
        for number, code in enumerate(re.findall(pattern, page.read_text(encoding="utf-8"), re.S))
    ]


@pytest.mark.parametrize("code", examples(r"```python\n(.*?)```"))
def test_the_python_runs(code):
    exec(code, names := {})
    assert "run" not in names or names["run"].summary["updates"] > 0


@pytest.mark.parametrize("code", examples(r"```sh\n(fastrl .*?)```"))
def test_the_commands_write_what_they_name(code):
    for line in code.splitlines():
        words = shlex.split(line, comments=True)
        main(words[1:])
        assert Path(words[words.index("--out") + 1]).exists()
