"""Rendering and tuning an octree whose leaves hold density and colour coefficients (Yu et al. 2021).

A ray is cut into *intervals*, one for each leaf that it crosses, of exactly the length that it runs there. All leaves
that hold anything lie at the deepest level. Lengths and places count in leaves.

children: (nodes + 1, 8) int32. The number of each octant's node, or at the last level of its leaf; 0 if it is empty.
Node 0 stands for all empty nodes, and node 1 is the root. Leaf 0 stands for all empty leaves, and has no density.
entries: int32, a shortcut past the upper levels. For each cube of `CUBE` leaves a side, its node, or minus its
distance in cubes from the nearest one that has a node.
coefficients: (leaves + 1, 3, components) int16, in units of `UNIT`. `components` is a multiple of 8.
A leaf's colour is the sigmoid of their product with the ray's *basis*: its harmonics, or what `table` holds for it.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from rayloom.base.jit import device, i64, kernel, stage
from rayloom.base.memory import aligned_zeros
from rayloom.geometry.harmonics import HARMONICS, harmonics
from rayloom.geometry.space import NOWHERE
from rayloom.kernels.bundles import LANES, Segments, begin_segments, bundled, enter
from rayloom.kernels.compositing import absorb, absorb_backward, huber_gradient
from rayloom.kernels.fused import LOGIT_LIMIT, OPAQUE_OPTICAL_DEPTH
from rayloom.kernels.items import per_item
from rayloom.kernels.marching import MOST_SEGMENTS, MarchGrid, coordinate, distance
from rayloom.kernels.simd import (
    Vector,
    choose,
    exp,
    gather,
    lerp,
    load,
    lowest_lane,
    on_stack,
    positive_lanes,
    prefetch,
    splat,
    store,
    to_float32,
    to_int16,
    to_int32,
    total,
)

f32 = np.float32

SHORTCUT = 3  # The levels below the entries.
CUBE = 2**SHORTCUT
UNIT, MOST_UNITS = 2.0**-10, 2**15 - 1
MOST_RESOLUTION = 2048  # Along a longer ray, float32 would round `NUDGE` away.
DENSEST = math.exp(LOGIT_LIMIT)

NUDGE = 2.0**-9  # A ray on a face is in the leaf that it is heading for. No length is added.
_CHUNK = 8  # Components at a time.
_MOST_INTERVALS = 4 * MOST_RESOLUTION * LANES
_OPTICAL_DEPTH, _WEIGHT, _TRANSMITTED = range(3)

INTERVAL = np.dtype([("lane", "u4"), ("leaf", "u4"), ("optical_depth", "f4"), ("weight", "f4"), ("transmitted", "f4")])


class Tree(NamedTuple):
    march_grid: MarchGrid  # Its cells are the deepest leaves, and its step is one of them.
    depth: int
    children: np.ndarray
    entries: np.ndarray
    density: np.ndarray
    coefficients: np.ndarray
    table: np.ndarray  # (latitudes, longitudes, components), from pole to pole and once round. Empty for harmonics.
    cutoff: np.float32


class Workspace(NamedTuple):
    """One thread's scratch memory, for a bundle."""

    intervals: np.ndarray  # Each ray's are front to back.
    colours: np.ndarray  # (intervals, 4)
    bases: np.ndarray  # (lanes, components), times `UNIT`.
    sums: np.ndarray  # (lanes, 4): colour and alpha. Later their gradient.
    disparity: np.ndarray
    transmittance: np.ndarray


class Rates(NamedTuple):
    density: np.float32  # Of its logarithm.
    coefficients: np.ndarray  # For each component.
    huber: np.float32


def new_workspace(components: int) -> Workspace:
    return Workspace(
        intervals=np.zeros(_MOST_INTERVALS + LANES, INTERVAL),
        colours=aligned_zeros(_MOST_INTERVALS + 2 * LANES, 4),
        bases=aligned_zeros(LANES, components),
        sums=aligned_zeros(LANES, 4),
        disparity=aligned_zeros(LANES),
        transmittance=aligned_zeros(LANES),
    )


