"""The arithmetic of TRPO's phases, for `fastrl profile`."""

from fastrl.agents.onpolicy.workload import shared_workload
from fastrl.agents.trpo.agent import TrpoAgent


def workload(agent: TrpoAgent, steps: int, updates: int) -> dict[str, tuple[float, str]]:
    """Returns the least work of each phase, and its unit, for a stretch of training."""
    fisher = agent.options.fisher_fraction * (1 + 4 * agent.options.cg_iterations)
    return shared_workload(agent, steps, {"natural gradient": 3 + fisher, "line search": 1})
