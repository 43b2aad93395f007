"""Bootstrapped DQN in plain torch, with one env and a loop over heads."""

import collections
import copy
import math
import random
import time

import gymnasium
import numpy as np
import torch
from torch import nn

from benchmarks.peers.common import mean_return, use_better_threads, with_wall_time

HEADS = 5


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.torso = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()
        )
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Linear(1600, 100), nn.ReLU(), nn.Linear(100, 3)) for _ in range(HEADS)
        )

    def forward(self, obs):
        features = self.torso(obs).flatten(1)
        return [head(features) for head in self.heads]


def fruit_seconds(seeds):
    use_better_threads(lambda: _train_fruit(0, steps=150))
    return with_wall_time(lambda seed: _train_fruit(seed, steps=8000), seeds, "torch")


def _train_fruit(seed, steps):
    """The classic settings. Returns the training time to a greedy return of 0.95."""
    random.seed(seed)
    torch.manual_seed(seed)
    online, prior = Network(), Network().requires_grad_(False)
    target, optimizer = copy.deepcopy(online), torch.optim.Adam(online.parameters(), 1e-3)
    env, test_envs = gymnasium.make("fastrl/Fruit-v0"), gymnasium.make_vec("fastrl/Fruit-v0", 100)
    test_envs.reset(seed=seed + 1000)

    def values(network, obs):
        return [own + fixed for own, fixed in zip(network(obs), prior(obs), strict=True)]

    @torch.no_grad()
    def vote(obs):
        return torch.stack([q.argmax(1) for q in values(online, torch.from_numpy(obs))]).mode(0).values.numpy()

    memory, obs, head, trained = collections.deque(maxlen=5000), env.reset(seed=seed)[0], 0, 0.0
    for step in range(1, steps + 1):
        start = time.perf_counter()
        with torch.no_grad():
            action = int(values(online, torch.from_numpy(obs)[None])[head].argmax())
        following, reward, ended, _, _ = env.step(action)
        memory.append((obs, action, np.float32(reward), following, np.float32(0.8 * (not ended))))
        obs, head = (env.reset()[0], random.randrange(HEADS)) if ended else (following, head)
        if len(memory) >= 128:
            columns = zip(*random.sample(memory, 128), strict=True)
            seen, taken, paid, after, discount = (torch.from_numpy(np.array(column)) for column in columns)
            with torch.no_grad():
                fixed, picks, worth = prior(after), online(after), target(after)
            loss = 0
            for k, q in enumerate(values(online, seen)):
                best = (picks[k] + fixed[k]).argmax(1, keepdim=True)
                wanted = paid + discount * (worth[k] + fixed[k]).gather(1, best)[:, 0]
                loss += nn.functional.mse_loss(q.gather(1, taken[:, None])[:, 0], wanted) / HEADS
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_value_(online.parameters(), 1)
            optimizer.step()
        if step % 80 == 0:
            target.load_state_dict(online.state_dict())
        trained += time.perf_counter() - start
        if step % 80 == 0 and mean_return(test_envs, vote) >= 0.95:
            print(f"    seed {seed}: {step} steps, {trained:.1f} s", flush=True)
            return trained
    return math.inf
