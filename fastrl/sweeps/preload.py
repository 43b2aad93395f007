"""What every run of a sweep needs. One process imports it, and the workers are forked from that one."""

import gc

from numba.core.registry import cpu_target

from fastrl.agents.registry import AGENTS
from fastrl.runs import curve, roles  # noqa: F401

for _agent in AGENTS.values():
    _agent.load()
cpu_target.target_context.refresh()  # numba would otherwise do this in each worker, when it loads its first kernel
gc.freeze()  # so that the workers' collections neither walk nor copy all these modules
