"""From Gaussians to splats by EWA splatting (Zwicker et al. 2001): the lens is taken for linear round each centre."""

from typing import Any

import numpy as np

from rayloom.base.jit import device, i64, kernel, stage
from rayloom.geometry.harmonics import HARMONICS, harmonics
from rayloom.geometry.lenses import distort
from rayloom.kernels.simd import (
    Vector,
    angle,
    bits_of,
    exp,
    load,
    log2,
    lowest_lane,
    on_stack,
    positive_lanes,
    prefetch,
    splat,
    store,
    to_int32,
)
from rayloom.kernels.triples import cross, dot
from rayloom.methods.splats.kernels.layout import (
    BLOCK,
    BY_X,
    BY_Y,
    DISPARITY,
    FAINTEST,
    HARMONIC,
    LANES,
    LOG2_E,
    LOG_OPACITY,
    MEAN,
    OPACITY,
    PAIR,
    RED,
    ROTATION,
    SCALE,
    TILE,
    XX,
    XY,
    YY,
    Triple,
    U,
    V,
    Viewport,
    along,
    mix,
    plus,
    prefetch_rows,
    row,
    rows,
    scaled,
    times,
    transpose,
)

FIRST_BAND, END_BAND, KEY = range(3)  # The rows of a chunk's `extents`.
KEY_BITS = 22  # Of a depth, for sorting: 5 of its exponent and 17 of its mantissa.
_LEAST_DEPTH, _GREATEST_DEPTH = 2.0**-12, 2.0**19
_NUDGE = 1 / 256  # For the distortion's slopes, by central differences.


@device
def _triple(array: np.ndarray) -> Triple:
    return array[0], array[1], array[2]


@device
def _perspective(axes: Any, local: Triple, view: Viewport) -> tuple[Any, ...]:
    inverse = 1 / max(local[2], view.near)
    x, y = local[0] * inverse, local[1] * inverse
    slopes = mix(inverse, axes[0], -x * inverse, axes[2]), mix(inverse, axes[1], -y * inverse, axes[2])
    return x, y, slopes, local[2], scaled(splat(1, LANES), axes[2]), view.limit - max(abs(x), abs(y))


@device
def _equidistant(axes: Any, local: Triple, offset: Triple) -> tuple[Any, ...]:
    x, y, z = local
    off_axis, distance = np.sqrt(x * x + y * y) + 1e-12, np.sqrt(dot(local, local)) + 1e-12
    scale, outwards = angle(off_axis, z) / off_axis, mix(x / off_axis, axes[0], y / off_axis, axes[1])
    bend = mix(z / (distance * distance) - scale, outwards, -off_axis / (distance * distance), axes[2])
    slopes = mix(scale, axes[0], x / off_axis, bend), mix(scale, axes[1], y / off_axis, bend)
    return scale * x, scale * y, slopes, distance, scaled(1 / distance, offset), distance


@device
def locate(chunks: np.ndarray, chunk: int, lens: Any, view: Viewport) -> tuple[Any, ...]:
    """The centres' offsets from the camera; their u, v and depth; the gradients of those three by position, which are
    the rows of the Jacobian; and a mask that is positive where the lens sees them. A fisheye's depth is distance."""
    axes = _triple(lens.right), _triple(lens.down), _triple(lens.forward)
    offset = plus(rows(chunks, chunk, MEAN), scaled(np.float32(-1), _triple(lens.position)))
    local = along(axes, offset)
    if lens.fisheye:
        x, y, (across, down), depth, ahead, seen = _equidistant(axes, local, offset)
    else:
        x, y, (across, down), depth, ahead, seen = _perspective(axes, local, view)
    if not lens.pinhole:
        seen = min(seen, lens.reach - np.sqrt(x * x + y * y))
        right, left = distort(lens, x + _NUDGE, y), distort(lens, x - _NUDGE, y)
        below, above = distort(lens, x, y + _NUDGE), distort(lens, x, y - _NUDGE)
        across, down = (
            mix((right[0] - left[0]) / (2 * _NUDGE), across, (below[0] - above[0]) / (2 * _NUDGE), down),
            mix((right[1] - left[1]) / (2 * _NUDGE), across, (below[1] - above[1]) / (2 * _NUDGE), down),
        )
        x, y = distort(lens, x, y)
    jacobian = scaled(lens.fx, across), scaled(lens.fy, down), ahead
    return offset, (x * lens.fx + lens.cx, y * lens.fy + lens.cy, depth), jacobian, min(seen, depth - view.near)


