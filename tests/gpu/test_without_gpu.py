"""What can be proved of the GPU path on a CPU."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import fastrl
from fastrl import UsageError
from fastrl.backend import CPU, TORCH_CPU, machine, transfer
from fastrl.backend.graphs import Graphs
from fastrl.envs.source import find
from fastrl.nets.optim import Optimizer
from fastrl.replay import buffer
from fastrl.seeding import Stream
from tests.gpu.common import ATARI, CASES, make, trained_state
from tests.toys import torch_path

ALL_CASES = CASES | {"atari": ATARI}


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded} & set(operator.tags)
        result = operator(*args, **kwargs or {})
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            self.calls.append((operator, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result))))
        return result


class Emulated(Graphs):
    """Replays as a CUDA graph does: the same operators on the same memory, and none of the Python."""

    replays = 0

    def __init__(self):
        super().__init__(capture=True)

    def run(self, call):
        return call()

    def record(self, call):
        with Tape() as tape:
            outputs = call()

        @torch.no_grad()
        def replay():
            self.replays += 1
            for operator, args, kwargs, result in tape.calls:
                for then, now in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                    if isinstance(then, torch.Tensor) and then.data_ptr() != now.data_ptr():
                        then.copy_(now)

        return outputs, replay


class Collected(Graphs):
    """Keeps each wrapped function, with its latest arguments."""

    def __init__(self):
        super().__init__()
        self.functions, self.arguments = [], {}

    def __call__(self, function, trains=False):
        self.functions.append(function)

        def call(*args):
            self.arguments[self.functions.index(function)] = args
            return function(*args)

        return call


@pytest.fixture
def as_on_a_gpu():
    with torch_path():
        yield


@pytest.mark.parametrize("name", ALL_CASES)
def test_captured_training_equals_eager_training(as_on_a_gpu, name):
    emulated = Emulated()
    eager, captured = (trained_state(make(ALL_CASES[name], "cpu", tool)) for tool in (Graphs(), emulated))
    assert emulated.replays > 20
    torch.testing.assert_close(captured, eager, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("name", ALL_CASES)
def test_captured_functions_run_on_the_meta_device(as_on_a_gpu, monkeypatch, name):
    """Where a read-back, a shape that depends on data or a stray CPU tensor raises."""
    trained_state(make(ALL_CASES[name], "cpu", seen := Collected()), 8)
    monkeypatch.setattr(transfer.Mailbox, "post", lambda *_: None)
    make(ALL_CASES[name], "meta", wrapped := Collected())
    assert len(wrapped.functions) == len(seen.functions) and len(seen.arguments) >= len(seen.functions) - 1
    for index, args in seen.arguments.items():
        outputs = wrapped.functions[index](*(None if arg is None else arg.to("meta") for arg in args))
        assert all(leaf.is_meta for leaf in tree_leaves(outputs) if isinstance(leaf, torch.Tensor))


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL_CASES)
@pytest.mark.skipif(torch.__version__ < "2.13", reason="older versions cannot trace through gradients")
def test_captured_functions_trace_as_whole_graphs(as_on_a_gpu, name):
    class Traced(Graphs):
        def __call__(self, function, trains=False):
            traced = torch.compile(function, fullgraph=True, dynamic=False, backend="eager" if trains else "aot_eager")
            return torch._dynamo.config.patch(trace_autograd_ops=True)(traced)

    torch.compiler.reset()
    eager, traced = (trained_state(make(ALL_CASES[name], "cpu", tool), 7) for tool in (Graphs(), Traced()))
    torch.testing.assert_close(traced, eager, atol=1e-5, rtol=1e-4)


def test_noise_and_schedules_stay_live_under_replay(as_on_a_gpu):
    stream, optimizer = Stream(0, TORCH_CPU), Optimizer("adam", torch.zeros(3), torch.ones(3), TORCH_CPU, lr=0.1)
    step = Emulated()(lambda: optimizer.step() or stream.normal(1))
    assert 0.9 < np.std([float(step()) for _ in range(1000)]) < 1.1
    before = optimizer.params.clone()
    optimizer.lr.fill_(0)
    step()
    assert optimizer.params.equal(before) and before[0] == pytest.approx(-100, rel=1e-3)


def test_new_inputs_reach_a_graph_and_other_shapes_go_round_it():
    double = (tool := Emulated())(lambda x, _: 2 * x)
    inputs = [torch.full((size,), float(n)) for n, size in enumerate([2] * 6 + [3, 2])]
    assert all(double(x, None).equal(2 * x) for x in inputs) and tool.replays == 3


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


@pytest.mark.parametrize("name", ALL_CASES)
def test_the_device_path_trains_as_the_cpu_does(name):
    """With one update in an iteration, the lag of priorities changes nothing."""
    more = {"replay": "proportional"} if name == "bootdqn" else {}
    more |= {"env_kwargs": {}, "lr": 1e-5} if name == "atari" else {}
    iterations = {"trpo": 3, "trpo-discrete": 3, "es-conv-lstm": 1}.get(name, 12)
    on_cpu = trained_state(make(ALL_CASES[name], "cpu", Graphs(), **more), iterations)
    with torch_path():
        torch.testing.assert_close(
            trained_state(make(ALL_CASES[name], "cpu", Graphs(), **more), iterations), on_cpu, atol=2e-3, rtol=0
        )


@pytest.mark.parametrize(("name", "replay"), [("dqn", "proportional"), ("dqn-rank", "rank"), ("atari", "proportional")])
def test_a_replay_that_does_not_fit_stays_on_the_host(as_on_a_gpu, monkeypatch, name, replay):
    options = {"replay": replay, "prior_scale": 1}
    resident = trained_state(make(ALL_CASES[name], "cpu", Graphs(), **options))
    monkeypatch.setattr(buffer, "fits_on", lambda *_: False)
    torch.testing.assert_close(trained_state(make(ALL_CASES[name], "cpu", Emulated(), **options)), resident)


def test_uniform_draws_follow_the_replay_to_the_host(as_on_a_gpu, monkeypatch):
    """From another random stream than the device's, so there is no resident run to compare with."""
    monkeypatch.setattr(buffer, "fits_on", lambda *_: False)
    eager, captured = (make(ATARI, "cpu", tool, replay="uniform") for tool in (Graphs(), Emulated()))
    torch.testing.assert_close(trained_state(captured), trained_state(eager))
    slots = captured.replay.batch.slot
    assert torch.isin(slots, captured.replay.drawable()).all() and len(slots.unique()) > 1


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
