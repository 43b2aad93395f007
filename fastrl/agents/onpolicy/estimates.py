"""Turns a rollout into a batch to learn from: its usable steps, with their advantages and the critic's targets."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrl.agents.onpolicy import maths
from fastrl.agents.onpolicy.actor import ActorCritic
from fastrl.agents.onpolicy.critic import Critic
from fastrl.agents.onpolicy.memory import unroll_critic
from fastrl.agents.onpolicy.rollout import Rollout, Samples
from fastrl.backend import Backend
from fastrl.backend.distributed import Average
from fastrl.errors import RunError

Encode = Callable[[Tensor], Tensor]


class Estimates(NamedTuple):
    samples: Samples
    value: Tensor  # [B] the critic's estimates
    returns: Tensor  # [B] its targets
    usable: Any  # a mask of these steps in the flat rollout, or `...` for all


def estimate(actor: ActorCritic, rollout: Rollout, encode: Encode, pooled: Average) -> Estimates:
    """Uses GAE, or without a critic the returns of finished episodes. `pooled` adds up a tensor over all ranks."""
    options, critic = actor.options, actor.critic
    inputs, usable = encode(rollout.obs.flatten(0, 1)), rollout.valid
    if critic:
        value, next_value = _values(critic, rollout, inputs, encode, actor.backend)
        discount = options.gamma * ~rollout.terminated
        offset = maths.value_offset(rollout.reward, value, next_value, discount, usable, pooled)
        baseline, next_value, lam = value + offset, next_value + offset, options.gae_lambda
    else:
        value = baseline = next_value = torch.zeros_like(rollout.reward)
        lam, finished = 1.0, maths.in_finished_episode(rollout.done)
        usable = finished if usable is None else usable & finished
    steps = (rollout.reward, baseline, next_value, rollout.terminated, rollout.done)
    advantage = maths.advantages(*steps, options.gamma, lam)
    samples = Samples(
        inputs=inputs[: value.numel()],
        action_mask=rollout.action_mask[:-1].flatten(0, 1),
        outputs=rollout.outputs.flatten(0, 1),
        action=rollout.action.flatten(0, 1),
        advantage=advantage.flatten(),
    )
    value, returns = value.flatten(), (baseline + advantage).flatten()
    if usable is None:
        return Estimates(samples, value, returns, ...)
    if not usable.any():
        cause = "The envs did nothing but reset" if critic else "No episode finished"
        raise RunError(
            f"{cause} in a batch of {len(usable):,} steps for each env, which leaves nothing to learn from. "
            f"Raise --batch-steps or lower --num-envs{'' if critic else ', or set --episode-cap'}."
        )
    rows = usable.flatten()
    return Estimates(samples.take(rows), value[rows], returns[rows], rows)


def _values(
    critic: Critic, rollout: Rollout, inputs: Tensor, encode: Encode, backend: Backend
) -> tuple[Tensor, Tensor]:
    """Returns the values [T, N] before and after each step. After a timeout, that is the final observation's."""
    if rollout.states:
        values, state = unroll_critic(critic, rollout, inputs)
    else:
        values, state = critic(inputs).view(rollout.obs.shape[:2]), rollout.critic_state[1:]
    value, next_value = values[:-1], values[1:]
    timeout = rollout.done > rollout.terminated
    if backend.static_shapes:
        final_value = critic(encode(rollout.final_obs.flatten(0, 1)), state.flatten(0, 1)).view_as(value)
        next_value = torch.where(timeout, final_value, next_value)
    elif timeout.any():
        final_value = critic(encode(rollout.final_obs[timeout]), state[timeout])
        next_value = next_value.masked_scatter(timeout, final_value)
    return value, next_value
