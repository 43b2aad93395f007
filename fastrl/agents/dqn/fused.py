"""Whole phases of an iteration as kernels, for an MLP with a built-in loss, and whole iterations on a compiled env.

They only string together the kernels that the explorer, the buffer, the network and the learner call themselves.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from fastrl.agents.dqn import exploration, schedule
from fastrl.agents.dqn.columns import Columns
from fastrl.agents.dqn.exploration import ExplorerArrays
from fastrl.agents.dqn.learner import TORSO_SCALE
from fastrl.agents.dqn.loss_kernel import LossRule, Outputs, td_gradient
from fastrl.agents.dqn.schedule import COPY_TARGET, NOTHING, REVIEW, SORT, UPDATE, UPDATES, Schedule
from fastrl.envs.kernel import log_episodes, step_envs
from fastrl.kernels import helper, lean_kernel
from fastrl.kernels.laps import lap
from fastrl.kernels.simd import copy
from fastrl.nets import mlp_passes, optim
from fastrl.nets.mlp_passes import Net, Workspace
from fastrl.nets.normalizers import NormalizerArrays, normalize
from fastrl.replay import sampler_kernels, storage_kernels
from fastrl.replay.sampler import SIZE
from fastrl.replay.sampler_kernels import SamplerArrays
from fastrl.replay.storage_kernels import StepArrays, StorageArrays

PHASES = ("act", "env", "store", "sample", "learn", "priorities")
_ACT, _ENV, _STORE, _SAMPLE, _LEARN, _PRIORITIES = range(len(PHASES))
DIVERGED, ENV_FAULT = UPDATE + 1, UPDATE + 2  # further reasons to return to Python, beside the tasks REVIEW and SORT


class Networks(NamedTuple):
    normalizer: NormalizerArrays
    online: Net
    prior: Net
    space: Workspace
    prior_scale: float
    x: ndarray  # [N, observation] scratch
    out: ndarray  # [N, outputs] scratch


class Learning(NamedTuple):
    rule: LossRule
    double: bool
    target: Net
    optimizer: optim.OptimizerArrays
    torso_grad: ndarray
    loss: ndarray  # [1]
    outputs: Outputs  # scratch, as are the rest
    grad_out: ndarray
    errors: ndarray  # [B] float32


class Replay(NamedTuple):
    storage: StorageArrays
    sampler: SamplerArrays
    columns: Columns
    batch: Any
    prioritized: bool
    enters_at_error: bool
    priority_limit: float
    slots: ndarray  # [2 N] scratch
    numbers: ndarray  # [max(B, 2 N)] float64 scratch


@helper
def _evaluate(networks: Networks, net: Net, obs: ndarray) -> None:
    normalize(networks.normalizer, obs, networks.x)
    mlp_passes.forward(net, networks.space, networks.x, networks.out)


@lean_kernel
def act(
    networks: Networks, explorer: ExplorerArrays, columns: Columns, obs: ndarray, epsilon: float, action: ndarray
) -> None:
    _evaluate(networks, networks.online, obs)
    exploration.choose(explorer, columns, networks.out, epsilon, action)


@helper
def _td_errors(networks: Networks, learning: Learning, replay: Replay, count: int) -> float:
    """Returns the loss of the batch's first `count` rows, whose forward pass stays on the tape."""
    batch, space, outputs = replay.batch, networks.space, learning.outputs
    obs, next_obs = batch.obs[:count], batch.next_obs[:count]
    normalize(networks.normalizer, obs, obs)
    normalize(networks.normalizer, next_obs, next_obs)
    mlp_passes.forward(learning.target, space, next_obs, outputs.next_target)
    if learning.double:
        mlp_passes.forward(networks.online, space, next_obs, outputs.next_select)
    mlp_passes.forward(networks.online, space, obs, outputs.online)
    return td_gradient(learning.rule, outputs, replay.columns, batch, count, learning.grad_out, learning.errors)


@helper
def _prioritize(replay: Replay, errors: ndarray, count: int) -> bool:
    """Gives the batch's first `count` transitions their priorities. Returns False if an error is not finite."""
    for i in range(count):
        if not np.isfinite(errors[i]):
            return False
        replay.numbers[i] = min(errors[i], np.float32(replay.priority_limit))
    sampler_kernels.update(replay.sampler, replay.batch.slot[:count], replay.numbers[:count], np.int64(0))
    return True


