"""Unprojecting photos: the visual hull at some points, and statistics of the pixels that see them."""

import math
from typing import Any

import numpy as np

from rayloom.base.jit import device, kernel
from rayloom.geometry.lenses import project
from rayloom.kernels.pixels import Album

f32 = np.float32

LIFTED = 8
_LEAST_CONTRAST, _FULL_CONTRAST = 4, 20  # With a plain backdrop, in levels of 255.


@device
def _cover(pixel: np.ndarray, backdrop: np.ndarray) -> Any:
    """How much of a pixel the object fills."""
    contrast = f32(0) if len(backdrop) else f32(255)
    for colour in range(len(backdrop)):
        contrast = max(contrast, abs(f32(pixel[colour]) - backdrop[colour]))
    stands_out = (contrast - f32(_LEAST_CONTRAST)) / f32(_FULL_CONTRAST - _LEAST_CONTRAST)
    return f32(pixel[3]) / f32(255) * min(max(stands_out, f32(0)), f32(1))


@kernel
def lift(
    album: Album,
    lenses: np.ndarray,
    photos: np.ndarray,
    backdrop: np.ndarray,
    fewest: int,
    points: np.ndarray,
    lifted: np.ndarray,
) -> None:
    """Fill `lifted` (n, 8), which must be zeros, from the pixels of those `photos` that see each point.

    First is the *hull*: the least cover of any of those pixels, or -1 if they are fewer than `fewest`. The rest is
    scaled by it: the pixels' mean colour from -1 to 1, their rays' mean direction, and how far their colours scatter.
    `backdrop` is empty, or a colour in levels of 255.
    """
    for i in range(len(points)):
        point, row, hull, seen = points[i], lifted[i], f32(1), f32(0)
        for photo in photos:
            lens = lenses[photo]
            u, v, depth = project(lens, point[0], point[1], point[2])
            if not (depth > 0 and 0 <= u < lens.width and 0 <= v < lens.height):
                continue
            pixel = album.pixels[album.first_pixel[photo] + int(v) * lens.width + int(u)]
            if pixel[3] == 0 and pixel[0] > 0:  # It is masked.
                continue
            hull, seen = min(hull, _cover(pixel, backdrop)), seen + f32(1)
            if hull == 0:
                break
            x, y, z = point[0] - lens.position[0], point[1] - lens.position[1], point[2] - lens.position[2]
            inverse_distance = f32(1) / math.sqrt(x * x + y * y + z * z)
            for axis in range(3):
                colour = f32(pixel[axis]) / f32(127.5) - f32(1)
                row[1 + axis] += colour
                row[4 + axis] += (point[axis] - lens.position[axis]) * inverse_distance
                row[7] += colour * colour
        share = f32(1) / max(seen, f32(1))
        scatter = row[7] - (row[1] * row[1] + row[2] * row[2] + row[3] * row[3]) * share
        row[7] = scatter
        for channel in range(1, LIFTED):
            row[channel] *= share * hull
        row[0] = f32(-1) if hull and seen < fewest else hull