# Traversal.


@device
def _place(segments: Segments, at: Vector, axis: int, cubes: int) -> Vector:
    """In cubes. It is kept inside the tree, since lanes whose rays have ended are looked up as well."""
    place = coordinate(segments, at, axis) + choose(segments.stride[axis], NUDGE, -NUDGE)
    return min(max(place * (1 / CUBE), 0), f32(cubes) - f32(1e-4))


@device
def _half(place: Vector, cells: Any) -> Vector:
    """0 or 1: in which half of its cell a place lies, where `cells` make one cube."""
    return np.floor(2 * cells * place) - 2 * np.floor(cells * place)


@device
def _descend(tree: Tree, going: Vector, x: Vector, y: Vector, z: Vector) -> tuple[Vector, Vector, Vector]:
    """Each place's leaf, how many nodes of its size span a cube, and how many of them are empty on either side."""
    _, height, depth = tree.entries.shape
    entry = to_float32(gather(tree.entries, (to_int32(x) * height + to_int32(y)) * depth + to_int32(z)))
    node, cells, finest = to_int32(choose(going, max(entry, 0), 0)), splat(1, LANES), f32(1)
    for _ in range(SHORTCUT):
        inner = to_float32(node)
        if not positive_lanes(inner):
            break
        octant = 4 * _half(x, finest) + 2 * _half(y, finest) + _half(z, finest)
        node, finest = gather(tree.children, node * 8 + to_int32(octant)), f32(2) * finest
        cells = choose(inner, finest, cells)
    return node, cells, max(-entry - 1, 0)


@device
def _exit(segments: Segments, axis: int, place: Vector, cells: Vector, size: Vector, clear: Vector) -> Vector:
    """Where the ray meets the far face of its leaf along one axis, or that of the empty space round it."""
    face = (np.floor(place * cells) + choose(segments.stride[axis], clear + 1, -clear)) * size
    return (face - segments.start[axis]) * segments.inverse_stride[axis]


@device
def _append_intervals(
    tree: Tree, work: Workspace, count: int, leaf: Vector, optical_depth: Vector, weight: Vector, transmitted: Vector
) -> int:
    leaves, values, lanes = on_stack(1, LANES, np.int32), on_stack(3, LANES, np.float32), positive_lanes(weight)
    store(leaves, (0, 0), leaf)
    store(values, (_OPTICAL_DEPTH, 0), optical_depth)
    store(values, (_WEIGHT, 0), weight)
    store(values, (_TRANSMITTED, 0), transmitted)
    while lanes:
        lane, lanes = lowest_lane(lanes), lanes & (lanes - 1)
        interval = work.intervals[np.uint64(count)]
        interval.lane, interval.leaf, interval.optical_depth = lane, leaves[0, lane], values[_OPTICAL_DEPTH, lane]
        interval.weight, interval.transmitted = values[_WEIGHT, lane], values[_TRANSMITTED, lane]
        prefetch(tree.coefficients, (interval.leaf, 0, 0))  # Shading reads them once the rays have ended.
        prefetch(tree.coefficients, (interval.leaf, 2, 0))
        prefetch(tree.coefficients, (interval.leaf, 2, work.bases.shape[1] - 1))
        count += 1
    return count


