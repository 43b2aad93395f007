import itertools
import json
from pathlib import Path

import matplotlib.image
import pytest

from fastrl.backend import machine
from fastrl.cli import main
from fastrl.envs.adapters import pool
from fastrl.perf import measure

QUICK = "--repeats 2 --seconds 0.001"


def bench(capsys, words):
    main(f"bench {words} {QUICK} --json".split())
    return json.loads(capsys.readouterr().out)


def test_rates_leave_out_the_warm_up(monkeypatch):
    clock, amounts = itertools.count(), iter([999, 999, 4, 6])
    monkeypatch.setattr(measure.time, "perf_counter", lambda: next(clock))
    assert measure.rates(lambda: next(amounts), 2, 0.5) == [2, 3]


@pytest.mark.slow
def test_the_default_set_covers_every_part(capsys):
    report = bench(capsys, "")
    names = {result["case"] for result in report["results"]}
    assert {f"{part}/{agent}" for part in ("update", "loop") for agent in ("dqn", "bootdqn", "trpo", "es")} < names
    assert {"env/native", "env/envpool", "env/gymnasium", "sampler/rank", "noise"} < names and not report["skipped"]
    assert all(r["median"] > 0 and r["peak_memory_mb"] > 0 and len(r["samples"]) == 2 for r in report["results"])
    assert report["hardware"]["cpu"] and "torch" in report["versions"]


@pytest.mark.slow
def test_cases_that_cannot_run_are_skipped_with_the_reason(capsys, monkeypatch):
    monkeypatch.setattr(pool, "library", lambda: None)
    report = bench(capsys, "--env MountainCarContinuous-v0 env dqn update/trpo")
    assert [result["case"] for result in report["results"]] == ["env/native", "env/gymnasium", "update/trpo"]
    assert "not installed" in report["skipped"]["env/envpool"] and "continuous" in report["skipped"]["loop/dqn"]


@pytest.mark.slow
def test_a_sweep_varies_only_what_a_case_responds_to(capsys):
    main(f"bench env/native sampler/rank --num-envs 2 8 --batch-size 4 16 64 --plot p.png {QUICK}".split())
    table = capsys.readouterr().out
    assert table.count("env/native num_envs=") == 2 and table.count("sampler/rank batch_size=") == 3
    assert matplotlib.image.imread("p.png").std() > 0


def test_a_masked_env_gets_only_legal_actions(capsys):
    report = bench(capsys, "--env tests.toys:Doors env/gymnasium loop/dqn")
    assert [result["case"] for result in report["results"]] == ["env/gymnasium", "loop/dqn"]


def test_an_agent_is_timed_from_one_thread_to_all(capsys, monkeypatch):
    monkeypatch.setattr(machine, "usable_cpus", lambda: 6)
    rates = iter([200, 300, 500, 700])
    monkeypatch.setattr(measure, "rates", lambda *_: [next(rates)] * 2)
    results = bench(capsys, "scale/dqn")["results"]
    assert {result["threads"]: result["speedup"] for result in results} == {1: 1, 2: 1.5, 4: 2.5, 6: 3.5}


@pytest.mark.parametrize(
    ("measured", "slower"),
    [
        ([[95, 95]], False),
        ([[60, 100]], False),  # within its own spread
        ([[70, 70], [100, 100]], False),  # gone when measured again
        ([[70, 70]] * 3, True),
    ],
)
@pytest.mark.slow
def test_compare_fails_only_beyond_the_noise(capsys, monkeypatch, measured, slower):
    samples = iter([[99, 101], *measured])
    monkeypatch.setattr(measure, "rates", lambda *_: next(samples))
    Path("old.json").write_text(json.dumps(bench(capsys, "noise")))
    if slower:
        with pytest.raises(SystemExit, match="1"):
            main("bench noise --compare old.json".split())
        assert "-30% SLOWER" in capsys.readouterr().out
    else:
        assert not bench(capsys, "noise --compare old.json")["results"][0]["slower"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("nosie", "Did you mean noise"),
        ("noise --compare bad.json", "not the output"),
        ("noise --compare none.json", "none of"),
    ],
)
def test_mistakes(capsys, words, message):
    Path("bad.json").write_text("[1]")
    Path("none.json").write_text('{"results": []}')
    with pytest.raises(SystemExit, match="2"):
        bench(capsys, words)
    assert message in capsys.readouterr().err
