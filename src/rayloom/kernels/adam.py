"""Adam (Kingma and Ba 2015) that leaves alone what got no gradient, as the sparsely touched hash table needs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rayloom.base.jit import device, kernel
from rayloom.kernels.simd import load, splat, store, where_positive

LANES = 16


class AdamStep(NamedTuple):
    rate: np.float32  # With the bias corrections in it.
    forget_mean: np.float32  # 1 - beta 1
    forget_square: np.float32  # 1 - beta 2
    epsilon: np.float32
    shrink: np.float32  # Decoupled weight decay, times the rate.


def _update(lanes: int) -> Callable[..., None]:
    @device
    def update(values: Any, gradient: Any, means: Any, squares: Any, step: AdamStep, at: int) -> None:
        slope, mean, square = load(gradient, at, lanes), load(means, at, lanes), load(squares, at, lanes)
        value, touched = load(values, at, lanes), slope * slope
        mean += where_positive(touched, (slope - mean) * step.forget_mean)
        square += where_positive(touched, (touched - square) * step.forget_square)
        move = mean * step.rate / (np.sqrt(square) + step.epsilon) + value * step.shrink
        store(values, at, value - where_positive(touched, move))
        store(means, at, mean)
        store(squares, at, square)
        store(gradient, at, splat(0, lanes))

    return update


_update_many, _update_one = _update(LANES), _update(1)


@kernel
def adam(values: np.ndarray, gradient: np.ndarray, means: np.ndarray, squares: np.ndarray, step: AdamStep) -> None:
    """One step on flat arrays. It clears the gradient while that is in the cache."""
    whole = len(values) // LANES * LANES
    for at in range(0, whole, LANES):
        _update_many(values, gradient, means, squares, step, at)
    for at in range(whole, len(values)):
        _update_one(values, gradient, means, squares, step, at)
