"""Parallel-beam projections of a picture, and their adjoint, with the geometry of scikit-image's `radon`.

padded: the picture inside a border of one zero. sinogram: (angles, detectors). turns: (angles, 2), cosine and sine.
A ray adds up bilinear samples one pixel apart. The axis of rotation goes through pixel (height // 2, width // 2), and
meets detector `detectors // 2`.
"""

from typing import Any

import numpy as np

from rayloom.base.jit import device, i64, kernel
from rayloom.kernels.simd import lerp

_MARGIN = 1e-6  # Keeps a sample off the border's far edge, beyond which there is no pixel.


@device
def _within(start: float, step: float, side: int) -> tuple[float, float]:
    """The interval of t in which start + t step lies between the first and the last of `side` pixels."""
    step = step if abs(step) > 1e-12 else 1e-12
    a, b = (_MARGIN - start) / step, (side - 1 - _MARGIN - start) / step
    return min(a, b), max(a, b)


@device
def _ray(padded: np.ndarray, cos: float, sin: float, detector: int, detectors: int) -> tuple[float, float, int, int]:
    """Where a ray passes the axis, and the range of its steps inside the picture. It is as long as the detector."""
    (height, width), half = padded.shape, detectors // 2
    offset = detector - half
    x, y = width // 2 + cos * offset, height // 2 - sin * offset
    (left, right), (top, bottom) = _within(x, sin, width), _within(y, cos, height)
    return x, y, i64(np.ceil(max(left, top, -half))), i64(np.floor(min(right, bottom, detectors - half - 1))) + 1


@device
def _cell(x: float, y: float) -> tuple[Any, Any, Any, Any, float, float]:
    row, column, one = np.uint32(y), np.uint32(x), np.uint32(1)
    return row, row + one, column, column + one, x - column, y - row


@kernel
def project(padded: np.ndarray, turns: np.ndarray, sinogram: np.ndarray) -> None:
    for angle in range(len(sinogram)):
        cos, sin = turns[angle, 0], turns[angle, 1]
        for detector in range(sinogram.shape[1]):
            x, y, first, stop = _ray(padded, cos, sin, detector, sinogram.shape[1])
            total = 0.0
            for t in range(first, stop):
                top, bottom, left, right, across, down = _cell(x + t * sin, y + t * cos)
                upper = lerp(padded[top, left], padded[top, right], across)
                total += lerp(upper, lerp(padded[bottom, left], padded[bottom, right], across), down)
            sinogram[angle, detector] = total


@kernel
def back_project(padded: np.ndarray, turns: np.ndarray, sinogram: np.ndarray) -> None:
    """Add to `padded`."""
    for angle in range(len(sinogram)):
        cos, sin = turns[angle, 0], turns[angle, 1]
        for detector in range(sinogram.shape[1]):
            x, y, first, stop = _ray(padded, cos, sin, detector, sinogram.shape[1])
            whole = sinogram[angle, detector]
            for t in range(first, stop):
                top, bottom, left, right, across, down = _cell(x + t * sin, y + t * cos)
                lower = whole * down
                upper = whole - lower
                padded[top, left] += upper - upper * across
                padded[top, right] += upper * across
                padded[bottom, left] += lower - lower * across
                padded[bottom, right] += lower * across
