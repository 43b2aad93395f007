import dataclasses
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
from pathlib import Path

import cloudpickle
import pytest

import fastrl
from fastrl.cli import main
from fastrl.config.values import parse
from fastrl.sweeps import local
from fastrl.sweeps.job import HUNG
from fastrl.tuning import space, winner
from fastrl.views.plot import find_runs
from tests.toys import in_this_process, same_policy

WORDS = "tune --env Pendulum-v1 --agents ppo --env-kwargs max_episode_steps=20 --no-stagger --out best --threads 1"
LOCK = threading.Lock()


@pytest.fixture
def _here(monkeypatch):
    monkeypatch.setattr(local, "preload", bool)
    monkeypatch.setattr(local, "run", in_this_process)


@pytest.mark.usefixtures("_here")
def test_the_winner_is_a_run_with_a_fresh_score_that_its_command_repeats(capsys):
    main([*WORDS.split(), "--seconds", "1"])
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    summary, legs = json.loads(Path("best/summary.json").read_text()), json.loads(Path("best/trials.json").read_text())
    assert summary["eval_return"] == fastrl.evaluate("best")["eval_return"]
    assert summary["eval_return"] not in [leg["eval_return"] for leg in legs["legs"]]
    assert Path("best/tune.png").exists() and Path("best/curve.png").exists() and len(find_runs(["best"])) == 1
    main([*command[1:], "--out", "again", "--quiet"])
    assert same_policy("best", "again")

    with pytest.raises(fastrl.UsageError, match="has env = 'Pendulum-v1'"):
        fastrl.tune("MountainCarContinuous-v0", agents="ppo", out="best")
    assert "hidden" not in space.spaces(["ppo"], {"env": "Pendulum-v1", "init": "best"}, here=True)["ppo"].candidates
    fastrl.resume("best", steps=summary["env_steps"] + 1, quiet=True)
    Path("best/summary.json").write_text(json.dumps(summary))  # as if that run had been killed after a checkpoint
    with pytest.raises(SystemExit):
        main([*WORDS.split(), "--seconds", "100"])
    assert "no longer among its search's trials" in capsys.readouterr().err and Path("best/config.toml").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"steps": 10}, "takes no steps"),
        ({"gama": 0.9}, "Did you mean gamma"),
        ({"agents": ["ppp"]}, "Did you mean ppo"),
        ({"seconds": 0}, "seconds must be above 0"),
        ({"population": 3}, "population must be even"),
        ({"agents": "ppo", "net": lambda *_, lock=LOCK: None}, "net cannot be sent: cannot pickle"),
    ],
)
@pytest.mark.usefixtures("_here")
def test_a_mistake_is_refused_before_any_folder_is_made(options, words):
    with pytest.raises(fastrl.UsageError, match=words):
        fastrl.tune("CartPole-v1", **options)
    assert not Path("runs").exists()


@pytest.mark.parametrize("name", ["trials/2024-01", "tensorboard/mine", "trials.json"])
@pytest.mark.usefixtures("_here")
def test_the_users_own_files_are_not_replaced(name):
    Path("mine", name).mkdir(parents=True)
    with pytest.raises(fastrl.UsageError, match="which a search would replace"):
        fastrl.tune("Pendulum-v1", 1, agents="ppo", out="mine")
    assert Path("mine", name).exists()


@pytest.mark.usefixtures("_here")
def test_the_winner_is_scored_without_the_arguments_for_training():
    envs = {"env_kwargs": {"max_episode_steps": 2}, "eval_env": "CartPole-v1", "eval_episodes": 5}
    assert fastrl.tune("CartPole-v1", 0.1, agents="ppo", threads=1, quiet=True, **envs).summary["eval_return"] > 7


def test_options_that_are_pickled_by_value_keep_their_defaults():
    sent = cloudpickle.loads(cloudpickle.dumps(dataclasses.make_dataclass("Options", [("size", int, 3)])))
    assert dataclasses.fields(sent)[0].default_factory is dataclasses.MISSING


@pytest.mark.parametrize("value", [1, -0.5, "1", "true", "a b", "it's", "", None, [1, "x"], (1, 2), {"a": 1}])
def test_the_command_gives_the_env_the_same_arguments(value):
    found = parse(winner._text(value))
    assert (found, type(found)) == (value, type(value))


SCRIPT = """
import os, gymnasium, fastrl
from gymnasium.envs.classic_control import CartPoleEnv

class Fragile(CartPoleEnv):
    def step(self, action):
        if not os.path.exists("crashed"):
            open("crashed", "w").close()
            os._exit(7)
        return super().step(action)

print("The script ran.")
gymnasium.register("Fragile-v0", "__main__:Fragile", max_episode_steps=5)
best = fastrl.tune("Fragile-v0", seconds=1, agents=["ppo", "es"], threads=1, out="best")
print(best.summary["eval_return"])
"""


@pytest.mark.slow
def test_a_script_needs_no_guard_and_a_crash_costs_one_trial():
    Path("script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=200, check=True)
    assert done.stdout.split("\n") == ["The script ran.", "5.0", ""]
    assert "Trial 0 of ppo failed: Its process died, with exit code 7." in done.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only there do the workers come from a fork server.")
def test_ctrl_c_while_the_workers_start_stops_it_cleanly():
    command = [sys.executable, "-m", "fastrl", *WORDS.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        assert process.stderr.readline().startswith("Tuning")
        os.killpg(process.pid, signal.SIGINT)
        said = process.stderr.read()
    assert "To go on: fastrl resume best" in said and "Traceback" not in said and "failed" not in said


@pytest.mark.usefixtures("_here")
def test_a_trial_that_is_killed_after_ctrl_c_has_not_failed(monkeypatch):
    def slow_to_stop(waiting, *_):
        signal.raise_signal(signal.SIGINT)
        yield waiting.popleft(), HUNG

    monkeypatch.setattr(local, "run", slow_to_stop)
    main(WORDS.split())
    assert json.loads(Path("best/trials.json").read_text())["legs"] == []


@pytest.mark.slow
@pytest.mark.usefixtures("_here")
def test_a_search_is_stopped_and_resumed(monkeypatch, capsys):
    def interrupted(waiting, home, *_):
        yield next(in_this_process(waiting, home))
        os.kill(os.getpid(), signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(local, "run", interrupted)
        main([*WORDS.split(), "--seconds", "100"])
    assert "To go on: fastrl resume best" in capsys.readouterr().err and not Path("best/config.toml").exists()
    with pytest.raises(fastrl.UsageError, match="Its search has not ended"):
        fastrl.resume("best")
    first = json.loads(Path("best/trials.json").read_text())
    main(["resume", "best", "--seconds", str(first["wall_seconds"] + 2)])
    assert json.loads(Path("best/trials.json").read_text())["legs"][0] == first["legs"][0]
    assert fastrl.load("best").settings["stagger"] is False
