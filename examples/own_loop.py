"""A training loop of your own: DQN in plain torch, on fastrl's batched envs and prioritized replay."""

import copy
import sys

import torch
from torch import nn

import fastrl
from fastrl.replay import ReplayBuffer

NUM_ENVS = 16


def learn(q, target, optimizer, replay):
    batch = replay.sample(beta=0.5)
    with torch.no_grad():
        goal = batch.reward + batch.discount * target(batch.next_obs).amax(1)
    error = goal - q(batch.obs).gather(1, batch.action[:, None])[:, 0]
    optimizer.zero_grad()
    (batch.weight * error.square()).mean().backward()
    optimizer.step()
    replay.update(error)


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    q = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    target, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), 2e-3)
    with fastrl.make_envs("CartPole-v1", NUM_ENVS) as envs:
        replay = ReplayBuffer(envs.spec, NUM_ENVS, capacity=50_000, batch_size=128, sampler="proportional", n_step=5)
        obs, ended = envs.reset(), 0
        replay.start(obs)
        for iteration in range(1, 101 if "--short" in sys.argv else 3001):
            explore = torch.rand(NUM_ENVS) < max(0.02, 1 - iteration / 500)
            action = torch.where(explore, torch.randint(2, (NUM_ENVS,)), q(obs).argmax(1))
            step = envs.step(action)
            replay.add(action, step)
            obs, ended = step.obs, ended + int(step.done.sum())
            if len(replay) >= 500:
                learn(q, target, optimizer, replay)
            if iteration % 16 == 0:
                target.load_state_dict(q.state_dict())
            if iteration % 500 == 0:
                print(f"step {envs.steps:,}: an episode lasts about {500 * NUM_ENVS / max(ended, 1):.0f} steps")
                ended = 0


if __name__ == "__main__":
    main()
