"""The gradient of a hash grid's total variation, the smoothness prior of Plenoxels (Fridovich-Keil et al. 2022).

The hash is linear, so along an axis every corner's neighbour lies the same distance further round its level's table.
The prior therefore needs no points, and is one pass over the table.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from rayloom.base.jit import device, kernel
from rayloom.kernels.hashgrid import FEATURES
from rayloom.kernels.simd import load, store, widened

KNEE = np.float32(0.05)  # A smaller difference counts by its square, as in the Huber loss.
_LANES = 16


def _adder(lanes: int) -> Callable[..., None]:
    @device
    def add(values: Any, gradient: Any, at: int, before: int, after: int, weight: Any) -> None:
        own = widened(load(values, at, lanes))
        back, forth = own - widened(load(values, before, lanes)), own - widened(load(values, after, lanes))
        slope = min(max(back, -KNEE), KNEE) + min(max(forth, -KNEE), KNEE)
        store(gradient, at, load(gradient, at, lanes) + slope * (weight / KNEE))

    return add


_add_block, _add_entry = _adder(_LANES), _adder(FEATURES)


@kernel
def add_variation_gradient(values: np.ndarray, gradient: np.ndarray, offset: int, weight: Any) -> None:
    """`values` are one level's, a power of two in number, and each has its neighbours `offset` before and after it."""
    mask = len(values) - 1
    for at in range(0, len(values), _LANES):
        before, after = (at - offset) & mask, (at + offset) & mask
        if max(before, after) + _LANES <= len(values):
            _add_block(values, gradient, at, before, after, weight)
        else:
            for entry in range(at, at + _LANES, FEATURES):
                _add_entry(values, gradient, entry, (entry - offset) & mask, (entry + offset) & mask, weight)
