"""The multiresolution hash grid (Müller et al. 2022): lookup, and its gradients for the table and the position.

table: flat, in float32 or float16, 4 features an entry, all levels end to end. points: (n, 3) in the unit cube.
The hash is x + a y + b z, so a corner's neighbour along x is the next entry, and the two are one 8-lane load.
A cell is then four *edges*, numbered by their (y, z): 00, 10, 01, 11. Every index is masked, so no point is unsafe.
"""

from typing import Any, NamedTuple

import numpy as np

from rayloom.base.jit import device, i64, kernel, stage
from rayloom.kernels.simd import (
    Vector,
    halves,
    join,
    lerp,
    load,
    on_stack,
    prefetch,
    splat,
    store,
    to_int32,
    total,
    widened,
)

FEATURES = 4
EDGE = 2 * FEATURES
LANES = 16  # The cells of so many levels, or of so many points, are located at once. It is also the most levels.
BLOCK = 64  # Points whose cells are located before the first of them is used.


class Levels(NamedTuple):
    """Arrays of `LANES` values, one for each level. In a kernel also one level's scalars, or vectors."""

    scale: Any  # float32: cells in one unit.
    step_y: Any  # int32, as are the rest.
    step_z: Any
    mask: Any
    start: Any  # The level's first entry.


