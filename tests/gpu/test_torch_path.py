"""The torch code that a GPU runs, checked on the CPU against the kernels."""

import pytest
import torch

import fastrl
from fastrl import UsageError
from fastrl.backend import CPU, TORCH_CPU, machine, transfer
from fastrl.backend.graphs import Graphs
from fastrl.envs.source import find
from fastrl.seeding import Stream
from tests.gpu.common import CASES, make, trained_state
from tests.toys import torch_path


@pytest.fixture
def as_on_a_gpu():
    with torch_path():
        yield


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.skipif(torch.__version__ < "2.13", reason="older versions cannot trace through gradients")
def test_captured_functions_trace_as_whole_graphs(as_on_a_gpu, name):
    class Traced(Graphs):
        def __call__(self, function, trains=False):
            traced = torch.compile(function, fullgraph=True, dynamic=False, backend="eager" if trains else "aot_eager")
            return torch._dynamo.config.patch(trace_autograd_ops=True)(traced)

    torch.compiler.reset()
    eager, traced = (trained_state(make(CASES[name], "cpu", tool), 7) for tool in (Graphs(), Traced()))
    torch.testing.assert_close(traced, eager, atol=1e-5, rtol=1e-4)


def test_streams_agree_between_the_paths():
    def draws(backend):
        stream = Stream(5, backend)
        return stream.integers(7, 50), stream.uniform(3, 4), stream.normal(2, 100), stream.permutation(30)

    plain = draws(TORCH_CPU)
    torch.testing.assert_close(draws(CPU), plain)
    assert plain[0].unique().tolist() == list(range(7)) and plain[3].sort().values.tolist() == list(range(30))


def test_the_mailbox_keeps_order_and_the_values_as_posted():
    mailbox, cell, heard = transfer.Mailbox(deferred=True), torch.zeros(1), []
    for value in (1, 2):
        mailbox.post(heard.extend, cell.fill_(value))
    assert not heard
    mailbox.deliver()
    assert heard == [1, 2]


@pytest.mark.parametrize("name", CASES)
def test_the_device_path_trains_as_the_cpu_does(name):
    """With one update in an iteration, the lag of priorities changes nothing."""
    more = {"replay": "proportional"} if name == "bootdqn" else {}
    more |= {"env_kwargs": {}, "lr": 1e-5} if name == "atari" else {}
    iterations = {"trpo": 3, "trpo-discrete": 3, "es-conv-lstm": 1}.get(name, 12)
    on_cpu = trained_state(make(CASES[name], "cpu", Graphs(), **more), iterations)
    with torch_path():
        torch.testing.assert_close(
            trained_state(make(CASES[name], "cpu", Graphs(), **more), iterations), on_cpu, atol=2e-3, rtol=0
        )


def test_the_host_sampler_mirrors_the_storage_and_device_draws_are_uniform(as_on_a_gpu):
    trained_state(agent := make(CASES["dqn"], "cpu", Graphs(), replay_ratio=8))
    agent.replay.synchronize()
    assert agent.replay.sampler.priorities.nonzero()[0].tolist() == agent.replay.drawable().tolist()
    trained_state(agent := make(CASES["dqn"], "cpu", Graphs(), replay="uniform"))
    slots, counts = torch.cat([agent.replay.gather().slot.clone() for _ in range(500)]).unique(return_counts=True)
    assert slots.equal(agent.replay.drawable()) and counts.max() < 1.7 * counts.min()


def test_divergence_is_explained(as_on_a_gpu):
    with pytest.raises(fastrl.RunError, match="Lower --lr"):
        fastrl.train("dqn", "CartPole-v1", lr=1e30, warmup_steps=200, out="run", quiet=True)


def test_stacks_rebuilt_from_newest_frames_equal_envpools():
    whole = find("Breakout-v5").make(3, 0, time_limit=9)
    rebuilt = find("Breakout-v5").make(3, 0, TORCH_CPU, time_limit=9)
    assert rebuilt.reset().equal(whole.reset())
    for _ in range(3):
        move = torch.randint(4, (2,)), torch.tensor([0, 2])
        torch.testing.assert_close(rebuilt.step_rows(*move), whole.step_rows(*move))
    for actions in torch.randint(4, (25, 3)):
        torch.testing.assert_close(rebuilt.step(actions), whole.step(actions))


@pytest.mark.parametrize("name", ["dqn", "bootdqn", "trpo", "es"])
def test_a_run_moves_between_the_paths(name):
    agent, env, options = CASES[name]
    steps = fastrl.train(agent, env, steps=200, out="run", quiet=True, **options).summary["env_steps"]
    with torch_path():
        middle = fastrl.resume("run", steps=2 * steps, quiet=True).summary
    assert fastrl.resume("run", steps=4 * steps, quiet=True).summary["updates"] > middle["updates"]


@pytest.mark.parametrize("options", [{"device": "cuda"}, {"cuda_graphs": True}, {"precision": "tf32"}])
def test_asking_for_a_gpu_without_one(monkeypatch, options):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UsageError, match="--device"):
        fastrl.train("dqn", "CartPole-v1", **options)


def test_tf32_is_put_back_and_running_out_of_memory_says_what_to_lower():
    before = torch.backends.cuda.matmul.fp32_precision
    with pytest.raises(UsageError, match="Lower --num-envs"), machine.gpu_settings(torch.device("cuda"), "tf32"):
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
        raise torch.OutOfMemoryError
    assert torch.backends.cuda.matmul.fp32_precision == before
