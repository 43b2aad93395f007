import contextlib

import pytest
import torch
from hypothesis import settings

from fastrl.backend import CPU, TORCH_CPU
from tests.toys import torch_path

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", f"{tmp_path}-state")  # where runs note the envs that the user has named
    torch.manual_seed(0)


@pytest.fixture(params=["kernels", "torch"])
def either_path(request):
    """Runs a test on the CPU's kernels, and again on the torch code that other devices use. Gives that backend."""
    with torch_path() if request.param == "torch" else contextlib.nullcontext():
        yield TORCH_CPU if request.param == "torch" else CPU


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
