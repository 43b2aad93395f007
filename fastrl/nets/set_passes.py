"""Forward, reverse and tangent passes through a `SetNetwork`, for a block of sets whose activations stay in cache.

The entities of a block are packed into the rows of one matrix, so padding costs nothing and a layer is one product.

With L hidden layers, level 0 of the entities is their features, levels 1 to L are hidden, and level L + 1 is their
outputs. Levels 0 to L - 1 of the sets are the summaries of those, and the last two are hidden and outputs likewise. A
summary ends with a 1, which meets the bias in a layer's last row.
"""

import math
from typing import NamedTuple

from numpy import float32 as f32
from numpy import int64 as i64
from numpy import ndarray
from numpy import uint64 as u64

from fastrl.kernels import helper, inline, lean_kernel
from fastrl.kernels.dense import activate, add_dots, matmul, matrix_at, scale_by_slope, transpose
from fastrl.kernels.simd import flat, view

ENTITIES, SETS = range(2)
_CHUNK = 64  # rows of a product that sums over them; more would leave the first cache


class Net(NamedTuple):
    params: ndarray
    widths: ndarray  # [2, L + 2] of each level of the ENTITIES and the SETS, or 0 if the head does not need it
    offsets: ndarray  # [2, L + 2] in `params`, of the layer that gives that level
    numbers: int  # beside the set
    activation: int
    fill: float  # see `Head`


class Block(NamedTuple):
    """The activations of some sets, or their tangents or gradients."""

    starts: ndarray  # set s has the entities from starts[s] up to starts[s + 1]
    entities: ndarray  # [L + 2, room]
    sets: ndarray  # [L + 3, room] the last is spare


@helper
def _level(net: Net, block: Block, level: int) -> tuple[ndarray, ndarray]:
    """Returns a level of the ENTITIES and of the SETS."""
    entities = matrix_at(block.entities[level], 0, block.starts[-1], net.widths[ENTITIES, level])
    return entities, matrix_at(block.sets[level], 0, len(block.starts) - 1, net.widths[SETS, level])


@helper
def _product(out: ndarray, a: ndarray, b: ndarray, add: int) -> None:
    """Sets `out` to `a @ b`, or with `add`, adds that to it."""
    matmul(out, out[: add * len(out)], a, b)


@helper
def _add_transposed_product(out: ndarray, a: ndarray, b: ndarray) -> None:
    """Adds `a.T @ b` to `out`."""
    for first in range(0, len(a), _CHUNK):
        rows, columns = min(_CHUNK, len(a) - first), a.shape[1]
        matmul(out, out, view(a, first * columns, columns, rows, 1, columns), b[first : first + rows])


@helper
def _read(net: Net, block: Block, x: ndarray) -> None:
    """Packs the entities of encoded observations, and writes the end of each summary."""
    features, packed, row = net.widths[ENTITIES, 0], block.entities[0], 0
    for s in range(len(x)):
        block.starts[s] = row
        for first in range(net.numbers, x.shape[1], 1 + features):
            for j in range(u64(features)):  # the next entity overwrites padding
                packed[u64(row * features) + j] = x[s, u64(first + 1) + j]
            row += x[s, u64(first)] > 0
        size = f32(math.log1p(row - block.starts[s]))
        for level in range(net.widths.shape[1] - 2):
            summary, end = block.sets[level], (s + 1) * net.widths[SETS, level]
            for j in range(net.numbers):
                summary[end - 2 - net.numbers + j] = x[s, j]
            summary[end - 2], summary[end - 1] = size, 1
    block.starts[len(x)] = row


@helper
def _pool(net: Net, block: Block, level: int) -> None:
    """Writes the mean and the maximum of each set's entities, or zeros if it has none, at the start of its summary."""
    width, stride, starts = u64(net.widths[ENTITIES, level]), net.widths[SETS, level], block.starts
    h, z = block.entities[level], block.sets[level]
    for s in range(len(starts) - 1):
        mean, count = u64(s * stride), starts[s + 1] - starts[s]
        share = f32(1) / f32(max(count, 1))
        for j in range(width):
            z[mean + j], z[mean + width + j] = 0, f32(-math.inf if count else 0)
        for row in range(u64(starts[s]), u64(starts[s + 1])):
            for j in range(width):
                value, largest = h[row * width + j], z[mean + width + j]
                z[mean + j] += share * value
                z[mean + width + j] = value if value > largest else largest


