import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fastrl

SAVED = Path(__file__).with_name("saved")


@pytest.mark.parametrize("folder", sorted(SAVED.glob("format-*/*")), ids=lambda p: f"{p.parent.name}-{p.name}")
def test_runs_saved_by_earlier_versions_open(folder, monkeypatch):
    monkeypatch.syspath_prepend(SAVED)
    expected = json.loads((folder / "expected.json").read_text())
    actions = fastrl.load(folder).act(expected["observations"], expected.get("action_mask"))
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-4)
    before = json.loads((shutil.copytree(folder, Path("run")) / "summary.json").read_text())
    after = fastrl.resume("run", steps=2 * before["env_steps"], quiet=True).summary
    assert after["env_steps"] >= 2 * before["env_steps"] and after["updates"] > before["updates"]
