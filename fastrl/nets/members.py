"""Kernels that run a population of MLPs on the CPU, one or two members at a time, each with its own weights.

An MLP may read a GRU, whose two layers then come first.
"""

import math
from typing import Literal, NamedTuple

import numpy as np
from numpy import float32 as f32
from numpy import ndarray

from fastrl.kernels import helper, inline, lean_kernel, packed
from fastrl.kernels.dense import activate, matrix_at
from fastrl.kernels.rows import as_arrays
from fastrl.kernels.simd import NARROW, add_scaled, aligned, copy, flat, load, sum_lanes
from fastrl.kernels.tiles import row_tile
from fastrl.nets import actions as action_kernels
from fastrl.nets import gru_kernels, mlp_passes
from fastrl.nets.actions import ActionArrays
from fastrl.nets.gru_passes import FROM_INPUT, FROM_STATE, HEAD, GruModel
from fastrl.nets.mlp import MlpModel
from fastrl.nets.normalizers import Encoder, Normalizer, add_sums, encoder_arrays
from fastrl.nets.population import Perturbation

INPUTS, OUTPUTS, OFFSET, NOISE_OFFSET, SOURCE, TARGET = range(6)
# Of the scratch, whose rows 0 and 1 take turns as a layer's input and output.
_NOISE_ROW, _THIN_ROW, _GATES_ROW, _STATE_ROW, _MIXED_ROW, _ROWS = range(2, 8)
Adds = Literal[True] | None  # numba does not compile a branch that an argument of None rules out
_NEAREST_CACHE = 7000  # weights that stay in a level 1 cache of 32 kB


class ActorArrays(NamedTuple):
    """An actor as kernels take it. The arrays share its memory, so they follow it as it learns."""

    params: ndarray
    layers: ndarray  # [L, 6] inputs, outputs, parameter offset, noise offset, and the scratch rows of its two ends
    head: int  # the first layer of the MLP
    activation: int
    noise_rank: int
    together: int  # how many members of a pair should play at once
    unit: ndarray  # the encoder's factor on each feature
    mean: ndarray  # this, `scale`, `shift` and `clip` are the normalizer's
    scale: ndarray
    shift: ndarray
    clip: float
    space: ActionArrays

    @classmethod
    def of(
        cls,
        model: MlpModel | GruModel,
        perturbation: Perturbation,
        encoder: Encoder,
        normalizer: Normalizer,
        space: ActionArrays,
        pixels: bool,
    ) -> "ActorArrays":
        layers = model.net.layers[:, [mlp_passes.INPUTS, mlp_passes.WIDTH, mlp_passes.OFFSET]]
        ends, head = [(index & 1, ~index & 1) for index in range(len(layers))], 0
        if isinstance(model, GruModel):
            ends, head = [(0, _GATES_ROW), (_STATE_ROW, _MIXED_ROW), *ends[1:-1]], HEAD
        fields = cls(
            params=model.params.numpy(),
            layers=np.ascontiguousarray(np.column_stack([layers, perturbation.offsets[:-1], ends])),
            head=head,
            activation=int(model.net.activation[head]),
            noise_rank=perturbation.noise_rank,
            # Two members hide each other's latencies, which pays only while the weights of both stay in cache.
            together=2 if 2 * model.size <= _NEAREST_CACHE else 1,
            unit=encoder_arrays(encoder, normalizer.mean.numel(), pixels).scale,
            mean=normalizer.mean.numpy().ravel(),
            scale=normalizer.scale.numpy().ravel(),
            shift=normalizer.shift.numpy().ravel(),
            clip=normalizer.clip or math.inf,
            space=as_arrays(space),
        )
        return packed.pack(fields)


