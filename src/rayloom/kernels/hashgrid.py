"""The multiresolution hash grid (Müller et al. 2022): lookup, and its gradients for the table and the position.

table: (entries, 4), all levels end to end. levels: an array of `LEVEL`. points: (n, 3) in the unit cube.
The hash is x + a y + b z, so a corner's neighbour along x is the next entry, and the two are one 8-lane load.
A cell is then four *edges*, numbered by their (y, z): 00, 10, 01, 11. Every index is masked, so no point is unsafe.
"""

from typing import Any

import numpy as np

from rayloom.base.jit import device, kernel, stage
from rayloom.kernels.simd import Vector, halves, join, load, on_stack, prefetch, store, to_int32, total

FEATURES = 4
EDGE = 2 * FEATURES
LEVEL = np.dtype([("scale", "f4"), ("step_y", "i4"), ("step_z", "i4"), ("mask", "i4"), ("start", "i4")], align=True)
BLOCK = 64  # Points whose cells are located, and asked of the memory, before the first of them is used.
LANES = 8


@device
def locate(level: Any, x: Any, y: Any, z: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The entries at which the four edges of a point's cell begin, and its place in the cell. Scalars or vectors."""
    x, y, z = x * level.scale, y * level.scale, z * level.scale
    i, j, k = np.floor(x), np.floor(y), np.floor(z)
    low = to_int32(i) + to_int32(j) * level.step_y + to_int32(k) * level.step_z
    high = low + level.step_z
    edges = (
        level.start + (low & level.mask),
        level.start + ((low + level.step_y) & level.mask),
        level.start + (high & level.mask),
        level.start + ((high + level.step_y) & level.mask),
    )
    return edges, (x - i, y - j, z - k)


@device
def lerp(low: Any, high: Any, share: Any) -> Any:
    return low + (high - low) * share


@device
def _transpose_block(points: np.ndarray, start: int, axes: np.ndarray) -> int:
    """Copy the next block of points into a row per axis. Returns how many there are."""
    count = min(BLOCK, len(points) - start)
    for i in range(count):
        for axis in range(3):
            axes[axis, i] = points[np.uint64(start + i), axis]
    return count


@device
def _locate_block(level: Any, axes: np.ndarray, count: int, edges: np.ndarray, shares: np.ndarray) -> None:
    for i in range(0, count, LANES):
        at, share = locate(level, load(axes, (0, i), LANES), load(axes, (1, i), LANES), load(axes, (2, i), LANES))
        for edge in range(4):
            store(edges, (edge, i), at[edge])
        for axis in range(3):
            store(shares, (axis, i), share[axis])


@device
def _load_edges(table: np.ndarray, edges: np.ndarray, i: int) -> tuple[Vector, Vector, Vector, Vector]:
    return (
        load(table, _offset(edges[0, i]), EDGE),
        load(table, _offset(edges[1, i]), EDGE),
        load(table, _offset(edges[2, i]), EDGE),
        load(table, _offset(edges[3, i]), EDGE),
    )


@device
def _offset(entry: int) -> tuple[int, int]:
    """`(entry, 0)`, spelled so that the row length is a constant."""
    return 0, entry * FEATURES


@stage
def look_up(table: np.ndarray, levels: np.ndarray, points: np.ndarray, features: np.ndarray) -> None:
    """Interpolate every level at every point, into `features` (n, 4 levels)."""
    axes, shares = on_stack(3, BLOCK, np.float32), on_stack(3, BLOCK, np.float32)
    edges = on_stack(4, BLOCK, np.int32)
    for start in range(0, len(points), BLOCK):
        count = _transpose_block(points, start, axes)
        for level in range(len(levels)):
            _locate_block(levels[level], axes, count, edges, shares)
            for i in range(count):
                a, b, c, d = _load_edges(table, edges, i)
                left, right = halves(lerp(lerp(a, b, shares[1, i]), lerp(c, d, shares[1, i]), shares[2, i]))
                store(features, (start + i, level * FEATURES), lerp(left, right, shares[0, i]))


@kernel
def encode(table: np.ndarray, levels: np.ndarray, points: np.ndarray, features: np.ndarray) -> None:
    look_up(table, levels, points, features)


@device
def _add(table: np.ndarray, entry: int, amount: Vector) -> None:
    store(table, _offset(entry), load(table, _offset(entry), EDGE) + amount)


@kernel
def scatter(d_table: np.ndarray, levels: np.ndarray, level: int, points: np.ndarray, d_features: np.ndarray) -> None:
    """Add one level's share of the table's gradient, given that of its features (n, 4)."""
    axes, shares = on_stack(3, BLOCK, np.float32), on_stack(3, BLOCK, np.float32)
    edges = on_stack(4, BLOCK, np.int32)
    for start in range(0, len(points), BLOCK):
        count = _transpose_block(points, start, axes)
        _locate_block(levels[level], axes, count, edges, shares)
        for i in range(count):
            for edge in range(4):
                prefetch(d_table, _offset(edges[edge, i]))
        for i in range(count):
            whole = load(d_features, (start + i, 0), FEATURES)
            right = whole * shares[0, i]
            pair = join(whole - right, right)
            high = pair * shares[2, i]
            low = pair - high
            low_far, high_far = low * shares[1, i], high * shares[1, i]
            _add(d_table, edges[0, i], low - low_far)
            _add(d_table, edges[1, i], low_far)
            _add(d_table, edges[2, i], high - high_far)
            _add(d_table, edges[3, i], high_far)


@kernel
def position_gradient(
    table: np.ndarray, levels: np.ndarray, points: np.ndarray, d_features: np.ndarray, d_points: np.ndarray
) -> None:
    """Add the gradient of the points, given that of their features (n, 4 levels)."""
    axes, shares = on_stack(3, BLOCK, np.float32), on_stack(3, BLOCK, np.float32)
    edges = on_stack(4, BLOCK, np.int32)
    for start in range(0, len(points), BLOCK):
        count = _transpose_block(points, start, axes)
        for level in range(len(levels)):
            _locate_block(levels[level], axes, count, edges, shares)
            for i in range(count):
                a, b, c, d = _load_edges(table, edges, i)
                x, y, z = shares[0, i], shares[1, i], shares[2, i]
                pull = load(d_features, (start + i, level * FEATURES), FEATURES) * levels[level].scale
                along_edge = join(pull - pull * x, pull * x)
                low, high = lerp(a, b, y), lerp(c, d, y)
                left, right = halves(lerp(low, high, z))
                d_points[start + i, 0] += total((right - left) * pull)
                d_points[start + i, 1] += total(lerp(b - a, d - c, z) * along_edge)
                d_points[start + i, 2] += total((high - low) * along_edge)
