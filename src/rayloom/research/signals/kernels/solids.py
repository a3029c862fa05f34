"""Which points a mesh encloses: the triangles that the line up from each point crosses."""

from typing import Any

import numpy as np

from rayloom.base.jit import device, kernel


@device
def _side(a: Any, b: Any, x: float, y: float) -> float:
    """Twice the area between an edge and a point, seen from above. The reversed edge gives exactly the opposite."""
    sign = 1.0
    if (a[0], a[1]) > (b[0], b[1]):
        a, b, sign = b, a, -1.0
    return sign * ((b[0] - a[0]) * (y - a[1]) - (b[1] - a[1]) * (x - a[0]) + 1e-300)


@kernel
def add_crossings(
    triangles: np.ndarray, boxes: np.ndarray, points: np.ndarray, starts: np.ndarray, side: int, windings: np.ndarray
) -> None:
    """Add 1 for each triangle (3, 3) above a point that faces up, and -1 for each that faces down.

    Points are sorted into `side` by `side` columns, of which number i begins at `starts[i]`. `boxes` has the first and
    the last column under each triangle: (triangles, 2, 2).
    """
    for index in range(len(triangles)):
        a, b, c, box = triangles[index, 0], triangles[index, 1], triangles[index, 2], boxes[index]
        for row in range(box[0, 0], box[1, 0] + 1):
            for at in range(starts[row * side + box[0, 1]], starts[row * side + box[1, 1] + 1]):
                x, y, z = points[at, 0], points[at, 1], points[at, 2]
                u, v, w = _side(b, c, x, y), _side(c, a, x, y), _side(a, b, x, y)
                if (u > 0) == (v > 0) == (w > 0) and (u * a[2] + v * b[2] + w * c[2]) / (u + v + w) > z:
                    windings[at] += 1 if u > 0 else -1
