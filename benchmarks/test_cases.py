"""The cases of `fastrl bench` under pytest-benchmark: `pytest benchmarks`."""

import pytest

from fastrl.perf.cases import Scale, catalogue


@pytest.mark.parametrize("name", catalogue())
def test_case(benchmark, name):
    case = catalogue()[name]
    with case.setup(Scale()) as work:
        work()
        benchmark.group, benchmark.extra_info["unit"] = name.split("/")[0], case.unit
        benchmark.extra_info["work_per_call"] = done = benchmark(work)
    assert done > 0
