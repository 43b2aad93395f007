"""A GPU's loops on the CPU's memory, with torch's networks, checked against the CPU's own."""

import pytest
import torch

import fastrl
from fastrl import UsageError
from fastrl.backend import CPU, TORCH_CPU, machine, transfer
from fastrl.envs.source import find
from fastrl.seeding import Stream
from tests.gpu.common import CASES, make, trained_state
from tests.toys import torch_path


@pytest.fixture
def as_on_a_gpu():
    with torch_path():
        yield


def test_a_stream_draws_evenly_and_its_permutations_are_unbiased():
    stream = Stream(5, CPU)
    assert stream.integers(7, 50).unique().tolist() == list(range(7))
    for count in (1, 3, 16, 17, 1000):
        assert stream.permutation(count).sort().values.tolist() == list(range(count))
    orders = torch.stack([stream.permutation(4) for _ in range(12_000)]).unique(dim=0, return_counts=True)[1]
    assert len(orders) == 24 and 420 < orders.min() <= orders.max() < 580
    order = stream.permutation(2**16).float()
    pairs = torch.stack([torch.arange(2.0**16), order, order.roll(1), order.roll(256)])
    assert (pairs.corrcoef() - torch.eye(4)).abs().max() < 0.015


def test_the_mailbox_keeps_order_and_the_values_as_posted():
    mailbox, cell, heard = transfer.Mailbox(deferred=True), torch.zeros(1), []
    for value in (1, 2):
        mailbox.post(heard.extend, cell.fill_(value))
    assert not heard
    mailbox.deliver()
    assert heard == [1, 2]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_the_device_path_trains_as_the_cpu_does(name):
    more = {"replay": "proportional"} if name == "bootdqn" else {}
    more |= {"env_kwargs": {}, "lr": 1e-5} if name == "atari" else {}
    iterations = {"trpo": 3, "trpo-discrete": 3, "es-conv-lstm": 1}.get(name, 12)
    on_cpu = trained_state(make(CASES[name], "cpu", **more), iterations)
    with torch_path():
        torch.testing.assert_close(
            trained_state(make(CASES[name], "cpu", **more), iterations), on_cpu, atol=2e-3, rtol=0
        )


def test_uniform_draws_cover_the_drawable_slots_evenly():
    trained_state(agent := make(CASES["dqn"], "cpu", replay="uniform"))
    slots, counts = torch.cat([agent.replay.sample().slot.clone() for _ in range(1000)]).unique(return_counts=True)
    assert slots.equal(agent.replay.drawable()) and counts.max() < 1.5 * counts.min()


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


@pytest.mark.parametrize("name", ["dqn", "bootdqn", "trpo", "es", "sac"])
def test_a_run_moves_between_the_paths(name):
    agent, env, options = CASES[name]
    steps = fastrl.train(agent, env, steps=200, out="run", quiet=True, **options).summary["env_steps"]
    with torch_path():
        middle = fastrl.resume("run", steps=2 * steps, quiet=True).summary
    assert fastrl.resume("run", steps=4 * steps, quiet=True).summary["updates"] > middle["updates"]


@pytest.mark.parametrize("options", [{"device": "cuda"}, {"precision": "tf32"}])
def test_asking_for_a_gpu_without_one(monkeypatch, options):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UsageError, match="--device"):
        fastrl.train("dqn", "CartPole-v1", **options)


@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_the_tf32_flags_stay_valid_and_are_put_back(precision):
    def flags():
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        newer = [library.fp32_precision for library in (matmul, cudnn, cudnn.conv, cudnn.rnn)]
        return matmul.allow_tf32, cudnn.allow_tf32, cudnn.deterministic, torch.get_float32_matmul_precision(), newer

    before = flags()
    with machine.gpu_settings(torch.device("cuda"), precision):
        assert flags()[:3] == (precision == "auto", precision == "auto", True)
        with torch.backends.cudnn.flags(enabled=False):
            pass
    assert flags() == before


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (torch.OutOfMemoryError(), "Lower --num-envs"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "illegal memory.*--no-triton"),
    ],
)
def test_a_failure_of_the_gpu_says_what_to_change(error, advice):
    with pytest.raises((UsageError, fastrl.RunError), match=advice), machine.gpu_settings(torch.device("cuda"), "auto"):
        raise error
