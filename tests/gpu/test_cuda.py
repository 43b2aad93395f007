import numpy as np
import pytest
import torch

import fastrl
from fastrl.backend import Backend, machine
from fastrl.backend.graphs import Graphs
from fastrl.envs.adapters import pool
from fastrl.nets.optim import Optimizer
from fastrl.replay import buffer
from fastrl.seeding import Stream
from tests.gpu.common import ATARI, CASES, make, trained_state
from tests.toys import torch_path

pytestmark = pytest.mark.cuda
CUDA = torch.device("cuda")


@pytest.fixture(params=[*CASES, "atari"])
def case(request):
    if request.param == "atari" and not pool.library():
        pytest.skip("envpool is not installed")
    with machine.gpu_settings(CUDA, "float32"):
        yield CASES.get(request.param, ATARI)


def test_captured_equals_eager(case):
    eager, captured = (trained_state(make(case, "cuda", Graphs(capture))) for capture in (False, True))
    torch.testing.assert_close(captured, eager, atol=1e-3, rtol=0)


def test_the_gpu_agrees_with_the_cpu(case):
    iterations = 8 if case[0].endswith("dqn") else 2
    on_gpu = trained_state(make(case, "cuda", Graphs()), iterations)
    with torch_path():
        on_cpu = trained_state(make(case, "cpu", Graphs()), iterations)
    torch.testing.assert_close(on_gpu, on_cpu, atol=5e-3, rtol=0, check_device=False)


@pytest.mark.parametrize("name", ["dqn", "trpo", "es"])
def test_compiled_equals_eager(name):
    eager, compiled = (trained_state(make(CASES[name], "cuda", Graphs(compile=on)), 8) for on in (False, True))
    torch.testing.assert_close(compiled, eager, atol=5e-3, rtol=0)


def test_a_replay_on_the_host_changes_nothing(monkeypatch):
    resident = trained_state(make(CASES["dqn-rank"], "cuda", Graphs()))
    monkeypatch.setattr(buffer, "fits_on", lambda *_: False)
    torch.testing.assert_close(
        trained_state(make(CASES["dqn-rank"], "cuda", Graphs(True))), resident, atol=1e-3, rtol=0
    )


def test_noise_and_schedules_stay_live_under_replay():
    stream, optimizer = (
        Stream(0, Backend.of(CUDA)),
        Optimizer("adam", *torch.ones(2, 3, device=CUDA), Backend.of(CUDA), lr=0.1),
    )
    step = Graphs(capture=True)(lambda: optimizer.step() or stream.normal(1))
    assert 0.9 < np.std([float(step()) for _ in range(1000)]) < 1.1
    before = optimizer.params.clone()
    optimizer.lr.fill_(0)
    step()
    assert optimizer.params.equal(before)


def test_noise_is_the_cpus():
    on_gpu, on_cpu = (fastrl.noise.fill_normal(torch.empty(9999, device=where), 7, 33) for where in ("cuda", "cpu"))
    torch.testing.assert_close(on_gpu.cpu(), on_cpu, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("agent", "env", "score", "steps"),
    [
        ("dqn", "CartPole-v1", 475, 200_000),
        ("bootdqn", "Fruit-v0", 0.95, 20_000),
        ("trpo", "Pendulum-v1", -200, 300_000),
        ("es", "CartPole-v1", 475, 2_000_000),
    ],
)
def test_learns_and_moves_between_devices(agent, env, score, steps):
    run = fastrl.train(agent, env, device="cuda", cuda_graphs=True, target_return=score, steps=steps, quiet=True)
    assert run.summary["reached_target"]
    obs = np.zeros((2, *fastrl.load(run.path).spec.shape), np.float32)
    assert fastrl.load(run.path).act(obs).shape == fastrl.load(run.path, device="cuda").act(obs).shape
    for device in ("cpu", "cuda"):
        total = run.summary["env_steps"] + 500
        run = fastrl.resume(run.path, device=device, cuda_graphs=False, steps=total, quiet=True)
        assert run.summary["device"] == device and run.summary["env_steps"] >= total
