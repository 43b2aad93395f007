"""Small settings of every agent that between them reach each captured function."""

import numpy as np
from gymnasium import spaces
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

import fastrl
from examples.crane import Crane
from examples.inventory import Inventory
from examples.scheduling import Scheduling
from examples.tour import Tour
from fastrl.agents.api import Context
from fastrl.agents.registry import family
from fastrl.backend import Backend
from fastrl.envs.tasks import TASKS
from fastrl.runs.config import resolve
from tests.envs.simulators import TorchCounters
from tests.gpu.envs import Swarm
from tests.toys import Chain, Raft, Shelf


def own_net(shape, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(shape[0], 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, outputs))


def plain_net(shape, outputs):
    return nn.Sequential(nn.Linear(shape[0], 8), nn.Tanh(), nn.Linear(8, outputs))


def own_loss(batch):
    errors = batch.q.gather(2, batch.action[:, None, None])[..., 0] - batch.reward[:, None]
    return errors.square(), errors


class Dials(fastrl.CompiledEnv):
    """Two dials to set as the observation says. The first may not stay where it was."""

    observation_space, action_space = spaces.Box(0, 3, (2,)), spaces.MultiDiscrete([3, 2])
    state = {"wanted": (np.int64, 2), "last": np.int64, "turns": np.int64}
    max_episode_steps = 7

    def reset(self, rng):
        self.wanted, self.last, self.turns = np.array([rng.integers(3), rng.integers(2)]), 0, 0

    def step(self, action, rng):
        self.last, self.turns = action[0], self.turns + 1
        return (action == self.wanted).sum(), rng.random() < 0.2

    def observe(self, obs):
        obs[:] = self.wanted

    def action_mask(self, mask):
        mask[self.last] = False


def tensor_env(num_envs):
    return TorchCounters(num_envs, device="cuda")


_Q = {"warmup_steps": 32, "num_envs": 8, "batch_size": 16, "replay_ratio": 2, "capacity": 64, "epsilon_steps": 150}
_Q |= {"target_every": 40, "lr_halving": 50, "n_step": 2}
_SHORT = {"env_kwargs": {"max_episode_steps": 5}}
_TRPO = {"num_envs": 8, "batch_steps": 32, "minibatch": 16, "epochs": 2, "cg_iterations": 2}
_PPO = {"num_envs": 8, "batch_steps": 32, "minibatch": 20, "epochs": 2}
_ES = {"population": 8, "episode_cap": 12}
_SAC = {"warmup_steps": 32, "num_envs": 8, "batch_size": 16, "replay_ratio": 2, "capacity": 64, "n_step": 2}
_SAC |= {"hidden": (16, 16), "critic_hidden": (24, 24), "lr": 1e-3, "exploration_bonus": 1}
_ATARI = _Q | _SHORT | {"num_envs": 2, "warmup_steps": 8, "batch_size": 4}
_RANKED = {"replay": "rank", "sort_every": 1}  # the CPU's ranks are then as exact as a GPU's
_MEMORY = {"memory": True, "memory_size": 4, "hidden": (8,)}
_MASKED = {"action_mask": True}
_SET = {"net": "set", "hidden": (8, 8)}
_Q_SET = (
    _Q | _SET | {"optimizer_eps": 1e-4}
)  # a bias of the advantages has a gradient of 0, whose rounding Adam blows up
_IMPALA = {"net": "impala", "hidden": (16,), "loss": "munchausen", "quantiles": 8, "double": False, "lr": 1e-4}
_IMPALA |= {"env_kwargs": {"size": 6}, "replay": "proportional"}

