"""Projection's backward pass and Adam's step, in one go for each chunk that a photo saw.

Two small terms of a mean's gradient are left out: its effect on the view-dependent colour, and the curvature of a
lens. A colour that is clipped at 0 still gets its gradient, or it could never recover.
"""

from typing import Any, NamedTuple

import numpy as np

from rayloom.base.jit import device, i64, kernel, stage
from rayloom.geometry.harmonics import HARMONICS
from rayloom.kernels.simd import (
    Vector,
    choose,
    exp,
    load,
    log2,
    lowest_lane,
    on_stack,
    positive_lanes,
    prefetch,
    splat,
    store,
    total,
    where_positive,
)
from rayloom.kernels.triples import cross, dot
from rayloom.methods.splats.kernels.layout import (
    BLOCK,
    D_RED,
    ERROR,
    HARMONIC,
    LANES,
    LOG2_E,
    M_1,
    M_X,
    M_XX,
    M_XY,
    M_Y,
    M_YY,
    MEAN,
    OPACITY,
    ROTATION,
    SCALE,
    WEIGHT,
    Triple,
    Viewport,
    along,
    combined,
    mix,
    plus,
    prefetch_rows,
    row,
    rows,
    scaled,
    times,
    transpose,
)
from rayloom.methods.splats.kernels.projection import (
    END_BAND,
    FIRST_BAND,
    covariance,
    fill_basis,
    locate,
    opacity_of,
    shape_of,
)

# The rows of a chunk's training state. Adam's mean gradient comes first, for MEAN, SCALE and OPACITY as in the chunk,
# then for a turn, and for the colour. The mean squares follow in the same order. The mean moves along the Gaussian's
# own axes, and it turns about them.
TURN, COLOUR, SQUARE = 7, 10, 13
AGE = 26  # Its steps so far.
RESOLUTION = 27  # The most pixels to a unit of length with which a photo has seen it.
# Since the last densification: its weight, its weighted error, the lengths of its gradient in the picture, the photos
# that saw it, and those that would have, had it not been hidden.
SUM_WEIGHT, SUM_ERROR, SUM_GRADIENT, SEEN, IN_VIEW, STATE_ROWS = range(28, 34)

BETA_1, BETA_2 = 0.82, 0.97  # Short memories, since a Gaussian's neighbours change as fast as it does.
_LEAST_SIZE, _MOST_SIZE = 0.55, 0.02  # Of the sizes that a mean's step follows: in pixels, and in radians.
_LEAST_WEIGHT = 0.01  # In pixels. With less, a Gaussian counts as hidden, and keeps its moments.
_AHEAD = 64  # Rows of the gradient that are being fetched.
_MOST_OPAQUE = 4.59  # The logit of 0.99, where other renderers clip alpha.


class Rates(NamedTuple):
    mean: np.float32  # As a share of the Gaussian's size.
    scale: np.float32
    opacity: np.float32
    turn: np.float32
    colour: np.float32
    harmonics: np.float32
    harmonic_decay: np.float32  # The share of each view-dependent coefficient that a step takes off.
    opacity_cost: np.float32
    focal: np.float32  # Of the whole photo, in pixels.
    thinnest: np.float32  # The logarithm of the least scale, in pixels of the nearest photo...
    longest: np.float32  # ...and of the most that the longest scale may be, as a multiple of the middle one or a pixel.


@device
def _add(array: np.ndarray, chunk: int, number: int, values: Vector) -> None:
    store(array, (chunk, number, 0), row(array, chunk, number) + values)


@device
def _adam(state: np.ndarray, chunk: int, number: int, gradient: Vector, seen: Vector, unbiased: Vector) -> Vector:
    """The step for a learning rate of 1. Lanes that were not `seen` keep their moments, and do not move."""
    _add(state, chunk, number, (1 - BETA_1) * seen * (gradient - row(state, chunk, number)))
    _add(
        state, chunk, SQUARE + number, (1 - BETA_2) * seen * (gradient * gradient - row(state, chunk, SQUARE + number))
    )
    return -unbiased * row(state, chunk, number) / (np.sqrt(row(state, chunk, SQUARE + number)) + 1e-12)


@device
def _adam_triple(state: np.ndarray, chunk: int, first: int, gradient: Triple, seen: Vector, unbiased: Vector) -> Triple:
    return (
        _adam(state, chunk, first, gradient[0], seen, unbiased),
        _adam(state, chunk, first + 1, gradient[1], seen, unbiased),
        _adam(state, chunk, first + 2, gradient[2], seen, unbiased),
    )


@device
def _put(chunks: np.ndarray, chunk: int, first: int, values: Triple) -> None:
    for axis in range(3):
        store(chunks, (chunk, first + axis, 0), values[axis])


