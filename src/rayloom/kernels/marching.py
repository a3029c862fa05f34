"""Stepping along rays through the regions of a space and its occupancy grid.

In the grid a ray is a few straight *segments*, one for each region that it crosses. Its samples lie a `step` apart
along them, and are numbered by `index`, so t = index * step. Skipping empty space lands on a whole index again, so it
changes which samples are taken, but never where they are.

The *distance field* is (x, y, z) uint8: the chessboard distance from each cell to the nearest occupied one.
clearance: one value of it; 0 is occupied. The grid's corner is the origin, and `resolution` cells make one unit.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from rayloom.base.jit import device, i64, kernel, stage
from rayloom.geometry.space import NOWHERE
from rayloom.kernels.items import per_item

f32 = np.float32

MARCHER = np.dtype(
    [
        ("start", "f4", 3),  # Where index 0 would lie on the present segment, in cells.
        ("stride", "f4", 3),  # One step, in cells.
        ("inverse_stride", "f4", 3),
        ("index", "f4"),  # The next sample to look at.
        ("begin", "f4"),  # The segment's first index and its last, both fractional.
        ("end", "f4"),
        ("near", "f4"),  # k steps into the segment, the distance in the field is near + k * rate / (1 - k * bend).
        ("rate", "f4"),
        ("bend", "f4"),
        ("origin", "f4", 3),
        ("direction", "f4", 3),
        ("far", "f4"),  # The distance at which the ray is cut off.
        ("next", "i4"),  # The region after this segment.
        ("segments", "i4"),  # How many it has begun.
    ],
    align=True,
)
MARGIN = f32(5e-3)  # Cells kept clear of a region's faces, so that rounding never carries a point outside.
LEAST_SLOPE = f32(1e-9)  # Stands in for a direction's zero component.
MOST_SEGMENTS = 8  # Rounding could pass a ray to and fro along a border for ever.


class MarchGrid(NamedTuple):
    """The march grid: all that decides where a ray is sampled."""

    regions: np.ndarray
    gaps: np.ndarray  # The distance field.
    resolution: np.float32
    step: np.float32
    near: np.float32


@device
def mapped(region: Any, row: int, marcher: Any) -> tuple[Any, Any]:
    """One homogeneous grid coordinate of a ray, as a + b * distance."""
    m, o, d = region.grid_from_field[row], marcher.origin, marcher.direction
    return m[0] * o[0] + m[1] * o[1] + m[2] * o[2] + m[3], m[0] * d[0] + m[1] * d[1] + m[2] * d[2]


@device
def _narrowed(near: Any, far: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """The part of near..far where a + b * distance is positive."""
    crossing = -a / (b if abs(b) > LEAST_SLOPE else LEAST_SLOPE)
    return (near, min(far, crossing)) if b < -LEAST_SLOPE else (max(near, crossing), far)


@device
def _crossing(region: Any, marcher: Any, near: Any) -> tuple[Any, Any]:
    """The distances at which a ray enters and leaves a region."""
    far = f32(np.inf)
    w, dw = mapped(region, 3, marcher)
    for axis in range(3):
        a, b = mapped(region, axis, marcher)
        near, far = _narrowed(near, far, a - region.low[axis] * w, b - region.low[axis] * dw)
        near, far = _narrowed(near, far, region.high[axis] * w - a, region.high[axis] * dw - b)
    return near, far


@stage
def _begin_segment(marcher: Any, region: Any, resolution: Any, step: Any, near: Any, begin: Any) -> None:
    w, dw = mapped(region, 3, marcher)
    w += near * dw
    squares = f32(0)
    for axis in range(3):
        a, b = mapped(region, axis, marcher)
        marcher.start[axis] = (a + near * b) / w
        marcher.stride[axis] = b - marcher.start[axis] * dw
        squares += marcher.stride[axis] * marcher.stride[axis]
    marcher.segments += 1
    marcher.index, marcher.begin, marcher.end, marcher.next = max(f32(0), np.ceil(begin)), begin, begin, NOWHERE
    if not (0 < squares < np.inf and marcher.segments <= MOST_SEGMENTS):  # A NaN anywhere ends up here.
        return
    scale, steps = step / math.sqrt(squares), f32(np.inf)
    marcher.near, marcher.rate, marcher.bend = near, w * scale, dw * scale
    for axis in range(3):
        low, high = region.low[axis] * resolution + MARGIN, region.high[axis] * resolution - MARGIN
        start, stride = min(max(low, marcher.start[axis] * resolution), high), marcher.stride[axis] * scale * resolution
        stride = stride if abs(stride) > LEAST_SLOPE else LEAST_SLOPE
        inverse_stride = f32(1) / stride
        marcher.start[axis], marcher.stride[axis], marcher.inverse_stride[axis] = (
            start - begin * stride,
            stride,
            inverse_stride,
        )
        to_face = ((high if stride > 0 else low) - start) * inverse_stride
        if to_face < steps:
            steps, marcher.next = to_face, region.beyond[2 * axis + (stride > 0)]
    marcher.end = begin + steps
    left = marcher.far - near
    slope = marcher.rate + left * marcher.bend
    if left < steps * slope and left < np.inf:  # `distance`, solved for the steps.
        marcher.end, marcher.next = begin + (left / slope if left > 0 else f32(0)), NOWHERE


@device
def launch(marcher: Any, march_grid: MarchGrid, origin: np.ndarray, direction: np.ndarray, offset: Any) -> bool:
    """Start a ray, with its first sample `offset` (0 to 1) of a step inside the grid. False if it misses the grid.

    An `origin` of five numbers ends with the ray's window: the distances between which it is sampled.
    """
    closest, marcher.far = march_grid.near, np.inf
    if len(origin) == 5:
        closest, marcher.far = max(closest, origin[3]), origin[4]
    for axis in range(3):
        marcher.origin[axis], marcher.direction[axis] = origin[axis], direction[axis]
    marcher.index, marcher.end, marcher.next, marcher.segments = 0, 0, NOWHERE, 0
    first, nearest = NOWHERE, marcher.far
    for region in range(len(march_grid.regions)):
        near, far = _crossing(march_grid.regions[region], marcher, closest)
        if near < min(far, nearest):
            first, nearest = region, near
        if nearest == closest:
            break
    if first != NOWHERE:
        _begin_segment(marcher, march_grid.regions[first], march_grid.resolution, march_grid.step, nearest, -offset)
    return first != NOWHERE


@device
def distance(marcher: Any, index: Any) -> Any:
    """How far a point of the present segment is from the ray's origin, in the field."""
    steps = index - marcher.begin
    return marcher.near + steps * marcher.rate / max(f32(1) - steps * marcher.bend, f32(1e-6))  # 0 is infinity.