@device
def shape_of(chunks: np.ndarray, chunk: int) -> tuple[Any, Triple]:
    """The Gaussians' own three axes, and their standard deviations along those."""
    w, (x, y, z), logs = row(chunks, chunk, ROTATION), rows(chunks, chunk, ROTATION + 1), rows(chunks, chunk, SCALE)
    first = 1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)
    second = 2 * (x * y - w * z), 1 - 2 * (x * x + z * z), 2 * (y * z + w * x)
    third = 2 * (x * z + w * y), 2 * (y * z - w * x), 1 - 2 * (x * x + y * y)
    return (first, second, third), (exp(logs[0]), exp(logs[1]), exp(logs[2]))


@device
def covariance(p: Triple, q: Triple, dilation: Any) -> tuple[Vector, Vector, Vector, Vector]:
    """xx, xy, yy and the determinant of J R S (J R S)^T + dilation I, where `p` and `q` are the rows of J R S.

    The determinant comes from a cross product, because xx yy - xy^2 cancels to nothing for a thin splat.
    """
    normal, xx, yy = cross(p, q), dot(p, p), dot(q, q)
    return xx + dilation, dot(p, q), yy + dilation, dot(normal, normal) + dilation * (xx + yy + dilation)


@device
def opacity_of(chunks: np.ndarray, chunk: int) -> Vector:
    return 1 / (1 + exp(-row(chunks, chunk, OPACITY)))


@device
def fill_basis(offset: Triple, basis: np.ndarray) -> None:
    x, y, z = scaled(1 / np.sqrt(dot(offset, offset) + 1e-30), offset)
    terms = harmonics(x, y, z)
    for number in range(HARMONICS):
        store(basis, (number, 0), terms[number])


@device
def _pixels_reached(centre: Vector, reach: Vector, size: Any) -> tuple[Vector, Vector]:
    return max(np.ceil(centre - reach - 0.5), 0), min(np.floor(centre + reach - 0.5), size - 1)


@stage
def _project_chunk(
    chunks: np.ndarray, chunk: int, lens: Any, view: Viewport, luck: Vector, splats: np.ndarray, extents: np.ndarray
) -> int:
    """Write the chunk's splats and extents. Returns a bit for each Gaussian that reaches a pixel."""
    prefetch_rows(chunks, chunk + 4, 0, HARMONIC)
    offset, (u, v, depth), (across, down, ahead), seen = locate(chunks, chunk, lens, view)
    logs = rows(chunks, chunk, SCALE)
    outside = max(max(-u, u - lens.width), max(-v, v - lens.height))
    widest = exp(max(max(logs[0], logs[1]), logs[2])) * np.sqrt(max(dot(across, across), dot(down, down)))
    seen = min(min(seen, luck - view.dropout), 3.4 * (widest + np.sqrt(view.dilation + view.low_pass)) + 1 - outside)
    if not positive_lanes(seen):
        return 0

    prefetch_rows(chunks, chunk + 1, HARMONIC, HARMONIC + 3 * view.harmonics)
    for lane in range(LANES):
        prefetch(splats, ((chunk + 1) * LANES + lane, 0))
    axes, scales = shape_of(chunks, chunk)
    p, q = times(scales, along(axes, across)), times(scales, along(axes, down))
    xx, xy, yy, determinant = covariance(p, q, view.dilation + view.low_pass)
    opacity = min(opacity_of(chunks, chunk) / (1 - view.dropout), 0.999)
    if view.low_pass > 0:
        opacity *= np.sqrt(covariance(p, q, view.dilation)[3] / determinant)
    log_opacity = log2(max(opacity, 1e-9))
    reach = max(log_opacity - FAINTEST, 0) * (2 / LOG2_E)  # Squared, in standard deviations.
    left, right = _pixels_reached(u, np.sqrt(reach * xx) + view.slack, lens.width)
    top, bottom = _pixels_reached(v, np.sqrt(reach * yy) + view.slack, lens.height)
    visible = positive_lanes(seen) & positive_lanes(min(reach, min(right - left, bottom - top) + 0.5))
    if not visible:
        return 0

    columns, basis = on_stack(LANES, LANES, np.float32), on_stack(HARMONICS, LANES, np.float32)
    fill_basis(offset, basis)
    colour = splat(0.5, LANES), splat(0.5, LANES), splat(0.5, LANES)
    for number in range(view.harmonics):
        colour = plus(colour, scaled(load(basis, (number, 0), LANES), rows(chunks, chunk, HARMONIC + 3 * number)))
    # Depth is that of the Gaussian's peak along each ray, so a flat one shows as a plane and not as a step.
    inverse, disparity, r = 1 / determinant, 1 / depth, times(scales, along(axes, ahead))
    slope, with_x, with_y = -disparity * disparity * inverse, dot(p, r), dot(q, r)
    store(columns, (U, 0), u)
    store(columns, (V, 0), v)
    store(columns, (XX, 0), -0.5 * LOG2_E * inverse * yy)
    store(columns, (XY, 0), LOG2_E * inverse * xy)
    store(columns, (YY, 0), -0.5 * LOG2_E * inverse * xx)
    store(columns, (LOG_OPACITY, 0), log_opacity)
    for channel in range(3):
        store(columns, (RED + channel, 0), max(colour[channel], 0))
    store(columns, (DISPARITY, 0), disparity)
    store(columns, (BY_X, 0), slope * (yy * with_x - xy * with_y))
    store(columns, (BY_Y, 0), slope * (xx * with_y - xy * with_x))
    transpose(columns)
    for lane in range(LANES):
        store(splats, (chunk * LANES + lane, 0), load(columns, (lane, 0), LANES))
    order = np.sqrt(dot(offset, offset)) if view.radial else depth
    store(extents, (chunk, FIRST_BAND, 0), to_int32(top / TILE))
    store(extents, (chunk, END_BAND, 0), to_int32(bottom / TILE) + 1)
    store(extents, (chunk, KEY, 0), bits_of(min(max(order, _LEAST_DEPTH), _GREATEST_DEPTH)))
    return visible


