"""Finding the points of one space's grid in another's."""

import math
from typing import Any

import numpy as np

from rayloom.base.jit import device, kernel

f32 = np.float32


@device
def _row(m: np.ndarray, row: int, x: Any, y: Any, z: Any, w: Any) -> Any:
    return m[row, 0] * x + m[row, 1] * y + m[row, 2] * z + m[row, 3] * w


@device
def _image(m: np.ndarray, x: Any, y: Any, z: Any) -> tuple[Any, Any, Any, Any]:
    """A point under a projective map, and what it was divided by."""
    one = f32(1)
    w = _row(m, 3, x, y, z, one)
    return _row(m, 0, x, y, z, one) / w, _row(m, 1, x, y, z, one) / w, _row(m, 2, x, y, z, one) / w, w


@device
def _speed(m: np.ndarray, x: Any, y: Any, z: Any, pole: np.ndarray) -> Any:
    """How fast the image of a point moves as the point leaves `pole`."""
    dx, dy, dz, zero = x - pole[0], y - pole[1], z - pole[2], f32(0)
    (u, v, s, w), dw = _image(m, x, y, z), _row(m, 3, dx, dy, dz, zero)
    du, dv = _row(m, 0, dx, dy, dz, zero) - u * dw, _row(m, 1, dx, dy, dz, zero) - v * dw
    ds = _row(m, 2, dx, dy, dz, zero) - s * dw
    return math.sqrt(du * du + dv * dv + ds * ds + f32(1e-20)) / w


@device
def _holds(region: Any, x: Any, y: Any, z: Any) -> bool:
    low, high = region.low, region.high
    return (low[0] <= x) & (x <= high[0]) & (low[1] <= y) & (y <= high[1]) & (low[2] <= z) & (z <= high[2])


@kernel
def regrid(
    points: np.ndarray,
    ours: np.ndarray,
    field_from_grid: np.ndarray,
    theirs: np.ndarray,
    pole: np.ndarray,
    in_field: np.ndarray,
    in_grid: np.ndarray,
    stretch: np.ndarray,
) -> None:
    """Take `points` from the grid of `ours` through the other space's field to the grid of `theirs`.

    Both sets of regions map from that field, and `field_from_grid` undoes ours. `stretch` is the length in their grid
    of a unit step in ours, along the line from `pole`. It begins as 0, and stays so where they have no such point.
    """
    for i in range(len(points)):
        for own in range(len(ours)):
            if _holds(ours[own], points[i, 0], points[i, 1], points[i, 2]):
                x, y, z, _ = _image(field_from_grid[own], points[i, 0], points[i, 1], points[i, 2])
                for region in theirs:
                    u, v, s, w = _image(region.grid_from_field, x, y, z)
                    if w > 0 and _holds(region, u, v, s):
                        in_field[i, 0], in_field[i, 1], in_field[i, 2] = x, y, z
                        in_grid[i, 0], in_grid[i, 1], in_grid[i, 2] = u, v, s
                        speed = _speed(region.grid_from_field, x, y, z, pole)
                        stretch[i] = speed / _speed(ours[own].grid_from_field, x, y, z, pole)
                        break
                break
