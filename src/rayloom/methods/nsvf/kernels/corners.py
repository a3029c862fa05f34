"""Finding the corners of sparse voxels.

distance_field: (x, y, z) uint8, 0 where there is a voxel.
numbers: (x + 1, y + 1, z + 1) int32, each corner's row in the table.
A voxel's eight corners are ordered by the bits x, y, z of their index, highest first.
"""

from typing import Any

import numpy as np

from rayloom.base.jit import device, kernel

f32 = np.float32


@device
def locate(distance_field: np.ndarray, numbers: np.ndarray, x: Any, y: Any, z: Any, rows: Any, weights: Any) -> bool:
    """The rows and trilinear weights of a point that is given in voxels. Outside all voxels they are zero."""
    width, height, depth = distance_field.shape
    within = 0 <= x < width and 0 <= y < height and 0 <= z < depth  # False for a NaN.
    x, y, z = (x, y, z) if within else (f32(0), f32(0), f32(0))
    i, j, k = np.uint32(x), np.uint32(y), np.uint32(z)
    inside = within & (distance_field[i, j, k] == 0)
    x, y, z = x - f32(i), y - f32(j), z - f32(k)
    for corner in range(8):
        a, b, c = np.uint32(corner >> 2), np.uint32(corner >> 1 & 1), np.uint32(corner & 1)
        rows[corner] = numbers[i + a, j + b, k + c] * inside
        weights[corner] = (x if a else f32(1) - x) * (y if b else f32(1) - y) * (z if c else f32(1) - z) * f32(inside)
    return inside


@kernel
def locate_points(
    distance_field: np.ndarray,
    numbers: np.ndarray,
    places: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    inside: np.ndarray,
) -> None:
    for i in range(len(places)):
        inside[i] = locate(distance_field, numbers, places[i, 0], places[i, 1], places[i, 2], rows[i], weights[i])
