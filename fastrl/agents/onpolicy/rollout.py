"""Collecting a batch of steps from all envs with the present policy."""

import torch
from torch import Tensor

from fastrl.agents.onpolicy.actor import ActorCritic
from fastrl.envs.base import BatchedEnv
from fastrl.phases import Phases


class Rollout:
    """Time-major buffers for T steps of N envs, allocated once. Fields mean what they do in a `Step`.

    Attributes:
        obs, action_mask: [T + 1, N, ...] what each step acted on, and in the last row what the next batch begins with.
        outputs: [T, N, outputs] of the policy's network.
        action: [T, N, width] float32, as sampled: before any scaling or clipping, or as the number of each choice.
        valid: [T, N], or None until an env spends a step on resetting.
    """

    def __init__(self, steps: int, env: BatchedEnv, obs: Tensor) -> None:
        spec, shape = env.spec, (steps, env.num_envs)
        self.obs = obs.new_zeros(steps + 1, *obs.shape)
        self.final_obs = obs.new_zeros(steps, *obs.shape)
        self.action_mask: Tensor | None = None
        if spec.masked:
            self.action_mask = obs.new_ones(steps + 1, env.num_envs, spec.action_size, dtype=torch.bool)
        self.outputs = obs.new_zeros(*shape, spec.action_size, dtype=torch.float32)
        self.action = self.outputs.new_zeros(*shape, spec.action_width)
        self.reward = self.outputs.new_zeros(shape)
        self.terminated = obs.new_zeros(shape, dtype=torch.bool)
        self.done = obs.new_zeros(shape, dtype=torch.bool)
        self.valid: Tensor | None = None
        self.begin_at(obs, env.action_mask)

    def begin_at(self, obs: Tensor, action_mask: Tensor | None) -> None:
        """Sets the observations, and their masks, from which the next batch begins."""
        self.obs[-1] = obs
        if self.action_mask is not None and action_mask is not None:
            self.action_mask[-1] = action_mask

    def wrap_around(self) -> None:
        """Makes the end of the last batch the start of a new one."""
        self.obs[0] = self.obs[-1]
        if self.action_mask is not None:
            self.action_mask[0] = self.action_mask[-1]

    def store_valid(self, t: int, valid: Tensor) -> None:
        """Notes which envs took a real step at time `t`."""
        if self.valid is None:
            self.valid = torch.ones_like(self.done)
        self.valid[t] = valid


class Collector:
    """Fills a rollout one step at a time, for any env, network and device."""

    def __init__(self, actor: ActorCritic, env: BatchedEnv, rollout: Rollout, phases: Phases) -> None:
        self.actor, self.env, self.rollout, self.phases = actor, env, rollout, phases
        self._explore = actor.backend.graphs(self._sample)
        self._obs = rollout.obs.unbind()  # indexing a tensor costs as much as a small copy, so views are made once
        self._masks = [None] * len(self._obs) if rollout.action_mask is None else rollout.action_mask.unbind()
        fields = [rollout.outputs, rollout.action, rollout.reward, rollout.terminated, rollout.done, rollout.final_obs]
        fields += [rollout.obs[1:]] + ([] if rollout.action_mask is None else [rollout.action_mask[1:]])
        self._rows = [list(row) for row in zip(*fields, strict=True)]

    def _sample(self, obs: Tensor, action_mask: Tensor | None, noise: Tensor) -> tuple[Tensor, ...]:
        outputs = self.actor.model(self.actor.encode(obs))
        return outputs, *self.actor.choose(outputs + noise, action_mask)

    def collect(self, noise: Tensor) -> None:
        """Takes a step in every env for each row of `noise`, which comes from `ActorCritic.noise`."""
        for t, step_noise in enumerate(noise):
            self.phases.enter("act")
            outputs, action, env_action = self._explore(self._obs[t], self._masks[t], step_noise)
            self.phases.enter("env")
            step = self.env.step(env_action)
            self.phases.enter("store")
            values = [outputs, action, step.reward, step.terminated, step.done, step.final_obs, step.obs]
            torch._foreach_copy_(self._rows[t], values + ([] if step.action_mask is None else [step.action_mask]))
            if step.valid is not None:
                self.rollout.store_valid(t, step.valid)
