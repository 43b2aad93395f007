"""The arithmetic of each phase of `es`, which `fastrl profile` holds against the machine's ceilings."""

import torch

from fastrl.agents.es.agent import EsAgent


def workload(agent: EsAgent, steps: int, updates: int) -> dict[str, tuple[float, str]]:
    """Returns the FLOP or the bytes of each phase, for this many env steps and generations."""
    actor, options = agent.actor, agent.options
    x = actor.encode(torch.zeros(1, *actor.spec.shape, device=actor.backend.device))
    state = actor.blank_state(1)
    playing = steps * actor.model.flops(x, *([] if state is None else [state]))
    pairs = updates * (options.population // 2)
    return {
        "noise": (pairs * 4 * agent.search.perturbation.size, "B"),
        "act": (playing, "FLOP"),
        "episodes": (playing, "FLOP"),
        "learn": (pairs * 2 * actor.model.size * max(1, options.rank), "FLOP"),
    }
