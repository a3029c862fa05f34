"""Tiny ReLU networks without biases, run on rows that are still in the cache.

weights: a tuple of (inputs, outputs) matrices, every width a multiple of 8.
values: a tuple of (rows, width) matrices, one more than `weights`: the input, each hidden layer and the output.
Products are taken four rows at a time, so `values` needs three spare rows after the last, and spoils them.
"""

from collections.abc import Callable

import numpy as np

from rayloom.base.jit import device, i64, kernel, stage
from rayloom.base.memory import aligned_zeros
from rayloom.kernels.simd import HAS_AVX512, Vector, load, splat, store, where_positive

Matrices = tuple[np.ndarray, ...]

ROWS = 4
BLOCK = 64  # So many rows of every layer fit the first-level cache together.
NARROW = 8
WIDE = 32 if HAS_AVX512 else 16  # Two registers a row: eight running sums hide the latency of a multiply-add.

# What becomes of a product on its way into the output.
REPLACE, RELU, ADD, WHERE_ACTIVE = range(4)


@device
def _add_product(sums: Vector, factor: float, across: Vector) -> Vector:
    return sums + factor * across


def strip_of(lanes: int, add_product: Callable[..., Vector] = _add_product) -> Callable[..., None]:
    """Build the function that computes `lanes` columns of a matrix product."""

    @device
    def put(out: np.ndarray, row: int, column: int, product: Vector, mode: int) -> None:
        if mode == RELU:
            product = max(product, 0)
        elif mode == ADD:
            product += load(out, (row, column), lanes)
        elif mode == WHERE_ACTIVE:  # The derivative of a ReLU whose result is about to be overwritten.
            product = where_positive(load(out, (row, column), lanes), product)
        store(out, (row, column), product)

    @device
    def strip(left: np.ndarray, right: np.ndarray, out: np.ndarray, column: int, mode: int) -> None:
        for block in range((len(left) + ROWS - 1) // ROWS):
            row = block * ROWS
            a = b = c = d = splat(0, lanes)
            for k in range(len(right)):
                across = load(right, (k, column), lanes)
                a = add_product(a, left[row, k], across)
                b = add_product(b, left[row + 1, k], across)
                c = add_product(c, left[row + 2, k], across)
                d = add_product(d, left[row + 3, k], across)
            put(out, row, column, a, mode)
            put(out, row + 1, column, b, mode)
            put(out, row + 2, column, c, mode)
            put(out, row + 3, column, d, mode)

    return strip


_wide_strip, _narrow_strip = strip_of(WIDE), strip_of(NARROW)


@stage
def multiply(left: np.ndarray, right: np.ndarray, out: np.ndarray, mode: int) -> None:
    """Put `left @ right` into `out`."""
    column, width = 0, out.shape[1]
    while column + WIDE <= width:
        _wide_strip(left, right, out, column, mode)
        column += WIDE
    while column < width:
        _narrow_strip(left, right, out, column, mode)
        column += NARROW


@device
def forward(weights: Matrices, values: Matrices, start: int, stop: int) -> None:
    for layer in range(len(weights)):
        mode = RELU if layer + 1 < len(weights) else REPLACE
        multiply(values[layer][start:stop], weights[layer], values[layer + 1][start:stop], mode)


@device
def backward(transposed: Matrices, values: Matrices, gradients: Matrices, start: int, stop: int) -> None:
    """With the output replaced by its gradient, add to `gradients` and replace the other `values` by theirs."""
    for layer in range(len(transposed) - 1, -1, -1):
        inputs, d_outputs = values[layer][start:stop], values[layer + 1][start:stop]
        multiply(inputs.T, d_outputs, gradients[layer], i64(ADD))
        multiply(d_outputs, transposed[layer], inputs, WHERE_ACTIVE if layer > 0 else REPLACE)


def new_values(weights: Matrices, rows: int) -> Matrices:
    widths = [len(weights[0]), *(matrix.shape[1] for matrix in weights)]
    return tuple(aligned_zeros(rows + ROWS, width) for width in widths)


@device
def _copy(source: np.ndarray, target: np.ndarray, rows: int) -> None:
    for at in range(0, rows * source.shape[1], NARROW):
        store(target, (0, at), load(source, (0, at), NARROW))


@kernel
def apply(weights: Matrices, values: Matrices, inputs: np.ndarray, outputs: np.ndarray) -> None:
    """Any number of rows, a `BLOCK` at a time, with `values` as scratch."""
    for start in range(0, len(inputs), BLOCK):
        rows = min(BLOCK, len(inputs) - start)
        _copy(inputs[start:], values[0], rows)
        forward(weights, values, i64(0), rows)
        _copy(values[-1], outputs[start:], rows)


@kernel
def apply_backward(
    weights: Matrices,
    transposed: Matrices,
    values: Matrices,
    gradients: Matrices,
    inputs: np.ndarray,
    d_outputs: np.ndarray,
    d_inputs: np.ndarray,
) -> None:
    """The hidden layers are computed again, which is quicker than fetching them from memory."""
    for start in range(0, len(inputs), BLOCK):
        rows = min(BLOCK, len(inputs) - start)
        _copy(inputs[start:], values[0], rows)
        forward(weights, values, i64(0), rows)
        _copy(d_outputs[start:], values[-1], rows)
        backward(transposed, values, gradients, i64(0), rows)
        _copy(values[0], d_inputs[start:], rows)
