"""Kernels that run MLP and linear policies member by member, with the member's weights in cache."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy import float32 as f32
from numpy import ndarray

from fastrl.envs.native import draw, task_kernel
from fastrl.envs.tasks import Rules, Settings
from fastrl.kernels import inline, lean_kernel
from fastrl.kernels.dense import activate, add_matvec


class Policy(NamedTuple):
    params: ndarray  # [1, D]
    layers: ndarray  # [L, 4] inputs, outputs, parameter offset, noise offset
    activation: int
    rank: int
    normalizer: ndarray  # [3, observation] mean, scale, shift
    clip: float
    frame: ndarray  # [2, actions] centre and half-width; no columns for discrete actions


class Workspace(NamedTuple):
    """One thread's scratch. Rows start on cache lines, because a vector load that straddles two costs double."""

    h: ndarray  # [3, widest] rows 0 and 1 take turns as a layer's input and output; row 2 is for low-rank products
    weights: ndarray  # [1, D] a member's own
    sums: ndarray  # [1, 2, observation] a member's own, so that threads do not fight over a cache line

    @classmethod
    def of(cls, policy: Policy) -> "Workspace":
        widest = max(policy.layers[:, :2].max(), policy.rank) // 16 * 16 + 16
        h, weights = torch.zeros(3, widest).numpy(), torch.from_numpy(policy.params).clone().numpy()
        return cls(h, weights, np.zeros((1, 2, policy.normalizer.shape[1])))


@inline
def _respond(
    policy: Policy, weights: ndarray, noise: ndarray, pair: int, scale: f32, h: ndarray, sums: ndarray, member: int
) -> int:
    """From an observation in `h[0]` to the row of `h` that holds the outputs. `sums` gathers the normaliser's input."""
    layers, normalizer, clip, rank, at = policy.layers, policy.normalizer, f32(policy.clip), policy.rank, 0
    for i in range(normalizer.shape[1]):
        if len(sums):
            centred = h[0, i] - normalizer[0, i]
            sums[member, 0, i] += centred
            sums[member, 1, i] += centred * centred
        h[0, i] = min(max(h[0, i] * f32(normalizer[1, i]) + f32(normalizer[2, i]), -clip), clip)
    for index in range(len(layers)):
        inputs, outputs, offset, noise_offset = layers[index, 0], layers[index, 1], layers[index, 2], layers[index, 3]
        h[at, inputs] = 1  # meets the bias, which is the matrix's last row
        add_matvec(h, 1 - at, False, f32(1), at, inputs + 1, weights, 0, offset, outputs)
        if scale and rank:
            add_matvec(h, 2, False, f32(rank**-0.5), at, inputs + 1, noise, pair, noise_offset, rank)
            add_matvec(h, 1 - at, True, scale, 2, rank, noise, pair, noise_offset + (inputs + 1) * rank, outputs)
        elif scale:
            add_matvec(h, 1 - at, True, scale, at, inputs + 1, noise, pair, noise_offset, outputs)
        at = 1 - at
        if index < len(layers) - 1:
            activate(h[at, :outputs], policy.activation)
    return at


@inline
def _best(h: ndarray, row: int, count: int) -> int:
    best = 0
    for i in range(1, count):
        best = i if h[row, i] > h[row, best] else best
    return best


@lean_kernel
def act(
    policy: Policy,
    space: Workspace,
    noise: ndarray,
    scales: ndarray,
    sums: ndarray,
    members: ndarray,
    obs: ndarray,
    actions: ndarray,
) -> None:
    """One step: row j of `obs` and of `actions` [rows, 1 or A] belongs to `members[j]`."""
    h, frame = space.h, policy.frame
    for row in range(len(members)):
        member = members[row]
        for i in range(obs.shape[1]):
            h[0, i] = obs[row, i]
        at = _respond(policy, policy.params, noise, member // 2, scales[member], h, sums, member)
        for i in range(frame.shape[1]):
            actions[row, i] = frame[0, i] + frame[1, i] * h[at, i]
        if not frame.shape[1]:
            actions[row, 0] = _best(h, at, policy.layers[-1, 1])


@functools.cache
def episode_kernel(rules: Rules) -> Callable[..., None]:
    """Plays whole episodes of a built-in env, for members `first`, `first + stride`, and so on."""
    start, advance, observe, _, grid = rules

    def play(
        policy: Policy,
        space: Workspace,
        noise: ndarray,
        scales: ndarray,
        sums: ndarray,
        streams: ndarray,
        settings: Settings,
        cap: int,
        returns: ndarray,
        lengths: ndarray,
        first: int,
        stride: int,
    ) -> None:
        h, weights, frame, params = space.h, space.weights, policy.frame, policy.params
        obs, own_sums = h[0, : policy.layers[0, 0]], space.sums[: len(sums)]
        for member in range(first, len(scales), stride):
            pair, scale = member // 2, scales[member]
            if not policy.rank:  # over an episode it is cheaper to add the noise once
                for i in range(params.shape[1]):
                    weights[0, i] = params[0, i] + scale * noise[pair, i]
                scale = f32(0)
            state, total, length, over = start(streams[member], settings), 0.0, 0, False
            while length < cap and not over:
                draw(obs, observe(state, settings), grid)
                at = _respond(policy, weights, noise, pair, scale, h, own_sums, 0)
                if frame.shape[1]:
                    action = np.float64(frame[0, 0] + frame[1, 0] * h[at, 0])
                else:
                    action = np.float64(_best(h, at, policy.layers[-1, 1]))
                state, reward, over = advance(state, action, settings)
                total, length = total + float(f32(reward)), length + 1
            returns[member], lengths[member] = total, length
            if len(sums):
                for i in range(sums.shape[2]):
                    sums[member, 0, i], sums[member, 1, i] = own_sums[0, 0, i], own_sums[0, 1, i]
                    own_sums[0, 0, i] = own_sums[0, 1, i] = 0

    return task_kernel(play, rules)
