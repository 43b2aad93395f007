import collections
import contextlib
import dataclasses
import json
import math
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

import fastrl
from fastrl.agents.trpo import presets as trpo
from fastrl.cli import main
from fastrl.config.values import read_file
from fastrl.runs.metrics import read_metrics
from fastrl.sweeps import cluster, local, plan
from fastrl.sweeps.job import HUNG, Job
from tests.toys import in_this_process, same_policy

FRAGILE = """
import os, time, gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

HOME = os.path.dirname(os.path.abspath(__file__))

class Fragile(CartPoleEnv):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def step(self, action):
        if self.fault == "crash":
            os._exit(7)
        if self.fault == "raise":
            raise OSError("the simulator fell over")
        if self.fault == "hang":
            os.mkdir(HOME + "/hanging")
            time.sleep(1000)
        return super().step(action)

gymnasium.register("Fragile-v0", Fragile, max_episode_steps=5)
"""


def statuses(folder):
    return {result["run"]: result["status"] for result in json.loads(Path(folder, "results.json").read_text())}


def steps_of(run):
    return json.loads(Path(run, "summary.json").read_text())["env_steps"]


def test_a_grid_names_its_runs():
    grid = plan.read_grid(
        ["env=ALE/Pong-v5", "hidden=[8,8],[4]", "n-step=1e1", "double=False", "env-kwargs.noop_max=3"]
    )
    jobs = plan.jobs("dqn", plan.SweepConfig(seeds=(5, 6), grid=grid), {"lr": 0.5})
    assert jobs[1].name == Path("env=ALE%2FPong-v5,hidden=8x8,n_step=10.0,double=false,noop_max=3/seed-6")
    wanted = {"hidden": [4], "n_step": 10, "double": False, "env_kwargs": {"noop_max": 3}, "lr": 0.5, "seed": 5}
    assert len(jobs) == 4 and jobs[2].table.items() >= wanted.items()


def test_a_sweep_runs_each_job_as_train_would_and_then_only_what_is_left(capsys):
    command = "sweep trpo --env Pendulum-v1 --steps 2048 --grid delta=0.01,0.02 --threads 2 --out s --seeds 0 1"
    main(command.split())
    assert capsys.readouterr().out.count("over 2 seed(s)") == 2 and set(statuses("s").values()) == {"finished"}
    assert read_file("s/delta=0.02/seed-1/config.toml")["threads"] == 1
    assert same_policy("s/delta=0.02/seed-1", fastrl.train("trpo", "Pendulum-v1", steps=2048, delta=0.02, seed=1).path)
    main(command.split())
    assert "0 of 4 runs to do" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main([*command.split(), "--gamma", "0.5"])
    assert "has gamma = 0.99" in capsys.readouterr().err
    main("plot s --out s.png".split())
    assert Path("s.png").stat().st_size > 5000


def test_added_seeds_join_the_earlier_ones_even_if_the_defaults_have_moved(monkeypatch):
    monkeypatch.setattr(local, "run", in_this_process)
    command = "sweep trpo --env Pendulum-v1 --steps 2048 --out s".split()
    main([*command, "--seeds", "0", "--grid", "delta=0.01"])
    monkeypatch.setitem(trpo.CONTINUOUS, "gamma", 0.5)
    main([*command, "--seeds", "1", "--grid", "delta=0.02"])
    main("resume s --steps 4096".split())
    assert [steps_of(Path("s", run)) for run in statuses("s")] == [4096] * 4
    with pytest.raises(SystemExit, match="2"):
        main([*command, "--grid", "gamma=0.9"])


def test_a_run_that_fails_or_crashes_does_not_stop_the_rest(capsys):
    Path("fragile.py").write_text(FRAGILE)
    with pytest.raises(SystemExit, match="1"):
        grid = "--grid env-kwargs.fault=crash,raise,none"
        main(f"sweep dqn --env fragile:Fragile-v0 --steps 32 --seeds 0 {grid} --jobs 1 --out s".split())
    assert list(statuses("s").values()) == ["failed", "failed", "finished"]
    errors = capsys.readouterr().err
    assert "2 of the 3 runs" in errors and "exit code 7" in errors and "fell over" in errors


@pytest.mark.slow
@pytest.mark.parametrize("pool", [local, cluster], ids=["local", "ray"])
def test_a_trial_that_hangs_in_its_env_is_killed_after_the_stop(monkeypatch, pool):
    monkeypatch.setattr("fastrl.sweeps.job._PATIENCE", 0.1)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    Path("stuck.py").write_text(FRAGILE)  # The fork server may still find another test's fragile.py.
    table = {"agent": "ppo", "env": "stuck:Fragile-v0", "env_kwargs": {"fault": "hang"}}
    job = Job(Path("trial"), table, is_trial=True)
    with contextlib.ExitStack() as stack:
        if pool is cluster:
            ray = pytest.importorskip("ray")
            stack.enter_context(ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=10**8))
        assert list(pool.run(collections.deque([job]), Path.cwd(), 1, 1, Path("hanging").exists)) == [(job, HUNG)]
    assert not dataclasses.replace(job, is_trial=False).hangs(told=-math.inf)


