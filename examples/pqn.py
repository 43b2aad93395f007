"""Parallel Q-learning (Gallici et al., 2024): an agent of your own, built from fastrl's public names.

It has no replay and no target network. Many envs, lambda returns and layer normalisation keep it stable.
Run this file, or from this folder: fastrl train pqn:PQN --env CartPole-v1 --target-return 475
"""

import math
import sys
from dataclasses import dataclass

import torch
from torch import nn

import fastrl
from fastrl import option


@dataclass
class Options:
    num_envs: int = option(32, "Envs stepped together.", low=1)  # one of the run's options, given another default
    horizon: int = option(32, "Steps of each env between updates.", low=1)
    hidden: tuple[int, ...] = option((128, 128), "Widths of the network.", low=1)
    gamma: float = option(0.99, "Discount.", low=0, high=1)
    q_lambda: float = option(0.9, "Weight of the longer returns.", low=0, high=1)
    epochs: int = option(2, "Passes over each batch.", low=1)
    minibatch: int = option(128, "Steps in one update.", low=1)
    lr: float = option(1e-3, "Learning rate.", low=0, resumable=True)
    epsilon_steps: int = option(30_000, "Steps over which exploration falls from 1 to 0.05.", low=1)


class QNetwork(fastrl.Actor):
    saved = ("net",)

    def __init__(self, options, spec, backend):
        super().__init__(options, spec, backend)
        if not spec.discrete:
            raise fastrl.UsageError(f"PQN needs Discrete actions, and {spec.name} has others.")
        layers, width = [nn.Flatten()], math.prod(spec.shape)
        for size in options.hidden:
            layers += [nn.Linear(width, size), nn.LayerNorm(size), nn.ReLU()]
            width = size
        self.net = nn.Sequential(*layers, nn.Linear(width, spec.action_size)).to(backend.device)

    def q_values(self, obs):
        return self.net(obs / 255 if self.spec.pixels else obs)[:, None]  # one head

    def act(self, obs):
        return self.q_values(obs)[:, 0].argmax(1)


class PQN(fastrl.Agent):
    """Parallel Q-learning with lambda returns."""

    Options = Options
    Actor = QNetwork
    saved = ("optimizer", "stream")

    def __init__(self, options, context):
        super().__init__(options, context)
        self.env, self.stream = context.make_env(), context.stream("explore")
        self.actor = QNetwork(options, context.spec, context.backend)
        self.optimizer = torch.optim.Adam(self.actor.net.parameters(), options.lr, fused=True)
        self.obs, self.loss = self.env.reset(), math.nan

    def iterate(self):
        obs, action, target = self.collect()
        self.phases.enter("learn")
        self.optimizer.param_groups[0]["lr"] = self.options.lr  # a resumed run may have been given another
        for _ in range(self.options.epochs):
            for rows in self.stream.permutation(len(obs)).split(self.options.minibatch):
                q = self.actor.q_values(obs[rows])[:, 0].gather(1, action[rows, None])[:, 0]
                loss = nn.functional.mse_loss(q, target[rows])
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
                self.updates, self.loss = self.updates + 1, loss.detach()

    @torch.no_grad()
    def collect(self):
        """Returns the observations, actions and lambda returns of `horizon` steps of every env."""
        options, envs, steps = self.options, self.env.num_envs, []
        epsilon = max(0.05, 1 - self.env.steps / options.epsilon_steps)
        for _ in range(options.horizon):
            self.phases.enter("act")
            obs, random = self.obs.clone(), self.stream.integers(self.env.spec.action_size, envs)
            action = torch.where(self.stream.uniform(envs) < epsilon, random, self.actor.act(obs))
            self.phases.enter("env")
            step = self.env.step(action)  # its tensors are valid until the next step
            self.phases.enter("targets")
            self.obs, reached = step.obs, step.obs.clone()
            reached[step.done] = step.final_obs[step.done]
            value = self.actor.q_values(reached)[:, 0].amax(1)
            valid = torch.ones_like(step.done) if step.valid is None else step.valid.clone()
            steps.append((obs, action, valid, step.reward.clone(), value, ~step.terminated, ~step.done))
        obs, action, valid, reward, value, alive, going_on = map(torch.stack, zip(*steps, strict=True))
        target = reward + options.gamma * alive * value
        for t in reversed(range(options.horizon - 1)):
            target[t] += options.gamma * options.q_lambda * alive[t] * going_on[t] * (target[t + 1] - value[t])
        return obs[valid], action[valid], target[valid]

    def metrics(self):
        return {"loss": self.loss}


if __name__ == "__main__":
    run = fastrl.train(PQN, "CartPole-v1", target_return=475, steps=2048 if "--short" in sys.argv else 1_000_000)
    print(f"Return {run.summary['eval_return']:.0f} after {run.summary['env_steps']:,} steps; saved in {run.path}")