@device
def turn(marcher: Any, march_grid: MarchGrid) -> bool:
    if marcher.next == NOWHERE:
        return False
    near = distance(marcher, marcher.end)
    _begin_segment(marcher, march_grid.regions[marcher.next], march_grid.resolution, march_grid.step, near, marcher.end)
    return True


@device
def stay_in_grid(marcher: Any, march_grid: MarchGrid) -> bool:
    """Enter the next segment if this one is over. False once the ray has left the grid."""
    while not marcher.index < marcher.end:
        if not turn(marcher, march_grid):
            return False
    return True


@device
def coordinate(marcher: Any, index: Any, axis: int) -> Any:
    """Where a point of the present segment lies along one axis, in cells."""
    return marcher.start[axis] + index * marcher.stride[axis]


@device
def steps_to_face(place: Any, inverse_stride: Any, reach: Any) -> Any:
    return (np.floor(place) + f32(0.5) - place) * inverse_stride + reach * abs(inverse_stride)


@device
def _place(marcher: Any) -> tuple[Any, Any, Any]:
    index = marcher.index
    return coordinate(marcher, index, 0), coordinate(marcher, index, 1), coordinate(marcher, index, 2)


@device
def cell_of(marcher: Any) -> tuple[Any, Any, Any]:
    x, y, z = _place(marcher)
    return np.uint32(x), np.uint32(y), np.uint32(z)


