"""Stable-Baselines3 and sb3-contrib, with the settings in rl-baselines3-zoo's hyperparams/ folder."""

import math
import time
from functools import partial

import envpool
import gymnasium
import torch
from sb3_contrib import ARS, TRPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks import tasks
from benchmarks.peers.common import mean_return, use_better_threads, with_wall_time


def dqn_cartpole(seed):
    """The zoo explores for 16% of 50,000 steps. A run here may last three times as long, on the same schedule."""
    # fmt: off
    return DQN(
        "MlpPolicy", make_vec_env("CartPole-v1", seed=seed), learning_rate=2.3e-3, batch_size=64, buffer_size=100_000,
        learning_starts=1000, gamma=0.99, target_update_interval=10, train_freq=256, gradient_steps=128,
        exploration_fraction=0.16 / 3, exploration_final_eps=0.04, policy_kwargs={"net_arch": [256, 256]}, seed=seed,
    ), 150_000
    # fmt: on


def ppo_pendulum(seed):
    envs, settings = make_vec_env("Pendulum-v1", 4, seed), {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3}
    return PPO("MlpPolicy", envs, use_sde=True, sde_sample_freq=4, seed=seed, **settings), 300_000


def sac_pendulum(seed):
    return SAC("MlpPolicy", make_vec_env("Pendulum-v1", seed=seed), learning_rate=1e-3, seed=seed), 20_000


def recurrent_cartpole(seed):
    """Its LSTMs have 64 units in place of 256."""
    network = {"ortho_init": False, "activation_fn": torch.nn.ReLU, "lstm_hidden_size": 64, "net_arch": [64]}
    # fmt: off
    return RecurrentPPO(
        "MlpLstmPolicy", VecNormalize(make_vec_env(tasks.no_speeds, 8, seed), gamma=0.98), n_steps=32, batch_size=256,
        gae_lambda=0.8, gamma=0.98, n_epochs=20, learning_rate=lambda left: 1e-3 * left,
        clip_range=lambda left: 0.2 * left, policy_kwargs=network, seed=seed,
    ), 100_000
    # fmt: on


def trpo_pendulum(seed):
    envs, settings = make_vec_env("Pendulum-v1", 2, seed), {"n_steps": 1024, "gamma": 0.9, "n_critic_updates": 15}
    return TRPO("MlpPolicy", envs, use_sde=True, sde_sample_freq=4, seed=seed, **settings), 300_000


def trpo_cheetah(seed):
    # fmt: off
    return TRPO(
        "MlpPolicy", VecNormalize(make_vec_env("HalfCheetah-v5", 2, seed)), batch_size=128, n_steps=1024, gamma=0.99,
        gae_lambda=0.95, cg_max_steps=25, cg_damping=0.1, n_critic_updates=20, learning_rate=1e-3, target_kl=0.04,
        seed=seed,
    ), 1_000_000
    # fmt: on


def ars_swimmer(seed):
    settings = {"learning_rate": 0.02, "delta_std": 0.01, "n_delta": 1, "n_top": 1}
    return ARS("LinearPolicy", make_vec_env("Swimmer-v5", seed=seed), seed=seed, **settings), 2_000_000


class _Reached(Exception):
    pass


class _Judge(BaseCallback):
    """Evaluates between updates, off the clock."""

    def __init__(self, env, score, every, seed):
        super().__init__()
        if own := env.partition(":")[2]:
            self.envs = gymnasium.vector.SyncVectorEnv([getattr(tasks, own)] * 20)
            self.envs.reset(seed=1000 * (seed + 1))
        else:
            self.envs = envpool.make_gymnasium(env, num_envs=20, seed=1000 * (seed + 1))
        self.memory = None  # of a recurrent policy, during an evaluation
        self.score, self.every, self.due, self.seconds, self.since = score, every, every, 0.0, time.perf_counter()

    def _on_step(self):
        return True

    def _on_rollout_start(self):
        if self.model.num_timesteps >= self.due:
            self.seconds += time.perf_counter() - self.since
            self.due, self.memory = self.due + self.every, None
            if mean_return(self.envs, self._act) >= self.score:
                raise _Reached
            self.since = time.perf_counter()

    def _act(self, obs):
        normalizer = self.model.get_vec_normalize_env()
        obs = normalizer.normalize_obs(obs) if normalizer else obs
        action, self.memory = self.model.predict(obs, self.memory, deterministic=True)
        return action


def _seconds(make, env, score, eval_every, seed):
    model, budget = make(seed)
    judge = _Judge(env, score, eval_every, seed)
    try:
        model.learn(budget, judge)
    except _Reached:
        print(f"    seed {seed}: {model.num_timesteps:,} steps, {judge.seconds:.1f} s", flush=True)
        return judge.seconds
    return math.inf


def time_to_score(make, env, score, seeds, eval_every):
    def trial():
        model, budget = globals()[make](0)
        model.learn(min(2048, budget // 50))

    use_better_threads(trial)
    return with_wall_time(partial(_seconds, globals()[make], env, score, eval_every), seeds, "stable_baselines3")


def trpo_update_milliseconds():
    model, _ = trpo_cheetah(0)
    use_better_threads(lambda: model.learn(1))
    train, times = model.train, []

    def timed():
        start = time.perf_counter()
        train()
        times.append(1e3 * (time.perf_counter() - start))

    model.train = timed
    model.learn(7 * 2048)
    return times


def sac_update_rates(width, updates, samples=5):
    """Yields the updates per second of its default SAC on Pendulum, with so many updates after each step."""
    model = SAC("MlpPolicy", "Pendulum-v1", gradient_steps=updates, policy_kwargs={"net_arch": [width, width]}, seed=0)
    model.learn(model.learning_starts + 1)
    use_better_threads(lambda: model.learn(1, reset_num_timesteps=False))
    for _ in range(samples):
        start = time.perf_counter()
        model.learn(4, reset_num_timesteps=False)
        yield 4 * updates / (time.perf_counter() - start)
