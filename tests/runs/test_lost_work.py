"""A run never loses what it has learned, and never changes without saying so."""

import datetime
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from gymnasium import spaces

import fastrl
from fastrl import UsageError
from fastrl.cli import main
from fastrl.config import values
from fastrl.runs import evaluator
from fastrl.runs.loop import Loop
from fastrl.runs.metrics import read_metrics
from tests.toys import Counter, checkpoint, same_policy

BRIEF = {"steps": 64, "num_envs": 2, "batch_steps": 32, "hidden": 8, "quiet": True}


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_a_diverged_run_keeps_its_last_healthy_files_and_resumes_with_a_lower_rate():
    options = {"warmup_steps": 64, "hidden": 8, "loss": "squared", "quiet": True}
    fastrl.train("dqn", "CartPole-v1", steps=320, out="run", **options)
    before = contents("run")
    with pytest.raises(fastrl.Diverged, match="checkpoint at step 320"):
        fastrl.resume("run", steps=3200, lr=1e30, quiet=True)
    assert all(contents("run")[name] == before[name] for name in ("checkpoint.safetensors", "policy.safetensors"))
    fastrl.resume("run", steps=640, lr=tomllib.loads(before["config.toml"].decode())["lr"], quiet=True)
    assert same_policy("run", fastrl.train("dqn", "CartPole-v1", steps=640, **options).path)


def test_resume_never_starts_again_over_a_trained_policy():
    fastrl.train("trpo", Counter, out="run", **BRIEF)
    for name in ("checkpoint.safetensors", "summary.json"):
        Path("run", name).unlink()
    before = contents("run")
    with pytest.raises(UsageError, match="new --out"):
        fastrl.resume("run", env=Counter, steps=128)
    assert contents("run") == before


@pytest.mark.parametrize(
    "change", [{"observation_space": spaces.Box(0, 1000, (2,))}, {"action_space": spaces.Discrete(2, start=1)}]
)
def test_an_env_with_other_spaces_is_refused_and_nothing_is_written(change):
    fastrl.train("trpo", Counter, out="run", **BRIEF)
    before = contents("run")
    with pytest.raises(UsageError, match="has changed since"):
        fastrl.resume("run", env=type("Counter", (Counter,), change), steps=128)
    assert contents("run") == before


def test_with_another_reward_the_best_policy_is_judged_again():
    assert fastrl.train("trpo", lambda: Counter(reward=5), out="run", **BRIEF).summary["best_eval_return"] == 15
    assert fastrl.resume("run", env=Counter, steps=128, quiet=True).summary["best_eval_return"] == 3


def test_every_kind_of_value_survives_config_toml():
    kwargs = {"none": None, "tuple": (1, None), "keys": {1: {2}}, "path": Path("a"), "day": datetime.date(2020, 1, 2)}
    kwargs |= {"text": "FALSE", "$none": 1, "array": np.float32([[1, 2]])}
    text = tomli_w.dumps(values.to_table({"env_kwargs": kwargs}))
    np.testing.assert_equal(values.from_table(tomllib.loads(text))["env_kwargs"], kwargs)
    words = ["FALSE", "None", "1e3", "(1,2)", "a#b", "'7'", "8x8"]
    assert list(map(values.parse, words)) == [False, None, 1000, (1, 2), "a#b", "7", "8x8"]


@pytest.mark.parametrize("shape", [(0,), (1,), (3, 2)])
def test_a_table_with_named_columns_survives_config_toml(shape):
    table = np.ones(shape, [("day", "U3"), ("price", "f4"), ("open", "?"), ("stock", "i2", (2,))])
    text = tomli_w.dumps(values.to_table({"table": table, "objects": np.ones(1, "O,f8")}))
    read = values.from_table(tomllib.loads(text))
    np.testing.assert_array_equal(read["table"], table, strict=True)
    assert values.holds_code(read["objects"])


def test_settings_mean_what_the_user_meant_also_after_a_resume(monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    Path("c.toml").write_text('out = "~/x"\nbackend = "gymnasium"\nenv = "FrozenLake-v1"\neval-episodes = 1')
    flags = "--config c.toml --env-kwargs map_name=None is_slippery=FALSE --steps 32 --batch-steps 32 --num-envs 1"
    main(f"train trpo {flags}".split())
    main("resume ~/x --steps 64".split())
    policy = fastrl.load("home/x")
    assert policy.settings["env_kwargs"] == {"map_name": None, "is_slippery": False} and not Path("~").exists()
    assert policy.spec.shape == (64,)  # the random map of None, and not the usual one of 16 cells


def test_a_run_stopped_in_an_evaluation_makes_those_of_an_unbroken_one(monkeypatch):
    options = {"steps": 960, "warmup_steps": 64, "eval_every": 320, "heads": 2, "hidden": 8, "quiet": True}
    whole = fastrl.train("bootdqn", "CartPole-v1", **options)
    loops, evaluate, run = [], evaluator.evaluate, Loop.run

    def stopped_in_the_second(*args):
        if loops[0].agent.env.steps == 640:
            loops[0].interrupt()
        return evaluate(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "run", lambda self, *args: (loops.append(self), run(self, *args)))
        patch.setattr(evaluator, "evaluate", stopped_in_the_second)
        fastrl.train("bootdqn", "CartPole-v1", out="run", **options)
    assert checkpoint("run")["agent"]["env"]["steps"] == 640
    resumed = fastrl.resume("run", quiet=True)
    for column in ("env_steps", "eval_return", "loss"):
        np.testing.assert_array_equal(read_metrics(resumed.path)[column], read_metrics(whole.path)[column])
    assert same_policy("run", whole.path)


def test_runs_in_two_threads_equal_the_same_runs_alone():
    def train(seed):
        options = {"hidden": [512, 512], "steps": 160, "warmup_steps": 64, "eval_episodes": 1, "threads": 1}
        return fastrl.train("dqn", "CartPole-v1", seed=seed, quiet=True, **options).path

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(train, (1, 2)))
    assert all(same_policy(path, train(seed)) for seed, path in enumerate(together, 1))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train dqn --eval-episodes 1e11", "eval_episodes must be at most"),
        ("train dqn --batch-size 100000 --capacity 100000 --hidden 100000", "GB"),
        (f"sweep dqn --grid {' '.join(f'{key}={list(range(1, 21))}'.replace(' ', '') for key in 'abcdef')}", "runs"),
    ],
)
def test_a_request_that_would_fail_late_is_refused_before_any_work(capsys, command, message):
    with pytest.raises(SystemExit, match="2"):
        main([*command.replace("[", "").replace("]", "").split(), "--env", "CartPole-v1"])
    assert message in capsys.readouterr().err and not list(Path().iterdir())


def test_metrics_that_a_spreadsheet_has_saved_are_read_or_refused_before_training():
    fastrl.train("trpo", Counter, out="run", **BRIEF)
    text = (file := Path("run/metrics.csv")).read_text()
    file.write_text(text.replace(",", ";"))
    before = contents("run")
    with pytest.raises(UsageError, match=r"metrics\.csv lacks the comma-separated"):
        fastrl.resume("run", env=Counter, steps=128)
    assert contents("run") == before
    file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_metrics(fastrl.resume("run", env=Counter, steps=96, quiet=True).path)["env_steps"] == [32, 64, 96]


def test_a_budget_that_ends_before_the_first_update_warns_even_when_quiet():
    with pytest.warns(UserWarning, match="Nothing was learned.*--steps"):
        fastrl.train("dqn", "CartPole-v1", steps=32, quiet=True)
