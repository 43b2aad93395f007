"""The kernels of `Visits`, and the arithmetic that they share with its torch code.

What an env has met lately is counted by its *code*, a hash, in a table that is never cleared. An entry holds the upper
bits of the last code that fell on it, and that code's count in the rest.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32 as f32
from numpy import ndarray

from fastrl.kernels import exact_kernel, inline
from fastrl.kernels.portable import portable, random_bits
from fastrl.replay.storage_kernels import StepArrays

STEP_DISCOUNT, LOOP_DISCOUNT = 0.97, 0.85  # on top of gamma
LOOP_COST = 4  # times the cost of a step, and on top of it
SLACK = 1  # an action is worn out once it has had over so many more tries than another
TOTALS, RECENT = 2**20, 2**12  # entries in the run's table, and in each env's
ARRIVAL = -1  # at an observation, which is counted as if it were an action there
LAST = 2**62  # in `order`
_COUNT = 0xFFFF
_BONUS_HALVING = 500


class VisitArrays(NamedTuple):
    """`Visits` as kernels take it."""

    active: ndarray  # [1]
    bonus: ndarray  # [1]
    paid: ndarray  # [1]
    usual: ndarray  # [1]
    totals: ndarray
    recent: ndarray
    stretch: ndarray
    place: ndarray
    steered: ndarray
    factors: ndarray
    slots: ndarray  # [N] where the envs' present observations are stored
    reward_scale: ndarray  # [1]


@portable
def bonus_share(paid: Any) -> Any:
    """Returns what is left of the bonus after so many positive rewards.

    Where each episode has a new layout, new observations never run out, and a full bonus could outbid the goal.
    """
    return 1 / (1 + paid / _BONUS_HALVING)


@portable
def row(code: Any) -> Any:
    return code >> 16 & (RECENT - 1)


@portable
def times_met(entry: Any, code: Any) -> Any:
    """Returns an entry's count, or 0 if it is that of another code."""
    return (entry & _COUNT) * (entry | _COUNT == code | _COUNT)


@portable
def next_entry(code: Any, met: Any) -> Any:
    return code & ~_COUNT | (met + 1) & _COUNT


@portable
def order(tries: Any, code: Any) -> Any:
    """Returns a key that sorts actions by their tries, and equals at random."""
    return tries << 16 | code & _COUNT


@inline
def _count(recent: ndarray, env: int, code: int) -> int:
    met = times_met(recent[env, row(code)], code)
    recent[env, row(code)] = next_entry(code, met)
    return met


@exact_kernel
def steer(visits: VisitArrays, action_mask: ndarray, actions: int, action: ndarray) -> None:
    recent = visits.recent
    for env in range(len(action)):
        place, least, first, fewest, own = visits.place[env], action[env], LAST, LAST, 0
        for a in range(actions):
            code = random_bits(place, a)
            tries = times_met(recent[env, row(code)], code)
            own = tries if a == action[env] else own
            if order(tries, code) < first and (not len(action_mask) or action_mask[visits.slots[env], a]):
                least, first, fewest = a, order(tries, code), tries
        if visits.steered[env] and own > fewest + SLACK:
            action[env] = least
        _count(recent, env, random_bits(place, action[env]))


@exact_kernel
def arrive(visits: VisitArrays, novelty: ndarray, step: StepArrays, final_slots: ndarray) -> None:
    envs, obs, factors, place = len(final_slots), step.obs, visits.factors, visits.place
    for env in range(envs):  # `place` holds the observation's own hash until all have been counted
        total = 0
        for i in range(len(factors)):
            total += f32(obs[env, i]).view(np.int32) * factors[i]
        place[env] = random_bits(total, 0)
        visits.totals[place[env] & (TOTALS - 1)] += 1
        visits.paid[0] += step.reward[env] > visits.usual[0]
    first_bonus = f32(visits.bonus[0] * bonus_share(visits.paid[0]))
    for env in range(envs):
        bonus = first_bonus / np.sqrt(visits.totals[place[env] & (TOTALS - 1)])
        visits.stretch[env] += envs * (step.done[env] or step.reward[env] > visits.usual[0])
        place[env] = random_bits(place[env], visits.stretch[env])
        novelty[final_slots[env]] = 0
        novelty[visits.slots[env]] = -1 if _count(visits.recent, env, random_bits(place[env], ARRIVAL)) else bonus


@exact_kernel
def shape(visits: VisitArrays, novelty: ndarray, batch: Any) -> None:
    envs, slots = len(visits.slots), len(novelty) - 1
    for i in range(len(batch.slot)):
        slot, kept, bonus = batch.slot[i], f32(1), f32(0)
        while slot != batch.next_slot[i]:
            slot = slot + envs if slot + envs < slots else slot + envs - slots
            if slot == batch.next_slot[i] and not batch.discount[i]:
                break
            if visits.usual[0]:
                batch.reward[i] += f32(LOOP_COST) * visits.usual[0] * f32(novelty[slot] < 0)
            else:
                kept *= f32(LOOP_DISCOUNT if novelty[slot] < 0 else STEP_DISCOUNT)
                bonus += kept * max(novelty[slot], f32(0))
        batch.reward[i] = batch.reward[i] * kept + bonus / visits.reward_scale[0]
        batch.discount[i] *= kept