@pytest.mark.slow
def test_ctrl_c_saves_the_running_job_and_resume_finishes_the_sweep():
    words = "-m fastrl sweep trpo --env Pendulum-v1 --seconds 200 --seeds 0 1 --jobs 1 --out s".split()
    with subprocess.Popen([sys.executable, *words], start_new_session=True, stderr=subprocess.PIPE, text=True) as sweep:
        while not Path("s/seed-0/metrics.csv").exists():
            assert sweep.poll() is None
            time.sleep(0.01)
        os.killpg(sweep.pid, signal.SIGINT)
        errors = sweep.communicate(timeout=60)[1]
    assert sweep.returncode == 0 and "fastrl resume s" in errors and "Traceback" not in errors
    assert set(statuses("s").values()) == {"unfinished"} and not Path("s/seed-1").exists()
    total = steps_of("s/seed-0") + 2048
    main(f"resume s --steps {total}".split())
    assert set(statuses("s").values()) == {"finished"}
    assert read_metrics(Path("s/seed-0"))["env_steps"] == list(range(2048, total + 1, 2048))


@pytest.mark.slow
def test_a_run_saves_when_it_is_stopped_where_signals_between_processes_kill(monkeypatch):
    """That is so on Windows. The run never reports, so its callback cannot be what stops it."""
    monkeypatch.setattr(local, "_START_METHOD", "spawn")
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "terminate", multiprocessing.process.BaseProcess.kill)
    options = {"env": "Pendulum-v1", "seconds": 100, "eval_every": 0, "report_every": 10**12, "checkpoint_every": 2048}
    (job,) = plan.jobs("trpo", plan.SweepConfig(seeds=(0,)), options)
    has_begun = Path("s", job.name, "checkpoint.safetensors").exists
    assert list(local.run(collections.deque([job]), Path("s").absolute(), 1, 1, has_begun)) == [(job, None)]
    assert json.loads(Path("s", job.name, "summary.json").read_text())["stopped_by"] == "signal"


@pytest.mark.slow
def test_on_ray_no_run_on_a_gpu_gets_a_process_that_has_seen_other_cards(monkeypatch):
    class Probe(Job):
        def advance(self, *_):
            return f"{os.getpid()} {os.environ.get('CUDA_VISIBLE_DEVICES')}"

    ray = pytest.importorskip("ray")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    ray.init("local", num_cpus=1, num_gpus=1, include_dashboard=False, object_store_memory=10**8)  # no card is touched
    try:
        jobs = collections.deque(Probe(Path(str(number)), {}, gpu=number > 0) for number in range(3))
        processes, cards = zip(*(seen.split(" ") for _, seen in cluster.run(jobs, Path(), 1, 1, bool)), strict=True)
    finally:
        ray.shutdown()
    assert len(set(processes)) == 3 and cards[1:] == ("0", "0")


@pytest.mark.slow
def test_on_ray_folders_come_back_when_stopped_and_go_out_again_to_resume(monkeypatch):
    ray = pytest.importorskip("ray")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setattr(cluster, "_PIECE_BYTES", 10_000)
    monkeypatch.setenv("TMPDIR", scratch := tempfile.mkdtemp())  # the nodes' disk; Ray needs a short path
    head = ray.init("local", num_cpus=1, num_gpus=0, include_dashboard=False, object_store_memory=10**8)
    shutdown, address = ray.shutdown, head.address_info["gcs_address"]
    for name in ("init", "shutdown"):  # one connection serves both commands
        monkeypatch.setattr(ray, name, lambda *_, **__: None)

    def interrupt_once_a_run_has_begun():
        while not list(Path(scratch).glob("fastrl-*/run/metrics.csv")):
            time.sleep(0.05)
        signal.raise_signal(signal.SIGINT)

    try:
        with pytest.raises(fastrl.UsageError, match="no GPU"), cluster.connected(address, 1, gpu=True):
            pass
        threading.Thread(target=interrupt_once_a_run_has_begun, daemon=True).start()
        main(f"sweep trpo --env Pendulum-v1 --seconds 100 --eval-every 0 --seeds 0 1 --ray {address} --out s".split())
        assert set(statuses("s").values()) == {"unfinished"}
        total = max(steps_of(run) for run in Path("s").glob("seed-*")) + 2048
        main(f"resume s --steps {total}".split())
    finally:
        shutdown()
        shutil.rmtree(scratch, ignore_errors=True)
    assert set(statuses("s").values()) == {"finished"}
    for seed in (0, 1):
        assert same_policy(f"s/seed-{seed}", fastrl.train("trpo", "Pendulum-v1", steps=total, seed=seed).path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seeds 1 1", "different numbers"),
        ("--seed 1", "from --seeds"),
        ("--grid sigma=0.1,-1", "sigma must be above 0"),
        ("--grid sigam=1", "Did you mean sigma"),
        ("--grid sigma=0.1, 0.2", "no spaces"),
        ("--grid sigma=0.1,1e-1", "repeats"),
        ("--grid net=conv-lstm", "conv-lstm"),
        ("--device cpu --precision tf32", "needs a GPU"),
        ("--jobs 3 --threads 2", "the budget is 2"),
        ("--ray 127.0.0.1", "HOST:PORT"),
    ],
)
def test_a_mistake_stops_the_sweep_before_any_run(capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        main(f"sweep es --env CartPole-v1 {flags}".split())
    assert message in capsys.readouterr().err and not list(Path().iterdir())