CASES = {
    "dqn": ("dqn", "CartPole-v1", _Q | _SHORT),
    "dqn-rank": ("dqn", "CartPole-v1", _Q | _SHORT | _RANKED | {"entry": "td", "optimizer": "rmsprop"}),
    "dqn-states": ("dqn", Chain, _Q | _MASKED),
    "bootdqn": ("bootdqn", "Fruit-v0", _Q | _SHORT | {"net": "fruit", "heads": 2, "mask_probability": 0.5}),
    "atari": ("dqn", "Breakout-v5", _ATARI),
    "trpo": ("trpo", "Pendulum-v1", _TRPO | {"env_kwargs": {"max_episode_steps": 3}}),
    "trpo-discrete": ("trpo", "CartPole-v1", _TRPO),
    "ppo": ("ppo", "Pendulum-v1", _PPO),
    "es": ("es", "CartPole-v1", _ES | {"chunk": 6}),
    "es-low-rank": ("es", "Pendulum-v1", _ES | {"episode_cap": 6, "rank": 2}),
    "es-conv-lstm": ("es", "Fruit-v0", {"population": 4, "net": "conv-lstm", "hidden": (4,)}),
    "sac": ("sac", "Pendulum-v1", _SAC | _SHORT),
    "sac-twin": ("sac", Raft, _SAC | {"replay": "proportional", "twin_critics": "always", "backup_entropy": True}),
}
# What users bring, for every agent.
_SIZES = {"dqn": _Q, "bootdqn": _Q | {"heads": 2}, "trpo": _TRPO, "ppo": _PPO, "es": _ES}
_BROUGHT = {
    "compiled-env": (Scheduling, _MASKED),
    "tensor-env": (tensor_env, _MASKED),
    "own-net": ("CartPole-v1", {"net": own_net}),
    "plain-net": ("CartPole-v1", {"net": plain_net}),
    "host-env": (Scheduling, _MASKED | {"uncompiled": True}),
}
FEATURES = {
    f"{agent}-{name}": (agent, env, sizes | options)
    for agent, sizes in _SIZES.items()
    for name, (env, options) in _BROUGHT.items()
} | {
    "sac-own-net": ("sac", "Pendulum-v1", _SAC | {"net": own_net, "layer_norm": False, "twin_critics": "always"}),
    "sac-host-env": ("sac", "Pendulum-v1", _SAC | _SHORT | {"backend": "gymnasium"}),
    "dqn-own-loss": ("dqn", "CartPole-v1", _Q | {"loss": own_loss}),
    "dqn-uniform": ("dqn", "Acrobot-v1", _Q | _SHORT | {"replay": "uniform", "double": False, "dueling": False}),
    "ppo-multi-discrete": ("ppo", Dials, _PPO | _MASKED | {"info": ("turns",)}),
    "trpo-multi-discrete": ("trpo", Dials, _TRPO | _MASKED),
    "es-multi-discrete": ("es", Dials, _ES | _MASKED | {"info": ("turns",)}),
    "ppo-memory": ("ppo", "Pendulum-v1", _PPO | _SHORT | _MEMORY | {"sequence_length": 3}),
    "ppo-memory-host-env": ("ppo", Dials, _PPO | _MEMORY | {"uncompiled": True}),
    "ppo-memory-tensor-env": ("ppo", tensor_env, _PPO | _MEMORY | {"frame_stack": 2}),
    "es-memory": ("es", Dials, _ES | _MEMORY | {"frame_stack": 2}),
    "dqn-stack": ("dqn", "CartPole-v1", _Q | _SHORT | {"frame_stack": 3}),
    "dqn-stack-host-env": ("dqn", "CartPole-v1", _Q | _SHORT | {"frame_stack": 3, "backend": "gymnasium"}),
    "ppo-target-kl": ("ppo", "CartPole-v1", _PPO | {"target_kl": 0.01}),
    "trpo-no-critic": ("trpo", "CartPole-v1", _TRPO | {"critic": False, "episode_cap": 3}),
    "ppo-states": ("ppo", Chain, _PPO | _MASKED),
    "dqn-quantiles": ("dqn", Scheduling, _Q | _MASKED | {"quantiles": 4, "entry": "td"}),
    "atari-bf16": ("dqn", "Breakout-v5", _ATARI | {"precision": "bf16", "quantiles": 3, "replay": "proportional"}),
    "atari-wide": ("dqn", "Breakout-v5", _ATARI | {"preset": "wide", "batch_size": 2, "replay_ratio": 1}),
    "dqn-impala": ("dqn", "Fruit-v0", _Q | _IMPALA),
    "dqn-impala-bf16": ("dqn", "Fruit-v0", _Q | _IMPALA | {"precision": "bf16", "batch_size": 4, "replay_ratio": 0.5}),
    "dqn-munchausen": ("dqn", Scheduling, _Q | _MASKED | {"loss": "munchausen", "entry": "td"}),
    "ppo-set": ("ppo", Tour, _PPO | _SET | {"env_kwargs": {"cities": 5}}),
    "trpo-set": ("trpo", Shelf, _TRPO | _SET),
    "dqn-set": ("dqn", Tour, _Q_SET | {"env_kwargs": {"cities": 5}}),
    "bootdqn-set": ("bootdqn", Shelf, _Q_SET | {"heads": 2}),
    "bootdqn-bf16": ("bootdqn", "Fruit-v0", _Q | {"net": "fruit", "heads": 2, "precision": "bf16"}),
}
EVERY_ENV = {name: (name, {}) for name in TASKS} | {
    "inventory": (Inventory, {}),
    "crane": (Crane, {}),
    "scheduling": (Scheduling, _MASKED),
    "chain": (Chain, _MASKED),
    "dials": (Dials, _MASKED | {"info": ("turns", "last")}),
    "shelf": (Shelf, {}),
    "swarm": (Swarm, {"info": ("count",)}),
}