@device
def _only(seen: Vector, values: Triple) -> Triple:
    """What was computed for the other lanes may not be finite."""
    return where_positive(seen, values[0]), where_positive(seen, values[1]), where_positive(seen, values[2])


@device
def _through_projection(moments: np.ndarray, jacobian: Any, depth: Vector, shape: Any, dilation: Any) -> Any:
    """From the moments to the gradients of mean, log scales and turn, and the length of that in the picture."""
    (across, down, ahead), (axes, scales) = jacobian, shape
    own_across, own_down = along(axes, across), along(axes, down)
    p, q = times(scales, own_across), times(scales, own_down)
    xx, xy, yy, determinant = covariance(p, q, dilation)
    a, b, c = scaled(1 / determinant, (yy, -xy, xx))
    by_x, by_y = load(moments, (M_X, 0), LANES), load(moments, (M_Y, 0), LANES)
    second = load(moments, (M_XX, 0), LANES), load(moments, (M_XY, 0), LANES), load(moments, (M_YY, 0), LANES)
    d_u, d_v = a * by_x + b * by_y, b * by_x + c * by_y
    d_xx, d_yy = dot((a * a, 2 * a * b, b * b), second), dot((b * b, 2 * b * c, c * c), second)
    d_xy = dot((a * b, a * c + b * b, b * c), second)
    d_p, d_q = mix(d_xx, p, d_xy, q), mix(d_xy, p, d_yy, q)
    d_scales, d_across, d_down = plus(times(d_p, p), times(d_q, q)), times(scales, d_p), times(scales, d_q)
    d_turn = plus(cross(d_across, own_across), cross(d_down, own_down))
    own_ahead = scaled(1 / depth, along(axes, ahead))  # Moving the mean changes the Jacobian too.
    sideways = mix(d_u - dot(d_across, own_ahead), across, d_v - dot(d_down, own_ahead), down)
    d_mean = plus(sideways, scaled(-(d_scales[0] + d_scales[1] + d_scales[2]) / depth, ahead))
    return d_mean, d_scales, d_turn, np.sqrt(d_u * d_u + d_v * d_v)


@device
def _step_lengths(scales: Triple, depth: Vector, rates: Rates) -> Triple:
    """A large Gaussian may move further in a step than a small one, and a flat one further along than across itself."""
    low, high = depth * (_LEAST_SIZE / rates.focal), depth * _MOST_SIZE
    x, y, z = min(max(scales[0], low), high), min(max(scales[1], low), high), min(max(scales[2], low), high)
    size = exp(log2(x * y * z) * (1 / 3 / LOG2_E))
    return scaled(rates.mean, (np.sqrt(size * x), np.sqrt(size * y), np.sqrt(size * z)))


@device
def _bounded(logs: Triple, pixel: Vector, rates: Rates) -> Triple:
    """No Gaussian is far thinner than the photos resolve, which would show as gaps from nearer by, nor a needle."""
    middle = max(min(logs[0], logs[1]), min(max(logs[0], logs[1]), logs[2]))
    low, high = pixel + rates.thinnest, min(max(middle, pixel) + rates.longest, 8)
    return min(max(logs[0], low), high), min(max(logs[1], low), high), min(max(logs[2], low), high)


@device
def _turn(chunks: np.ndarray, chunk: int, half_angles: Triple) -> None:
    w, axis = row(chunks, chunk, ROTATION), rows(chunks, chunk, ROTATION + 1)
    w, axis = w - dot(axis, half_angles), plus(plus(axis, scaled(w, half_angles)), cross(axis, half_angles))
    inverse = 1 / np.sqrt(w * w + dot(axis, axis))
    store(chunks, (chunk, ROTATION, 0), w * inverse)
    _put(chunks, chunk, ROTATION + 1, scaled(inverse, axis))


