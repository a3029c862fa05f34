"""Rendering the octree of `octree.py` on a GPU, with a thread for each ray. Places count in leaves."""

import math
from typing import Any

import numpy as np

from rayloom.base.jit import device
from rayloom.geometry.harmonics import HARMONICS, harmonics
from rayloom.kernels.compositing import absorb
from rayloom.kernels.fused import LOGIT_LIMIT
from rayloom.kernels.items import local, per_item
from rayloom.kernels.marching import MARCHER, coordinate, distance, launch, turn
from rayloom.kernels.simd import lerp
from rayloom.research.plenoctree.kernels.octree import CUBE, NUDGE, SHORTCUT, UNIT, Tree, place_in_table

f32 = np.float32


@per_item
def fill_bases(ray: int, table: np.ndarray, directions: np.ndarray, bases: np.ndarray) -> None:
    """Each ray's basis functions, times `UNIT`."""
    x, y, z = directions[ray, 0], directions[ray, 1], directions[ray, 2]
    if not len(table):
        terms = harmonics(x, y, z)
        for term in range(HARMONICS):
            bases[ray, term] = terms[term] * f32(UNIT)
        return
    i, j, down, around = place_in_table(table, x, y, z)
    for at in range(bases.shape[1]):
        upper = lerp(table[i, j, at], table[i, j + 1, at], around)
        bases[ray, at] = lerp(upper, lerp(table[i + 1, j, at], table[i + 1, j + 1, at], around), down) * f32(UNIT)


@device
def _leaf_at(tree: Tree, i: int, j: int, k: int) -> tuple[int, int, int]:
    """The leaf with these whole coordinates. If it is empty: the side of its node, and how many more are empty."""
    entry = tree.entries[i >> SHORTCUT, j >> SHORTCUT, k >> SHORTCUT]
    node, level = max(int(entry), 0), SHORTCUT
    while node and level:
        level -= 1
        node = tree.children[node, 4 * (i >> level & 1) + 2 * (j >> level & 1) + (k >> level & 1)]
    return node, 1 << level, max(-int(entry) - 1, 0)


@device
def _whole(marcher: Any, at: Any, axis: int, cubes: int) -> int:
    place = coordinate(marcher, at, axis) + (f32(NUDGE) if marcher.stride[axis] > f32(0) else f32(-NUDGE))
    return min(max(int(place), 0), cubes * CUBE - 1)


@device
def _exit(marcher: Any, axis: int, whole: int, side: int, clear: int) -> Any:
    face = (whole & -side) + (clear + 1 if marcher.stride[axis] > f32(0) else -clear) * side
    return (f32(face) - marcher.start[axis]) * marcher.inverse_stride[axis]


@device
def _colour(tree: Tree, leaf: int, channel: int, basis: np.ndarray) -> Any:
    logit = f32(0)
    for at in range(len(basis)):
        logit += basis[at] * f32(tree.coefficients[leaf, channel, at])
    return f32(1) / (f32(1) + math.exp(-min(max(logit, f32(-20)), f32(20))))


@per_item
def render_leaves(ray: int, tree: Tree, rays: Any, bases: np.ndarray, rendered: Any) -> None:
    (origins, directions, _), (rgb, alpha, disparity), (width, height, depth) = rays, rendered, tree.entries.shape
    marcher, sums, transmittance, inverse_depth = local(1, MARCHER)[0], local(3, f32), f32(1), f32(0)
    for channel in range(3):
        sums[channel] = f32(0)
    going: Any = launch(marcher, tree.march_grid, origins[ray], directions[ray], f32(0))
    while going:
        at = marcher.begin
        while at < marcher.end and transmittance > tree.cutoff:
            i, j, k = _whole(marcher, at, 0, width), _whole(marcher, at, 1, height), _whole(marcher, at, 2, depth)
            leaf, side, clear = _leaf_at(tree, i, j, k)
            out = min(_exit(marcher, 0, i, side, clear), _exit(marcher, 1, j, side, clear))
            out = min(max(min(out, _exit(marcher, 2, k, side, clear)), at + f32(NUDGE)), marcher.end)
            if leaf:
                optical_depth = tree.density[leaf] * (out - at) * tree.march_grid.step
                weight, transmittance = absorb(transmittance, min(optical_depth, f32(LOGIT_LIMIT)))
                inverse_depth += weight / distance(marcher, (at + out) * f32(0.5))
                for channel in range(3):
                    sums[channel] += weight * _colour(tree, leaf, channel, bases[ray])
            at = out
        going = transmittance > tree.cutoff and turn(marcher, tree.march_grid)
    gain = f32(1) / (f32(1) - transmittance) if transmittance <= tree.cutoff else f32(1)
    alpha[ray], disparity[ray] = gain * (f32(1) - transmittance), gain * inverse_depth
    for channel in range(3):
        rgb[ray, channel] = gain * sums[channel]