def replays(agent):
    """Returns whether an agent has a replay, and so needs more iterations to get past its warm-up."""
    return agent in ("dqn", "bootdqn", "sac")


def make(case, device, capture=False, triton=False, **more):
    name, env, options = case
    settings = resolve(name, {"env": env, "precision": "float32"} | options | more)
    backend = Backend.of(device, 1, capture, triton)
    context = Context(settings.source, settings.run.num_envs, 0, backend, settings.run.precision)
    return family(name).load()(settings.config, context)


def trained_state(agent, iterations=20):
    for _ in range(iterations):
        agent.iterate()
    assert agent.updates
    return agent.actor.state_dict(), agent.env.steps


def on_host(nested):
    return tree_map_only(Tensor, Tensor.cpu, nested)


# The only functions in which an iteration may wait for the device.
KNOWN_READ_BACKS = {
    # Envs on the host need their actions, and a user's tensor env is checked once a step.
    *("QAgent._iterate_stepwise", "NativeEnv._take", "NativeEnv.step_rows", "CompiledBatch.restart"),
    *("TensorAdapter._settle", "TensorAdapter._where", "CardEnv.check"),
    # Q-learning: the priorities of a replay on the host, and the recalibrations, which come ever more seldom.
    *("ReplayBuffer.register", "ReplayBuffer.update", "ReplayBuffer.drawable", "ReplayBuffer.observations"),
    *("RewardUnit.recalibrate", "Storage.used", "QAgent._has_seen_an_outcome", "ReplayBonus.count_replay"),
    "SetEncoder.calibrate",
    # SAC: the actions for envs on the host, and the recalibrations.
    *("SacAgent._iterate", "SacAgent._recalibrate", "ReplayBuffer.latest", "Storage.reward_rms"),
    # PPO and TRPO, where an iteration is not one graph.
    *("OnPolicyAgent.collect", "estimate", "OnPolicyAgent._learn", "Samples.take", "OnPolicyAgent.check"),
    *("PpoAgent.improve", "PpoAgent.check"),
    # ES: whether anyone still plays, and once a generation.
    *("CardEnv.progress", "SteppedEpisodes.step", "Player._reset", "EsAgent.learn", "EsAgent._check_weights"),
}
