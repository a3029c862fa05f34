"""Blurring pictures and volumes."""

import numpy as np


def blurred(values: np.ndarray, radius: int, axes: int = 2) -> np.ndarray:
    """The mean within `radius` along each of the first `axes`. Sums of slices are faster than SciPy's filter."""
    sums = np.pad(values, [(radius * (axis < axes),) * 2 for axis in range(values.ndim)], "edge")
    for axis in range(axes):
        along, count = sums.swapaxes(0, axis), values.shape[axis]
        total = along[:count] + along[1 : count + 1]
        for shift in range(2, 2 * radius + 1):
            total += along[shift : shift + count]
        sums = total.swapaxes(0, axis)
    sums *= np.float32((2 * radius + 1) ** -axes)
    return sums


def enlarged(values: np.ndarray, factor: int, axes: int = 2) -> np.ndarray:
    for axis in reversed(range(axes)):
        values = values.repeat(factor, axis)
    return values
