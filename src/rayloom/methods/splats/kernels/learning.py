"""A tile's forward pass, loss and backward pass, in one go while its alphas are in the cache.

Each pair of a splat and a band has a row of its own for its gradient. So no two threads add to the same place, and the
sums do not depend on which thread drew which band.
"""

from typing import Any, NamedTuple

import numpy as np

from rayloom.base.jit import device, kernel, stage
from rayloom.kernels.pixels import CLIPPED
from rayloom.kernels.simd import (
    Vector,
    gather,
    load,
    on_stack,
    pair_sums,
    positive_lanes,
    prefetch,
    splat,
    store,
    to_float32,
    to_int32,
    total,
    where_positive,
)
from rayloom.kernels.triples import dot
from rayloom.methods.splats.kernels.binning import Band, Bins, fill_band
from rayloom.methods.splats.kernels.blending import (
    COLUMNS,
    LINES,
    PIXELS,
    Shading,
    alpha_of,
    colour_of,
    is_opaque,
    mixing,
    shaded,
)
from rayloom.methods.splats.kernels.layout import LANES, PAIR, TILE, Triple, U, V, folded, fourfold, plus, scaled

f32 = np.float32

# A band's sums: the gradient of `Shading.response`; the photo's and the render's unclipped, trusted colours; the
# squared error; and the number of pixels.
D_RESPONSE, PHOTO_SUM, RENDER_SUM, SQUARES, COUNT, SUMS = 0, 12, 15, 18, 19, 20
_SSIM_C2 = f32(0.03**2)


class Target(NamedTuple):
    """Every `stride`-th pixel of a photo, from (left, top) on."""

    pixels: np.ndarray  # (height, width) uint32 RGBA, with the marks of `Photos`.
    left: int
    top: int
    stride: int
    shading: Shading  # The photo is laid over its background too.


class Loss(NamedTuple):
    huber: np.float32
    structure: np.float32  # The weight of SSIM's term for contrast and structure, with the tile as its window.
    outlier: np.float32  # The inverse square of the error at which a pixel counts a quarter. With 0, all count fully.
    negligible: np.float32  # A splat with no more weight in a tile is drawn, but gets no gradient there.


@device
def _read(target: Target, xs: Vector, ys: Vector) -> tuple[Triple, Vector]:
    """A tile of the photo over the background, and 1 where a pixel counts."""
    (height, width), colour = target.pixels.shape, target.shading.background
    columns, lines = np.floor(xs) * target.stride + target.left, np.floor(ys) * target.stride + target.top
    words = gather(target.pixels, to_int32(min(lines, height - 1)) * width + to_int32(min(columns, width - 1)))
    red, alpha = to_float32(words & 0xFF), to_float32(words & 0xFF000000) * (1 / (255 * 2**24))
    own = red, to_float32(words & 0xFF00) * (1 / 2**8), to_float32(words & 0xFF0000) * (1 / 2**16)
    unmasked = 1 - red + where_positive(alpha, red)
    return plus(scaled(alpha / 255, own), scaled(1 - alpha, colour)), where_positive(
        min(width - columns, height - lines), unmasked
    )


@device
def _forward(band: Band, tile: int, xs: Vector, ys: Vector, negligible: Any) -> tuple[Triple, Vector, int]:
    """Colour, transmittance, and how many splats were kept in `band.blended`."""
    splats, nothing, kept = band.splats, splat(0, PIXELS), 0
    colour, transmittance = (nothing, nothing, nothing), nothing + 1
    for at in range(band.starts[tile], band.starts[tile + 1]):
        i = band.members[at]
        alpha = alpha_of(splats, i, xs - splats[i, U], ys - splats[i, V], True)
        weight = alpha * transmittance
        store(band.blended, (kept, 0, 0), alpha)
        store(band.blended, (kept, 1, 0), weight)
        band.blended_members[kept] = i
        kept += positive_lanes(folded(weight) - negligible) != 0
        colour, transmittance = plus(colour, scaled(weight, colour_of(splats, i))), transmittance - weight
        if at & 3 == 0 and is_opaque(transmittance):
            break
    return colour, transmittance, kept


