"""Matrix products of factors that are rounded to bfloat16, which some processors multiply twice as fast.

Their instruction adds two products at once. Term k of a sum is paired with term k + half, which needs no shuffles.
scratch: int32 (2, n, n), with n at least the longest side of any matrix. With n = 0, nothing is rounded. Nor is a
product that is too narrow to gain, such as the first layer's of bare coordinates, which need all their digits.
"""

import numpy as np

from rayloom.base.jit import device, i64, stage
from rayloom.base.memory import aligned_zeros
from rayloom.kernels.network import ADD, multiply, strip_of
from rayloom.kernels.simd import HAS_BFLOAT16, add_paired_products, load, paired, store

STRIP = 64  # Four registers a row: sixteen running sums hide the instruction's latency.
_LANES = 16
_strip = strip_of(STRIP, add_paired_products)


def new_scratch(side: int) -> np.ndarray:
    """Its rows are no power of two apart, so that they fall in different cache sets."""
    side = (side // STRIP * STRIP + _LANES) if side and HAS_BFLOAT16 else 0
    return aligned_zeros(2, side, side).view(np.int32)


@device
def _pair_rows(matrix: np.ndarray, into: np.ndarray) -> None:
    half = len(matrix) // 2
    for row in range(half):
        for column in range(0, matrix.shape[1], _LANES):
            low, high = load(matrix, (row, column), _LANES), load(matrix, (row + half, column), _LANES)
            store(into, (row, column), paired(low, high))


@stage
def _multiply_pairs(left_pairs: np.ndarray, right: np.ndarray, out: np.ndarray, mode: int, scratch: np.ndarray) -> None:
    right_pairs = scratch[1][: len(right) // 2]
    _pair_rows(right, right_pairs)
    for column in range(0, out.shape[1], STRIP):
        _strip(left_pairs, right_pairs, out, column, mode)


@stage
def _product(left: np.ndarray, right: np.ndarray, out: np.ndarray, mode: int, scratch: np.ndarray) -> None:
    if not scratch.size or len(right) % STRIP or out.shape[1] % STRIP:
        multiply(left, right, out, mode)
        return
    pairs, half = scratch[0], len(right) // 2
    for row in range(len(left)):
        for column in range(0, half, _LANES):
            low, high = load(left, (row, column), _LANES), load(left, (row, column + half), _LANES)
            store(pairs, (row, column), paired(low, high))
    _multiply_pairs(pairs[: len(left)], right, out, mode, scratch)


@stage
def _outer_products(left: np.ndarray, right: np.ndarray, out: np.ndarray, scratch: np.ndarray) -> None:
    if not scratch.size or len(right) % 2 or len(out) % STRIP or out.shape[1] % STRIP:
        multiply(left.T, right, out, i64(ADD))
    else:
        _pair_rows(left, scratch[0])
        _multiply_pairs(scratch[0].T[: len(out)], right, out, i64(ADD), scratch)


@device
def _exact_product(left: np.ndarray, right: np.ndarray, out: np.ndarray, mode: int, _: np.ndarray) -> None:
    multiply(left, right, out, mode)


@device
def _exact_outer_products(left: np.ndarray, right: np.ndarray, out: np.ndarray, _: np.ndarray) -> None:
    multiply(left.T, right, out, i64(ADD))


product = _product if HAS_BFLOAT16 else _exact_product  # Put `left @ right` into `out`.
add_outer_products = _outer_products if HAS_BFLOAT16 else _exact_outer_products  # Add `left.T @ right` to `out`.
