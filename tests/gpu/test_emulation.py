"""The emulated GPU catches planted faults, and `benchmarks` reports on a GPU's work."""

import pytest
import torch
from torch import nn

from benchmarks import gpu as report
from benchmarks import launches
from fastrl.backend.graphs import Graphs
from fastrl.kernels.rows import copy_rows, row_kernel
from fastrl.perf import profile
from fastrl.runs.config import resolve
from tests.gpu.common import CASES, KNOWN_READ_BACKS, make, trained_state
from tests.gpu.emulation import ForbiddenInCapture, HiddenReadBack, MixedDevices, emulated_gpu

pytestmark = pytest.mark.gpu_check


class Planted(nn.Linear):
    """A user's network that goes wrong once it is on the device."""

    def __init__(self, fault):
        super().__init__(4, 2)
        self.fault = fault

    def forward(self, x):
        return self.fault(super().forward(x)) if x.is_cuda else super().forward(x)


@pytest.mark.parametrize(
    ("error", "fault"),
    [
        (None, lambda x: x * torch.tensor(2.0) + torch.ones(2, device=x.device)),
        (MixedDevices, lambda x: x + torch.ones(2)),
        (MixedDevices, lambda x: x @ torch.eye(2)),
        (MixedDevices, lambda x: x + x.detach().numpy().size),
        (HiddenReadBack, lambda x: x / x.abs().max().item()),
        (HiddenReadBack, lambda x: x if x.isfinite().all() else -x),
        (HiddenReadBack, lambda x: x + x[x > 0].sum()),
        (HiddenReadBack, lambda x: x + len(x.tolist())),
        (HiddenReadBack, lambda x: x.cpu().cuda()),
        (ForbiddenInCapture, lambda x: x + torch.tensor([1.0, 2.0], device=x.device)),
        (ForbiddenInCapture, lambda x: x[:, [1, 0]]),
        (ForbiddenInCapture, lambda x: x + torch.ones(2).sum()),
        (ForbiddenInCapture, lambda x: torch.cuda.current_stream().synchronize() or x),
    ],
)
def test_a_planted_fault_is_caught(error, fault):
    def train(capture):
        with emulated_gpu() as gpu:
            agent = make(CASES["trpo-discrete"], "cuda", net=lambda: Planted(fault))
            gpu.may_read_back = KNOWN_READ_BACKS
            trained_state(agent, 1)
            if capture:
                Graphs(capture=True).record(agent.iterate)

    if error in (None, ForbiddenInCapture):
        train(capture=error is None)
    if error:
        with pytest.raises(error, match=r"lambda"):
            train(capture=error is ForbiddenInCapture)


def test_a_read_back_is_forbidden_in_a_capture_and_python_is_not_replayed():
    with emulated_gpu():
        x, factors = torch.ones(2, device="cuda"), iter(range(9))
        scale = Graphs(capture=True)(lambda: x * next(factors))
        assert [float(scale()[0]) for _ in range(6)] == [0, 1, 2, 3, 3, 3]
        with pytest.raises(ForbiddenInCapture, match="reads back"):
            Graphs(capture=True).record(x.sum().item)


@row_kernel
def _copy_the_neighbour(first, last, cells):
    for i in range(first, last):
        cells[i] = cells[i - 1]


def test_a_race_between_rows_and_a_tensor_from_the_host_are_caught():
    found = []
    for shuffled in (False, True):
        with emulated_gpu(shuffled):
            _copy_the_neighbour.over(9, cells := torch.arange(9, device="cuda"))
            found.append(cells.tolist())
            with pytest.raises(ValueError, match="tensors that are on it"):
                copy_rows(cells, torch.arange(9))
    assert found[0] != found[1]


def test_operators_are_counted_but_views_and_the_hosts_work_are_not():
    with emulated_gpu() as gpu:
        x = torch.ones(2, 2, device="cuda")
        (x.T[0] + torch.ones(2).sum()).sum().item()
        assert (gpu.operators.total(), gpu.read_backs.total()) == (4, 1)


@pytest.mark.parametrize(("agent", "most"), [("ppo", (6, 6)), ("dqn", (6, 6)), ("es", (3, 0))])
def test_a_step_and_an_update_keep_to_their_launches(agent, most):
    step, update = launches.count(agent, plain=True)
    assert 0 < step <= most[0] and update <= most[1]


@pytest.mark.parametrize("failing", ["pytest", "ppo, 4,096 envs", "benchmarks.peers.on_gpu"])
def test_the_gpu_report_goes_on_after_a_failure(monkeypatch, tmp_path, capsys, failing):
    figures = '{"rate": 1234.4, "return": 500.0, "compiling": 9.0}'
    monkeypatch.setattr(report, "last_line", lambda _, *arguments: None if failing in arguments else figures)
    monkeypatch.setattr(report, "TABLE", report.TABLE._replace(published=False, device="cpu"))
    monkeypatch.setattr(report.tables, "SCRATCH", tmp_path)
    with emulated_gpu(), pytest.raises(SystemExit) as ended:
        report.main([])
    text = capsys.readouterr().out
    assert text.count("| 1.23k | 500 | 9 |") == len(report.WORKLOADS) - failing.startswith("ppo")
    assert ended.value.code == ("peers" not in failing) and ("FAILED" in text) == (failing == "pytest")


def test_the_gpu_report_measures_a_run():
    with emulated_gpu():
        options = {"num_envs": 16, "batch_size": 16, "warmup_steps": 64, "report_every": 256, "triton": False}
        found = report.measure(report.WORKLOADS["dqn, 1,024 envs, uniform"], seconds=0.5, **options)
    assert found["rate"] > 0 and found["compiling"] > 0 and found["return"] > 8


@pytest.mark.parametrize("agent", ["ppo", "dqn"])
def test_a_profile_on_a_card_times_each_phase(agent):
    sizes = {"batch_steps": 64, "minibatch": 64} if agent == "ppo" else {"batch_size": 16, "warmup_steps": 64}
    with emulated_gpu():
        settings = resolve(agent, {"env": "CartPole-v1", "device": "cuda", "triton": False, "num_envs": 16} | sizes)
        found = profile.run(settings, steps=128, trace=None)
    assert {"act", "env", "store"} <= set(found["phases"]) and found["updates"] > 0