@device
def _cross(
    tree: Tree, work: Workspace, segments: Segments, end: Vector, transmittance: Vector, count: int
) -> tuple[Vector, int]:
    """Go from leaf to leaf along one segment, and composite each."""
    at, (width, height, depth) = splat(0, LANES), tree.entries.shape
    while count < _MOST_INTERVALS:
        going = min(end - at, transmittance - tree.cutoff)
        if not positive_lanes(going):
            break
        x, y, z = _place(segments, at, 0, width), _place(segments, at, 1, height), _place(segments, at, 2, depth)
        leaf, cells, clear = _descend(tree, going, x, y, z)
        size = CUBE / cells
        out = min(_exit(segments, 0, x, cells, size, clear), _exit(segments, 1, y, cells, size, clear))
        out = min(max(min(out, _exit(segments, 2, z, cells, size, clear)), at + NUDGE), end)
        filled = to_float32(leaf)
        if positive_lanes(filled):
            optical_depth = choose(filled, gather(tree.density, leaf) * (out - at) * tree.march_grid.step, 0)
            weight, transmittance = absorb(transmittance, min(optical_depth, LOGIT_LIMIT))
            count = _append_intervals(tree, work, count, leaf, optical_depth, weight, transmittance)
            disparity = choose(weight, weight / distance(segments, (at + out) * 0.5), 0)
            store(work.disparity, 0, load(work.disparity, 0, LANES) + disparity)
        at = out
    return transmittance, count


@stage
def _trace(tree: Tree, work: Workspace, origins: np.ndarray, directions: np.ndarray, offsets: np.ndarray) -> int:
    """Find a bundle's intervals, and return their number. Rays that are in one region cross it together."""
    bundle = bundled(tree.march_grid, origins, directions, offsets)[0]
    region, near = enter(bundle, tree.march_grid)
    regions, count = on_stack(1, LANES, np.float32), i64(0)
    for lane in range(LANES):
        work.transmittance[lane], work.disparity[lane] = lane < len(origins), 0
    transmittance = load(work.transmittance, 0, LANES)
    for _ in range(MOST_SEGMENTS * LANES):
        lanes = positive_lanes(min(region - NOWHERE, transmittance - tree.cutoff))
        if not lanes:
            break
        store(regions, (0, 0), region)
        number = regions[0, lowest_lane(lanes)]
        here = 0.5 - abs(region - number)
        segments = begin_segments(
            bundle, tree.march_grid.regions[np.uint32(number)], tree.march_grid, near, splat(0, LANES)
        )
        transmittance, count = _cross(tree, work, segments, choose(here, segments.end, 0), transmittance, count)
        region, near = choose(here, segments.next, region), choose(here, distance(segments, segments.end), near)
    store(work.transmittance, 0, transmittance)
    return count


# Colour.


@device
def place_in_table(table: np.ndarray, x: Any, y: Any, z: Any) -> tuple[int, int, Any, Any]:
    """A direction's row and column, and how far it is towards the next of each."""
    rows, columns = f32(table.shape[0] - 1), f32(table.shape[1] - 1)
    down, around = math.acos(min(max(z, f32(-1)), f32(1))) / f32(math.pi), math.atan2(y, x) / f32(math.tau) + f32(0.5)
    down, around = (down * rows if down > 0 else f32(0)), (around * columns if around > 0 else f32(0))  # Not NaN.
    i, j = int(min(down, rows - f32(1))), int(min(around, columns - f32(1)))
    return i, j, down - f32(i), around - f32(j)


@stage
def _fill_basis(table: np.ndarray, direction: np.ndarray, basis: np.ndarray) -> None:
    x, y, z = direction[0], direction[1], direction[2]
    if not len(table):
        terms = harmonics(x, y, z)
        for term in range(HARMONICS):
            basis[term] = terms[term] * f32(UNIT)
        return
    i, j, down, around = place_in_table(table, x, y, z)
    for at in range(0, len(basis), _CHUNK):
        upper = lerp(load(table, (i, j, at), _CHUNK), load(table, (i, j + 1, at), _CHUNK), around)
        lower = lerp(load(table, (i + 1, j, at), _CHUNK), load(table, (i + 1, j + 1, at), _CHUNK), around)
        store(basis, at, lerp(upper, lower, down) * UNIT)


