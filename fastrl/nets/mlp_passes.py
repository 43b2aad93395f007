"""Forward, reverse and tangent passes through an MLP, a block of rows at a time so that activations stay in cache.

In a flat vector, a layer is an [inputs + 1, width] matrix whose last row is the bias. A layer with several splits is
that many independent layers side by side. The passes allocate nothing, so other kernels can call them cheaply.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from fastrl.kernels import dense, helper, inline, lean_kernel
from fastrl.kernels.dense import (
    NORMED_RELU,
    activate,
    add_dots,
    is_sparse,
    matmul,
    matrix_at,
    scale_by_slope,
    sparse_matmul,
    transpose,
)
from fastrl.kernels.simd import flat, view

BLOCK = 64
OFFSET, INPUTS, SPLITS, WIDTH = range(4)
THIN = 4  # a layer with so few outputs would leave most of a vector register idle, so it is computed transposed

_ALIASED = 256  # the rows of a multiple of this width compete for a few sets of the cache, if a column is read


class Net(NamedTuple):
    params: ndarray
    layers: ndarray  # [L, 4] parameter offset, inputs of each split, splits and width
    activation: ndarray  # [L] after each layer. `jvp` and the passes after it in this file do not take NORMED_RELU


class Workspace(NamedTuple):
    """One thread's scratch memory."""

    tape: ndarray  # [rows, hidden units] each block's activations, layer after layer
    centred: ndarray  # the same of the inputs of layer norm, less their means, if the network has that
    upstreams: ndarray  # [3, BLOCK * widest layer] two take turns as a layer's input and output, and one is spare
    transposed: ndarray  # what `transpose_weights` has set; threads share it
    thin: ndarray  # one thin layer's weights or gradient, transposed
    ones: ndarray  # [BLOCK]


@helper
def _affine(y: ndarray, x: ndarray, params: ndarray, layer: ndarray, thin: ndarray, add: int) -> None:
    """Sets `y` to `x @ weight + bias`, or with `add`, adds `x @ weight` to it."""
    offset, inputs, splits, width = layer
    rows, part = len(y), width // splits
    for split in range(splits):
        out = view(y, split * part, rows, part, width, 1)
        own = view(x, split * inputs, rows, inputs, splits * inputs, 1)
        weight = view(params, offset + split * part, inputs, part, width, 1)
        base = out if add else view(weight, inputs * width, 1, part, 0, 1)
        if part <= THIN:
            transposed = view(thin, 0, part, inputs, inputs, 1)
            transpose(transposed, weight)
            add_dots(out, base, own, transposed)
        elif not offset and is_sparse(own):
            sparse_matmul(out, base, own, weight, np.int64(0))
        else:
            matmul(out, base, own, weight)


@helper
def forward(net: Net, space: Workspace, x: ndarray, out: ndarray) -> None:
    """Sets `out` to the outputs for `x`. If the tape has room for all rows, it records them for the other passes."""
    params, layers, activation = net
    for first in range(0, len(x), BLOCK):
        rows = min(BLOCK, len(x) - first)
        h = view(x, first * x.shape[1], rows, x.shape[1], x.shape[1], 1)
        at = first * space.tape.shape[1] if len(x) <= len(space.tape) else 0
        for index in range(len(layers)):
            last, width = index == len(layers) - 1, layers[index, WIDTH]
            y = matrix_at(out, first * width, rows, width) if last else matrix_at(space.tape, at, rows, width)
            _affine(y, h, params, layers[index], space.thin, np.int64(0))
            if activation[index] == NORMED_RELU:
                dense.normed_relu(flat(y), flat(matrix_at(space.centred, at, rows, width)), rows)
            elif not last:
                activate(flat(y), activation[index])
            h, at = y, at + y.size


@helper
def _add_gradient(grad: ndarray, h: ndarray, upstream: ndarray, layer: ndarray, space: Workspace, add: int) -> None:
    """Sets a layer's part of `grad` from its inputs `h` and the upstream gradient, or with `add`, adds to it."""
    offset, inputs, splits, width = layer
    rows, part = len(h), width // splits
    bias = view(grad, offset + inputs * width, 1, width, width, 1)
    matmul(bias, view(bias, 0, add, width, width, 1), view(space.ones, 0, 1, rows, 0, 1), upstream)
    for split in range(splits):
        total = view(grad, offset + split * part, inputs, part, width, 1)
        own = view(h, split * inputs, rows, inputs, splits * inputs, 1)
        if part <= THIN:
            transposed = view(space.thin, 0, part, inputs, inputs, 1)
            if add:
                transpose(transposed, total)
            base = view(transposed, 0, add * part, inputs, inputs, 1)
            matmul(transposed, base, view(upstream, split * part, part, rows, 1, width), own)
            transpose(total, transposed)
            continue
        base, arriving = (
            view(total, 0, add * inputs, part, width, 1),
            view(upstream, split * part, rows, part, width, 1),
        )
        if not offset and is_sparse(own):
            sparse_matmul(total, base, own, arriving, np.int64(1))
            continue
        columns = view(own, 0, inputs, rows, 1, splits * inputs)
        if offset and not inputs % _ALIASED and part >= _ALIASED:
            columns = matrix_at(space.upstreams, 2 * space.upstreams.shape[1], inputs, rows)
            transpose(columns, own)
        matmul(total, base, columns, arriving)