class Room(NamedTuple):
    """One thread's memory for two members, in slots 0 and 1. Kernels take it packed."""

    scratch: ndarray  # of activations; each row starts on a cache line
    weights: ndarray  # [2, parameters and padding] that `pack` sets, or the parameters themselves as one row
    own_weights: bool

    @classmethod
    def of(cls, actor: ActorArrays, own_weights: bool) -> "Room":
        widest = max(actor.layers[:, [INPUTS, OUTPUTS]].max(), actor.noise_rank)
        weights = aligned(2, -(-len(actor.params) // 16) * 16) if own_weights else actor.params[None]
        return packed.pack(cls(aligned(_ROWS, 2 * widest // 16 * 16 + 16), weights, own_weights))


_wide_tile, _half_tile, _narrow_tile = map(row_tile, (64, 32, NARROW))


@inline
def _affine(y: ndarray, x: ndarray, matrix: ndarray) -> None:
    """Sets the one row of `y` to `x @ matrix`. If the matrix has one row more than `x` has values, that is a bias."""
    outputs, j = matrix.shape[1], 0
    while j + 64 <= outputs:
        _wide_tile(y, x, matrix, j, 64)
        j += 64
    if j + 32 <= outputs:
        _half_tile(y, x, matrix, j, 32)
        j += 32
    while j < outputs:
        _narrow_tile(y, x, matrix, j, min(NARROW, outputs - j))
        j += NARROW


@inline
def _dots(y: ndarray, x: ndarray, transposed: ndarray, bias: ndarray) -> None:
    """Sets the one row of `y` to `x @ transposed.T + bias`, where the length of `x` is a multiple of `NARROW`."""
    for j in range(len(transposed)):
        total = load(x, 0, 0, 0, NARROW)
        for k in range(0, x.shape[1], NARROW):
            total = add_scaled(total, load(x, 0, k, NARROW, NARROW), load(transposed, j, k, NARROW, NARROW))
        y[0, j] = sum_lanes(total) + bias[0, j]


@inline
def _is_narrow(inputs: int, outputs: int) -> bool:
    """Whether a layer has so few outputs that a vector of them would be mostly empty."""
    return 8 * outputs <= inputs and inputs % NARROW == 0


@helper
def _noise_product(y: ndarray, x: ndarray, noise: ndarray, offset: int, rows: int) -> None:
    _affine(y, x, matrix_at(noise, offset, rows, y.shape[1]))


@helper
def _ends(actor: ActorArrays, room: Room, index: int, slot: int) -> tuple[ndarray, ndarray]:
    """Returns a slot's inputs to a layer and its outputs, each as one row."""
    inputs, outputs, stride = actor.layers[index, INPUTS], actor.layers[index, OUTPUTS], room.scratch.shape[1]
    x = matrix_at(room.scratch, actor.layers[index, SOURCE] * stride + slot * inputs, 1, inputs)
    return x, matrix_at(room.scratch, actor.layers[index, TARGET] * stride + slot * outputs, 1, outputs)


@helper
def _layer(actor: ActorArrays, room: Room, index: int, slot: int) -> None:
    """Runs a layer up to its activation. Inlined, it would pay for the set-up of every branch at each step."""
    (x, y), weights = _ends(actor, room, index, slot), room.weights
    inputs, outputs, at = x.shape[1], y.shape[1], slot * weights.shape[1] + actor.layers[index, OFFSET]
    if room.own_weights and _is_narrow(inputs, outputs):
        _dots(y, x, matrix_at(weights, at, outputs, inputs), matrix_at(weights, at + inputs * outputs, 1, outputs))
    else:
        _affine(y, flat(x), matrix_at(weights, at, inputs + 1, outputs))


@helper
def _add_noise(actor: ActorArrays, room: Room, index: int, slot: int, noise: ndarray, scale: f32) -> None:
    """Adds `scale * x @ E` to a layer's outputs, where E is its noise, or A B / sqrt(noise_rank)."""
    (inputs, y), scratch, noise_rank = _ends(actor, room, index, slot), room.scratch, actor.noise_rank
    x, offset, rows, outputs = flat(inputs), actor.layers[index, NOISE_OFFSET], inputs.shape[1] + 1, y.shape[1]
    change = matrix_at(scratch, _NOISE_ROW * scratch.shape[1], 1, outputs)
    if noise_rank:
        thin = matrix_at(scratch, _THIN_ROW * scratch.shape[1], 1, noise_rank)
        _noise_product(thin, x, noise, offset, rows)
        _noise_product(change, flat(thin), noise, offset + rows * noise_rank, noise_rank)
        scale /= np.sqrt(f32(noise_rank))
    else:
        _noise_product(change, x, noise, offset, rows)
    out, added = flat(y), flat(change)
    for i in range(outputs):
        out[i] += scale * added[i]


@helper
def pack(actor: ActorArrays, room: Room, slot: int, noise: ndarray, scale: f32) -> None:
    """Sets a slot's weights to the parameters, with the matrix of each narrow layer transposed.

    Noise of full rank is added now, times `scale`, which is cheaper than at each step.
    """
    params, layers, weights = actor.params, actor.layers, room.weights[slot]
    noise, scale = (params, f32(0)) if actor.noise_rank else (noise, scale)
    for i in range(len(params)):
        weights[i] = params[i] + scale * noise[i]
    for index in range(len(layers)):
        inputs, outputs, at = layers[index, INPUTS], layers[index, OUTPUTS], layers[index, OFFSET]
        if _is_narrow(inputs, outputs):
            for j in range(outputs):
                for k in range(inputs):
                    source = np.uint64(at + k * outputs + j)
                    weights[np.uint64(at + j * inputs + k)] = params[source] + scale * noise[source]


@helper
def observe(actor: ActorArrays, room: Room, slot: int, obs: ndarray, row: int, sums: ndarray, at: int) -> None:
    """Normalises `obs[row]` into a slot's inputs. Unless `sums` is empty, `sums[at]` gathers the statistics."""
    size, clip = obs.shape[1], f32(actor.clip)
    x = flat(matrix_at(room.scratch, slot * size, 1, size))
    for i in range(size):
        x[i] = f32(obs[np.uint64(row), i]) * actor.unit[i]
    add_sums(sums[np.uint64(at)], x, actor.mean, f32(1))
    for i in range(size):
        x[i] = min(max(x[i] * actor.scale[i] + actor.shift[i], -clip), clip)


@inline
def state(actor: ActorArrays, room: Room, slot: int) -> ndarray:
    """Returns the state of a slot's memory, which is empty without one."""
    size = actor.layers[FROM_STATE, INPUTS] if actor.head else 0
    return flat(matrix_at(room.scratch, _STATE_ROW * room.scratch.shape[1] + slot * size, 1, size))


@helper
def _remember(actor: ActorArrays, room: Room, slot: int) -> None:
    """Takes the GRU's step after its two layers, and gives the MLP the new state and the observation."""
    (x, gates), (_, mixed) = _ends(actor, room, np.int64(FROM_INPUT), slot), _ends(actor, room, actor.head - 1, slot)
    memory, features = state(actor, room, slot), flat(_ends(actor, room, actor.head, slot)[0])
    gru_kernels.update(flat(gates), flat(mixed), memory, features)
    copy(memory, features[: len(memory)])
    copy(features[len(memory) :], flat(x))


@helper
def forward(actor: ActorArrays, room: Room, first: int, last: int, noise: ndarray, scale: f32, adds: Adds) -> None:
    """Runs the network for the slots from `first` to `last`, a layer at a time so that their latencies overlap.

    With `adds`, slot 0 adds `scale` times `noise` to its weights, and slot 1 subtracts that.
    """
    for index in range(len(actor.layers)):
        for slot in range(first, last):
            _layer(actor, room, index, slot)
            if adds is not None and scale:
                _add_noise(actor, room, index, slot, noise, -scale if slot else scale)
            if index == actor.head - 1:
                _remember(actor, room, slot)
        if actor.head <= index < len(actor.layers) - 1:
            y = _ends(actor, room, index, first)[1]
            activate(flat(matrix_at(y, 0, last - first, y.shape[1])), actor.activation)


@helper
def choose(actor: ActorArrays, room: Room, slot: int, masks: ndarray, actions: ndarray, row: int) -> None:
    """Sets `actions[row]` from a slot's outputs. `masks` has no columns in a run without them."""
    out = flat(_ends(actor, room, len(actor.layers) - 1, slot)[1])
    action_kernels.choose(actor.space, out, masks, row, actions)


@lean_kernel
def act(
    actor: ActorArrays,
    room: Room,
    noise: ndarray,
    members: ndarray,
    scales: ndarray,
    obs: ndarray,
    masks: ndarray,
    sums: ndarray,
    states: ndarray,
    actions: ndarray,
) -> None:
    """Sets one step's `actions`, and moves on the `states` of any memory.

    Row j belongs to `members[j]`, whose pair's noise is scaled by `scales[j]`.
    """
    slot = np.int64(0)
    for row in range(len(members)):
        observe(actor, room, slot, obs, row, sums, members[row])
        copy(state(actor, room, slot), states[row])
        forward(actor, room, slot, slot + 1, noise[members[row] // 2], scales[row], True)
        copy(states[row], state(actor, room, slot))
        choose(actor, room, slot, masks, actions, row)