@device
def _store_logits(tree: Tree, work: Workspace, leaf: Any, lane: Any, row: Any) -> None:
    red = green = blue = splat(0, _CHUNK)
    for at in range(0, work.bases.shape[1], _CHUNK):
        basis = load(work.bases, (lane, at), _CHUNK)
        red += basis * to_float32(load(tree.coefficients, (leaf, 0, at), _CHUNK))
        green += basis * to_float32(load(tree.coefficients, (leaf, 1, at), _CHUNK))
        blue += basis * to_float32(load(tree.coefficients, (leaf, 2, at), _CHUNK))
    colours = work.colours
    colours[row, 0], colours[row, 1], colours[row, 2] = total(red), total(green), total(blue)
    colours[row, 3] = np.inf  # Its sigmoid is 1, so that compositing sums alpha there.


@device
def _sigmoid(logits: Vector) -> Vector:
    return 1 / (1 + exp(-min(max(logits, -20), 20)))


@stage
def _shade(tree: Tree, work: Workspace, directions: np.ndarray, count: int) -> None:
    """Colour the intervals, and composite them into `work.sums`."""
    for lane in range(len(directions)):
        store(work.sums, (lane, 0), splat(0, 4))
        if work.transmittance[lane] < 1:
            _fill_basis(tree.table, directions[lane], work.bases[lane])
    for row in range(np.uint64(count)):
        _store_logits(tree, work, work.intervals[row].leaf, work.intervals[row].lane, row)
    for row in range(0, count, 4):
        store(work.colours, (row, 0), _sigmoid(load(work.colours, (row, 0), 16)))
    for row in range(np.uint64(count)):
        interval = work.intervals[row]
        share = interval.weight * load(work.colours, (row, 0), 4)
        store(work.sums, (interval.lane, 0), load(work.sums, (interval.lane, 0), 4) + share)


@device
def _gain(tree: Tree, work: Workspace, lane: int) -> Any:
    """A ray that ended early would have met more of the same, so its sums are divided by its alpha."""
    return f32(1) / work.sums[lane, 3] if work.transmittance[lane] <= tree.cutoff else f32(1)


@kernel
def render_rays(
    tree: Tree,
    work: Workspace,
    origins: np.ndarray,
    directions: np.ndarray,
    offsets: np.ndarray,
    rgb: np.ndarray,
    alpha: np.ndarray,
    disparity: np.ndarray,
) -> None:
    for start in range(0, len(origins), LANES):
        at = slice(start, start + LANES)
        _shade(tree, work, directions[at], _trace(tree, work, origins[at], directions[at], offsets[at]))
        for lane in range(len(origins[at])):
            ray, gain = np.uint64(start + lane), _gain(tree, work, lane)
            alpha[ray], disparity[ray] = gain * work.sums[lane, 3], gain * work.disparity[lane]
            for colour in range(3):
                rgb[ray, colour] = gain * work.sums[lane, colour]


@kernel
def weigh_leaves(
    tree: Tree, work: Workspace, origins: np.ndarray, directions: np.ndarray, offsets: np.ndarray, heaviest: np.ndarray
) -> None:
    """Raise each leaf's `heaviest` to the greatest weight that it has on any of these rays."""
    for start in range(0, len(origins), LANES):
        at = slice(start, start + LANES)
        for row in range(np.uint64(_trace(tree, work, origins[at], directions[at], offsets[at]))):
            interval = work.intervals[row]
            if interval.weight > heaviest[interval.leaf]:
                heaviest[interval.leaf] = interval.weight


@per_item
def find_leaf(row: int, tree: Tree, points: np.ndarray, leaves: np.ndarray) -> None:
    """The leaf that holds a point of the grid, found from the root."""
    scale, side = tree.march_grid.resolution, f32(1 << tree.depth)
    x, y, z = points[row, 0] * scale, points[row, 1] * scale, points[row, 2] * scale
    node, level = i64(f32(0) <= x < side and f32(0) <= y < side and f32(0) <= z < side), tree.depth
    while node and level:
        level -= 1
        node = tree.children[node, 4 * (int(x) >> level & 1) + 2 * (int(y) >> level & 1) + (int(z) >> level & 1)]
    leaves[row] = node


