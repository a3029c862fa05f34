"""Rounding a picture so that PNG stores it in few bits."""

from typing import Any

import numpy as np

from rayloom.base.jit import device, kernel

f32 = np.float32


@device
def _paeth(left: Any, above: Any, corner: Any) -> Any:
    """PNG's prediction of a pixel: the neighbour that is closest to the plane through all three."""
    to_left, to_above, to_corner = abs(above - corner), abs(left - corner), abs(left + above - corner - corner)
    return left if to_left <= min(to_above, to_corner) else above if to_above <= to_corner else corner


@kernel
def round_thriftily(values: np.ndarray, slack: np.ndarray, most_rise: float, picture: np.ndarray) -> None:
    """Move each value towards its prediction by up to its `slack`, but upwards by `most_rise` at most. Then round."""
    for row in range(len(values)):
        left = corner = f32(0)
        for column in range(values.shape[1]):
            value, room = values[row, column], slack[row, column]
            above = f32(picture[row - 1, column]) if row else f32(0)
            moved = min(max(_paeth(left, above, corner), value - room), value + min(room, f32(most_rise)))
            left, corner = np.floor(min(max(moved, f32(0)), f32(255)) + f32(0.5)), above
            picture[row, column] = np.uint8(left)
