"""Collection on a kernel backend: acting in one kernel, and on a compiled env the whole batch in one kernel."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from fastrl.agents.onpolicy.actor import ActorCritic
from fastrl.agents.onpolicy.distribution_kernels import group_edges
from fastrl.agents.onpolicy.rollout import Collector, Rollout
from fastrl.agents.onpolicy.sgd import runs_in_one_kernel
from fastrl.envs.base import BatchedEnv
from fastrl.kernels import exact_kernel
from fastrl.kernels.simd import aligned
from fastrl.nets import mlp_passes
from fastrl.nets.mlp import MlpModel
from fastrl.nets.normalizers import Encoder, Normalizer, NormalizerArrays, encoder_arrays, normalize
from fastrl.phases import Phases


class PolicyArrays(NamedTuple):
    """An `ActorCritic`'s policy as kernels take it."""

    normalizer: NormalizerArrays
    net: mlp_passes.Net
    space: mlp_passes.Workspace
    inputs: ndarray  # [N, size] room for the encoded observations
    edges: ndarray  # as in `Distribution`
    action_scale: ndarray  # [2, outputs] the centre and the half-width of continuous actions


class RolloutArrays(NamedTuple):
    """A `Rollout` as kernels take it, with flat observations. Without masks, `action_mask` has no columns."""

    obs: ndarray
    final_obs: ndarray
    action_mask: ndarray
    outputs: ndarray
    action: ndarray
    reward: ndarray
    terminated: ndarray
    done: ndarray

    @classmethod
    def of(cls, rollout: Rollout) -> "RolloutArrays":
        """Returns views of the rollout's memory."""
        tensors = {name: getattr(rollout, name) for name in cls._fields}
        tensors |= {"obs": rollout.obs.flatten(2), "final_obs": rollout.final_obs.flatten(2)}
        if rollout.action_mask is None:
            tensors["action_mask"] = torch.zeros(*rollout.obs.shape[:2], 0, dtype=torch.bool)
        return cls(**{name: tensor.numpy() for name, tensor in tensors.items()})


@exact_kernel
def act(
    policy: PolicyArrays,
    obs: ndarray,
    action_mask: ndarray,
    noise: ndarray,
    outputs: ndarray,
    action: ndarray,
    env_action: ndarray,
) -> None:
    """The kernel of `Collector.explore` for one step of all envs. It writes its last three arguments."""
    normalize(policy.normalizer, obs, policy.inputs)
    mlp_passes.forward(policy.net, policy.space, policy.inputs, outputs)
    edges, scale, masked = policy.edges, policy.action_scale, action_mask.shape[1] > 0
    for env in range(len(obs)):
        for j in range(scale.shape[1]):
            action[env, j] = outputs[env, j] + noise[env, j]
            env_action[env, j] = scale[0, j] + action[env, j] * scale[1, j]
        for group in range(len(edges) - 1):
            best, best_score = -1, np.float32(0)
            for j in range(edges[group], edges[group + 1]):
                score = outputs[env, j] + noise[env, j]
                if (not masked or action_mask[env, j]) and (best < 0 or score > best_score):
                    best, best_score = j - edges[group], score
            action[env, group] = env_action[env, group] = max(best, 0)  # an env that is resetting may allow nothing


class KernelCollector(Collector):
    """Steps any env from Python, but acts in one kernel."""

    def __init__(self, actor: ActorCritic, env: BatchedEnv, rollout: Rollout, phases: Phases) -> None:
        super().__init__(actor, env, rollout, phases)
        spec, model, size = actor.spec, actor.model, math.prod(actor.spec.shape)
        assert isinstance(model, MlpModel)
        self.arrays = RolloutArrays.of(rollout)
        self.policy = PolicyArrays(
            normalizer=encoder_arrays(actor.encode, size, spec.pixels),
            net=model.net,
            space=model.workspace(0),
            inputs=aligned(env.num_envs, size),
            edges=group_edges(spec.action_groups),
            action_scale=actor.action_scale.table.numpy(),
        )
        self._chosen = np.zeros((env.num_envs, spec.action_width))
        self._for_env = self._chosen[:, 0] if spec.discrete else self._chosen
        self._dtype = np.int64 if spec.action_groups else np.float32

    def explore(self, t: int, noise: Tensor) -> Tensor:
        arrays = self.arrays
        obs, mask = arrays.obs[t], arrays.action_mask[t]
        act(self.policy, obs, mask, noise.numpy(), arrays.outputs[t], arrays.action[t], self._chosen)
        return torch.from_numpy(self._for_env.astype(self._dtype))


def make_collector(actor: ActorCritic, env: BatchedEnv, rollout: Rollout, phases: Phases) -> Collector:
    """Returns the fastest collector for this policy and env."""
    if not (runs_in_one_kernel(actor.model, env.num_envs) and type(actor.encode) in (Encoder, Normalizer)):
        return Collector(actor, env, rollout, phases)
    return KernelCollector(actor, env, rollout, phases)