@kernel
def colour_leaves(tree: Tree, work: Workspace, leaves: np.ndarray, directions: np.ndarray, rgb: np.ndarray) -> None:
    for row in range(len(leaves)):
        _fill_basis(tree.table, directions[row], work.bases[0])
        _store_logits(tree, work, leaves[row], i64(0), i64(0))
        store(work.colours, (0, 0), _sigmoid(load(work.colours, (0, 0), 4)))
        for colour in range(3):
            rgb[row, colour] = work.colours[0, colour]


# Tuning.


@device
def _move_leaves(tree: Tree, work: Workspace, rates: Rates, dither: np.ndarray, count: int) -> None:
    """`dither` rounds each move up or down at random, so that those smaller than a `UNIT` still add up."""
    behind, moves = on_stack(1, LANES, np.float32), on_stack(1, 4, np.float32)
    store(behind, (0, 0), splat(0, LANES))
    for row in range(count - 1, -1, -1):
        interval = work.intervals[np.uint64(row)]
        lane, leaf, weight = interval.lane, interval.leaf, interval.weight
        colour, d_sums = load(work.colours, (row, 0), 4), load(work.sums, (lane, 0), 4)
        d_optical_depth, behind[0, lane] = absorb_backward(
            interval.transmitted, weight, total(d_sums * colour), behind[0, lane]
        )
        move = rates.density * d_optical_depth * min(interval.optical_depth, f32(OPAQUE_OPTICAL_DEPTH))
        tree.density[leaf] = min(tree.density[leaf] * math.exp(-min(max(move, f32(-1)), f32(1))), f32(DENSEST))
        store(moves, (0, 0), d_sums * colour * (1 - colour) * (weight * f32(UNIT**-2)))
        for at in range(0, work.bases.shape[1], _CHUNK):
            basis = load(work.bases, (lane, at), _CHUNK) * load(rates.coefficients, at, _CHUNK)
            for channel in range(3):
                old = to_float32(load(tree.coefficients, (leaf, channel, at), _CHUNK))
                new = old + np.floor(dither[lane] - moves[0, channel] * basis)
                store(tree.coefficients, (leaf, channel, at), to_int16(min(max(new, -MOST_UNITS), MOST_UNITS)))


@kernel
def learn_rays(
    tree: Tree,
    work: Workspace,
    rates: Rates,
    origins: np.ndarray,
    directions: np.ndarray,
    offsets: np.ndarray,
    targets: np.ndarray,
    backgrounds: np.ndarray,
    rgb: np.ndarray,
) -> int:
    """Render rays over their backgrounds, and move their leaves at once down the Huber loss. Returns the intervals."""
    intervals = 0
    for start in range(0, len(origins), LANES):
        at = slice(start, start + LANES)
        count = _trace(tree, work, origins[at], directions[at], offsets[at])
        _shade(tree, work, directions[at], count)
        for lane in range(len(origins[at])):
            ray, gain, d_alpha = np.uint64(start + lane), _gain(tree, work, lane), f32(0)
            for colour in range(3):
                own = gain * work.sums[lane, colour]
                behind = own if work.transmittance[lane] <= tree.cutoff else backgrounds[ray, colour]
                rgb[ray, colour] = own + (f32(1) - gain * work.sums[lane, 3]) * behind
                work.sums[lane, colour] = gain * huber_gradient(rgb[ray, colour] - targets[ray, colour], rates.huber)
                d_alpha -= work.sums[lane, colour] * behind
            work.sums[lane, 3] = d_alpha
        _move_leaves(tree, work, rates, offsets[at], count)
        intervals += count
    return intervals