@helper
def _pass_down(below: ndarray, upstream: ndarray, transposed: ndarray, layer: ndarray) -> None:
    """Sets `below` to `upstream @ weight.T`."""
    offset, inputs, splits, width = layer
    rows, part = len(upstream), width // splits
    for split in range(splits):
        out = view(below, split * inputs, rows, inputs, splits * inputs, 1)
        weight = view(transposed, offset + split * part * inputs, part, inputs, inputs, 1)
        matmul(out, view(out, 0, 0, inputs, 0, 1), view(upstream, split * part, rows, part, width, 1), weight)


@lean_kernel
def transpose_weights(net: Net, transposed: ndarray) -> None:
    """Prepares for passing gradients down, with each layer but the first at its own offset."""
    for index in range(1, len(net.layers)):
        offset, inputs, _, width = net.layers[index]
        transpose(matrix_at(transposed, offset, width, inputs), matrix_at(net.params, offset, inputs, width))


@inline
def _back_through(net: Net, space: Workspace, upstream: ndarray, index: int, at: int) -> ndarray:
    """Passes a gradient down through a layer, and through the activation before it, which is on the tape `at`."""
    rows, fan_in = len(upstream), net.layers[index - 1, WIDTH]
    below = matrix_at(space.upstreams, index % 2 * space.upstreams.shape[1], rows, fan_in)
    _pass_down(below, upstream, space.transposed, net.layers[index])
    if net.activation[index - 1] == NORMED_RELU:
        dense.normed_relu_backward(flat(below), flat(matrix_at(space.centred, at, rows, fan_in)), rows)
    else:
        scale_by_slope(flat(below), flat(matrix_at(space.tape, at, rows, fan_in)), net.activation[index - 1])
    return below


@helper
def backward(
    net: Net, space: Workspace, x: ndarray, grad_out: ndarray, grad: ndarray, grad_x: ndarray | None = None
) -> None:
    """Sets `grad` to the sum over rows of J' grad_out, where J is the Jacobian of the recorded pass over `x`.

    A network that is the end of a longer one also sets `grad_x`, the gradient of as many inputs as that has columns.
    """
    layers = net.layers
    for first in range(0, len(x), BLOCK):
        rows = min(BLOCK, len(x) - first)
        upstream = matrix_at(grad_out, first * grad_out.shape[1], rows, grad_out.shape[1])
        at = (first + rows) * space.tape.shape[1]
        for index in range(len(layers) - 1, -1, -1):
            fan_in = layers[index, INPUTS] * layers[index, SPLITS]
            at -= rows * fan_in
            h = matrix_at(space.tape, at, rows, fan_in) if index else matrix_at(x, first * fan_in, rows, fan_in)
            _add_gradient(grad, h, upstream, layers[index], space, min(first, 1))
            if index:
                upstream = _back_through(net, space, upstream, index, at)
        if grad_x is not None:
            weight = view(space.transposed, layers[0, OFFSET], layers[0, WIDTH], grad_x.shape[1], x.shape[1], 1)
            matmul(grad_x[first : first + rows], grad_x[:0], upstream, weight)


@helper
def input_gradient(net: Net, space: Workspace, grad_out: ndarray, grad_x: ndarray) -> None:
    """Sets `grad_x` to the gradient of the last inputs of the recorded pass, as many as it has columns."""
    layers, count = net.layers, grad_x.shape[1]
    weight = matrix_at(net.params, (layers[0, INPUTS] - count) * layers[0, WIDTH], count, layers[0, WIDTH])
    for first in range(0, len(grad_out), BLOCK):
        rows = min(BLOCK, len(grad_out) - first)
        upstream = matrix_at(grad_out, first * grad_out.shape[1], rows, grad_out.shape[1])
        at, out = (first + rows) * space.tape.shape[1], matrix_at(grad_x, first * count, rows, count)
        for index in range(len(layers) - 1, 0, -1):
            at -= rows * layers[index - 1, WIDTH]
            upstream = _back_through(net, space, upstream, index, at)
        flat(out)[:] = 0
        add_dots(out, out, upstream, weight)