@device
def _backward(band: Band, kept: int, xs: Vector, ys: Vector, d_colour: Triple, behind: Vector, error: Vector) -> None:
    """Back to front. `behind` is the gradient's product with the colour of all that lies behind the splat in hand."""
    splats, nothing = band.splats, splat(0, LANES)
    for at in range(kept - 1, -1, -1):
        i = band.blended_members[at]
        alpha, weight = load(band.blended, (at, 0, 0), PIXELS), load(band.blended, (at, 1, 0), PIXELS)
        contrast = dot(d_colour, colour_of(splats, i)) - behind
        behind += alpha * contrast
        d_log_alpha, dx, dy = weight * contrast, xs - splats[i, U], ys - splats[i, V]
        plain, by_y, by_yy = folded(d_log_alpha), folded(d_log_alpha * dy), folded(d_log_alpha * dy * dy)
        d_red, d_green, d_blue = scaled(weight, d_colour)
        first = pair_sums(pair_sums(plain, plain * dx), pair_sums(by_y, plain * dx * dx))
        second = pair_sums(pair_sums(by_y * dx, by_yy), pair_sums(folded(d_red), folded(d_green)))
        third = pair_sums(pair_sums(folded(d_blue), folded(weight)), pair_sums(folded(weight * error), nothing))
        sums = pair_sums(pair_sums(first, second), pair_sums(third, nothing))
        store(band.gradients, (i, 0), load(band.gradients, (i, 0), LANES) + sums)


@device
def _loss_gradient(made: Vector, truth: Vector, valid: Vector, share: Any, loss: Loss) -> Vector:
    """Of one channel. `share` is 1 over the number of valid pixels."""
    huber = min(max((made - truth) * valid / loss.huber, -1), 1)
    made, truth = (made - total(made * valid) * share) * valid, (truth - total(truth * valid) * share) * valid
    spread, unlike = total(made * made + truth * truth) * share + _SSIM_C2, made - truth
    return huber + (unlike - total(unlike * unlike) * share / spread * made) * (loss.structure / spread)


@device
def _add(sums: np.ndarray, number: int, values: Vector) -> None:
    store(sums, (number, 0), load(sums, (number, 0), LANES) + folded(values))


@stage
def _learn_tile(band: Band, number: int, tile: int, target: Target, loss: Loss, sums: np.ndarray) -> None:
    xs, ys = load(COLUMNS, 0, LANES) + TILE * tile, load(LINES, 0, PIXELS) + TILE * number
    truth, valid = _read(target, fourfold(xs), ys)
    count = total(valid)
    if not count:
        return
    colour, transmittance, kept = _forward(band, tile, xs, ys, loss.negligible)
    shading, rendered, nothing = target.shading, (1 - transmittance, colour[0], colour[1], colour[2]), 0 * valid
    made, squares = on_stack(3, PIXELS, np.float32), nothing
    for channel in range(3):
        value = shaded(shading, channel, colour, rendered[0])
        store(made, (channel, 0), value)
        squares += (value - truth[channel]) * (value - truth[channel]) * valid
    _add(sums, SQUARES, squares)
    _add(sums, COUNT, valid)
    if not kept:  # Most of an object's photo.
        return
    # A passer-by is wrong in a whole patch, and missing detail only in single pixels.
    trust = 1 / (1 + loss.outlier / 6 * (squares + total(squares) / count))
    trust, d_colour, behind = trust * trust, (nothing, nothing, nothing), nothing
    for channel in range(3):
        unclipped = where_positive(CLIPPED - truth[channel], trust * valid)
        _add(sums, PHOTO_SUM + channel, unclipped * truth[channel])
        _add(sums, RENDER_SUM + channel, unclipped * (colour[channel] + transmittance * shading.background[channel]))
        gradient = trust * _loss_gradient(load(made, (channel, 0), PIXELS), truth[channel], valid, f32(1) / count, loss)
        for part in range(4):
            _add(sums, D_RESPONSE + 4 * channel + part, gradient * rendered[part])
        d_colour = plus(d_colour, scaled(gradient, mixing(shading, channel)))
        behind += gradient * (shading.background[channel] - shading.response[channel, 0])
    _backward(band, kept, xs, ys, d_colour, behind, trust * np.sqrt(squares))


@kernel
def learn(
    bins: Bins, target: Target, loss: Loss, gradients: np.ndarray, sums: np.ndarray, band: Band, numbers: np.ndarray
) -> tuple[int, int]:
    """Write these bands' rows of `gradients` and of `sums`. Returns as the kernels of `blending` do."""
    lanes, pairs = on_stack(SUMS, LANES, np.float32), band.splats.view(np.int32)
    for number in numbers:
        count, members, fullest = fill_band(bins, number, f32(0), band)
        if members > len(band.members) or fullest > len(band.blended):
            return members, fullest
        lanes[:] = 0
        for i in range(count):
            store(band.gradients, (i, 0), splat(0, LANES))
        for tile in range(len(band.starts) - 1):
            _learn_tile(band, number, tile, target, loss, lanes)
        for i in range(count):
            prefetch(gradients, (pairs[min(i + 16, count - 1), PAIR] + number, 0))
            store(gradients, (pairs[i, PAIR] + number, 0), load(band.gradients, (i, 0), LANES))
        for part in range(SUMS):
            sums[number, part] = total(load(lanes, (part, 0), LANES))
    return 0, 0
