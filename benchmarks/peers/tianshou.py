"""Tianshou, on envpool, doing the same work as fastrl."""

import time
import warnings

import envpool
import numpy as np
import torch
from tianshou.algorithm import DQN, TRPO
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, PrioritizedVectorReplayBuffer, VectorReplayBuffer
from tianshou.utils.net.common import Net
from tianshou.utils.net.continuous import ContinuousActorProbabilistic, ContinuousCritic
from tianshou.utils.torch_utils import policy_within_training_step
from torch import nn

from benchmarks.common import windows
from benchmarks.peers.common import use_better_threads
from fastrl.backend.machine import usable_cpus

warnings.simplefilter("ignore")


class DuelingNature(nn.Module):
    def __init__(self, actions):
        super().__init__()
        layers = (nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3))
        self.torso = nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU(True))), nn.Flatten())
        self.value, self.advantage = (
            nn.Sequential(nn.Linear(3136, 512), nn.ReLU(True), nn.Linear(512, n)) for n in (1, actions)
        )

    def forward(self, obs, state=None, info=None):
        features = self.torso(torch.as_tensor(obs, dtype=torch.float32) / 255)
        advantage = self.advantage(features)
        return self.value(features) + advantage - advantage.mean(1, keepdim=True), state


def dqn_rates(env, batch_size):
    """Dueling, double, proportional and 3-step, with 16 envs and a replay ratio of 8."""
    envs, atari = envpool.make_gymnasium(env, num_envs=16), env == "Pong-v5"
    actions = int(envs.action_space.n)
    model = (
        DuelingNature(actions)
        if atari
        else Net(state_shape=4, action_shape=actions, hidden_sizes=[64, 64], dueling_param=({}, {}))
    )
    policy = DiscreteQLearningPolicy(model=model, action_space=envs.action_space, eps_training=0.1)
    optimizer = AdamOptimizerFactory(lr=1e-4 if atari else 1e-3)
    algorithm = DQN(
        policy=policy, optim=optimizer, n_step_return_horizon=3, target_update_freq=100, huber_loss_delta=1.0
    )
    frames = {"stack_num": 4, "ignore_obs_next": True, "save_only_last_obs": True} if atari else {}
    buffer = PrioritizedVectorReplayBuffer(100_000, 16, alpha=0.6, beta=0.4, **frames)
    collector = Collector(algorithm, envs, buffer, exploration_noise=True)
    collector.collect(n_step=1008, reset_before_collect=True)

    def work():
        with policy_within_training_step(policy):
            collector.collect(n_step=64)  # several steps at a call spare it the collector's set-up
            for _ in range(64 * 8 // batch_size):
                algorithm.update(buffer, batch_size)
        return 64

    use_better_threads(lambda: [work() for _ in range(1 if atari else 20)])
    return windows(work)


def trpo_update_milliseconds():
    """2,048 HalfCheetah steps, 64x64 tanh networks, 10 CG iterations, and 20 whole-batch passes of the critic."""
    envs = envpool.make_gymnasium("HalfCheetah-v5", num_envs=32)
    torsos = [Net(state_shape=17, hidden_sizes=[64, 64], activation=nn.Tanh) for _ in range(2)]
    policy = ProbabilisticActorPolicy(
        actor=ContinuousActorProbabilistic(preprocess_net=torsos[0], action_shape=6, unbounded=True),
        dist_fn=lambda out: torch.distributions.Independent(torch.distributions.Normal(*out), 1),
        action_space=envs.action_space,
    )
    critic, optimizer = ContinuousCritic(preprocess_net=torsos[1]), AdamOptimizerFactory(lr=1e-3)
    algorithm = TRPO(policy=policy, critic=critic, optim=optimizer, optim_critic_iters=20, max_batchsize=2048)
    collector = Collector(algorithm, envs, VectorReplayBuffer(2048, 32))
    collector.reset()

    def update(threads):
        torch.set_num_threads(threads)
        with policy_within_training_step(policy):
            collector.reset_buffer()
            collector.collect(n_step=2048)
            start = time.perf_counter()
            algorithm.update(collector.buffer, None, 1)
        return 1e3 * (time.perf_counter() - start)

    return min(([update(threads) for _ in range(8)][1:] for threads in {1, usable_cpus()}), key=np.median)
