"""Matching patches between two photos along their rays."""

import math

import numpy as np

from rayloom.base.jit import kernel
from rayloom.geometry.lenses import project

f32 = np.float32


@kernel
def correlate(
    lenses: np.ndarray,
    grey: np.ndarray,
    patches: np.ndarray,
    rays: np.ndarray,
    distances: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Normalised correlation (n, distances) of `patches` (n, k) with what the first lens sees at that distance.

    The patches have zero mean and unit length. Their `rays` (n, k, 3) start at the origin. Out of view scores -1.
    """
    lens, size = lenses[0], patches.shape[1]
    for patch in range(len(patches)):
        for layer in range(len(distances)):
            total = squares = product = f32(0)
            score, far = f32(-1), distances[layer]
            for k in range(size):
                u, v, depth = project(lens, rays[patch, k, 0] * far, rays[patch, k, 1] * far, rays[patch, k, 2] * far)
                if not (depth > 0 and 0 <= u < lens.width and 0 <= v < lens.height):
                    break
                value = grey[np.uint32(v), np.uint32(u)]
                total, squares, product = total + value, squares + value * value, product + value * patches[patch, k]
                if k == size - 1:
                    score = product / math.sqrt(max(squares - total * total / f32(size), f32(size)))
            scores[patch, layer] = score
