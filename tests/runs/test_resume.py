import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import fastrl
from fastrl import RunError, UsageError
from fastrl.runs import archive, evaluator, signals
from fastrl.runs.evaluate import Episodes
from fastrl.runs.folder import RunFolder
from fastrl.runs.metrics import read_metrics
from tests.toys import Counter, checkpoint, same_policy

SMALL_Q = {"warmup_steps": 200, "capacity": 700, "eval_every": 0, "report_every": 160}
RUNS = {
    "dqn": ("dqn", "CartPole-v1", 1600, SMALL_Q | {"normalize": True}),
    "rank": ("dqn", "CartPole-v1", 1600, SMALL_Q | {"replay": "rank", "entry": "td", "sort_every": 300}),
    "bootdqn": ("bootdqn", "Fruit-v0", 640, SMALL_Q | {"mask_probability": 0.5, "heads": 2, "eval_every": 160}),
    "trpo": ("trpo", "Pendulum-v1", 4096, {"batch_steps": 512}),
    "ppo": ("ppo", "Pendulum-v1", 4096, {"batch_steps": 512, "lr_halving": 1000}),
    "trpo-classic": ("trpo", "CartPole-v1", 4800, {"preset": "classic", "batch_steps": 600}),
    "sac": (
        "sac",
        "Pendulum-v1",
        1600,
        SMALL_Q | {"replay": "proportional", "replay_ratio": 6, "exploration_bonus": 1},
    ),
    "es": ("es", "CartPole-v1", 20_000, {"population": 16, "lr_decay": 0.9, "report_every": 1}),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_ends_with_the_same_bits(name):
    agent, env, steps, options = RUNS[name]
    whole = fastrl.train(agent, env, steps=steps, out="whole", quiet=True, **options)
    fastrl.train(agent, env, steps=steps // 2, out="halves", quiet=True, **options)
    halves = fastrl.resume("halves", steps=steps, quiet=True)
    assert same_policy("whole", "halves") and halves.summary["updates"] == whole.summary["updates"]
    for column in ("env_steps", "return_mean"):
        np.testing.assert_array_equal(read_metrics(halves.path)[column], read_metrics(whole.path)[column])


def test_speed_counts_only_the_steps_since_the_resume():
    first = fastrl.train("trpo", "Pendulum-v1", steps=20_480, eval_every=0, out="run", quiet=True)
    seconds = checkpoint("run")["loop"]["seconds"]["train"]
    summary = fastrl.resume("run", steps=22_528, quiet=True).summary
    assert summary["steps_per_second"] == pytest.approx(2048 / (summary["train_seconds"] - seconds))
    assert summary["env_steps"] - first.summary["env_steps"] == 2048


@pytest.mark.parametrize("backend", ["envpool", "gymnasium"])
def test_outside_envs_restart_their_episodes_and_the_seam_stays_out_of_replay(capsys, backend):
    fastrl.train("dqn", "MountainCar-v0", backend=backend, num_envs=2, steps=100, n_step=1, out="run", quiet=True)
    fastrl.resume("run", steps=200)
    assert "episodes restart" in capsys.readouterr().err
    storage = checkpoint("run")["agent"]["replay"]["storage"]
    slots = storage["drawable"].nonzero()[:, 0]
    (position, _), (next_position, next_speed) = storage["frame"][slots].T, storage["frame"][slots + 2].T
    assert len(slots) == 200 and (next_position - position - next_speed).abs().max() < 1e-6


def test_resume_refuses_what_it_cannot_do():
    fastrl.train("dqn", "CartPole-v1", steps=32, capacity=100_000, out="run", quiet=True)
    for path, options, message in [
        ("run", {}, r"has finished, at step 32 and \d+\.\d s"),
        ("run", {"steps": 16}, "has finished"),
        ("run", {"gamma": 0.1}, "not gamma"),
        ("nowhere", {}, "holds no run"),
    ]:
        with pytest.raises(UsageError, match=message):
            fastrl.resume(path, **options)
    with RunFolder(Path("run")), pytest.raises(UsageError, match="Another process"):
        fastrl.resume("run", steps=64)
    config = Path("run/config.toml")
    config.write_text(config.read_text().replace("capacity = 100000", "capacity = 5000"))
    with pytest.raises(UsageError, match="capacity"):
        fastrl.resume("run", steps=64)


def test_a_run_without_its_checkpoint_is_left_alone():
    fastrl.train("dqn", "CartPole-v1", steps=32, out="run", quiet=True)
    Path("run/checkpoint.safetensors").unlink()
    with pytest.raises(UsageError, match="has no checkpoint"):
        fastrl.resume("run", steps=64)
    assert read_metrics(Path("run"))["env_steps"] == [32]


def test_a_run_stopped_in_its_last_evaluation_can_be_completed(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(evaluator, "evaluate", lambda *_: signal.raise_signal(signal.SIGINT))
        fastrl.train("dqn", "CartPole-v1", steps=32, out="run", quiet=True)
    summary = fastrl.resume("run", quiet=True).summary
    assert summary["env_steps"] == 32 and summary["eval_return"] > 2


def test_the_best_policy_is_kept_beside_the_latest(monkeypatch):
    scores = iter([1.0, 9.0, 2.0, 7.0])  # the last is that of the best policy on fresh episodes
    with monkeypatch.context() as patch:
        patch.setattr(evaluator, "evaluate", lambda *_: Episodes(np.array([next(scores)]), {}))
        run = fastrl.train("dqn", "CartPole-v1", steps=4800, eval_every=1600, eval_episodes=1, quiet=True)
    assert (run.summary["best_eval_return"], run.summary["eval_return"]) == (7, 2)
    then = fastrl.train("dqn", "CartPole-v1", steps=3200, eval_every=0, quiet=True)
    assert fastrl.load(run.path, best=True).actor.online.params.equal(fastrl.load(then.path).actor.online.params)


@pytest.mark.parametrize("damage", ["truncated", "empty", "foreign", "pickle", "newer"])
@pytest.mark.parametrize("name", ["policy", "checkpoint"])
def test_a_file_that_cannot_be_read_is_named(monkeypatch, damage, name):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "FORMAT", archive.FORMAT + (damage == "newer"))
        fastrl.train("dqn", "CartPole-v1", steps=32, out="run", quiet=True)
    file = Path("run", f"{name}.safetensors")
    if damage in ("truncated", "empty"):
        file.write_bytes(file.read_bytes()[: -9 if damage == "truncated" else 0])
    elif damage != "newer":
        (save_file if damage == "foreign" else torch.save)({"weight": torch.ones(3)}, file)
    with pytest.raises(UsageError, match=f"{name}.safetensors .*(not a fastrl|Upgrade)"):
        fastrl.load("run") if name == "policy" else fastrl.resume("run", steps=64)


@pytest.mark.parametrize("damage", ["truncated", "foreign", "missing"])
def test_a_lost_best_policy_does_not_block_a_resume_and_is_replaced(recwarn, damage):
    options = {"steps": 64, "num_envs": 2, "batch_steps": 32, "hidden": 8, "quiet": True}
    best = fastrl.train("ppo", lambda: Counter(reward=5), out="run", **options).path / "best.safetensors"
    best.unlink()
    if damage != "missing":
        best.write_bytes(b"\0" * 100) if damage == "truncated" else save_file({"weight": torch.ones(3)}, best)
    assert fastrl.resume("run", env=Counter, steps=128, quiet=True).summary["best_eval_return"] == 3
    assert fastrl.load("run", best=True).act([0.0]) in (0, 1)
    assert any("best.safetensors" in str(warning.message) for warning in recwarn) == (damage != "missing")


def test_a_full_disk_leaves_the_last_checkpoint():
    options = {"report_every": 160, "eval_every": 0, "quiet": True}
    fastrl.train("dqn", "CartPole-v1", steps=1600, out="run", **options)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # writes past it fail, as on a full disk
    try:
        with pytest.raises(RunError, match=r"Cannot write .*checkpoint"):
            fastrl.resume("run", steps=3200, quiet=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoint("run")["agent"]["env"]["steps"] == 1600 and not list(Path("run").glob(".partial*"))
    run = fastrl.resume("run", steps=3200, quiet=True)
    assert read_metrics(run.path)["env_steps"] == list(range(160, 3201, 160))


def wait_for(path, process):
    while not Path(path).exists():
        assert process.poll() is None
        time.sleep(0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "flags"), [(signal.SIGINT, ""), *((number, "--subprocesses") for number in signals.TERMINATIONS)]
)
def test_a_signal_saves_and_exits_cleanly(number, flags):
    words = f"-m fastrl train dqn --env CartPole-v1 --num-envs 2 --seconds 100 {flags} --out".split()
    pipes = {"stderr": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *words, "my run"], start_new_session=True, **pipes) as process:
        wait_for("my run/metrics.csv", process)
        os.killpg(process.pid, number)  # as a terminal does
        errors = process.communicate(timeout=60)[1]
    summary = json.loads(Path("my run/summary.json").read_text())
    assert process.returncode == 0 and "fastrl resume 'my run'" in errors and "Traceback" not in errors
    assert summary["stopped_by"] == "signal" and checkpoint("my run")["agent"]["env"]["steps"] == summary["env_steps"]


def test_in_python_ctrl_c_saves_and_is_then_raised():
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        fastrl.train("dqn", "CartPole-v1", out="run", quiet=True, callback=lambda _: signal.raise_signal(signal.SIGINT))
    assert checkpoint("run")["agent"]["env"]["steps"] > 0
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.skipif(signal.SIGHUP not in signals.STOPS, reason="under nohup")
def test_hangups_reach_the_usual_handler_only_after_the_save():
    saved = []
    usual = signal.signal(signal.SIGHUP, lambda *_: saved.append(Path("run/checkpoint.safetensors").exists()))

    def hang_up_twice(_):
        signal.raise_signal(signal.SIGHUP)
        signal.raise_signal(signal.SIGHUP)

    try:
        with pytest.raises(KeyboardInterrupt):
            fastrl.train("dqn", "CartPole-v1", out="run", quiet=True, callback=hang_up_twice)
    finally:
        signal.signal(signal.SIGHUP, usual)
    assert saved == [True]


def test_under_nohup_a_hangup_does_not_stop_a_run():
    script = "import signal; from fastrl.runs.signals import STOPS; assert signal.SIGHUP not in STOPS"
    subprocess.run(["nohup", sys.executable, "-c", script], check=True, capture_output=True)


KILLED_AGAIN_AND_AGAIN = """
import os, random, signal, time, fastrl
from pathlib import Path
options = dict(steps=48_000, checkpoint_every=320, report_every=80, eval_every=0, threads=1, quiet=True)
fastrl.train("dqn", "CartPole-v1", out="whole", **options | dict(checkpoint_every=0))  # children inherit its kernels
moments = random.Random(0)
for kill in range(24):
    reader, writer = os.pipe()
    if not (child := os.fork()):
        tell = lambda row: not os.write(writer, b".")
        if kill:
            fastrl.resume("run", threads=1, quiet=True, callback=tell)
        else:
            fastrl.train("dqn", "CartPole-v1", out="run", callback=tell, **options)
        os._exit(0)
    os.close(writer)
    for _ in range(moments.randrange(1, 12)):
        assert os.read(reader, 1)
    time.sleep(moments.uniform(0, 0.02))
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    if Path("run/checkpoint.safetensors").exists():
        fastrl.load("run")
fastrl.resume("run", threads=1, quiet=True)
"""


@pytest.mark.slow
def test_a_run_killed_at_24_moments_ends_as_if_it_never_was():
    subprocess.run([sys.executable, "-c", KILLED_AGAIN_AND_AGAIN], check=True, timeout=200)
    assert same_policy("run", "whole") and read_metrics(Path("run"))["env_steps"] == list(range(80, 48_001, 80))
    assert {path.name for path in Path("run").iterdir()} == {path.name for path in Path("whole").iterdir()}
