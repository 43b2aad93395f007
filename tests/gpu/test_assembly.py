"""Everything that a GPU would run assembles for each kind of card, and reaches the driver as that expects."""

import ctypes
import functools
import gc
import types

import pytest
import torch

import fastrl
from fastrl.backend import Backend
from fastrl.cuda import driver, launch, ptx
from fastrl.kernels.rows import RowKernel
from fastrl.nets import passes
from fastrl.nets.mlp import Mlp, make_model
from tests.gpu import assemble
from tests.gpu.common import CASES, EVERY_ENV, FEATURES, make, replays, trained_state
from tests.gpu.emulation import emulated_gpu

pytestmark = [pytest.mark.gpu_check, pytest.mark.filterwarnings("ignore:.*as it is uncompiled")]
MOST_SHARED = 99 * 1024


@functools.cache
def sources():
    """Returns a program of every row kernel, and one of every env."""
    found, program = {}, launch._program

    def noting(kernel, kinds, known, device):
        loaded = program(kernel, kinds, known, device)
        found[kernel] = ptx.specialized(loaded.source, known)
        return loaded

    with emulated_gpu(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "_program", noting)
        for case in (*CASES.values(), FEATURES["dqn-quantiles"], FEATURES["dqn-uniform"], FEATURES["ppo-memory"]):
            trained_state(make(case, "cuda"), 8 if replays(case[0]) else 1)
        fastrl.seeding.Stream(0, Backend.of("cuda")).integers(2, 2)
        envs = [fastrl.make_envs(env, device="cuda", **options)._kernel.source for env, options in EVERY_ENV.values()]
    ours = [x for x in gc.get_objects() if type(x) is RowKernel and x.__module__.startswith("fastrl")]
    assert [kernel.__name__ for kernel in ours if kernel not in found] == []
    return list(found.values()), envs


@pytest.mark.xdist_group("sources")
@pytest.mark.parametrize("capability", assemble.CAPABILITIES)
def test_every_row_kernel_and_every_env_assembles(capability, monkeypatch):
    of_agents, of_envs = sources()
    assert max(assemble.shared_bytes(ptx.emit(source, capability), capability) for source in of_envs) <= MOST_SHARED
    with monkeypatch.context() as patch:
        patch.setattr(ptx, "libdevice", lambda: None)  # the agents must do without Triton
        texts = [ptx.emit(source, capability) for source in of_agents]
    assert max(assemble.shared_bytes(text, capability) for text in texts) <= MOST_SHARED


@functools.cache
def triton_calls():
    """Returns a call of each kernel at a usual shape, and at the largest."""
    with emulated_gpu() as gpu:
        for name in ("es", "es-low-rank"):
            trained_state(make(CASES[name], "cuda", triton=True, hidden=(64, 64), episode_cap=1), 1)
        for sizes, activation in (((17, 32, 17), "selu"), ((64, 64, 64, 64), "tanh")):
            models = [
                make_model(Mlp(sizes, activation), Backend.of("cuda", triton=True), extra=x) for x in (sizes[-1], 0, 0)
            ]
            jobs = [(model, torch.ones(100, sizes[0], device="cuda")) for model in models]
            outputs = passes.forward(jobs[:2], jobs[2:])
            passes.backward(models[:2], outputs[:2], outputs[2])
    return list(
        {repr((name, constants)): (name, given, constants) for name, given, constants in gpu.triton_calls}.values()
    )


@pytest.mark.xdist_group("triton")
@pytest.mark.parametrize("capability", assemble.CAPABILITIES)
def test_tritons_kernels_compile_without_wgmma(capability):
    shared = assemble.triton_shared_bytes(triton_calls(), capability)
    assert len(shared) == 8 and max(shared) <= MOST_SHARED


def test_a_launch_gives_the_driver_pointers_to_its_parameters(monkeypatch):
    seen = []

    @ctypes.CFUNCTYPE(
        ctypes.c_int,
        ctypes.c_void_p,
        *[ctypes.c_uint] * 7,
        ctypes.c_void_p,
        ctypes.POINTER(ctypes.POINTER(ctypes.c_int64)),
        ctypes.c_void_p,
    )
    def launch_kernel(kernel, *rest):
        *sizes, stream, parameters, extra = rest
        seen.append((kernel, sizes, stream, [parameters[i][0] for i in range(3)], extra))
        return 700 * (len(seen) > 1)

    untyped = ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.cast(launch_kernel, ctypes.c_void_p).value)  # as a library's are
    library = types.SimpleNamespace(cuLaunchKernel=untyped, cuGetErrorString=lambda *_: 0)
    monkeypatch.setattr(driver, "_library", lambda: library)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: types.SimpleNamespace(cuda_stream=2**40))
    words = [130, tensor := torch.zeros(1), -5]
    driver.launch(ctypes.c_void_p(2**41), words)
    assert seen == [(2**41, [3, 1, 1, 64, 1, 1, 0], 2**40, [130, tensor.data_ptr(), -5], None)]
    with pytest.raises(RuntimeError, match="CUDA error 700"):
        driver.launch(ctypes.c_void_p(1), words)