@kernel
def project(
    chunks: np.ndarray,
    lenses: np.ndarray,
    view: Viewport,
    lottery: np.ndarray,
    splats: np.ndarray,
    visible: np.ndarray,
    extents: np.ndarray,
    entries: np.ndarray,
    blocks: np.ndarray,
    room: tuple[int, int],
    starts: np.ndarray,
) -> int:
    """Project these `blocks`, and list each splat in every band that it reaches. Returns how many entries that takes.

    They go into the range `room` of `entries`, if they fit, band by band from `starts` on. An entry is a depth's key in
    the high 32 bits, and the splat's number. `lottery` has numbers in (0, 1] for dropout.
    """
    lens, count, pairs = lenses[0], 0, splats.view(np.int32)
    starts[:] = 0
    for block in blocks:
        for chunk in range(block * BLOCK, min((block + 1) * BLOCK, len(chunks))):
            luck = load(lottery, (chunk * LANES) % (len(lottery) - LANES), LANES)
            lanes = visible[chunk] = _project_chunk(chunks, chunk, lens, view, luck, splats, extents)
            while lanes:
                lane, lanes = i64(lowest_lane(lanes)), lanes & (lanes - 1)
                first, end = extents[chunk, FIRST_BAND, lane], extents[chunk, END_BAND, lane]
                pairs[chunk * LANES + lane, PAIR] = room[0] + count - first
                starts[first] += 1
                starts[end] -= 1
                count += end - first
    if count > room[1] - room[0]:
        return count
    in_band, band_end = 0, room[0]
    for band in range(len(starts)):  # From differences to counts to ends. Filling takes them down to the starts.
        in_band += starts[band]
        starts[band] = band_end = band_end + in_band
    for block in blocks:
        for chunk in range(block * BLOCK, min((block + 1) * BLOCK, len(chunks))):
            lanes = visible[chunk]
            while lanes:
                lane, lanes = i64(lowest_lane(lanes)), lanes & (lanes - 1)
                key = (np.int64(extents[chunk, KEY, lane]) >> 6) - (115 << 17)  # The exponent of `_LEAST_DEPTH` is 115.
                for band in range(extents[chunk, FIRST_BAND, lane], extents[chunk, END_BAND, lane]):
                    starts[band] -= 1
                    entries[starts[band]] = key << 32 | chunk * LANES + lane
    return count
