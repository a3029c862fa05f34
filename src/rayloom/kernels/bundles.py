"""The marcher of `marching.py` for a *bundle* of neighbouring rays, one in each lane of a vector.

It takes the same samples. The rays of a bundle nearly always cross the same regions, so it marches those that are in
one region to the ends of their segments, and then goes on to the next region.
A *mask* is a float vector that is positive in the lanes that it selects. `min` of two masks is their intersection.
"""

from typing import Any, NamedTuple

import numpy as np

from rayloom.base.jit import device, i64, stage
from rayloom.geometry.space import NOWHERE
from rayloom.kernels.marching import LEAST_SLOPE, MARGIN, MarchGrid, coordinate, launch, mapped, steps_to_face
from rayloom.kernels.simd import (
    HAS_AVX512,
    Vector,
    choose,
    gather,
    load,
    lowest_lane,
    on_stack,
    positive_lanes,
    splat,
    store,
    to_float32,
    to_int32,
)

f32 = np.float32

LANES = 32 if HAS_AVX512 else 16  # Two registers or more, to hide the latency of each step's dependent loads.

Triple = tuple[Vector, Vector, Vector]


class Bundle(NamedTuple):
    origin: Triple
    direction: Triple
    closest: Vector  # The distances between which the rays are sampled.
    far: Vector


class Segments(NamedTuple):
    """The fields of these names in `MARCHER`."""

    start: Triple
    stride: Triple
    inverse_stride: Triple
    begin: Vector
    end: Vector
    near: Vector
    rate: Vector
    bend: Vector
    next: Vector


@device
def bundled(
    march_grid: MarchGrid, origins: np.ndarray, directions: np.ndarray, offsets: np.ndarray
) -> tuple[Bundle, Vector]:
    """Up to `LANES` rays as vectors, and their offsets. Spare lanes repeat the last ray."""
    rows = on_stack(9, LANES, np.float32)
    for lane in range(LANES):
        ray = np.uint64(min(lane, len(origins) - 1))
        for axis in range(3):
            rows[axis, lane], rows[3 + axis, lane] = origins[ray, axis], directions[ray, axis]
        rows[6, lane] = offsets[ray]
    origin = load(rows, (0, 0), LANES), load(rows, (1, 0), LANES), load(rows, (2, 0), LANES)
    direction = load(rows, (3, 0), LANES), load(rows, (4, 0), LANES), load(rows, (5, 0), LANES)
    closest, far = splat(march_grid.near, LANES), splat(np.inf, LANES)
    if origins.shape[1] == 5:
        for lane in range(LANES):
            ray = np.uint64(min(lane, len(origins) - 1))
            rows[7, lane], rows[8, lane] = origins[ray, 3], origins[ray, 4]
        closest, far = max(load(rows, (7, 0), LANES), closest), load(rows, (8, 0), LANES)
    return Bundle(origin, direction, closest, far), load(rows, (6, 0), LANES)


@device
def _sloped(slope: Vector) -> Vector:
    return choose(abs(slope) - LEAST_SLOPE, slope, LEAST_SLOPE)


@device
def _narrowed(near: Vector, far: Vector, a: Vector, b: Vector) -> tuple[Vector, Vector]:
    slope = _sloped(b)
    crossing = -a / slope
    return choose(slope, max(near, crossing), near), choose(slope, far, min(far, crossing))


@device
def enter(bundle: Bundle, march_grid: MarchGrid) -> tuple[Vector, Vector]:
    """The first region of each ray, or `NOWHERE`, and its distance."""
    first, nearest = splat(NOWHERE, LANES), bundle.far
    for number in range(len(march_grid.regions)):
        region, near, far = march_grid.regions[number], bundle.closest, splat(np.inf, LANES)
        w, dw = mapped(region, 3, bundle)
        for axis in range(3):
            a, b = mapped(region, axis, bundle)
            near, far = _narrowed(near, far, a - region.low[axis] * w, b - region.low[axis] * dw)
            near, far = _narrowed(near, far, region.high[axis] * w - a, region.high[axis] * dw - b)
        nearer = min(far, nearest) - near
        first, nearest = choose(nearer, number, first), choose(nearer, near, nearest)
        if not positive_lanes(nearest - bundle.closest):
            break
    return first, nearest


@device
def _heading(bundle: Bundle, region: Any, axis: int, near: Vector, w: Vector, dw: Vector) -> tuple[Vector, Vector]:
    a, b = mapped(region, axis, bundle)
    start = (a + near * b) / w
    return start, b - start * dw


@device
def _along_axis(
    region: Any, axis: int, resolution: Any, start: Vector, stride: Vector, begin: Vector
) -> tuple[Any, ...]:
    """Along one axis: `start`, `stride` and its inverse, the steps to the region's face, and the region beyond."""
    low, high = region.low[axis] * resolution + MARGIN, region.high[axis] * resolution - MARGIN
    start, stride = min(max(start * resolution, low), high), _sloped(stride * resolution)
    inverse_stride, beyond = 1 / stride, choose(stride, region.beyond[2 * axis + 1], region.beyond[2 * axis])
    return start - begin * stride, stride, inverse_stride, (choose(stride, high, low) - start) * inverse_stride, beyond


