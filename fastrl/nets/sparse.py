"""Convolutions that skip the still parts of a picture.

With the background subtracted and no biases, whatever is zero stays zero through a ReLU convolution. So a batch is
kept as its non-zero *cells* of 16 channels, and the cost follows what moves on screen instead of the screen's size.
The results are those of the dense convolutions.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from fastrl.kernels import fast_kernel, inline
from fastrl.kernels.simd import add_scaled, copy, gate, load, store

CELL = 16


class Cells(NamedTuple):
    """The non-zero part of a channels-last batch [B, height, width, 16 * groups]."""

    starts: ndarray  # [B + 1] the range of cells of each image
    places: ndarray  # [n, 3] y, x and group
    values: ndarray  # [n, 16]
    shape: tuple[int, int, int]  # height, width, groups

    @classmethod
    def room(cls, images: int, shape: tuple[int, int, int]) -> "Cells":
        most = images * shape[0] * shape[1] * shape[2] + 1  # pages that are never written cost nothing
        return cls(np.zeros(images + 1, np.int64), np.empty((most, 3), np.uint16), np.empty((most, CELL), "f"), shape)


def pixel_cells(images: ndarray, background: ndarray) -> Cells:
    """What `Blocks` makes of uint8 images [B, C, H, W] whose width is a multiple of 4."""
    cells = Cells.room(len(images), (images.shape[2] // 4, images.shape[3] // 4, images.shape[1]))
    _find_changes(images.view(np.uint32), background.view(np.uint32), *cells[:3])
    return cells


def convolve(cells: Cells, weights: Sequence[Tensor], strides: Sequence[int]) -> Tensor:
    """Convolutions without bias or padding, each followed by a ReLU. Gives flat channels-last features [B, F]."""
    return _Convolutions.apply(cells, strides, *weights)


class _Convolutions(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, cells: Cells, strides: Sequence[int], *weights: Tensor) -> Tensor:
        context.strides, context.weights, context.cells = strides, [w.detach() for w in weights], [cells]
        for weight, stride in zip(context.weights, strides, strict=True):
            height, width = ((side - weight.shape[2]) // stride + 1 for side in cells.shape[:2])
            out = Cells.room(len(cells.starts) - 1, (height, width, len(weight) // CELL))
            _forward(*cells[:3], weight.permute(2, 3, 1, 0).contiguous().numpy(), stride, *out)
            context.cells.append(cells := out)
        features = np.zeros((len(cells.starts) - 1, *cells.shape, CELL), np.float32)
        _exchange(*cells[:3], features, True)
        return torch.from_numpy(features).flatten(1)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, grads = context.cells[-1], []
        signal = np.empty_like(out.values)
        _exchange(out.starts, out.places, signal, grad.contiguous().view(-1, *out.shape, CELL).numpy(), False)
        for layer in reversed(range(len(context.weights))):
            cells, weight = context.cells[layer], context.weights[layer].permute(2, 3, 0, 1).contiguous()
            total = weight.new_zeros(weight.transpose(2, 3).shape)
            below = np.empty((len(cells.values) if layer else 0, CELL), np.float32)
            _backward(*cells[:3], weight.numpy(), context.strides[layer], *out, signal, total.numpy(), below)
            grads.append(total.permute(3, 2, 0, 1))
            out, signal = cells, below
        return None, None, *reversed(grads)


@fast_kernel
def _find_changes(quads: ndarray, background: ndarray, starts: ndarray, places: ndarray, values: ndarray) -> None:
    """Images and background come as words of four pixels, so a cell is four words above each other."""
    images, channels, height, columns = quads.shape
    now, usual, count = quads.reshape(images * channels, -1), background.reshape(channels, -1), 0
    for image in range(images):
        for channel in range(channels):
            frame = image * channels + channel
            for y in range(height // 4):
                top, changed = np.uint64(4 * y * columns), np.uint32(0)
                for i in range(np.uint64(4 * columns)):
                    changed = np.uint32(changed | (now[frame, top + i] ^ usual[channel, top + i]))
                if not changed:
                    continue
                for x in range(columns):
                    changed = np.uint32(0)
                    for line in range(4):
                        at = top + np.uint64(line * columns + x)
                        changed = np.uint32(changed | (now[frame, at] ^ usual[channel, at]))
                    if changed:
                        for i in range(CELL):
                            at, shift = top + np.uint64((i >> 2) * columns + x), 8 * (i & 3)
                            step = np.int32((now[frame, at] >> shift) & 255) - np.int32(
                                (usual[channel, at] >> shift) & 255
                            )
                            values[count, i] = np.float32(np.int32(step)) * np.float32(1 / 256)
                        places[count, 0], places[count, 1], places[count, 2] = y, x, channel
                        count += 1
        starts[image + 1] = count


@fast_kernel
def _readers(size: int, stride: int, outputs: int) -> ndarray:
    """For each input coordinate, the range of the outputs whose windows hold it."""
    ranges = np.empty(((outputs + 1) * stride + size, 2), np.int64)
    for at in range(len(ranges)):
        ranges[at, 0], ranges[at, 1] = max(0, (at - size) // stride + 1), min(outputs, at // stride + 1)
    return ranges


@inline
def _add_product(total: ndarray, at: int, left: ndarray, of: int, matrix: ndarray, row: int, column: int) -> None:
    """`total[at] += left[of] @ matrix[row : row + 16, column : column + 16]`."""
    even, odd = load(total, at, 0, CELL, CELL), load(total, at, 0, 0, CELL)
    for i in range(0, CELL, 2):
        even = add_scaled(even, left[np.uint64(of), i], load(matrix, row + i, column, CELL, CELL))
        odd = add_scaled(odd, left[np.uint64(of), i + 1], load(matrix, row + i + 1, column, CELL, CELL))
    store(total, at, 0, CELL, add_scaled(even, np.float32(1), odd))


# fmt: off
@fast_kernel
def _forward(
    starts: ndarray, places: ndarray, values: ndarray, weight: ndarray, stride: int,
    out_starts: ndarray, out_places: ndarray, out_values: ndarray, out_shape: tuple[int, int, int],
) -> None:
    """`weight` is [size, size, inputs, outputs]. Each cell adds itself to the outputs that read it."""
    (size, _, inputs, outputs), (height, width, groups) = weight.shape, out_shape
    matrix, rows, columns = weight.reshape(-1, outputs), _readers(size, stride, height), _readers(size, stride, width)
    sums, touched, count = np.zeros((height * width * groups, CELL), np.float32), np.zeros(height * width, np.bool_), 0
    for image in range(len(starts) - 1):
        for cell in range(starts[image], starts[image + 1]):
            y, x, group = np.int64(places[cell, 0]), np.int64(places[cell, 1]), np.int64(places[cell, 2])
            for out_y in range(rows[y, 0], rows[y, 1]):
                for out_x in range(columns[x, 0], columns[x, 1]):
                    tap, place = (y - out_y * stride) * size + x - out_x * stride, out_y * width + out_x
                    touched[place], row = True, tap * inputs + group * CELL
                    for part in range(groups):
                        _add_product(sums, place * groups + part, values, cell, matrix, row, part * CELL)
        for out_y in range(height):
            for out_x in range(width):
                place = out_y * width + out_x
                for part in range(groups if touched[place] else 0):
                    total = load(sums, place * groups + part, 0, CELL, CELL)
                    store(out_values, count, 0, CELL, gate(total, total))
                    store(sums, place * groups + part, 0, CELL, load(sums, 0, 0, 0, CELL))
                    out_places[count, 0], out_places[count, 1], out_places[count, 2] = out_y, out_x, part
                    count += 1
                touched[place] = False
        out_starts[image + 1] = count


@fast_kernel
def _backward(
    starts: ndarray, places: ndarray, values: ndarray, weight: ndarray, stride: int,
    out_starts: ndarray, out_places: ndarray, out_values: ndarray, out_shape: tuple[int, int, int],
    signal: ndarray, grad: ndarray, below: ndarray,
) -> None:
    """From the `signal` at the output cells, adds to `grad`, and fills any rows of `below` with that at the inputs.

    `weight` is [size, size, outputs, inputs] and `grad` [size, size, inputs, outputs].
    """
    (size, _, outputs, inputs), (height, width, groups) = weight.shape, out_shape
    matrix, total = weight.reshape(-1, inputs), grad.reshape(-1, outputs)
    rows, columns = _readers(size, stride, height), _readers(size, stride, width)
    gated = np.empty((height * width * groups, CELL), np.float32)  # every output that a cell reaches is a cell itself
    for image in range(len(starts) - 1):
        for cell in range(out_starts[image], out_starts[image + 1]):
            at = (np.int64(out_places[cell, 0]) * width + out_places[cell, 1]) * groups + out_places[cell, 2]
            store(gated, at, 0, CELL, gate(load(signal, cell, 0, CELL, CELL), load(out_values, cell, 0, CELL, CELL)))
        for cell in range(starts[image], starts[image + 1]):
            y, x, group = np.int64(places[cell, 0]), np.int64(places[cell, 1]), np.int64(places[cell, 2])
            if len(below):
                store(below, cell, 0, CELL, load(below, 0, 0, 0, CELL))
            for out_y in range(rows[y, 0], rows[y, 1]):
                for out_x in range(columns[x, 0], columns[x, 1]):
                    tap, place = (y - out_y * stride) * size + x - out_x * stride, out_y * width + out_x
                    for part in range(groups):
                        at, row, column = place * groups + part, tap * inputs + group * CELL, part * CELL
                        arriving = load(gated, at, 0, CELL, CELL)
                        for i in range(CELL):
                            so_far, value = load(total, row + i, column, CELL, CELL), values[np.uint64(cell), i]
                            store(total, row + i, column, CELL, add_scaled(so_far, value, arriving))
                        if len(below):
                            _add_product(below, cell, gated, at, matrix, tap * outputs + column, group * CELL)
# fmt: on


@fast_kernel
def _exchange(starts: ndarray, places: ndarray, values: ndarray, dense: ndarray, to_dense: bool) -> None:
    """Copies between cells and a dense [B, height, width, groups, 16]."""
    for image in range(len(starts) - 1):
        for cell in range(starts[image], starts[image + 1]):
            there = dense[image, places[cell, 0], places[cell, 1], places[cell, 2]]
            if to_dense:
                copy(there, values[cell])
            else:
                copy(values[cell], there)
