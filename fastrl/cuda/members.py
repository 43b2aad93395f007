"""The forward pass of a population of MLPs, each member with its own perturbation, as `nets/population.py` has it.

The layers are described as in `mlp.py`.
"""

# mypy: ignore-errors

import triton
import triton.language as tl

from fastrl.cuda.tiles import activate, affine, bias, lanes, load_tile, store_tile, tile_rows, weights


# fmt: off
@triton.jit
def _pair_layer(mean, noise, scale, plus, minus, IN: tl.constexpr, OUT: tl.constexpr):
    w, change = weights(mean, IN, OUT), scale * weights(noise, IN, OUT).to(tl.float32)
    b, shift = bias(mean, IN, OUT), scale * bias(noise, IN, OUT).to(tl.float32)
    return tl.sum((w + change) * plus[:, None], 0) + b + shift, tl.sum((w - change) * minus[:, None], 0) + b - shift


@triton.jit(do_not_specialize=["members"], do_not_specialize_on_alignment=["x", "playing"])
def full_rank(mean, noises, scales, x, y, playing, members, NOISE: tl.constexpr, OUT: tl.constexpr,
              IN: tl.constexpr, FIRST: tl.constexpr, LAST: tl.constexpr, DEEP: tl.constexpr, KIND: tl.constexpr):
    """One program serves a mirrored pair, so that its noise is read once, and only while either member plays."""
    MIDDLE: tl.constexpr = (IN + 1) * FIRST
    TOP: tl.constexpr = MIDDLE + DEEP * (FIRST + 1) * LAST
    pair = tl.program_id(0).to(tl.int64)
    both, i, j = 2 * pair + tl.arange(0, 2), lanes(IN), lanes(OUT)
    if tl.max(tl.load(playing + both, both < members, 0).to(tl.int32)) > 0:
        noise, scale = noises + pair * NOISE, tl.load(scales + 2 * pair)
        mirrors = tl.minimum(members - 2 * pair - 1, 1)  # The last member of an odd number has none.
        plus = tl.load(x + 2 * pair * IN + i, i < IN, 0.0)
        minus = tl.load(x + (2 * pair + 1) * IN + i, i < IN * mirrors, 0.0)
        a, b = _pair_layer(mean, noise, scale, plus, minus, IN, FIRST)
        if DEEP:
            a, b = activate(a, KIND), activate(b, KIND)
            a, b = _pair_layer(mean + MIDDLE, noise + MIDDLE, scale, a, b, FIRST, LAST)
        a, b = _pair_layer(mean + TOP, noise + TOP, scale, activate(a, KIND), activate(b, KIND), LAST, OUT)
        tl.store(y + 2 * pair * OUT + j, a, j < OUT)
        tl.store(y + (2 * pair + 1) * OUT + j, b, j < OUT * mirrors)


@triton.jit
def _shared_layer(mean, noise, scale, x, real, IN: tl.constexpr, OUT: tl.constexpr, RANK: tl.constexpr):
    """`noise` [rows, 1] points to each member's factors, A [IN + 1, RANK] and then B [RANK, OUT]."""
    y, i, j = affine(x, mean, IN, OUT), lanes(IN)[None, :], lanes(OUT)[None, :]
    for r in tl.static_range(RANK):
        along = tl.sum(x * tl.load(noise + i * RANK + r, real & (i < IN), 0.0), 1)[:, None]
        along += tl.load(noise + IN * RANK + r, real, 0.0)
        y += scale * along * tl.load(noise + (IN + 1) * RANK + r * OUT + j, real & (j < OUT), 0.0)
    return y


@triton.jit(do_not_specialize=["members"], do_not_specialize_on_alignment=["x"])
def low_rank(mean, noises, scales, x, y, members, NOISE: tl.constexpr, RANK: tl.constexpr, OUT: tl.constexpr,
             IN: tl.constexpr, FIRST: tl.constexpr, LAST: tl.constexpr, DEEP: tl.constexpr, KIND: tl.constexpr):
    """One program serves a tile of members, which share the products with the mean weights on tensor cores."""
    MIDDLE: tl.constexpr = (IN + 1) * FIRST
    TOP: tl.constexpr = MIDDLE + DEEP * (FIRST + 1) * LAST
    own = tile_rows(tl.program_id(0))
    real, noise = own[:, None] < members, noises + own[:, None] // 2 * NOISE
    scale = tl.load(scales + own[:, None], real, 0.0) * RANK**-0.5
    h = activate(_shared_layer(mean, noise, scale, load_tile(x, own, members, IN), real, IN, FIRST, RANK), KIND)
    noise += RANK * (IN + 1 + FIRST)
    if DEEP:
        h = activate(_shared_layer(mean + MIDDLE, noise, scale, h, real, FIRST, LAST, RANK), KIND)
        noise += RANK * (FIRST + 1 + LAST)
    store_tile(y, own, members, OUT, _shared_layer(mean + TOP, noise, scale, h, real, LAST, OUT, RANK))
# fmt: on
