"""Keeping an occupancy grid: where to probe the field, and its distance field (see `marching.py`).

peaks: the greatest density that was lately found in each cell, or -1 where nothing may ever be.
"""

from typing import Any

import numpy as np

from rayloom.base.jit import device, kernel
from rayloom.base.threads import over_spans
from rayloom.kernels.items import per_item

LONGEST_GAP = 16
_CHUNK = 4096  # Cells that stay in the first-level cache over all shifts.


def chessboard_distance(occupied: np.ndarray) -> np.ndarray:
    """Cells to the nearest True, capped at `LONGEST_GAP`, as uint8.

    Rows wrap into each other, which can shorten a distance near the border but never lengthens one.
    """
    distance_field = ((~occupied).view(np.uint8) * np.uint8(LONGEST_GAP)).ravel()
    for axis in range(occupied.ndim):
        distance_field = _spread_along(distance_field, int(np.prod(occupied.shape[axis + 1 :])))
    return distance_field.reshape(occupied.shape)


def _spread_along(distance_field: np.ndarray, stride: int) -> np.ndarray:
    padded, result = np.pad(distance_field, LONGEST_GAP * stride, constant_values=LONGEST_GAP), distance_field.copy()
    over_spans(lambda span: _spread(padded[span.start :], stride, result[span]), len(distance_field), 16 * _CHUNK)
    return result


@device
def _closer(clearance: Any, before: Any, after: Any, shift: int) -> Any:
    """A cell's clearance, given those of the two cells that lie `shift` away along one axis."""
    return min(clearance, max(min(before, after), np.uint8(shift)))


@kernel
def _spread(padded: np.ndarray, stride: int, distance_field: np.ndarray) -> None:
    for start in range(0, len(distance_field), _CHUNK):
        chunk, centre = distance_field[start : start + _CHUNK], start + LONGEST_GAP * stride
        for shift in range(1, LONGEST_GAP):
            before, after = padded[centre - shift * stride :], padded[centre + shift * stride :]
            for i in range(len(chunk)):
                chunk[i] = _closer(chunk[i], before[i], after[i], shift)


@per_item
def spread_cell(cell: int, distance_field: np.ndarray, stride: int, result: np.ndarray) -> None:
    """One axis of `chessboard_distance`, for a GPU."""
    clearance = distance_field[cell]
    for shift in range(1, LONGEST_GAP):
        before, after = cell - shift * stride, cell + shift * stride
        clearance = _closer(
            clearance,
            distance_field[before] if before >= 0 else clearance,
            distance_field[after] if after < len(distance_field) else clearance,
            shift,
        )
    result[cell] = clearance


@kernel
def fade(
    peaks: np.ndarray, distance_field: np.ndarray, keep: Any, threshold: Any, faint: np.ndarray
) -> tuple[int, int, float]:
    """Scale the peaks in and beside occupied cells by `keep`, and list in `faint` those now under the threshold.

    Returns how many those are, how many cells faded, and the sum of the others' peaks.
    """
    count, faded, total = 0, 0, 0.0
    for cell in range(len(peaks)):
        if distance_field[cell] <= 1 and peaks[cell] >= 0:
            peaks[cell] = peak = peaks[cell] * keep
            faint[count] = cell
            count, faded, total = count + (peak < threshold), faded + 1, total + peak * (peak >= threshold)
    return count, faded, total


@per_item
def cell_points(
    i: int, cells: np.ndarray, shape: tuple[int, int, int], resolution: float, jitter: np.ndarray, points: np.ndarray
) -> None:
    """A point in each of the flat-numbered `cells`. The rows of `jitter` (0 to 1) are used in turn."""
    cell, height, depth = np.uint32(cells[i]), np.uint32(shape[1]), np.uint32(shape[2])
    column, within = np.uint32(cell // depth), jitter[cell % np.uint32(len(jitter))]
    points[i, 0] = (np.float32(column // height) + within[0]) / resolution
    points[i, 1] = (np.float32(column % height) + within[1]) / resolution
    points[i, 2] = (np.float32(cell % depth) + within[2]) / resolution