@device
def locate(level: Levels, x: Any, y: Any, z: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Where in the table the four edges of a point's cell begin, and its place in the cell. Scalars or vectors."""
    x, y, z = x * level.scale, y * level.scale, z * level.scale
    i, j, k = np.floor(x), np.floor(y), np.floor(z)
    low = to_int32(i) + to_int32(j) * level.step_y + to_int32(k) * level.step_z
    high = low + level.step_z
    edges = (
        (level.start + (low & level.mask)) * FEATURES,
        (level.start + ((low + level.step_y) & level.mask)) * FEATURES,
        (level.start + (high & level.mask)) * FEATURES,
        (level.start + ((high + level.step_y) & level.mask)) * FEATURES,
    )
    return edges, (x - i, y - j, z - k)


@device
def _store_cells(level: Levels, x: Any, y: Any, z: Any, edges: np.ndarray, fractions: np.ndarray, column: int) -> None:
    at, fraction = locate(level, x, y, z)
    for edge in range(4):
        store(edges, (edge, column), at[edge])
    for axis in range(3):
        store(fractions, (axis, column), fraction[axis])


@device
def _store_all_levels(levels: Levels, count: int, points: np.ndarray, edges: np.ndarray, fractions: np.ndarray) -> None:
    """Column point * count + level. The spare lanes of one point are overwritten by the next."""
    scale, step_y, step_z = load(levels.scale, 0, LANES), load(levels.step_y, 0, LANES), load(levels.step_z, 0, LANES)
    lanes = Levels(scale, step_y, step_z, load(levels.mask, 0, LANES), load(levels.start, 0, LANES))
    for i in range(len(points)):
        _store_cells(lanes, points[i, 0], points[i, 1], points[i, 2], edges, fractions, i * count)


@device
def _load_edges(table: np.ndarray, edges: np.ndarray, i: Any) -> tuple[Vector, Vector, Vector, Vector]:
    return (
        widened(load(table, edges[0, i], EDGE)),
        widened(load(table, edges[1, i], EDGE)),
        widened(load(table, edges[2, i], EDGE)),
        widened(load(table, edges[3, i], EDGE)),
    )


_COLUMNS = BLOCK * LANES + LANES  # One more than fits a power of two, so that the rows fall in different cache sets.
_ROWS_AHEAD = 6


@device
def _prefetch_cell(table: np.ndarray, edges: np.ndarray, i: int) -> None:
    """A core keeps only a dozen loads in flight, but several times as many prefetches."""
    for edge in range(4):
        prefetch(table, edges[edge, np.uint64(i)])


@stage
def look_up(table: np.ndarray, levels: Levels, points: np.ndarray, features: np.ndarray) -> None:
    """Interpolate every level at every point, into `features` (n, 4 levels)."""
    edges, fractions = on_stack(4, _COLUMNS, np.int32), on_stack(3, _COLUMNS, np.float32)
    count = features.shape[1] // FEATURES
    for start in range(0, len(points), BLOCK):
        block = points[start : start + BLOCK]
        _store_all_levels(levels, count, block, edges, fractions)
        for row in range(len(block) + _ROWS_AHEAD):
            if row < len(block):
                for level in range(count // 4, count):  # The coarse levels are in the cache already.
                    _prefetch_cell(table, edges, row * count + level)
            if row >= _ROWS_AHEAD:
                for level in range(count):
                    i = np.uint64((row - _ROWS_AHEAD) * count + level)
                    a, b, c, d = _load_edges(table, edges, i)
                    left, right = halves(
                        lerp(lerp(a, b, fractions[1, i]), lerp(c, d, fractions[1, i]), fractions[2, i])
                    )
                    store(features, (start, i64(i) * FEATURES), lerp(left, right, fractions[0, i]))


@kernel
def encode(table: np.ndarray, levels: Levels, points: np.ndarray, features: np.ndarray) -> None:
    look_up(table, levels, points, features)


@device
def _add(table: np.ndarray, at: int, amount: Vector) -> None:
    store(table, at, load(table, at, EDGE) + amount)


_RUN, _POINTS_AHEAD = 256, 16


@kernel
def scatter(d_table: np.ndarray, level: Levels, points: np.ndarray, d_features: np.ndarray) -> None:
    """Add one level's part of the table's gradient, given that of its features (n, 4)."""
    edges = on_stack(4, _RUN, np.int32)
    axes, fractions = on_stack(3, _RUN, np.float32), on_stack(3, _RUN, np.float32)
    for start in range(0, len(points), _RUN):
        block = points[start : start + _RUN]
        for i in range(len(block)):
            axes[0, i], axes[1, i], axes[2, i] = block[i, 0], block[i, 1], block[i, 2]
        for i in range(0, len(block), LANES):
            x, y, z = load(axes, (0, i), LANES), load(axes, (1, i), LANES), load(axes, (2, i), LANES)
            _store_cells(level, x, y, z, edges, fractions, i)
        for i in range(min(_POINTS_AHEAD, len(block))):
            _prefetch_cell(d_table, edges, i)
        for i in range(len(block)):
            _prefetch_cell(d_table, edges, min(i + _POINTS_AHEAD, len(block) - 1))
            whole = load(d_features, (start + i, 0), FEATURES)
            right = whole * fractions[0, i]
            pair = join(whole - right, right)
            high = pair * fractions[2, i]
            low = pair - high
            low_far, high_far = low * fractions[1, i], high * fractions[1, i]
            _add(d_table, edges[0, i], low - low_far)
            _add(d_table, edges[1, i], low_far)
            _add(d_table, edges[2, i], high - high_far)
            _add(d_table, edges[3, i], high_far)


@kernel
def position_gradient(
    table: np.ndarray, levels: Levels, points: np.ndarray, d_features: np.ndarray, d_points: np.ndarray
) -> None:
    """Add the gradient of the points, given that of their features (levels, n or more, 4)."""
    edges, fractions = on_stack(4, _COLUMNS, np.int32), on_stack(3, _COLUMNS, np.float32)
    count = len(d_features)
    for start in range(0, len(points), BLOCK):
        block = points[start : start + BLOCK]
        _store_all_levels(levels, count, block, edges, fractions)
        for row in range(len(block)):
            d_x = d_y = d_z = splat(0, EDGE)
            for level in range(count):
                i = row * count + level
                a, b, c, d = _load_edges(table, edges, i)
                x, y, z = fractions[0, i], fractions[1, i], fractions[2, i]
                d_feature = load(d_features, (level, start + row, 0), FEATURES) * levels.scale[level]
                along_edge = join(d_feature - d_feature * x, d_feature * x)
                low, high = lerp(a, b, y), lerp(c, d, y)
                d_x += lerp(low, high, z) * join(-d_feature, d_feature)
                d_y += lerp(b - a, d - c, z) * along_edge
                d_z += (high - low) * along_edge
            d_points[start + row, 0] += total(d_x)
            d_points[start + row, 1] += total(d_y)
            d_points[start + row, 2] += total(d_z)
