"""The arithmetic of PPO's phases, for `fastrl profile`."""

from fastrl.agents.onpolicy.workload import shared_workload
from fastrl.agents.ppo.agent import PpoAgent


def workload(agent: PpoAgent, steps: int, updates: int) -> dict[str, tuple[float, str]]:
    """Returns the least work of each phase, and its unit, for a stretch of training."""
    surely_run = 1 if agent.options.target_kl else agent.options.epochs
    return shared_workload(agent, steps, {"policy": 3 * surely_run})