@device
def begin_segments(bundle: Bundle, region: Any, march_grid: MarchGrid, near: Vector, begin: Vector) -> Segments:
    w, dw = mapped(region, 3, bundle)
    w += near * dw
    x, dx = _heading(bundle, region, 0, near, w, dw)
    y, dy = _heading(bundle, region, 1, near, w, dw)
    z, dz = _heading(bundle, region, 2, near, w, dw)
    length = np.sqrt(dx * dx + dy * dy + dz * dz)
    scale = march_grid.step / length
    x, dx, inverse_x, steps_x, beyond_x = _along_axis(region, 0, march_grid.resolution, x, dx * scale, begin)
    y, dy, inverse_y, steps_y, beyond_y = _along_axis(region, 1, march_grid.resolution, y, dy * scale, begin)
    z, dz, inverse_z, steps_z, beyond_z = _along_axis(region, 2, march_grid.resolution, z, dz * scale, begin)
    steps, beyond = min(steps_x, steps_y), choose(steps_x - steps_y, beyond_y, beyond_x)
    steps, beyond = min(steps, steps_z), choose(steps - steps_z, beyond_z, beyond)
    rate, bend, left = w * scale, dw * scale, bundle.far - near
    slope = rate + left * bend
    cut = choose(np.inf - left, steps * slope - left, 0)  # The window ends within this segment.
    steps, beyond = choose(cut, choose(left, left / slope, 0), steps), choose(cut, NOWHERE, beyond)
    valid = length * scale  # Not positive if anything is zero, infinite or NaN.
    end, beyond = begin + choose(valid, steps, 0), choose(valid, beyond, NOWHERE)
    return Segments((x, y, z), (dx, dy, dz), (inverse_x, inverse_y, inverse_z), begin, end, near, rate, bend, beyond)


@device
def skip(segments: Segments, x: Vector, y: Vector, z: Vector, clearance: Vector) -> Vector:
    """The steps to the next sample to test: one, or enough to skip the empty cube of radius `clearance`."""
    reach = clearance - 0.5
    steps = min(
        steps_to_face(x, segments.inverse_stride[0], reach), steps_to_face(y, segments.inverse_stride[1], reach)
    )
    return max(np.ceil(min(steps, steps_to_face(z, segments.inverse_stride[2], reach))), 1)


@device
def place(segments: Segments, index: Vector, axis: int, cells: int) -> Vector:
    """Kept inside the grid, since lanes whose rays have ended are looked up as well."""
    return min(max(coordinate(segments, index, axis), 0), f32(cells) - f32(1e-3))


@stage
def _approach(march_grid: MarchGrid, origins: Any, directions: Any, offsets: Any, skipped: np.ndarray) -> int:
    """Skip the empty start of a bundle's first segment. Returns a bit for each ray that may hit anything.

    Most rays meet nothing, and the others soon end, so this is the longest part of nearly every ray.
    """
    bundle, offset = bundled(march_grid, origins, directions, offsets)
    region, near = enter(bundle, march_grid)
    entered = positive_lanes(region - NOWHERE)
    store(skipped, (0, 0), region)
    number = skipped[0, lowest_lane(entered)] if entered else f32(0)
    segments = begin_segments(bundle, march_grid.regions[np.uint32(number)], march_grid, near, -offset)
    here, index, (width, height, depth) = 0.5 - abs(region - number), splat(0, LANES), march_grid.gaps.shape
    going = min(here, segments.end)
    while positive_lanes(going):
        x, y, z = place(segments, index, 0, width), place(segments, index, 1, height), place(segments, index, 2, depth)
        clearance = to_float32(gather(march_grid.gaps, (to_int32(x) * height + to_int32(y)) * depth + to_int32(z)))
        going = min(going, clearance)
        index += choose(going, skip(segments, x, y, z, clearance), 0)
        going = min(going, segments.end - index)
    store(skipped, (0, 0), index)
    return entered & (
        positive_lanes(-here) | positive_lanes(segments.end - index) | positive_lanes(segments.next - NOWHERE)
    )


@stage
def launch_bundles(
    marchers: np.ndarray,
    march_grid: MarchGrid,
    start: int,
    origins: Any,
    directions: Any,
    offsets: Any,
    active: np.ndarray,
) -> int:
    """Launch the rays that may meet anything as `marchers` from `start` on, and list those in `active`."""
    count, skipped = 0, on_stack(1, LANES, np.float32)
    for first in range(0, len(origins), LANES):
        at = slice(first, first + LANES)
        may_hit = _approach(march_grid, origins[at], directions[at], offsets[at], skipped)
        may_hit &= (1 << len(origins[at])) - 1
        while may_hit:
            lane, may_hit = i64(lowest_lane(may_hit)), may_hit & (may_hit - 1)
            ray, marcher = first + lane, marchers[start + first + lane]
            if launch(marcher, march_grid, origins[ray], directions[ray], offsets[ray]):
                marcher.index, active[count] = max(marcher.index, skipped[0, lane]), start + ray
                count += 1
    return count
