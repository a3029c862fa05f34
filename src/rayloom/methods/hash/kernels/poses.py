"""From the gradients of samples' places to those of the cameras that their rays came from."""

from typing import Any

import numpy as np

from rayloom.base.jit import device, kernel


@device
def _region_of(regions: np.ndarray, x: Any, y: Any, z: Any) -> int:
    for number in range(len(regions) - 1):
        low, high = regions[number].low, regions[number].high
        if low[0] <= x <= high[0] and low[1] <= y <= high[1] and low[2] <= z <= high[2]:
            return number
    return len(regions) - 1


@device
def _dot(row: np.ndarray, x: Any, y: Any, z: Any, w: Any) -> Any:
    return row[0] * x + row[1] * y + row[2] * z + row[3] * w


@kernel
def sum_wrenches(
    regions: np.ndarray,
    field_from_grid: np.ndarray,
    points: np.ndarray,
    d_points: np.ndarray,
    ray_indices: np.ndarray,
    directions: np.ndarray,
    photos: np.ndarray,
    wrenches: np.ndarray,
) -> None:
    """Add to `wrenches` (photos, 6) the gradient of each camera's twist, in the field: a torque and a force.

    `points` and their gradient are in the grid, and `field_from_grid` has the inverse of each region's map.
    """
    one = np.float32(1)
    for row in range(len(points)):
        x, y, z = points[row, 0], points[row, 1], points[row, 2]
        a, b, c = d_points[row, 0], d_points[row, 1], d_points[row, 2]
        region, d, wrench = (
            _region_of(regions, x, y, z),
            directions[ray_indices[row]],
            wrenches[photos[ray_indices[row]]],
        )
        there, back, d_w = regions[region].grid_from_field.T, field_from_grid[region], -(a * x + b * y + c * z)
        a, b, c = _dot(there[0], a, b, c, d_w), _dot(there[1], a, b, c, d_w), _dot(there[2], a, b, c, d_w)
        along = a * d[0] + b * d[1] + c * d[2]  # Sliding a ray along itself changes nothing but where it is sampled.
        a, b, c = a - along * d[0], b - along * d[1], c - along * d[2]
        w = _dot(back[3], x, y, z, one)  # The place in the field stays homogeneous, as it may be infinitely far.
        x, y, z = _dot(back[0], x, y, z, one), _dot(back[1], x, y, z, one), _dot(back[2], x, y, z, one)
        d_twist = y * c - z * b, z * a - x * c, x * b - y * a, w * a, w * b, w * c
        for axis in range(6):
            wrench[axis] += d_twist[axis]
