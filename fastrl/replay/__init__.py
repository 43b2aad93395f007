"""Replay for many envs, and the samplers that choose what to replay."""

from fastrl.replay.buffer import ReplayBuffer
from fastrl.replay.rank_heap import RankSampler
from fastrl.replay.storage import Batch
from fastrl.replay.sum_tree import ProportionalSampler
from fastrl.replay.uniform import UniformSampler

__all__ = ["Batch", "ProportionalSampler", "RankSampler", "ReplayBuffer", "UniformSampler"]