@helper
def _pool_tangent(net: Net, block: Block, tangents: Block, level: int) -> None:
    width, stride, starts = u64(net.widths[ENTITIES, level]), net.widths[SETS, level], block.starts
    h, z, dh, dz = block.entities[level], block.sets[level], tangents.entities[level], tangents.sets[level]
    dz[: (len(starts) - 1) * stride] = 0
    for s in range(len(starts) - 1):
        mean, share = u64(s * stride), f32(1) / f32(max(starts[s + 1] - starts[s], 1))
        for row in range(u64(starts[s]), u64(starts[s + 1])):
            for j in range(width):
                tangent, so_far = dh[row * width + j], dz[mean + width + j]
                dz[mean + j] += share * tangent
                dz[mean + width + j] = tangent if h[row * width + j] == z[mean + width + j] else so_far


@helper
def _pool_backward(net: Net, block: Block, grads: Block, level: int) -> None:
    """Adds to the entities' gradient. That of a maximum goes to the first entity that has it, and is used up."""
    width, stride, starts = u64(net.widths[ENTITIES, level]), net.widths[SETS, level], block.starts
    h, z, dh, dz = block.entities[level], block.sets[level], grads.entities[level], grads.sets[level]
    for s in range(len(starts) - 1):
        mean, share = u64(s * stride), f32(1) / f32(max(starts[s + 1] - starts[s], 1))
        for row in range(u64(starts[s]), u64(starts[s + 1])):
            for j in range(width):
                taken = dz[mean + width + j] * f32(h[row * width + j] == z[mean + width + j])
                dh[row * width + j] += share * dz[mean + j] + taken
                dz[mean + width + j] -= taken


@helper
def _weights(net: Net, vector: ndarray, kind: int, level: int) -> tuple[ndarray, ndarray]:
    """Returns the rows of a hidden layer that an entity's own inputs meet, and those that the summary meets."""
    offset, width = net.offsets[kind, level], net.widths[kind, level]
    own = net.widths[ENTITIES, level - 1] if kind == ENTITIES else 0
    return matrix_at(vector, offset, own, width), matrix_at(
        vector, offset + own * width, net.widths[SETS, level - 1], width
    )


@helper
def _hidden(net: Net, params: ndarray, source: Block, target: Block, kind: int, level: int, add: int) -> None:
    """Sets a hidden level of `target`, before its activation, from the level below in `source`. Or adds to it."""
    (own, shared), out = _weights(net, params, kind, level), _level(net, target, level)[kind]
    summaries = _level(net, source, level - 1)[SETS]
    if kind == SETS:
        return _product(out, summaries, shared, add)
    y, terms, width = flat(out), target.sets[-1], u64(out.shape[1])
    _product(matrix_at(terms, 0, len(summaries), out.shape[1]), summaries, shared, i64(0))
    for s in range(u64(len(summaries))):
        for row in range(u64(source.starts[s]), u64(source.starts[s + u64(1)])):
            for j in range(width):
                y[row * width + j] = terms[s * width + j] + (y[row * width + j] if add else f32(0))
    _product(out, _level(net, source, level - 1)[kind], own, i64(1))


@helper
def _hidden_backward(
    net: Net, transposed: ndarray, block: Block, grads: Block, kind: int, level: int, grad: ndarray
) -> None:
    """Adds to a hidden layer's part of `grad`, and to the gradient of the level below."""
    (own, shared), upstream = _weights(net, grad, kind, level), _level(net, grads, level)[kind]
    scale_by_slope(flat(upstream), flat(_level(net, block, level)[kind]), net.activation)
    summaries, width, inputs = _level(net, block, level - 1)[SETS], upstream.shape[1], net.widths[ENTITIES, level - 1]
    offset, stride, totals = net.offsets[kind, level], len(own) + 2 * inputs, upstream
    if kind == ENTITIES:
        totals = matrix_at(grads.sets[-1], 0, len(summaries), width)
        _sum_by_set(flat(totals), flat(upstream), block.starts, width)
        _add_transposed_product(own, _level(net, block, level - 1)[kind], upstream)
        if level > 1:
            below = _level(net, grads, level - 1)[kind]
            _product(below, upstream, view(transposed, offset, width, inputs, stride, 1), i64(0))
    _add_transposed_product(shared, summaries, totals)
    if level > 1:
        pooled = view(grads.sets[level - 1], 0, len(summaries), 2 * inputs, summaries.shape[1], 1)
        _product(pooled, totals, view(transposed, offset + len(own), width, 2 * inputs, stride, 1), i64(1))


