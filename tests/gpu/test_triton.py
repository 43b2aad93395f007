"""Triton's kernels against autograd, and what happens when they cannot be trusted."""

import sys

import pytest
import torch

from fastrl.backend import Backend, machine
from fastrl.cuda import checked
from fastrl.nets import mlp_triton, passes
from fastrl.nets.mlp import Mlp, make_model
from tests.gpu.common import CASES, make, on_host, trained_state


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(checked, "_verdicts", {})
    checked._say.cache_clear()


@pytest.mark.filterwarnings("error", "ignore:Attempting to run cuBLAS")  # which the first backward pass says
@pytest.mark.parametrize(
    ("sizes", "activation", "rows", "parts"),
    [((17, 64, 64, 17), "tanh", 100, 128), ((3, 24, 1), "selu", 1, 128), ((64, 50, 20, 64), "relu", 300, 2)],
)
def test_two_networks_in_one_launch_match_autograd(gpu, monkeypatch, sizes, activation, rows, parts):
    monkeypatch.setattr(mlp_triton, "_MOST_PARTS", parts)
    backend, extra = Backend.of("cuda", triton=True), sizes[-1]
    models = [
        make_model(Mlp((*sizes[:-1], out), activation), backend, extra=more) for out, more in ((extra, extra), (1, 0))
    ]
    models[0].damped = 40, 0.5
    inputs, of_extra = torch.randn(2, rows, sizes[0]).cuda(), torch.randn(rows, extra).cuda()
    grads = [torch.randn(rows, model.outputs).cuda() for model in models]
    for model in models:
        model.params.add_(0.1 * torch.randn(len(model.params)).cuda())
    with machine.gpu_settings(backend.device, "auto"):
        outputs = passes.forward(list(zip(models, inputs, strict=True)))
        norms = passes.backward(models, grads, of_extra)
    for model, x, out, grad, norm in zip(models, inputs, outputs, grads, norms, strict=True):
        expected = model.module(x)
        found = torch.autograd.grad(expected, list(model.module.parameters()), grad)
        flat = torch.cat([*map(torch.flatten, found), of_extra.sum(0)])[: len(model.grad)]
        flat[: model.damped[0]] *= 0.5
        for ours, theirs in ((out, expected.detach()), (model.grad, flat), (norm.norm(), flat.norm())):
            assert (ours - theirs).norm() < (1e-5 if gpu else 0.05) * theirs.norm()


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("name", ["ppo", "es"])
@pytest.mark.parametrize("trouble", ["differs from torch", "cannot be built", "ModuleNotFoundError"])
def test_torch_stands_in_for_a_kernel_that_is_wrong_or_missing_and_that_is_said_once(gpu, monkeypatch, name, trouble):
    def launch(name, grid, *arguments, **constants):
        if trouble == "cannot be built":
            raise RuntimeError("out of resource: shared memory")
        for tensor in arguments[4:5] if "members" in name else arguments[2:3]:  # an output
            tensor.fill_(1)

    if trouble == "ModuleNotFoundError":
        for module in ("fastrl.cuda.mlp", "fastrl.cuda.members"):
            monkeypatch.setitem(sys.modules, module, None)
    else:
        monkeypatch.setattr(checked, "launch", launch)
    with pytest.warns(UserWarning, match=f"{trouble}.*torch stands in") as heard:
        found = [on_host(trained_state(make(CASES[name], "cuda", triton=triton), 2)) for triton in (True, False)]
    assert len(heard) == 1
    torch.testing.assert_close(*found)
