import json
import shutil
import tomllib
import warnings
from pathlib import Path

import numpy as np
import pytest

import fastrl
from fastrl.runs import migrations

SAVED = Path(__file__).with_name("saved")


@pytest.mark.filterwarnings("ignore:.*no longer has")
@pytest.mark.parametrize("folder", sorted(SAVED.glob("format-*/*")), ids=lambda p: f"{p.parent.name}-{p.name}")
@pytest.mark.slow
def test_runs_saved_by_earlier_versions_open(folder, monkeypatch):
    monkeypatch.syspath_prepend(SAVED)
    expected = json.loads((folder / "expected.json").read_text())
    policy, seen = fastrl.load(folder), (expected["observations"], expected.get("action_mask"))
    np.testing.assert_allclose(policy.act(*seen), expected["actions"], atol=1e-4, rtol=1e-5)
    if "values" in expected:
        np.testing.assert_allclose(policy.value(*seen), expected["values"], atol=1e-4, rtol=1e-4)
    before = json.loads((shutil.copytree(folder, Path("run")) / "summary.json").read_text())
    after = fastrl.resume("run", steps=2 * before["env_steps"], quiet=True).summary
    assert after["env_steps"] >= 2 * before["env_steps"] and after["updates"] > before["updates"]


@pytest.mark.parametrize(
    ("name", "gone"), [("dqn-hall", "count_visits"), ("trpo-pen", "bound_cost"), ("es-hall", "seek_variety")]
)
def test_a_run_that_used_a_deleted_mechanism_says_so_once_and_goes_on_without_a_bonus(name, gone, monkeypatch):
    monkeypatch.syspath_prepend(SAVED)
    shutil.copytree(SAVED / "format-2" / name, "run")
    with pytest.warns(UserWarning, match=f"{gone}.*no longer has"):
        fastrl.resume("run", steps=1000, quiet=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*no longer has")
        fastrl.resume("run", steps=2000, quiet=True)
    assert tomllib.loads(Path("run/config.toml").read_text())["exploration_bonus"] == 0


def test_an_old_sweep_takes_the_present_names_and_one_that_varies_a_deleted_option_is_explained():
    old = {"agent": "trpo", "format": 2, "critic_epochs": 3, "delta_hold": 10, "grid": {"delta": [0.1]}}
    with pytest.warns(UserWarning, match="delta_hold"):
        new = migrations.sweep(old, Path("sweep"))
    assert new == {"agent": "trpo", "format": 3, "epochs": 3, "lr_halving": 20, "grid": {"delta": [0.1]}}
    with pytest.raises(fastrl.UsageError, match="varies bound_cost"):
        migrations.sweep(old | {"grid": {"bound_cost": [0, 1]}}, Path("sweep"))
