"""Steps of gradient descent. All leave alone what got no gradient, and clear the gradient while it is in the cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rayloom.base.jit import device, kernel
from rayloom.kernels.hashgrid import FEATURES
from rayloom.kernels.items import per_item
from rayloom.kernels.simd import load, narrowed, prefetch, rearranger, splat, store, total, where_positive, widened

LANES = 16
TABLE_LANES = LANES * FEATURES
ROW_LANES = 8
_AHEAD = 16  # Blocks to prefetch ahead.

_first, _second, _third, _fourth = (rearranger(range(feature, TABLE_LANES, FEATURES)) for feature in range(FEATURES))
_for_each_feature = rearranger(lane // FEATURES for lane in range(TABLE_LANES))


class Descent(NamedTuple):
    rate: np.float32  # With the bias corrections in it.
    forget_mean: np.float32  # 1 - beta 1
    forget_square: np.float32  # 1 - beta 2
    epsilon: np.float32
    shrink: np.float32  # Decoupled weight decay, times the rate.


@device
def _step_size(square: Any, step: Descent) -> Any:
    return step.rate / (np.sqrt(square) + step.epsilon)


def _update(lanes: int) -> Callable[..., None]:
    @device
    def update(values: Any, gradient: Any, means: Any, squares: Any, step: Descent, at: int) -> None:
        grad, mean, square = load(gradient, at, lanes), load(means, at, lanes), load(squares, at, lanes)
        value, touched = load(values, at, lanes), grad * grad
        mean += where_positive(touched, (grad - mean) * step.forget_mean)
        square += where_positive(touched, (touched - square) * step.forget_square)
        move = mean * step.rate / (np.sqrt(square) + step.epsilon)
        store(values, at, value - where_positive(touched, move))
        store(means, at, mean)
        store(squares, at, square)
        store(gradient, at, splat(0, lanes))

    return update


_update_many, _update_one = _update(LANES), _update(1)


@kernel
def adam(values: np.ndarray, gradient: np.ndarray, means: np.ndarray, squares: np.ndarray, step: Descent) -> None:
    """Kingma and Ba (2015), on flat arrays."""
    whole = len(values) // LANES * LANES
    for at in range(0, whole, LANES):
        _update_many(values, gradient, means, squares, step, at)
    for at in range(whole, len(values)):
        _update_one(values, gradient, means, squares, step, at)


@kernel
def table_rmsprop(values: np.ndarray, gradient: np.ndarray, squares: np.ndarray, step: Descent) -> None:
    """No momentum, and one mean square for all features of an entry: an eighth of Adam's state, and learns faster."""
    for block in range(len(values) // TABLE_LANES):
        at = block * TABLE_LANES
        for line in range(0, TABLE_LANES, LANES):
            prefetch(gradient, at + _AHEAD * TABLE_LANES + line)
            prefetch(values, at + _AHEAD * TABLE_LANES + line)
        prefetch(squares, (block + _AHEAD) * LANES)
        grad, square = load(gradient, at, TABLE_LANES), load(squares, block * LANES, LANES)
        each = grad * grad
        touched = (_first(each) + _second(each) + _third(each) + _fourth(each)) * (1 / FEATURES)
        square += where_positive(touched, (touched - square) * step.forget_square)
        step_size = _step_size(square, step)
        value = widened(load(values, at, TABLE_LANES))
        value -= grad * _for_each_feature(step_size) + where_positive(each, value * step.shrink)
        store(values, at, narrowed(value, values))
        store(squares, block * LANES, square)
        store(gradient, at, splat(0, TABLE_LANES))


@kernel
def scatter_rows(
    gradient: np.ndarray, touched: np.ndarray, first: int, rows: np.ndarray, weights: np.ndarray, d_blends: np.ndarray
) -> None:
    """Add the gradient of weighted sums of `rows` to the part of a matrix that begins at row `first`."""
    for i in range(len(rows)):
        for k in range(rows.shape[1]):
            row = rows[i, k] - first
            if 0 <= row < len(gradient):
                touched[row] = True
                for column in range(0, gradient.shape[1], ROW_LANES):
                    amount = weights[i, k] * load(d_blends, (i, column), ROW_LANES)
                    store(gradient, (row, column), load(gradient, (row, column), ROW_LANES) + amount)


@kernel
def row_rmsprop(values: np.ndarray, gradient: np.ndarray, squares: np.ndarray, rows: np.ndarray, step: Descent) -> None:
    """As `table_rmsprop`, for some `rows` of a matrix, whatever its length."""
    width = values.shape[1]
    for row in rows:
        each = splat(0, ROW_LANES)
        for column in range(0, width, ROW_LANES):
            each += load(gradient, (row, column), ROW_LANES) * load(gradient, (row, column), ROW_LANES)
        square = total(each) / np.float32(width)
        squares[row] += (square - squares[row]) * step.forget_square * np.float32(square > 0)
        step_size = step.rate / (np.sqrt(squares[row]) + step.epsilon)
        for column in range(0, width, ROW_LANES):
            at = row, column
            store(values, at, load(values, at, ROW_LANES) - step_size * load(gradient, at, ROW_LANES))
            store(gradient, at, splat(0, ROW_LANES))


@per_item
def adam_value(
    at: int, values: np.ndarray, gradient: np.ndarray, means: np.ndarray, squares: np.ndarray, step: Descent
) -> None:
    """`adam` for a GPU, which drops a gradient whole instead of clearing it."""
    grad = gradient[at]
    if grad * grad > np.float32(0):
        means[at] += (grad - means[at]) * step.forget_mean
        squares[at] += (grad * grad - squares[at]) * step.forget_square
        values[at] -= means[at] * _step_size(squares[at], step)


@per_item
def rmsprop_row(row: int, values: np.ndarray, gradient: np.ndarray, squares: np.ndarray, step: Descent) -> None:
    """`table_rmsprop` and `row_rmsprop` for a GPU. A table's entries are its rows."""
    square, width = np.float32(0), values.shape[1]
    for column in range(width):
        square += gradient[row, column] * gradient[row, column]
    if square > np.float32(0):
        squares[row] += (square / np.float32(width) - squares[row]) * step.forget_square
        step_size = _step_size(squares[row], step)
        for column in range(width):
            if gradient[row, column] != np.float32(0):
                values[row, column] -= gradient[row, column] * step_size + values[row, column] * step.shrink
