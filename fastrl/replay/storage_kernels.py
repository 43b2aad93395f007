"""The kernels of `Storage.add` and `Storage.gather`. Observations are flat, with their oldest frame first."""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from fastrl.envs.base import Step
from fastrl.kernels import exact_kernel
from fastrl.kernels.simd import copy_items

_ALL_VALID, _NO_MASK = np.empty(0, bool), np.empty((0, 0), bool)


class StorageArrays(NamedTuple):
    """A `Storage` as kernels take it."""

    rows: int
    stack: int
    n_step: int
    reward_limit: float
    horizon: ndarray  # the present length of a window, and its discount
    frame: ndarray
    age: ndarray
    final: ndarray
    drawable: ndarray
    terminated: ndarray
    action: ndarray
    reward: ndarray
    cursor: ndarray
    current: ndarray
    final_slot: ndarray
    entered: ndarray
    evicted: ndarray


class StepArrays(NamedTuple):
    """A `Step` as kernels take it. An array with no items stands for None."""

    obs: ndarray
    reward: ndarray
    terminated: ndarray
    done: ndarray
    final_obs: ndarray
    valid: ndarray
    action_mask: ndarray
    final_action_mask: ndarray

    @classmethod
    def of(cls, step: Step) -> "StepArrays":
        def array(tensor: Any, missing: ndarray | None = None) -> Any:
            return missing if tensor is None else np.ascontiguousarray(tensor.numpy())

        envs = len(step.done)
        return cls(
            array(step.obs).reshape(envs, -1),
            array(step.reward),
            array(step.terminated),
            array(step.done),
            array(step.final_obs).reshape(envs, -1),
            array(step.valid, _ALL_VALID),
            array(step.action_mask, _NO_MASK),
            array(step.final_action_mask, _NO_MASK),
        )


@exact_kernel
def add(storage: StorageArrays, action: ndarray, step: StepArrays) -> None:
    rows, stack, n_step, envs = storage.rows, storage.stack, storage.n_step, len(storage.cursor)
    frame, age, final, drawable = storage.frame, storage.age, storage.final, storage.drawable
    size, width, limit = frame.shape[1], storage.action.size // len(frame), storage.reward_limit
    for env in range(envs):
        slot, newest = storage.current[env], (env * stack + stack - 1) * size
        storage.final_slot[env] = -1
        for turn in range(2):
            storage.entered[turn, env] = storage.evicted[turn, env] = -1
        if len(step.valid) and not step.valid[env]:
            copy_items(frame, slot * size, step.obs, newest, size)
            continue
        for i in range(width):
            storage.action[slot * width + i] = action[env * width + i]
        storage.reward[slot] = min(max(step.reward[env], -limit), limit)
        storage.terminated[slot] = step.terminated[env]
        next_age, timeout = min(age[slot] + 1, stack - 1), step.done[env] and not step.terminated[env]
        for turn in range(0 if timeout else 1, 2):  # turn 0 is a timeout's extra row
            row = storage.cursor[env] = storage.cursor[env] + 1
            slot = storage.current[env] = row % rows * envs + env
            final[slot] = turn == 0
            if turn == 0:
                copy_items(frame, slot * size, step.final_obs, newest, size)
                age[slot], storage.final_slot[env] = next_age, slot
            else:
                copy_items(frame, slot * size, step.obs, newest, size)
                age[slot] = 0 if step.done[env] else next_age
            oldest, ripe = (row + stack - 1) % rows * envs + env, (row - n_step) % rows * envs + env
            if drawable[oldest]:
                drawable[oldest], storage.evicted[turn, env] = False, oldest
            if row >= n_step and not final[ripe]:
                drawable[ripe], storage.entered[turn, env] = True, ripe


@exact_kernel
def gather(storage: StorageArrays, batch: Any, count: int) -> None:
    """Fills the first `count` rows of a `Batch` of flat arrays."""
    frame, age, stack, envs = storage.frame, storage.age, storage.stack, len(storage.cursor)
    slots, size, width = storage.rows * envs, frame.shape[1], storage.action.size // len(frame)
    n_step, gamma = int(storage.horizon[0]), storage.horizon[1]
    for i in range(count):
        first = slot = batch.slot[i]
        total, discount = 0.0, 1.0
        for _ in range(n_step):
            total += discount * storage.reward[slot]
            ended = storage.terminated[slot]
            discount *= 0.0 if ended else gamma
            slot = slot + envs if slot + envs < slots else slot + envs - slots
            if ended or storage.final[slot]:
                break
        batch.reward[i], batch.discount[i], batch.next_slot[i] = total, discount, slot
        for j in range(width):
            batch.action[i * width + j] = storage.action[first * width + j]
        for back in range(stack):
            at = (i * stack + stack - 1 - back) * size
            then = first - min(back, age[first]) * envs if back else first
            later = slot - min(back, age[slot]) * envs if back else slot
            copy_items(batch.obs, at, frame, (then if then >= 0 else then + slots) * size, size)
            copy_items(batch.next_obs, at, frame, (later if later >= 0 else later + slots) * size, size)