@stage
def _step_chunk(
    chunks: np.ndarray,
    state: np.ndarray,
    chunk: int,
    lens: Any,
    view: Viewport,
    rates: Rates,
    moments: np.ndarray,
    wrench: np.ndarray,
) -> None:
    weight = load(moments, (WEIGHT, 0), LANES)
    seen = where_positive(weight - _LEAST_WEIGHT, splat(1, LANES))
    offset, (_, _, depth), jacobian, _ = locate(chunks, chunk, lens, view)
    depth, (axes, scales) = max(depth, view.near), shape_of(chunks, chunk)
    d_mean, d_scales, d_turn, in_picture = _through_projection(moments, jacobian, depth, (axes, scales), view.dilation)
    d_mean, d_scales, d_turn = _only(seen, d_mean), _only(seen, d_scales), _only(seen, d_turn)
    if len(wrench):  # Moving the camera is moving every Gaussian the other way.
        torque = plus(cross(rows(chunks, chunk, MEAN), d_mean), combined(axes, d_turn))
        for axis in range(3):
            wrench[axis] -= total(torque[axis])
            wrench[3 + axis] -= total(d_mean[axis])
    prefetch_rows(chunks, chunk + 1, 0, HARMONIC + 3 * view.harmonics)
    _add(state, chunk, AGE, seen)
    _add(state, chunk, SEEN, seen)
    _add(state, chunk, SUM_WEIGHT, weight)
    _add(state, chunk, SUM_ERROR, load(moments, (ERROR, 0), LANES))
    _add(state, chunk, SUM_GRADIENT, where_positive(seen, in_picture))
    resolution = max(row(state, chunk, RESOLUTION), seen * rates.focal / depth)
    store(state, (chunk, RESOLUTION, 0), resolution)
    unbiased = seen * np.sqrt(1 - exp((BETA_2 - 1) * min(row(state, chunk, AGE), 1000)))

    step = _adam_triple(state, chunk, MEAN, along(axes, d_mean), seen, unbiased)
    step = combined(axes, times(_step_lengths(scales, depth, rates), step))
    _put(chunks, chunk, MEAN, plus(rows(chunks, chunk, MEAN), _only(seen, step)))
    step = _adam_triple(state, chunk, SCALE, d_scales, seen, unbiased)
    pixel = choose(resolution, -log2(max(resolution, 1e-9)) / LOG2_E, -12)
    _put(chunks, chunk, SCALE, _bounded(plus(rows(chunks, chunk, SCALE), scaled(rates.scale, step)), pixel, rates))
    _turn(chunks, chunk, scaled(0.5 * rates.turn, _adam_triple(state, chunk, TURN, d_turn, seen, unbiased)))
    opacity = opacity_of(chunks, chunk)
    d_logit = (load(moments, (M_1, 0), LANES) + rates.opacity_cost * opacity) * (1 - opacity)
    logit = row(chunks, chunk, OPACITY) + rates.opacity * _adam(state, chunk, OPACITY, d_logit, seen, unbiased)
    store(chunks, (chunk, OPACITY, 0), min(logit, _MOST_OPAQUE))

    d_colour = (
        load(moments, (D_RED, 0), LANES),
        load(moments, (D_RED + 1, 0), LANES),
        load(moments, (D_RED + 2, 0), LANES),
    )
    step = _adam_triple(state, chunk, COLOUR, d_colour, seen, unbiased)
    red, green, blue = plus(rows(chunks, chunk, HARMONIC), scaled(rates.colour, step))
    _put(chunks, chunk, HARMONIC, (max(red, -2), max(green, -2), max(blue, -2)))  # A little below black.
    # The other harmonics have no momentum, and share the colour's mean square: a third of Adam's memory traffic.
    squares, basis = rows(state, chunk, SQUARE + COLOUR), on_stack(HARMONICS, LANES, np.float32)
    step = scaled(-rates.harmonics * unbiased / (np.sqrt((squares[0] + squares[1] + squares[2]) / 3) + 1e-12), d_colour)
    fill_basis(offset, basis)
    kept = 1 - rates.harmonic_decay * seen
    for number in range(1, view.harmonics):
        first = HARMONIC + 3 * number
        _put(chunks, chunk, first, mix(kept, rows(chunks, chunk, first), load(basis, (number, 0), LANES), step))


@kernel
def descend(
    chunks: np.ndarray,
    state: np.ndarray,
    lenses: np.ndarray,
    view: Viewport,
    rates: Rates,
    visible: np.ndarray,
    extents: np.ndarray,
    gradients: np.ndarray,
    blocks: np.ndarray,
    pair: int,
    wrench: np.ndarray,
) -> None:
    """Step the `blocks` of one call of `project`, whose rows of `gradients` begin at `pair`.

    Unless it is empty, `wrench` gets the gradient of a twist of the camera added to it.
    """
    moments = on_stack(LANES, LANES, np.float32)
    for block in blocks:
        for chunk in range(block * BLOCK, min((block + 1) * BLOCK, len(chunks))):
            lanes = visible[chunk]
            if not lanes:
                continue
            prefetch_rows(state, chunk + 1, 0, STATE_ROWS)
            for lane in range(LANES):
                store(moments, (lane, 0), splat(0, LANES))
            while lanes:
                lane, lanes, sums = i64(lowest_lane(lanes)), lanes & (lanes - 1), splat(0, LANES)
                for _ in range(extents[chunk, FIRST_BAND, lane], extents[chunk, END_BAND, lane]):
                    prefetch(gradients, (pair + _AHEAD, 0))
                    sums, pair = sums + load(gradients, (pair, 0), LANES), pair + 1
                store(moments, (lane, 0), sums)
                state[chunk, IN_VIEW, lane] += 1
            transpose(moments)
            if positive_lanes(load(moments, (WEIGHT, 0), LANES) - _LEAST_WEIGHT):
                _step_chunk(chunks, state, chunk, lenses[0], view, rates, moments, wrench)