@helper
def _sum_by_set(totals: ndarray, entities: ndarray, starts: ndarray, columns: int) -> None:
    width = u64(columns)
    totals[:] = 0
    for s in range(u64(len(starts) - 1)):
        for row in range(u64(starts[s]), u64(starts[s + u64(1)])):
            for j in range(width):
                totals[s * width + j] += entities[row * width + j]


@lean_kernel
def transpose_weights(net: Net, transposed: ndarray) -> None:
    """Prepares for `backward`, with the rows of each hidden layer that pass a gradient down."""
    last = net.widths.shape[1] - 2
    for kind in range(2):
        for level in range(2 if kind == ENTITIES else max(2, last), last + 1):
            offset, width = net.offsets[kind, level], net.widths[kind, level]
            rows = (3 if kind == ENTITIES else 2) * net.widths[ENTITIES, level - 1]
            transpose(matrix_at(transposed, offset, width, rows), matrix_at(net.params, offset, rows, width))


@helper
def _output_weights(net: Net, vector: ndarray, kind: int) -> tuple[ndarray, ndarray]:
    """Returns an output layer's weight [outputs, inputs], whose rows fill registers however few, and its bias."""
    offset, inputs, outputs = net.offsets[kind, -1], net.widths[kind, -2], net.widths[kind, -1]
    return matrix_at(vector, offset, outputs, inputs), matrix_at(vector, offset + outputs * inputs, 1, outputs)


@inline
def _slots(net: Net, x: ndarray) -> tuple[int, int, int, int]:
    """Returns a set's rows with padding, their stride in `x`, and the strides of a row and an output in the result."""
    stride = 1 + net.widths[ENTITIES, 0]
    slots = (x.shape[1] - net.numbers) // stride
    by_slot, by_output = (1, slots) if net.widths[SETS, -1] else (net.widths[ENTITIES, -1], 1)
    return slots, stride, by_slot, by_output


@helper
def _arrange(net: Net, block: Block, x: ndarray, out: ndarray, fill: f32) -> None:
    """Sets `out` from the last levels, as `Head` describes."""
    each, whole = _level(net, block, net.widths.shape[1] - 1)
    outputs, (slots, stride, by_slot, by_output) = each.shape[1], _slots(net, x)
    for s in range(len(x)):
        first, last = block.starts[s], block.starts[s + 1]
        for k in range(0 if outputs else whole.shape[1]):
            out[s, k] = whole[s, k]
        for k in range(outputs):
            row, shift, padding = first, f32(0), whole[s, k] if whole.shape[1] else fill
            if whole.shape[1] > outputs:
                shift = whole[s, outputs + k] - _total(each, first, last, k) / f32(max(last - first, 1))
            for slot in range(slots):
                present = x[s, u64(net.numbers + slot * stride)] > 0
                out[s, u64(slot * by_slot + k * by_output)] = each[u64(row), k] + shift if present else padding
                row += present


@helper
def _arrange_backward(net: Net, grads: Block, x: ndarray, grad_out: ndarray) -> None:
    each, whole = _level(net, grads, net.widths.shape[1] - 1)
    outputs, (slots, stride, by_slot, by_output) = each.shape[1], _slots(net, x)
    for s in range(len(x)):
        first, last = grads.starts[s], grads.starts[s + 1]
        for k in range(0 if outputs else whole.shape[1]):
            whole[s, k] = grad_out[s, k]
        for k in range(outputs):
            row, of_padding = first, f32(0)
            for slot in range(slots):
                upstream = grad_out[s, u64(slot * by_slot + k * by_output)]
                if x[s, u64(net.numbers + slot * stride)] > 0:
                    each[u64(row), k], row = upstream, row + 1
                else:
                    of_padding += upstream
            if whole.shape[1]:
                whole[s, k] = of_padding
            if whole.shape[1] > outputs:
                whole[s, outputs + k] = _total(each, first, last, k)
                for row in range(first, last):
                    each[row, k] -= whole[s, outputs + k] / f32(last - first)


