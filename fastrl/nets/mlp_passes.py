"""Forward, reverse and tangent passes through an MLP, a block of rows at a time so that activations stay in cache.

`table` is `Mlp.table()`. In a flat vector a layer is an [inputs + 1, width] matrix whose last row is the bias. The
tape keeps each block's hidden activations, layer after layer.
"""

import numpy as np
from numpy import ndarray

from fastrl.kernels import fast_kernel
from fastrl.kernels.dense import activate, matmul, scale_by_slope

BLOCK = 128


@fast_kernel
def _matrix(flat: ndarray, offset: int, rows: int, columns: int) -> ndarray:
    return flat[offset : offset + rows * columns].reshape(rows, columns)


@fast_kernel
def _affine(y: ndarray, x: ndarray, flat: ndarray, layer: ndarray, add: bool) -> None:
    """`y = x @ weight + bias`, or with `add`, `y += x @ weight`."""
    offset, inputs, splits, width = layer
    matrix, part = _matrix(flat, offset, inputs + 1, width), width // splits
    for split in range(splits):
        columns = slice(split * part, (split + 1) * part)
        base = y[:, columns] if add else matrix[inputs:, columns]
        matmul(y[:, columns], base, x[:, split * inputs : (split + 1) * inputs], matrix[:inputs, columns])


@fast_kernel
def forward(params: ndarray, table: ndarray, kind: int, _: ndarray, x: ndarray, tape: ndarray, out: ndarray) -> None:
    """An empty tape asks for outputs only."""
    spare = np.empty((0 if len(tape) else min(BLOCK, len(x)), tape.shape[1]), np.float32)
    for first in range(0, len(x), BLOCK):
        h = x[first : first + BLOCK]
        rows, record, at = len(h), (tape[first:] if len(tape) else spare).ravel(), 0
        for index in range(len(table) - 1):
            y = _matrix(record, at, rows, table[index, 3])
            _affine(y, h, params, table[index], False)
            activate(y.ravel(), kind)
            h, at = y, at + y.size
        _affine(out[first : first + BLOCK], h, params, table[-1], False)


@fast_kernel
def backward(
    params: ndarray, table: ndarray, kind: int, grad: ndarray, x: ndarray, tape: ndarray, grad_out: ndarray
) -> None:
    """Sets `grad` to the sum over rows of J' grad_out."""
    transposed, ones = np.empty(len(params), np.float32), np.ones((1, BLOCK), np.float32)
    for index in range(1, len(table)):
        offset, inputs, _, width = table[index]
        weight, flipped = _matrix(params, offset, inputs, width), _matrix(transposed, offset, width, inputs)
        for tile in range(0, inputs, 16):
            for j in range(width):
                for i in range(tile, min(tile + 16, inputs)):
                    flipped[j, np.uint64(i)] = weight[np.uint64(i), j]
    for i in range(len(grad)):
        grad[i] = 0
    signals = np.empty((2, min(BLOCK, len(x)) * table[:, 3].max()), np.float32)
    for first in range(0, len(x), BLOCK):
        signal = grad_out[first : first + BLOCK]
        rows, record = len(signal), tape[first:].ravel()
        at = rows * tape.shape[1]
        for index in range(len(table) - 1, -1, -1):
            offset, inputs, splits, width = table[index]
            at -= rows * inputs * splits
            h = _matrix(record, at, rows, inputs * splits) if index else x[first : first + BLOCK]
            total, flipped = _matrix(grad, offset, inputs + 1, width), _matrix(transposed, offset, width, inputs)
            below, part = _matrix(signals[index % 2], 0, rows if index else 0, inputs * splits), width // splits
            matmul(total[inputs:], total[inputs:], ones, signal)
            for split in range(splits):
                reads, writes = slice(split * inputs, (split + 1) * inputs), slice(split * part, (split + 1) * part)
                matmul(total[:inputs, writes], total[:inputs, writes], h[:, reads].T, signal[:, writes])
                matmul(below[:, reads], ones[:0], signal[:, writes], flipped[writes])
            if index:
                scale_by_slope(below.ravel(), h.ravel(), kind)
                signal = below


@fast_kernel
def jvp(
    params: ndarray, table: ndarray, kind: int, direction: ndarray, x: ndarray, tape: ndarray, out: ndarray
) -> None:
    """Sets `out` to the change in the outputs along a direction in parameter space."""
    tangents = np.empty((2, min(BLOCK, len(x)) * table[:, 3].max()), np.float32)
    for first in range(0, len(x), BLOCK):
        h = before = x[first : first + BLOCK]
        rows, record, at = len(h), tape[first:].ravel(), 0
        for index in range(len(table)):
            last, width = index == len(table) - 1, table[index, 3]
            tangent = out[first : first + BLOCK] if last else _matrix(tangents[index % 2], 0, rows, width)
            _affine(tangent, h, direction, table[index], False)
            if index:
                _affine(tangent, before, params, table[index], True)
            if not last:
                h, before, at = _matrix(record, at, rows, width), tangent, at + rows * width
                scale_by_slope(tangent.ravel(), h.ravel(), kind)
