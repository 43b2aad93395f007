"""Agents with `device="cuda"`: on the emulated GPU, and again on a real one if there is one."""

import numpy as np
import pytest
import torch

import fastrl
from fastrl.backend import Backend, machine
from fastrl.cuda import launch
from fastrl.envs.adapters import pool
from fastrl.nets.optim import Optimizer
from fastrl.replay import buffer
from fastrl.runs import archive
from fastrl.runs.metrics import read_metrics
from fastrl.seeding import Stream
from tests.gpu.common import CASES, FEATURES, KNOWN_READ_BACKS, make, on_host, replays, trained_state
from tests.gpu.emulation import emulated_gpu

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*as it is uncompiled", "error:This line waits", "error:A Triton kernel"
)
CUDA = torch.device("cuda")
ALL_CASES = CASES | FEATURES


def case_of(name):
    if name.startswith("atari") and not pool.library():
        pytest.skip("envpool is not installed")
    return ALL_CASES[name]


def iterations_for(name):
    return 14 if replays(case_of(name)[0]) else 5


@pytest.mark.parametrize("name", ALL_CASES)
def test_graphs_and_the_order_of_rows_change_no_bit_and_no_read_back_is_hidden(gpu, name):
    with machine.gpu_settings(CUDA, "float32"):
        plain, captured = (make(case_of(name), "cuda", capture) for capture in (False, True))
        if gpu:
            gpu.may_read_back = KNOWN_READ_BACKS
        shuffled = trained_state(captured, iterations_for(name))
        if gpu:
            gpu.order = None
        in_order = trained_state(plain, iterations_for(name))
    if gpu:
        gpu.may_read_back = None
        assert gpu.replays or name in ("es-host-env", "es-tensor-env")  # whose batches shrink as episodes end
    torch.testing.assert_close(*on_host((shuffled, in_order)), atol=0, rtol=0)


@pytest.mark.parametrize("name", [name for name in ALL_CASES if "bf16" not in name and "tensor" not in name])
def test_the_gpu_gives_the_cpus_weights_and_reports(gpu, name):
    more = {"replay": "uniform"} if "atari" in name else {}  # priorities on the host lag by an iteration
    with machine.gpu_settings(CUDA, "float32"):
        agents = [make(case_of(name), device, capture=True, **more) for device in ("cuda", "cpu")]
        found = [(on_host(trained_state(agent, iterations_for(name))), agent.metrics()) for agent in agents]
    tolerance = 1e-3 if gpu else 1e-2
    torch.testing.assert_close(found[0][0], found[1][0], atol=tolerance, rtol=tolerance)
    assert found[0][1] == pytest.approx(found[1][1], abs=tolerance, rel=10 * tolerance, nan_ok=True)


@pytest.mark.gpu_check
@pytest.mark.parametrize("name", ["dqn", "ppo", "es"])
def test_programs_that_assume_their_sizes_give_the_same_weights(name):
    found = []
    for specializes in (True, False):
        launch._program.cache_clear()
        with emulated_gpu() as gpu:
            gpu.specializes = specializes
            found.append(on_host(trained_state(make(CASES[name], "cuda"), 7 if name == "dqn" else 2)))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["dqn", "trpo-discrete", "ppo", "es", "es-low-rank"])
def test_tritons_kernels_give_the_cpus_weights(gpu, name):
    iterations = 7 if name == "dqn" else 1
    with machine.gpu_settings(CUDA, "auto"):
        found = [
            on_host(trained_state(make(CASES[name], device, True, True), iterations)) for device in ("cuda", "cpu")
        ]
    assert not gpu or gpu.triton_calls
    torch.testing.assert_close(*found, atol=1e-4 if gpu else 0.05, rtol=1e-4 if gpu else 0.05)


@pytest.mark.gpu_check
@pytest.mark.parametrize(
    "name", ["dqn", "dqn-rank", "dqn-impala", "bootdqn", "trpo", "ppo-multi-discrete", "ppo-memory", "sac", "sac-twin"]
)
def test_an_iteration_is_one_graph_and_reads_nothing_back(name):
    with emulated_gpu() as gpu:
        agent = make(CASES[name] if name in CASES else FEATURES[name], "cuda", capture=True)
        trained_state(agent, 30 if replays(ALL_CASES[name][0]) else 4)
        gpu.clear()
        trained_state(agent, 5)
        assert gpu.replays == 5 and not gpu.read_backs


@pytest.mark.parametrize("name", ["dqn", "dqn-rank", "atari-bf16", "bootdqn-host-env", "dqn-tensor-env"])
def test_a_replay_that_does_not_fit_stays_on_the_host(gpu, monkeypatch, name):
    options = {"prior_scale": 1} | ({} if name == "dqn-rank" else {"replay": "proportional"})
    fitting = trained_state(make(case_of(name), "cuda", **options), 12)
    monkeypatch.setattr(buffer, "fits_on", lambda *_: False)
    apart = trained_state(make(case_of(name), "cuda", True, **options), 12)
    torch.testing.assert_close(*on_host((apart, fitting)), atol=1e-4 if gpu else 2e-2, rtol=0)


