"""The work that the phases of Q-learning need, for the floors of `fastrl profile`."""

from fastrl.agents.dqn.agent import QAgent
from fastrl.agents.dqn.network import QFunction
from fastrl.backend import TORCH_CPU


def workload(agent: QAgent, steps: int, updates: int) -> dict[str, tuple[float, str]]:
    """Returns the "FLOP" or the bytes, "B", of each phase over so many steps and updates."""
    options, obs = agent.options, agent.replay.observations(agent.replay.batch.slot)
    actor = agent.actor
    if options.net == "fruit" and actor.backend.kernels:  # torch counts only the products that it does itself
        actor = QFunction(options, actor.spec, TORCH_CPU)
    flops = actor.online.flops(actor.encode(obs))
    passes = 4 + options.double + bool(options.advantage_learning)  # a backward counts as two
    stored = (steps * flops, "FLOP") if options.prior_scale else (steps * obs[0].nbytes // actor.spec.stack, "B")
    return {
        "act": (steps * flops, "FLOP"),
        "store": stored,
        "sample": (updates * 2 * obs.nbytes, "B"),
        "learn": (updates * options.batch_size * flops * passes, "FLOP"),
    }