@device
def skip_ahead(marcher: Any, clearance: Any) -> None:
    """Skip the empty cube of radius `clearance` round the present sample, or move on by one step if that is 0."""
    x, y, z = _place(marcher)
    reach = f32(clearance) - f32(0.5)  # Negative in an occupied cell, which makes the skip zero without a branch.
    skip = min(
        steps_to_face(x, marcher.inverse_stride[0], reach),
        steps_to_face(y, marcher.inverse_stride[1], reach),
        steps_to_face(z, marcher.inverse_stride[2], reach),
    )
    marcher.index += max(f32(1), np.ceil(skip))


@device
def advance(marcher: Any, distance_field: np.ndarray) -> bool:
    """Move on from the present sample, and say whether it is occupied."""
    clearance = distance_field[cell_of(marcher)]
    skip_ahead(marcher, clearance)
    return clearance == 0


@device
def _record(
    marcher: Any, march_grid: MarchGrid, index: Any, row: int, points: np.ndarray, distances: np.ndarray
) -> None:
    distances[row] = distance(marcher, index)
    for axis in range(3):
        points[row, axis] = coordinate(marcher, index, axis) / march_grid.resolution


@device
def take(marcher: Any, march_grid: MarchGrid, ray: int, row: int, full: int, columns: Any, recording: bool) -> int:
    """Put a ray's next samples into the rows from `row` on, up to `full` at most. Returns the row after its last."""
    ray_indices, points, distances, t = columns
    while row < full and stay_in_grid(marcher, march_grid):
        index = marcher.index
        if advance(marcher, march_grid.gaps):
            if recording:
                _record(marcher, march_grid, index, row, points, distances)
                ray_indices[row], t[row] = ray, index * march_grid.step
            row += 1
    return row


@per_item
def launch_rays(
    ray: int,
    marchers: np.ndarray,
    march_grid: MarchGrid,
    origins: np.ndarray,
    directions: np.ndarray,
    offsets: np.ndarray,
) -> None:
    launch(marchers[ray], march_grid, origins[ray], directions[ray], offsets[ray])


@kernel
def march_rays(
    marchers: np.ndarray, march_grid: MarchGrid, rays: np.ndarray, most: int, counts: np.ndarray, columns: Any
) -> int:
    """Pack the next `most` samples of each of `rays`, or as many as it has. Returns their number."""
    row = i64(0)
    for item, ray in enumerate(rays):
        counts[item] = take(marchers[ray], march_grid, ray, row, row + most, columns, True) - row
        row += counts[item]
    return row


@per_item
def measure_rays(ray: int, marchers: np.ndarray, march_grid: MarchGrid, lengths: np.ndarray) -> None:
    """The length in the grid of a freshly launched ray. Its marcher cannot be used again."""
    while turn(marchers[ray], march_grid):
        pass
    lengths[ray] = marchers[ray].end * march_grid.step


@per_item
def place_samples(
    ray: int, marchers: np.ndarray, march_grid: MarchGrid, t: np.ndarray, points: np.ndarray, distances: np.ndarray
) -> None:
    """Find the points at the sorted `t` (rays, n) of a freshly launched ray. Its marcher cannot be used again."""
    marcher = marchers[ray]
    for i in range(t.shape[1]):
        index = t[ray, i] / march_grid.step
        while index > marcher.end and turn(marcher, march_grid):
            pass
        _record(marcher, march_grid, index, ray * t.shape[1] + i, points, distances)
