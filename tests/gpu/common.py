"""Small settings of every agent that between them reach each captured function."""

from fastrl.agents.api import Context
from fastrl.agents.registry import family
from fastrl.backend import Backend
from fastrl.runs.config import resolve

_Q = {"warmup_steps": 32, "num_envs": 8, "batch_size": 16, "replay_ratio": 2, "capacity": 64, "epsilon_steps": 150}
_Q |= {"target_every": 40, "lr_halving": 50, "n_step": 2, "env_kwargs": {"max_episode_steps": 5}}
CASES = {
    "dqn": ("dqn", "CartPole-v1", _Q),
    "dqn-rank": ("dqn", "CartPole-v1", _Q | {"replay": "rank", "entry": "td", "optimizer": "rmsprop"}),
    "bootdqn": ("bootdqn", "Fruit-v0", _Q | {"heads": 2, "hidden": (8,), "mask_probability": 0.5}),
    "trpo": ("trpo", "Pendulum-v1", {"num_envs": 8, "batch_steps": 32, "critic_batch": 16, "cg_iterations": 2}),
    "trpo-discrete": ("trpo", "CartPole-v1", {"num_envs": 8, "batch_steps": 32, "cg_iterations": 2}),
    "ppo": ("ppo", "Pendulum-v1", {"num_envs": 8, "batch_steps": 32, "minibatch": 20, "epochs": 2}),
    "es": ("es", "CartPole-v1", {"population": 8, "episode_cap": 12, "chunk": 6}),
    "es-low-rank": ("es", "Pendulum-v1", {"population": 8, "episode_cap": 6, "rank": 2}),
    "es-conv-lstm": ("es", "Fruit-v0", {"population": 4, "net": "conv-lstm", "hidden": (4,)}),
}
ATARI = ("dqn", "Breakout-v5", _Q | {"num_envs": 2, "warmup_steps": 8, "batch_size": 4})


def make(case, device, graphs, **more):
    name, env, options = case
    settings = resolve(name, {"env": env} | options | more)
    context = Context(settings.source, settings.run.num_envs, 0, Backend.of(device, 1, graphs), "float32")
    return family(name).load()(settings.config, context)


def trained_state(agent, iterations=20):
    for _ in range(iterations):
        agent.iterate()
    assert agent.updates
    return agent.actor.state_dict(), agent.env.steps
