"""The arithmetic of the phases that TRPO and PPO share, for `fastrl profile`."""

from fastrl.agents.onpolicy.agent import OnPolicyAgent


def shared_workload(agent: OnPolicyAgent, steps: int, policy_passes: dict[str, float]) -> dict[str, tuple[float, str]]:
    """Returns the FLOPs of each phase over `steps`, given the forward passes a step of the agent's own phases.

    A backward pass counts as two forward passes, and so does a tangent pass.
    """
    inputs = agent.actor.encode(agent.rollout.obs[0])
    policy = agent.actor.model.flops(inputs)
    flops = {phase: passes * policy for phase, passes in ({"act": 1} | policy_passes).items()}
    if trainer := agent.critic_trainer:
        critic = trainer.critic.model.flops(inputs)
        flops |= {"advantages": critic, "critic": 3 * trainer.epochs * critic}
    return {phase: (steps * amount, "FLOP") for phase, amount in flops.items() if amount}