@helper
def jvp(net: Net, space: Workspace, x: ndarray, direction: ndarray, out: ndarray) -> None:
    """Sets `out` to the change in the outputs of the recorded pass over `x`, along a direction in parameter space."""
    params, layers, activation = net
    for first in range(0, len(x), BLOCK):
        rows, at = min(BLOCK, len(x) - first), first * space.tape.shape[1]
        h = before = matrix_at(x, first * x.shape[1], rows, x.shape[1])
        for index in range(len(layers)):
            last, width = index == len(layers) - 1, layers[index, WIDTH]
            spare = matrix_at(space.upstreams, index % 2 * space.upstreams.shape[1], rows, width)
            tangent = matrix_at(out, first * width, rows, width) if last else spare
            _affine(tangent, h, direction, layers[index], space.thin, np.int64(0))
            if index:
                _affine(tangent, before, params, layers[index], space.thin, np.int64(1))
            if not last:
                h, before, at = matrix_at(space.tape, at, rows, width), tangent, at + rows * width
                scale_by_slope(flat(tangent), flat(h), activation[index])


@helper
def record_upstreams(net: Net, space: Workspace, grad_out: ndarray, upstreams: ndarray) -> None:
    """Sets `upstreams`, which is laid out like the tape, to what `backward` would pass down to each hidden layer."""
    _, layers, activation = net
    for index in range(len(layers) - 1, 0, -1):
        _, inputs, splits, width = layers[index]
        before = 0  # hidden units in the layers before the one that feeds this one
        for earlier in range(index - 1):
            before += layers[earlier, WIDTH]
        for first in range(0, len(grad_out), BLOCK):
            rows, last = min(BLOCK, len(grad_out) - first), index == len(layers) - 1
            at = first * space.tape.shape[1] + rows * before
            below = matrix_at(upstreams, at, rows, inputs * splits)
            above = (
                matrix_at(grad_out, first * width, rows, width)
                if last
                else matrix_at(upstreams, at + below.size, rows, width)
            )
            _pass_down(below, above, space.transposed, layers[index])
            scale_by_slope(flat(below), flat(matrix_at(space.tape, at, rows, inputs * splits)), activation[index - 1])


@helper
def outer_products(
    net: Net, space: Workspace, x: ndarray, grad_out: ndarray, upstreams: ndarray, direction: ndarray, out: ndarray
) -> None:
    """Sets `out` to the sum over rows of g (g . direction), where g is the row's own gradient, J' grad_out.

    `upstreams` comes from `record_upstreams`. It takes half the arithmetic of a `jvp` and a `backward`.
    """
    layers, along = net.layers, space.upstreams[1]
    for first in range(0, len(x), BLOCK):
        rows = min(BLOCK, len(x) - first)
        for row in range(rows):
            along[row] = 0
        for adding in range(2):  # first find g . direction for each row, and then add up the rows
            h, at = matrix_at(x, first * x.shape[1], rows, x.shape[1]), first * space.tape.shape[1]
            for index in range(len(layers)):
                last, width = index == len(layers) - 1, layers[index, WIDTH]
                upstream = (
                    matrix_at(grad_out, first * width, rows, width) if last else matrix_at(upstreams, at, rows, width)
                )
                spare = matrix_at(space.upstreams, 0, rows, width)
                if adding:
                    _scale_rows(flat(spare), flat(upstream), along, rows)
                    _add_gradient(out, h, spare, layers[index], space, min(first, 1))
                else:
                    _affine(spare, h, direction, layers[index], space.thin, np.int64(0))
                    _add_row_dots(along, flat(spare), flat(upstream), rows)
                h, at = matrix_at(space.tape, at, rows, width), at + rows * width


@helper
def _scale_rows(out: ndarray, source: ndarray, factors: ndarray, rows: int) -> None:
    width = np.uint64(len(source) // rows)
    for row in range(np.uint64(rows)):
        factor = factors[row]
        for j in range(width):
            out[row * width + j] = factor * source[row * width + j]


@helper
def _add_row_dots(totals: ndarray, a: ndarray, b: ndarray, rows: int) -> None:
    width = np.uint64(len(a) // rows)
    for row in range(np.uint64(rows)):
        total = np.float32(0)
        for j in range(width):
            total += a[row * width + j] * b[row * width + j]
        totals[row] += total