@lean_kernel
def learn(networks: Networks, learning: Learning, replay: Replay, plan: Schedule, steps: int, laps: ndarray) -> int:
    """Does the tasks that are due by `steps`. Returns early with one that Python must do, and else with NOTHING."""
    batch, size = replay.batch, len(replay.batch.slot)
    while True:
        task, now = schedule.next_task(plan, steps)
        if task == NOTHING or task == REVIEW or task == SORT:  # noqa: SIM109
            return task
        if task == COPY_TARGET:
            copy(learning.target.params, networks.online.params)
            continue
        if not replay.sampler.counters[SIZE]:
            continue
        if sampler_kernels.needs_sort(replay.sampler):
            plan.counts[UPDATES] -= 1
            return SORT
        beta = schedule.linear(plan.beta, now)
        sampler_kernels.draw(replay.sampler, beta, replay.numbers[:size], batch.slot, batch.weight)
        storage_kernels.gather(replay.storage, batch, size)
        lap(laps, np.int64(_SAMPLE))
        learning.loss[0] = _td_errors(networks, learning, replay, size)
        mlp_passes.backward(networks.online, networks.space, batch.obs, learning.grad_out, learning.optimizer.grad)
        for i in range(len(learning.torso_grad)):
            learning.torso_grad[i] *= np.float32(TORSO_SCALE)
        learning.optimizer.scalars[optim.LR] = schedule.learning_rate(plan, now)
        optim.step(learning.optimizer)
        lap(laps, np.int64(_LEARN))
        if learning.optimizer.scalars[optim.SKIPPED]:
            return DIVERGED
        if replay.prioritized:
            if not _prioritize(replay, learning.errors, size):
                return DIVERGED
            lap(laps, np.int64(_PRIORITIES))


@helper
def _write_prior(networks: Networks, prior: ndarray, slots: ndarray, obs: ndarray) -> None:
    _evaluate(networks, networks.prior, obs)
    out, (_, heads, actions) = networks.out, prior.shape
    width = out.shape[1] // heads
    for env in range(len(slots)):
        for k in range(heads):
            shift = np.float32(0)
            if width > actions:
                for a in range(actions):
                    shift -= out[env, k * width + a] / np.float32(actions)
                shift += out[env, k * width + actions]
            for a in range(actions):
                prior[slots[env], k, a] = np.float32(networks.prior_scale) * (out[env, k * width + a] + shift)


@helper
def _keep_real(slots: ndarray, out: ndarray) -> int:
    count = 0
    for turn in range(2):
        for env in range(slots.shape[1]):
            out[count] = slots[turn, env]
            count += slots[turn, env] >= 0
    return count


@lean_kernel
def store(
    networks: Networks, learning: Learning, replay: Replay, explorer: ExplorerArrays, action: ndarray, step: StepArrays
) -> bool:
    """Stores a step and tells the sampler. Returns False if a TD error is not finite."""
    storage, (prior, head_mask, action_mask), batch = replay.storage, replay.columns, replay.batch
    exploration.bootstrap(explorer, head_mask, step.done)
    storage_kernels.add(storage, action, step)
    any_timeout = False
    for env in range(len(action)):
        final, current = storage.final_slot[env], storage.current[env]
        any_timeout |= final >= 0
        for a in range(action_mask.shape[1]):
            action_mask[final, a], action_mask[current, a] = step.final_action_mask[env, a], step.action_mask[env, a]
    if len(prior):
        if any_timeout:
            _write_prior(networks, prior, storage.final_slot, step.final_obs)
        _write_prior(networks, prior, storage.current, step.obs)

    sampler_kernels.remove(replay.sampler, replay.slots[: _keep_real(storage.evicted, replay.slots)])
    entered = _keep_real(storage.entered, replay.slots)
    if not replay.enters_at_error:
        sampler_kernels.update(replay.sampler, replay.slots[:entered], replay.numbers[:entered], np.int64(1))
        return True
    for first in range(0, entered, len(batch.slot)):
        count = min(len(batch.slot), entered - first)
        copy(batch.slot[:count], replay.slots[first:])
        storage_kernels.gather(storage, batch, count)
        _td_errors(networks, learning, replay, count)
        if not _prioritize(replay, learning.errors, count):
            return False
    return True


@lean_kernel
def iterate(
    networks: Networks,
    learning: Learning,
    replay: Replay,
    explorer: ExplorerArrays,
    plan: Schedule,
    env: Any,
    step: StepArrays,
    action: ndarray,
    laps: ndarray,
    steps: int,
    until: int,
    stepped: bool,
) -> tuple[int, int]:
    """Iterates from `steps` until `until`. Returns why it stopped, and the steps that have been stored by then.

    After a task that Python must do, the envs have taken a step that is not yet stored: go on with `stepped` set.
    """
    lap(laps, np.int64(_ACT))
    while steps < until:
        if not stepped:
            act(networks, explorer, replay.columns, step.obs, schedule.epsilon(plan, steps), action)
            for row in range(len(action)):
                env.actions[row, 0] = action[row]
            lap(laps, np.int64(_ACT))
            if not step_envs(env, 0, len(action)):
                return ENV_FAULT, steps
            log_episodes(env)
            lap(laps, np.int64(_ENV))
        task = learn(networks, learning, replay, plan, steps, laps)
        if task != NOTHING:
            return task, steps
        if not store(networks, learning, replay, explorer, action, step):
            return DIVERGED, steps
        lap(laps, np.int64(_STORE))
        steps, stepped = steps + len(action), False
    return NOTHING, steps
