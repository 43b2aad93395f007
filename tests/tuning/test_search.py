"""The search itself, on made-up trials and a made-up clock."""

import contextlib
import dataclasses
import heapq
import json
import math
import shutil
from pathlib import Path

import pytest

import fastrl
from fastrl.config import options
from fastrl.runs.folder import RunFolder
from fastrl.seeding import derive
from fastrl.tuning import space
from fastrl.tuning.results import Results
from fastrl.tuning.search import Search


def hill(table):
    """Rises with training, towards 0 for ppo with a quarter of its rate, and at best -3 for the others."""
    if table["agent"] != "ppo":
        return -3 - 1 / table["seconds"]
    return -abs(math.log2(table.get("lr", 2e-3) / 5e-4)) - 1 / table["seconds"]


def simulate(score, seconds=60, workers=2, stop_at=math.inf, agents=("ppo", "es"), setup=0.05, **given):
    """Returns the results, and the time at the end. Each leg takes its training and `setup`."""
    with RunFolder(Path("s")) as home:
        results, spaces = Results(home), space.spaces(agents, {"env": "CartPole-v1"} | given, here=True)
        now, busy = results.earlier_seconds, []
        search = Search(home.path, spaces, results, workers, seconds, lambda: now)
        while (search.waiting or busy) and now < stop_at:
            while search.waiting and len(busy) < workers:
                job, before = search.waiting.popleft(), 0
                with contextlib.suppress(FileNotFoundError):
                    before = json.loads((home.path / job.name / "summary.json").read_text())["train_seconds"]
                heapq.heappush(busy, (now + job.table["seconds"] - before + setup, job.name, job))
            now, name, job = heapq.heappop(busy)
            value = score(job.table)
            summary = {"train_seconds": job.table["seconds"], "env_steps": 1, "stopped_by": "seconds"}
            summary |= {"eval_return": value, "eval_return_se": 0, "final_eval_seconds": 0.02}
            (home.path / name).mkdir(parents=True, exist_ok=True)
            (home.path / name / "summary.json").write_text(json.dumps(summary))
            search.take(job, "It fell over." if value is None else None)
    return results, now


@pytest.mark.learns
def test_it_starts_from_the_defaults_stops_poor_trials_and_ends_on_the_best():
    results, now = simulate(hill, seconds=30, seed=derive(0, "search") % 1000)
    best, latest = results.best(), results.latest()
    assert [(leg.agent, leg.settings) for leg in latest[:2]] == [("ppo", {}), ("es", {})]
    assert best.agent == "ppo" and best.settings["lr"] < 2e-3 and best.train_seconds > 12 and 29 < now <= 30
    assert len(latest) > 15 and sum(leg.number < 2 for leg in latest) > len(latest) / 4
    assert len({str((leg.agent, leg.settings)) for leg in latest}) == len(latest)
    assert results.is_kept(best) and len(list(Path("s/trials").iterdir())) <= 5


def test_defaults_that_start_slowly_still_win_and_a_late_collapse_does_not():
    def score(table):
        usual = not table.keys() - {"agent", "env", "seconds", "eval_every", "eval_episodes", "max_eval_episodes"}
        return table["seconds"] if usual else 2 if table["seconds"] < 3 else -5

    best = simulate(score, seconds=10, agents=["ppo"])[0].best()
    assert best.settings == {} and best.eval_return > 4
    Path("s").rename("earlier")
    results, _ = simulate(lambda table: table["seconds"] if table["seconds"] < 3 else -5, seconds=10, agents=["ppo"])
    assert results.best().eval_return > 1 and results.is_kept(results.best())
    assert results.peaks()[0] == results.best() and len(results.peaks()) == len(results.latest())
    assert results.best() not in results.latest()  # so a table of those would not show the winner


def test_failures_end_it_only_if_nothing_works():
    results, now = simulate(lambda table: hill(table) if table["agent"] == "es" else None, seconds=10)
    assert results.best().agent == "es" and results.legs[0].error == "It fell over." and now > 9
    Path("s").rename("earlier")
    results, now = simulate(lambda table: None)
    assert results.best() is None and now < 3
    assert simulate(hill, seconds=5)[0].best()  # in the same folder, once the fault has been mended


def test_the_last_leg_ends_in_time_where_envs_are_slow_to_build():
    results, now = simulate(hill, setup=4)
    assert 59 < now <= 60 and results.best().train_seconds > 15


def test_a_copy_that_was_cut_short_is_made_again_and_the_users_own_copy_stays(monkeypatch):
    def killed(source, target, **_):
        target.mkdir()
        for name in ("summary.json", "checkpoint.safetensors"):
            (target / name).touch()
        raise KeyboardInterrupt

    Path("s/trials/0-1").mkdir(parents=True)  # of a trial that was killed before it was recorded
    simulate(hill, seconds=5)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "copytree", killed)
        simulate(hill, seconds=8)
    Path("s/trials/0-1-copy").mkdir()
    results, now = simulate(hill, seconds=8)
    results.keep_only([])
    assert now > 7 and [path.name for path in Path("s/trials").iterdir()] == ["0-1-copy"]


def test_a_search_that_is_stopped_goes_on_from_its_trials():
    first, _ = simulate(hill, seconds=10, stop_at=2)
    second, now = simulate(hill, seconds=10)
    assert second.legs[: len(first.legs)] == first.legs and len(second.latest()) > len(first.latest()) and 9 < now <= 10
    assert len({leg.name for leg in second.legs}) == len(second.legs)


def test_agents_are_those_that_suit_and_given_settings_do_not_vary():
    found = space.spaces((), {"env": "Pendulum-v1", "gamma": 0.9, "lr": 1e-3}, here=True)
    assert next(iter(found)) == "ppo" and not found.keys() & {"dqn", "bootdqn", "es", "trpo"}
    assert found["ppo"].fixed["lr"] == 1e-3 and not found["ppo"].candidates.keys() & {"gamma", "lr"}
    assert found["ppo"].candidates["hidden"] == [(32, 32), (64, 64), (128, 128)]
    with pytest.raises(fastrl.UsageError, match="Q-learning needs discrete"):
        space.spaces(["ppo", "dqn"], {"env": "Pendulum-v1"}, here=True)


def test_candidates_hold_the_default_and_keep_to_the_options_range():
    @dataclasses.dataclass
    class Options:
        share: float = fastrl.option(0.4, "", high=1, tune=4)
        size: int = fastrl.option(3, "", low=1, tune=8)
        kind: str = fastrl.option("b", "", tune=["a", "b", "c"])

    found = [space._candidates(field, field.default, Options) for field in options.fields(Options).values()]
    assert found == [[0.1, 0.2, 0.4, 0.8], [1, 2, 3, 6, 12, 24], ["b", "a", "c"]]
