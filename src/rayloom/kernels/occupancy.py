"""Keeping an occupancy grid: where to probe the field, and how far each cell is from an occupied one."""

import numpy as np

from rayloom.base.jit import kernel
from rayloom.base.threads import over_spans

LONGEST_GAP = 16
_CHUNK = 4096  # Cells that stay in the first-level cache over all shifts.


def chessboard_distance(occupied: np.ndarray) -> np.ndarray:
    """Cells to the nearest True, capped at `LONGEST_GAP`, as uint8.

    Rows wrap into each other, which can shorten a distance near the border but never lengthens one.
    """
    gaps = ((~occupied).view(np.uint8) * np.uint8(LONGEST_GAP)).ravel()
    for axis in range(occupied.ndim):
        gaps = _spread_along(gaps, int(np.prod(occupied.shape[axis + 1 :])))
    return gaps.reshape(occupied.shape)


def _spread_along(gaps: np.ndarray, stride: int) -> np.ndarray:
    padded, result = np.pad(gaps, LONGEST_GAP * stride, constant_values=LONGEST_GAP), gaps.copy()
    over_spans(lambda span: _spread(padded[span.start :], stride, result[span]), len(gaps), 16 * _CHUNK)
    return result


@kernel
def _spread(padded: np.ndarray, stride: int, gaps: np.ndarray) -> None:
    for start in range(0, len(gaps), _CHUNK):
        chunk, centre = gaps[start : start + _CHUNK], start + LONGEST_GAP * stride
        for shift in range(1, LONGEST_GAP):
            before, after = padded[centre - shift * stride :], padded[centre + shift * stride :]
            for i in range(len(chunk)):
                chunk[i] = min(chunk[i], max(min(before[i], after[i]), np.uint8(shift)))


@kernel
def cell_points(
    cells: np.ndarray, shape: tuple[int, int, int], resolution: float, jitter: np.ndarray, points: np.ndarray
) -> None:
    """A point in each of the flat-numbered `cells`. The rows of `jitter` (0 to 1) are used in turn."""
    height, depth = np.uint32(shape[1]), np.uint32(shape[2])
    for i in range(len(cells)):
        column, z = divmod(np.uint32(cells[i]), depth)
        x, y = divmod(np.uint32(column), height)
        within = jitter[np.uint32(cells[i]) % np.uint32(len(jitter))]
        points[i, 0] = (x + within[0]) / resolution
        points[i, 1] = (y + within[1]) / resolution
        points[i, 2] = (z + within[2]) / resolution
