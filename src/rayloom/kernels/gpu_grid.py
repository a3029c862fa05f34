"""The hash grid of `hashgrid.py` for a GPU. A thread takes one feature of one point, so neighbours read neighbours."""

from typing import Any

import numpy as np

from rayloom.base.jit import device
from rayloom.kernels.hashgrid import FEATURES, Levels, locate
from rayloom.kernels.items import add_to, per_item
from rayloom.kernels.simd import lerp

f32 = np.float32


@device
def cell_of(levels: Levels, level: Any, x: Any, y: Any, z: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    scale, step_y, step_z = levels.scale[level], levels.step_y[level], levels.step_z[level]
    return locate(Levels(scale, step_y, step_z, levels.mask[level], levels.start[level]), x, y, z)


@device
def _ends(table: np.ndarray, edges: tuple[Any, ...], offset: Any) -> tuple[Any, Any, Any, Any]:
    """One feature at one end of each edge."""
    a, b, c, d = edges
    u = np.uint32  # A table has under 2^31 values, and unsigned indices spare the check for negative ones.
    return table[u(a + offset)], table[u(b + offset)], table[u(c + offset)], table[u(d + offset)]


@device
def _across(ends: tuple[Any, ...], y: Any, z: Any) -> Any:
    return lerp(lerp(ends[0], ends[1], y), lerp(ends[2], ends[3], y), z)


@device
def interpolated(table: np.ndarray, edges: tuple[Any, ...], fractions: tuple[Any, ...], feature: Any) -> Any:
    x, y, z = fractions
    return lerp(_across(_ends(table, edges, feature), y, z), _across(_ends(table, edges, FEATURES + feature), y, z), x)


@device
def _row_and_column(item: int, matrix: np.ndarray) -> tuple[Any, Any]:
    row = item // matrix.shape[1]
    return row, item - row * matrix.shape[1]


@per_item
def encode(item: int, table: np.ndarray, levels: Levels, points: np.ndarray, features: np.ndarray) -> None:
    row, column = _row_and_column(item, features)
    edges, fractions = cell_of(levels, column // FEATURES, points[row, 0], points[row, 1], points[row, 2])
    features[row, column] = interpolated(table, edges, fractions, column % FEATURES)


@device
def _add_along(d_table: np.ndarray, at: Any, amount: Any, x: Any) -> None:
    add_to(d_table, at, amount - amount * x)
    add_to(d_table, at + FEATURES, amount * x)


@per_item
def scatter(item: int, d_table: np.ndarray, levels: Levels, points: np.ndarray, d_features: np.ndarray) -> None:
    row, column = _row_and_column(item, d_features)
    d_feature, feature = d_features[row, column], column % FEATURES
    if d_feature != f32(0):  # Rows that only pad a batch would all contend for the same cell's atomics.
        edges, (x, y, z) = cell_of(levels, column // FEATURES, points[row, 0], points[row, 1], points[row, 2])
        low, high = d_feature - d_feature * z, d_feature * z
        _add_along(d_table, edges[0] + feature, low - low * y, x)
        _add_along(d_table, edges[1] + feature, low * y, x)
        _add_along(d_table, edges[2] + feature, high - high * y, x)
        _add_along(d_table, edges[3] + feature, high * y, x)


@per_item
def position_gradient(
    row: int, table: np.ndarray, levels: Levels, points: np.ndarray, d_features: np.ndarray, d_points: np.ndarray
) -> None:
    d_x = d_y = d_z = f32(0)
    for level in range(d_features.shape[1] // FEATURES):
        edges, (x, y, z) = cell_of(levels, level, points[row, 0], points[row, 1], points[row, 2])
        for feature in range(FEATURES):
            d_feature = d_features[row, level * FEATURES + feature] * levels.scale[level]
            left, right = _ends(table, edges, feature), _ends(table, edges, FEATURES + feature)
            a, b = lerp(left[0], right[0], x), lerp(left[1], right[1], x)
            c, d = lerp(left[2], right[2], x), lerp(left[3], right[3], x)
            d_x += d_feature * (_across(right, y, z) - _across(left, y, z))
            d_y += d_feature * lerp(b - a, d - c, z)
            d_z += d_feature * lerp(c - a, d - b, y)
    d_points[row, 0], d_points[row, 1], d_points[row, 2] = d_x, d_y, d_z
