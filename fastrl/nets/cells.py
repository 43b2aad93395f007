"""The parts of a batch of pictures that differ from the background, and which outputs of a convolution each reaches.

A *cell* is a block of 4x4 pixels of one frame. A block that is the same in every frame of a stack is kept once, in an
extra group after those of the frames.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import ndarray
from numpy import uint64 as u64

from fastrl.kernels import fast_kernel, lean_kernel
from fastrl.kernels.pixels import BLOCKS, block_difference, differing_blocks
from fastrl.kernels.simd import copy, flat, store

CELL = 16
_REACH = 4  # the most outputs that read one input, given a window of at most twice the stride
_CHUNK = 1000  # input rows that stay in the second-level cache, with their outputs, while every tap passes over them


class Sites(NamedTuple):
    """Where a batch [B, height, width, groups] is not zero. Each site has one row of values."""

    starts: ndarray  # [B + 1] the range of rows of each image
    places: ndarray  # [rows] flat positions within an image
    shape: tuple[int, int, int]


class Links(NamedTuple):
    """The work of one convolution. A *tap* is one position in its window, for one group of inputs."""

    pairs: ndarray  # [n, 2] an input row, and the output row that it reaches through some tap
    bounds: ndarray  # [chunks + 1, taps + 1] each tap's range of pairs, for a few images at a time
    out: Sites


class Cells:
    """What `Blocks` makes of the difference between uint8 images [B, C, H, W] and a background, without its zeros.

    The width is a multiple of 4, and at least 32.
    """

    def __init__(self, images: ndarray, background: ndarray) -> None:
        count, channels, height, width = images.shape
        room = count * channels * (height // 4) * (width // 4)  # pages that are never written cost nothing
        starts, places, values = np.zeros(count + 1, np.int64), np.empty(room, np.uint32), np.empty((room, CELL), "f")
        _find_cells(images.view(np.uint32), background.view(np.uint32), starts, places, values)
        self.values = values[: starts[-1]]
        self.sites = Sites(starts, places[: starts[-1]], (height // 4, width // 4, channels + 1))
        self._links: dict[tuple[tuple[int, int], ...], Links] = {}

    def __len__(self) -> int:
        return len(self.sites.starts) - 1

    def links(self, windows: tuple[tuple[int, int], ...]) -> Links:
        """Returns the links of the last of several convolutions, given as (size, stride). All networks share them."""
        if windows not in self._links:
            self._links[windows] = _links(self.links(windows[:-1]).out if windows[1:] else self.sites, *windows[-1])
        return self._links[windows]


def _links(sites: Sites, size: int, stride: int) -> Links:
    readers, shape = _readers(sites.shape, size, stride)
    images, taps, rows = len(sites.starts) - 1, size * size * sites.shape[2], len(sites.places)
    room = min(images * shape[0] * shape[1], rows) | 9  # of each tap; an odd stride spreads them over the cache
    pairs, bounds = np.empty((taps * room + _REACH * rows, 2), np.uint32), np.empty((images + 1, taps + 1), np.uint64)
    bounds[0] = range(0, taps * room + 1, room)
    starts, places = np.zeros_like(sites.starts), np.empty(_REACH * rows + 1, np.uint32)
    chunks = _link(sites.starts, sites.places, readers, shape[0] * shape[1], pairs, bounds, starts, places)
    return Links(pairs, bounds[: chunks + 1], Sites(starts, places[: starts[-1]], shape))


@functools.cache
def _readers(shape: tuple[int, int, int], size: int, stride: int) -> tuple[ndarray, tuple[int, int, int]]:
    """Returns, flat, the `_REACH` output places and taps that read each input place. Also returns the outputs' shape.

    Where there are fewer, the rest name a place and a tap just past the last, which spares the kernel a branch.
    """
    height, width = ((side - size) // stride + 1 for side in shape[:2])
    readers, found = np.empty((*shape, _REACH, 2), np.uint32), np.zeros(shape[:2], int)
    readers[:] = height * width, size * size * shape[2]
    for y, x, down, across in itertools.product(range(height), range(width), range(size), range(size)):
        at = y * stride + down, x * stride + across
        entry = readers[at][:, found[at]]
        entry[:, 0], entry[:, 1] = y * width + x, (down * size + across) * shape[2] + np.arange(shape[2])
        found[at] += 1
    return readers.ravel(), (height, width, 1)


# fmt: off
@fast_kernel
def _link(
    starts: ndarray, places: ndarray, readers: ndarray, out_size: int,
    pairs: ndarray, bounds: ndarray, out_starts: ndarray, out_places: ndarray,
) -> int:
    """Fills in the last four arrays, and returns the number of chunks. Unsigned indices spare numba's checks."""
    reached, row_at = np.zeros(out_size + 1, np.uint8), np.zeros(out_size + 1, np.uint32)
    ends, both, rows, chunks, chunk_start = bounds[0].copy(), flat(pairs), 0, 0, 0
    for image in range(len(starts) - 1):
        cells = range(u64(starts[image]), u64(starts[image + 1]))
        for cell in cells:
            at = 2 * _REACH * np.int64(places[cell])
            for reader in range(_REACH):
                reached[readers[u64(at + 2 * reader)]] = 1
        for place in range(u64(out_size)):
            row_at[place], out_places[u64(rows)] = rows, place
            rows, reached[place] = rows + reached[place], 0
        for cell in cells:
            at = 2 * _REACH * np.int64(places[cell])
            for reader in range(_REACH):
                row, tap = row_at[readers[u64(at + 2 * reader)]], readers[u64(at + 2 * reader + 1)]
                end = np.int64(ends[tap])
                both[u64(2 * end)], both[u64(2 * end + 1)], ends[tap] = cell, row, end + 1
        out_starts[image + 1] = rows
        if starts[image + 1] - chunk_start >= _CHUNK or image == len(starts) - 2:
            chunks, chunk_start = chunks + 1, starts[image + 1]
            copy(bounds[chunks], ends)
    return chunks
# fmt: on


@lean_kernel
def _find_cells(images: ndarray, background: ndarray, starts: ndarray, places: ndarray, values: ndarray) -> None:
    """Images and background come as words of four pixels, so a cell is four words above each other."""
    channels, height, width = background.shape
    count, frame = 0, height * width
    for image in range(len(images)):
        for y in range(height // 4):
            for x in range(0, width, BLOCKS):
                first = min(x, width - BLOCKS)
                at, now = 4 * y * width + first, image * channels * frame
                changed = moving = 0
                for channel in range(channels):
                    there = at + channel * frame
                    changed |= differing_blocks(images, now + there, background, there, width)
                if not changed:
                    continue
                for channel in range(1, channels):
                    there = at + channel * frame
                    moving |= differing_blocks(images, now + there, images, now + at, width)
                    moving |= differing_blocks(background, there, background, at, width)
                for group in range(channels + 1):
                    there = at + (group * frame if group < channels else 0)
                    blocks = differing_blocks(images, now + there, background, there, width) >> x - first << x - first
                    blocks &= moving if group < channels else ~moving
                    while blocks:
                        block, blocks = trailing_zeros(blocks), blocks & (blocks - 1)
                        cell = block_difference(images, now + there + block, background, there + block, width)
                        store(values, count, 0, CELL, cell)
                        places[u64(count)] = (y * width + first + block) * (channels + 1) + group
                        count += 1
        starts[image + 1] = count
