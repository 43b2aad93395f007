"""What the members' episodes came to."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastrl.agents.es import maths
from fastrl.agents.es.actor import EsActor
from fastrl.envs.base import BatchedEnv


class Tally(NamedTuple):
    """The figures of each member's episode."""

    returns: Tensor  # [members] float64
    lengths: Tensor  # [members]
    last_rewarded: Tensor  # [members] the episode's length at its last reward other than 0, or 0 if it had none
    info: Tensor  # [members, keys] the values that `info=` names; NaN for an episode that was cut short

    @classmethod
    def blank(cls, count: int, env: BatchedEnv) -> "Tally":
        return cls(
            returns=torch.zeros(count, dtype=torch.float64, device=env.device),
            lengths=torch.zeros(count, dtype=torch.int64, device=env.device),
            last_rewarded=torch.zeros(count, dtype=torch.int64, device=env.device),
            info=torch.full((count, len(env.info_keys)), math.nan, dtype=torch.float64, device=env.device),
        )


def blank_sums(count: int, actor: EsActor) -> Tensor:
    """Returns room for each member's `Normalizer.sums`, which has no rows if the actor does not normalise."""
    mean = actor.normalizer.mean
    return mean.new_zeros(count * actor.normalizes, 2, *mean.shape)


class Outcome(NamedTuple):
    """A `Tally`, and what the members observed."""

    returns: Tensor
    lengths: Tensor
    last_rewarded: Tensor
    info: Tensor
    variety: Tensor  # [members] see `maths.variety`; zeros unless `seek_variety` may need it
    sums: Tensor  # [2, ...] of the observations' distances from the normalizer's mean, and of their squares

    @classmethod
    def of(cls, tally: Tally, sums: Tensor, actor: EsActor) -> "Outcome":
        """Takes each member's sums, which are too large to keep for a whole population."""
        if actor.options.seek_variety and maths.nothing_earned(tally.returns):
            variety = maths.variety(sums, tally.lengths, actor.normalizer.scale)
        else:
            variety = torch.zeros_like(tally.returns)
        return cls(*tally, variety, sums.sum(0))

    @classmethod
    def join(cls, chunks: list["Outcome"]) -> "Outcome":
        if len(chunks) == 1:
            return chunks[0]
        *by_member, sums = zip(*chunks, strict=True)
        return cls._make([*map(torch.cat, by_member), torch.stack(sums).sum(0)])