def test_noise_and_schedules_stay_live_under_replay(gpu):
    backend = Backend.of(CUDA, capture=True)
    stream, optimizer = Stream(0, backend), Optimizer("adam", *torch.ones(2, 3, device=CUDA), lr=0.1)
    step = backend.graphs(lambda: optimizer.step() or stream.normal(1))
    assert 0.85 < np.std([float(step()) for _ in range(300)]) < 1.15
    before = optimizer.params.clone()
    optimizer.lr.fill_(0)
    step()
    assert optimizer.params.equal(before) and float(before[0]) == pytest.approx(-29, rel=1e-3)


def test_new_inputs_reach_a_graph_and_other_shapes_go_round_it(gpu):
    double = Backend.of(CUDA, capture=True).graphs(lambda x, _: 2 * x)
    inputs = [torch.full((size,), float(n), device=CUDA) for n, size in enumerate([2] * 6 + [3, 2])]
    assert all(double(x, None).equal(2 * x) for x in inputs) and (not gpu or gpu.replays == 4)


def test_a_function_that_waits_for_the_gpu_runs_without_a_graph_and_is_named(gpu):
    scaled = Backend.of(CUDA, capture=True).graphs(lambda x: x / x.max().item())
    with pytest.warns(UserWarning, match="waits for the GPU") as heard:
        assert all(scaled(torch.full((2,), n + 1.0, device=CUDA)).tolist() == [1, 1] for n in range(6))
    assert [warning.filename for warning in heard] == [__file__]


def test_noise_is_the_cpus(gpu):
    on_gpu, on_cpu = (fastrl.noise.fill_normal(torch.empty(9999, device=where), 7, 33) for where in ("cuda", "cpu"))
    torch.testing.assert_close(on_gpu.cpu(), on_cpu, atol=1e-5, rtol=0)


def short_run(name, gpu, **more):
    """The interpreter would make Triton's kernels most of the time."""
    agent, env, options = case_of(name)
    common = {"eval_episodes": 3, "eval_every": 96, "device": "cuda", "triton": not gpu, "quiet": True}
    return fastrl.train(agent, env, **options | common | more)


@pytest.mark.parametrize(
    "name", ["dqn", "dqn-rank", "dqn-impala", "bootdqn-compiled-env", "trpo", "ppo-multi-discrete", "es", "sac"]
)
def test_a_run_resumes_exactly(gpu, name):
    whole, half = short_run(name, gpu, steps=384), short_run(name, gpu, steps=192)
    resumed = fastrl.resume(half.path, env=case_of(name)[1], steps=384, quiet=True)
    actors = [
        archive.load(run.path / "checkpoint.safetensors", "checkpoint")["agent"]["actor"] for run in (whole, resumed)
    ]
    torch.testing.assert_close(*actors, atol=0, rtol=0)
    assert whole.summary["eval_return"] == resumed.summary["eval_return"]
    assert read_metrics(whole.path)["return_mean"][-1] == read_metrics(resumed.path)["return_mean"][-1]


@pytest.mark.parametrize(
    "name", ["dqn-rank", "bootdqn-compiled-env", "atari-bf16", "trpo", "ppo-compiled-env", "es", "sac"]
)
def test_a_whole_run_moves_between_devices(gpu, name):
    run = short_run(name, gpu, steps=24 if "atari" in name else 200)
    on_cpu, on_gpu = (fastrl.load(run.path, device=device) for device in ("cpu", "cuda"))
    obs = np.zeros((2, *on_cpu.spec.shape), on_cpu.spec.dtype)
    mask = {"action_mask": np.ones((2, on_cpu.spec.action_size), bool)} if on_cpu.spec.masked else {}
    assert on_cpu.act(obs, **mask).shape == on_gpu.act(obs, **mask).shape
    for device in ("cpu", "cuda"):
        before = run.summary
        run = fastrl.resume(run.path, env=case_of(name)[1], device=device, steps=before["env_steps"] + 16, quiet=True)
        assert run.summary["device"] == device and run.summary["updates"] > before["updates"]


@pytest.mark.parametrize("name", ["dqn", "ppo-multi-discrete", "es-conv-lstm", "trpo-compiled-env"])
def test_evaluation_on_the_card_gives_the_cpus_scores(gpu, name):
    options = {"steps": 64, "eval_episodes": 300, "eval_every": 0, "precision": "float32"}
    found = [short_run(name, gpu, device=device, **options).summary for device in ("cuda", "cpu")]
    for key in ("eval_return", "eval_info"):
        assert found[0][key] == pytest.approx(found[1][key], rel=0.01, abs=0.02)


@pytest.mark.learns
@pytest.mark.parametrize(
    ("agent", "env", "score", "options"),
    [
        ("dqn", "CartPole-v1", 150, {"num_envs": 64, "batch_size": 256, "replay_ratio": 4}),
        ("bootdqn", "Fruit-v0", 0.8, {"num_envs": 64, "batch_size": 256, "replay_ratio": 4}),
        ("trpo", "CartPole-v1", 300, {"num_envs": 128, "minibatch": 512}),
        ("ppo", "CartPole-v1", 300, {"num_envs": 128, "minibatch": 512}),
        ("es", "CartPole-v1", 300, {"population": 64, "episode_cap": 192}),
        ("sac", "Pendulum-v1", -400, {"batch_size": 128}),
    ],
)
def test_learns(gpu, agent, env, score, options):
    run = fastrl.train(
        agent, env, device="cuda", triton=not gpu, target_return=score, steps=400_000, quiet=True, **options
    )
    assert run.summary["reached_target"]