@helper
def _total(matrix: ndarray, first: int, last: int, column: int) -> f32:
    total = f32(0)
    for row in range(first, last):
        total += matrix[u64(row), u64(column)]
    return total


@helper
def _has(net: Net, kind: int, level: int) -> bool:
    """Returns whether the network has a hidden layer that gives this level."""
    return net.widths[kind, level] > 0 and (kind == ENTITIES or level == net.widths.shape[1] - 2)


@helper
def forward(net: Net, block: Block, x: ndarray, out: ndarray) -> None:
    """Sets `out` to the outputs for encoded observations, and keeps in `block` what the other passes need."""
    last = net.widths.shape[1] - 2
    _read(net, block, x)
    for level in range(1, last + 1):
        _pool(net, block, level - 1)
        for kind in range(2):
            if _has(net, kind, level):
                _hidden(net, net.params, block, block, kind, level, i64(0))
                activate(flat(_level(net, block, level)[kind]), net.activation)
    for kind in range(2):
        weight, bias = _output_weights(net, net.params, kind)
        add_dots(_level(net, block, last + 1)[kind], bias, _level(net, block, last)[kind], weight)
    _arrange(net, block, x, out, f32(net.fill))


@helper
def backward(
    net: Net, transposed: ndarray, block: Block, grads: Block, x: ndarray, grad_out: ndarray, grad: ndarray
) -> None:
    """Adds J' grad_out to `grad`, where J is the Jacobian of the pass that `block` has kept. `grads` is scratch."""
    last = net.widths.shape[1] - 2
    _arrange_backward(net, grads, x, grad_out)
    for kind in range(2):
        (weight, bias), upstream = _output_weights(net, grad, kind), _level(net, grads, last + 1)[kind]
        _add_transposed_product(weight, upstream, _level(net, block, last)[kind])
        for k in range(len(weight)):
            bias[0, k] += _total(upstream, i64(0), len(upstream), k)
        _product(_level(net, grads, last)[kind], upstream, _output_weights(net, net.params, kind)[0], i64(0))
    for level in range(last, 0, -1):
        flat(_level(net, grads, level - 1)[SETS])[:] = 0
        if not _has(net, i64(ENTITIES), level):
            flat(_level(net, grads, level - 1)[ENTITIES])[:] = 0
        for kind in range(2):
            if _has(net, kind, level):
                _hidden_backward(net, transposed, block, grads, kind, level, grad)
        if level > 1:
            _pool_backward(net, block, grads, level - 1)


@helper
def jvp(net: Net, block: Block, tangents: Block, x: ndarray, direction: ndarray, out: ndarray) -> None:
    """Sets `out` to the change in the outputs of the pass that `block` has kept, along a `direction` of the weights."""
    last = net.widths.shape[1] - 2
    for level in range(1, last + 1):
        if level > 1:
            _pool_tangent(net, block, tangents, level - 1)
        for kind in range(2):
            if _has(net, kind, level):
                _hidden(net, direction, block, tangents, kind, level, i64(0))
                if level > 1:
                    _hidden(net, net.params, tangents, tangents, kind, level, i64(1))
                tangent = _level(net, tangents, level)[kind]
                scale_by_slope(flat(tangent), flat(_level(net, block, level)[kind]), net.activation)
    for kind in range(2):
        (weight, bias), tangent = _output_weights(net, direction, kind), _level(net, tangents, last + 1)[kind]
        add_dots(tangent, bias, _level(net, block, last)[kind], weight)
        add_dots(tangent, tangent, _level(net, tangents, last)[kind], _output_weights(net, net.params, kind)[0])
    _arrange(net, tangents, x, out, f32(0))
