"""The kernels of `Storage.add` and `Storage.gather`. Frames arrive as bytes, so one compilation serves any dtype."""

from numpy import ndarray

from fastrl.kernels import kernel
from fastrl.kernels.simd import copy

# fmt: off


@kernel
def add(
    layout: tuple[int, int, int, int], frame: ndarray, age: ndarray, final: ndarray, drawable: ndarray,
    terminated: ndarray, action: ndarray, reward: ndarray, mask: ndarray,
    cursor: ndarray, head: ndarray, final_slot: ndarray, entered: ndarray, evicted: ndarray,
    new_action: ndarray, new_mask: ndarray, obs: ndarray, new_reward: ndarray, new_terminated: ndarray, done: ndarray,
    final_obs: ndarray, valid: ndarray,
) -> None:
    rows, envs, stack, n_step = layout
    for env in range(envs):
        slot = head[env]
        final_slot[env] = entered[0, env] = entered[1, env] = evicted[0, env] = evicted[1, env] = -1
        if not valid[env]:
            copy(frame[slot], obs[env, stack - 1])
            continue
        action[slot], reward[slot], terminated[slot] = new_action[env], new_reward[env], new_terminated[env]
        copy(mask[slot], new_mask[env])
        next_age = min(age[slot] + 1, stack - 1)
        for turn in range(0 if done[env] and not new_terminated[env] else 1, 2):  # turn 0 is a timeout's extra row
            row = cursor[env] = cursor[env] + 1
            slot = head[env] = row % rows * envs + env
            final[slot] = turn == 0
            if turn == 0:
                copy(frame[slot], final_obs[env, stack - 1])
                age[slot], final_slot[env] = next_age, slot
            else:
                copy(frame[slot], obs[env, stack - 1])
                age[slot] = 0 if done[env] else next_age
            oldest, ripe = (row + stack - 1) % rows * envs + env, (row - n_step) % rows * envs + env
            if drawable[oldest]:
                drawable[oldest], evicted[turn, env] = False, oldest
            if row >= n_step and not final[ripe]:
                drawable[ripe], entered[turn, env] = True, ripe


@kernel
def gather(
    layout: tuple[int, int, int, int], frame: ndarray, age: ndarray, final: ndarray, drawable: ndarray,
    terminated: ndarray, action: ndarray, reward: ndarray, mask: ndarray, gamma: float,
    obs: ndarray, next_obs: ndarray, out_action: ndarray, out_reward: ndarray, out_discount: ndarray,
    out_mask: ndarray, slots: ndarray, next_slots: ndarray,
) -> None:
    rows, envs, stack, n_step = layout
    for i in range(len(slots)):
        first = slot = slots[i]
        total, discount = 0.0, 1.0
        for _ in range(n_step):
            total += discount * reward[slot]
            ended = terminated[slot]
            discount *= 0.0 if ended else gamma
            slot = slot + envs if slot + envs < rows * envs else slot + envs - rows * envs
            if ended or final[slot]:
                break
        out_action[i], out_reward[i], out_discount[i], next_slots[i] = action[first], total, discount, slot
        copy(out_mask[i], mask[first])
        for back in range(stack):
            then, later = first - min(back, age[first]) * envs, slot - min(back, age[slot]) * envs
            copy(obs[i, stack - 1 - back], frame[then if then >= 0 else then + rows * envs])
            copy(next_obs[i, stack - 1 - back], frame[later if later >= 0 else later + rows * envs])
