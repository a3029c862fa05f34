"""Rendering and tuning a sparse voxel grid with deferred shading (SNeRG, Hedman et al. 2021).

The cells of the march grid are the blocks of `blocks.py`.
entries: int32 for each block, the number of its first corner, or minus its distance in blocks from a stored one.
A voxel has 8 channels, all interpolated before use. The first is the logarithm of the optical depth of one step.

For rendering, `atlas` is (corners, 8) uint8. For tuning, `voxel_indices` names each corner's row in float32 `voxels`,
so that blocks share the voxels on their faces. The last row is the *void*, and stands for all unstored voxels.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rayloom.base.jit import device, i64, kernel, stage
from rayloom.base.memory import aligned_zeros
from rayloom.geometry.harmonics import HARMONICS, harmonics
from rayloom.geometry.space import NOWHERE
from rayloom.kernels import network
from rayloom.kernels.blocks import BLOCK, CUTOFF, SIDE
from rayloom.kernels.bundles import LANES, Segments, begin_segments, bundled, enter, place, skip
from rayloom.kernels.compositing import absorb, absorb_backward
from rayloom.kernels.fused import CHANNELS, OPAQUE_OPTICAL_DEPTH
from rayloom.kernels.marching import MOST_SEGMENTS, MarchGrid, distance
from rayloom.kernels.network import Matrices
from rayloom.kernels.shading import shade, shade_backward
from rayloom.kernels.simd import (
    Vector,
    choose,
    exp,
    first,
    gather,
    halves,
    join,
    lerp,
    load,
    lowest_lane,
    on_stack,
    positive_lanes,
    splat,
    store,
    to_float32,
    to_int32,
    total,
    with_first,
)

f32 = np.float32

AIR, ROCK = -7.0, 5.0  # The least and the greatest log optical depth.
OPAQUE = 4.0  # Once interpolated it is cut off here, which keeps `exp` within its range.
FAINTEST = 0.004  # A sample of less optical depth is left out, so that air absorbs nothing at all.
MOST_ROUNDS = 2048  # Of samples on a bundle, in tuning.

_EDGE = 2 * CHANNELS  # Two corners that are neighbours along z, and so in memory.
_X, _Y, _Z, _OPTICAL_DEPTH, _WEIGHT, _TRANSMITTED = range(6)


class Grid(NamedTuple):
    march_grid: MarchGrid
    entries: np.ndarray
    gain: np.float32  # The first channel times this, plus `AIR`, is the log optical depth.
    basis: np.ndarray  # (8, 8): from alpha and the composited channels to alpha, diffuse colour and features.
    shader: Matrices


class Workspace(NamedTuple):
    """One thread's scratch memory. A *round* is the next sample of each ray in a bundle."""

    coded: np.ndarray  # Per ray: the composited channels.
    sums: np.ndarray  # The same in tuning, where they need no `basis`. Later their gradient.
    shader: Matrices  # The values of its layers in tuning, with a row for each ray...
    across: Matrices  # ...and in rendering, with a column for each.
    disparity: np.ndarray
    corners: np.ndarray  # (rounds, lanes): the lowest corner of each sample's cell.
    samples: np.ndarray  # (rounds, 6, lanes): its place in that cell, and its part in compositing.
    channels: np.ndarray  # (rounds, lanes, 8)


class FloatVoxels(NamedTuple):
    """The float32 voxels that tuning changes."""

    voxel_indices: np.ndarray
    voxels: np.ndarray
    seen: np.ndarray  # For each voxel, the sum of its weights in the pixels that were tuned on.


class ShaderGradients(NamedTuple):
    shader_transposed: Matrices
    d_shader: Matrices


def new_workspace(shader: Matrices, rounds: int = 1) -> Workspace:
    return Workspace(
        coded=aligned_zeros(LANES, CHANNELS),
        sums=aligned_zeros(LANES, CHANNELS),
        shader=network.new_values(shader, LANES),
        across=tuple(aligned_zeros(width, LANES) for width in [*map(len, shader), CHANNELS]),
        disparity=aligned_zeros(LANES),
        corners=aligned_zeros(rounds, LANES).view(np.int32),
        samples=aligned_zeros(rounds, 6, LANES),
        channels=aligned_zeros(rounds, LANES, CHANNELS),
    )


@device
def _packed_edge(atlas: np.ndarray, corner: Any) -> Vector:
    return to_float32(load(atlas, (corner, 0), _EDGE))


@device
def _float_edge(floats: FloatVoxels, corner: Any) -> Vector:
    low, high = floats.voxel_indices[np.uint64(corner)], floats.voxel_indices[np.uint64(corner + 1)]
    return join(load(floats.voxels, (low, 0), CHANNELS), load(floats.voxels, (high, 0), CHANNELS))


def _blender(edge: Callable[[Any, Any], Vector]) -> Callable[..., Vector]:
    """Build the function that interpolates within the cell whose lowest corner is `at`."""

    @device
    def blend(source: Any, at: Any, x: Any, y: Any, z: Any) -> Vector:
        near = lerp(edge(source, at), edge(source, at + SIDE), y)
        far = lerp(edge(source, at + SIDE * SIDE), edge(source, at + SIDE * SIDE + SIDE), y)
        low, high = halves(lerp(near, far, x))
        return lerp(low, high, z)

    return blend


_blend_packed, _blend_floats = _blender(_packed_edge), _blender(_float_edge)


@device
def _locate_along(work: Workspace, round_: int, axis: int, place: Vector) -> Vector:
    """Store the position within the voxel along one axis, and return the voxel within the block."""
    within = (place - np.floor(place)) * BLOCK
    store(work.samples, (round_, axis, 0), within - np.floor(within))
    return np.floor(within)


def _tracer(blend: Callable[..., Vector], keep_rounds: bool) -> Callable[..., int]:
    """Build the function that composites a bundle into `work.coded`, and returns the number of rounds that it took."""

    @device
    def interpolate(source: Any, work: Workspace, round_: int, lanes: int) -> Vector:
        """Fill in the samples' channels, and return the first of each."""
        firsts = on_stack(1, LANES, np.float32)
        while lanes:
            lane, lanes = lowest_lane(lanes), lanes & (lanes - 1)
            x, y, z = work.samples[round_, _X, lane], work.samples[round_, _Y, lane], work.samples[round_, _Z, lane]
            channels = blend(source, work.corners[round_, lane], x, y, z)
            firsts[0, lane] = first(channels)
            store(work.channels, (round_, lane, 0), with_first(channels, 1))
        return load(firsts, (0, 0), LANES)

    @device
    def march(
        grid: Grid, source: Any, work: Workspace, segments: Segments, end: Vector, transmittance: Vector, rounds: int
    ) -> Any:
        index, (width, height, depth) = max(np.ceil(segments.begin), 0), grid.entries.shape
        while rounds < MOST_ROUNDS or not keep_rounds:
            going = min(end - index, transmittance - CUTOFF)
            if not positive_lanes(going):
                break
            x, y, z = (
                place(segments, index, 0, width),
                place(segments, index, 1, height),
                place(segments, index, 2, depth),
            )
            entry = gather(grid.entries, (to_int32(x) * height + to_int32(y)) * depth + to_int32(z))
            clearance = max(-to_float32(entry), 0)
            inside = min(going, 0.5 - clearance)
            lanes = positive_lanes(inside)
            if lanes:
                round_ = rounds if keep_rounds else 0
                cell = (_locate_along(work, round_, _X, x) * SIDE + _locate_along(work, round_, _Y, y)) * SIDE
                store(work.corners, (round_, 0), entry + to_int32(cell + _locate_along(work, round_, _Z, z)))
                optical_depth = exp(min(interpolate(source, work, round_, lanes) * grid.gain + AIR, OPAQUE))
                optical_depth = choose(min(optical_depth - FAINTEST, inside), optical_depth, 0)
                weight, transmittance = absorb(transmittance, optical_depth)
                _add_round(work, round_, optical_depth, weight, transmittance)
                if not keep_rounds:
                    disparity = choose(weight, weight / distance(segments, index), 0)
                    store(work.disparity, 0, load(work.disparity, 0, LANES) + disparity)
                rounds += positive_lanes(weight) != 0
            index += skip(segments, x, y, z, clearance)
        return transmittance, rounds

    @stage
    def trace(grid: Grid, source: Any, work: Workspace, origins: Any, directions: Any, offsets: Any) -> int:
        bundle, offset = bundled(grid.march_grid, origins, directions, offsets)
        region, near = enter(bundle, grid.march_grid)
        begin, transmittance, rounds, regions = -offset, splat(1, LANES), i64(0), on_stack(1, LANES, np.float32)
        store(work.disparity, 0, splat(0, LANES))
        for lane in range(0, LANES, 2):
            store(work.coded, (lane, 0), splat(0, _EDGE))
        for _ in range(MOST_SEGMENTS * LANES):
            lanes = positive_lanes(min(region - NOWHERE, transmittance - CUTOFF))
            if not lanes:
                break
            store(regions, (0, 0), region)
            number = regions[0, lowest_lane(lanes)]
            here = 0.5 - abs(region - number)
            segments = begin_segments(bundle, grid.march_grid.regions[np.uint32(number)], grid.march_grid, near, begin)
            transmittance, rounds = march(
                grid, source, work, segments, choose(here, segments.end, 0), transmittance, rounds
            )
            region, near = choose(here, segments.next, region), choose(here, distance(segments, segments.end), near)
            begin = choose(here, segments.end, begin)
        return rounds

    return trace


@device
def _add_round(work: Workspace, round_: int, optical_depth: Vector, weight: Vector, transmitted: Vector) -> None:
    store(work.samples, (round_, _OPTICAL_DEPTH, 0), optical_depth)
    store(work.samples, (round_, _WEIGHT, 0), weight)
    store(work.samples, (round_, _TRANSMITTED, 0), transmitted)
    lanes = positive_lanes(weight)
    while lanes:
        lane, lanes = lowest_lane(lanes), lanes & (lanes - 1)
        share = work.samples[round_, _WEIGHT, lane] * load(work.channels, (round_, lane, 0), CHANNELS)
        store(work.coded, (lane, 0), load(work.coded, (lane, 0), CHANNELS) + share)


_trace_packed, _trace_floats = _tracer(_blend_packed, keep_rounds=False), _tracer(_blend_floats, keep_rounds=True)


@device
def _shade_bundle(grid: Grid, work: Workspace, directions: np.ndarray) -> tuple[Vector, ...]:
    """`shading.shade` with a ray in each lane, which halves its cost. Returns alpha, red, green and blue."""
    coded, sums = on_stack(CHANNELS, LANES, np.float32), on_stack(CHANNELS, LANES, np.float32)
    axes = on_stack(3, LANES, np.float32)
    for lane in range(LANES):
        for channel in range(CHANNELS):
            coded[channel, lane] = work.coded[lane, channel]
        for axis in range(3):
            axes[axis, lane] = directions[np.uint64(min(lane, len(directions) - 1)), axis]
    network.multiply(grid.basis.T, coded, sums, i64(network.REPLACE))
    alpha, inputs, view_dependent = _row(sums, 0), work.across[0], work.across[-1]
    for channel in range(CHANNELS):
        store(inputs, (channel, 0), 4 * _row(sums, channel) - 2 * alpha)
    terms = harmonics(_row(axes, 0), _row(axes, 1), _row(axes, 2))
    for term in range(HARMONICS):
        store(inputs, (CHANNELS + term, 0), terms[term])
    for layer in range(len(grid.shader) - 1):
        network.multiply(grid.shader[layer].T, work.across[layer], work.across[layer + 1], i64(network.RELU))
    network.multiply(grid.shader[-1].T[:3], work.across[-2], view_dependent, i64(network.REPLACE))
    red, green, blue = _row(view_dependent, 0), _row(view_dependent, 1), _row(view_dependent, 2)
    return alpha, _row(sums, 1) + alpha * red, _row(sums, 2) + alpha * green, _row(sums, 3) + alpha * blue


@device
def _row(matrix: np.ndarray, row: int) -> Vector:
    return load(matrix, (row, 0), LANES)


@kernel
def render_rays(
    grid: Grid,
    atlas: np.ndarray,
    work: Workspace,
    origins: np.ndarray,
    directions: np.ndarray,
    offsets: np.ndarray,
    rgb: np.ndarray,
    alpha: np.ndarray,
    disparity: np.ndarray,
) -> None:
    results = on_stack(4, LANES, np.float32)
    for start in range(0, len(origins), LANES):
        at, nothing = slice(start, start + LANES), splat(0, LANES)
        shaded: tuple[Vector, ...] = nothing, nothing, nothing, nothing
        if _trace_packed(grid, atlas, work, origins[at], directions[at], offsets[at]):
            shaded = _shade_bundle(grid, work, directions[at])
        for row in range(4):
            store(results, (row, 0), shaded[row])
        for lane in range(min(LANES, len(origins) - start)):
            ray = np.uint64(start + lane)
            alpha[ray], disparity[ray] = results[0, lane], work.disparity[lane]
            for colour in range(3):
                rgb[ray, colour] = results[1 + colour, lane]


@device
def _descend(floats: FloatVoxels, work: Workspace, round_: int, lane: Any, move: Vector) -> None:
    at, weight = work.corners[round_, lane], work.samples[round_, _WEIGHT, lane]
    x, y, z = work.samples[round_, _X, lane], work.samples[round_, _Y, lane], work.samples[round_, _Z, lane]
    for i in range(2):
        for j in range(2):
            for k in range(2):
                share = (x if i else f32(1) - x) * (y if j else f32(1) - y) * (z if k else f32(1) - z)
                voxel = floats.voxel_indices[np.uint64(at + (i * SIDE + j) * SIDE + k)]
                if voxel + 1 < len(floats.voxels):
                    store(floats.voxels, (voxel, 0), load(floats.voxels, (voxel, 0), CHANNELS) - move * share)
                    floats.seen[np.uint64(voxel)] += weight * share


@stage
def _composite_backward(floats: FloatVoxels, work: Workspace, rounds: int, rates: Vector) -> None:
    behind, numbers = splat(0, LANES), on_stack(1, LANES, np.float32)
    for round_ in range(rounds - 1, -1, -1):
        weight, transmitted = (
            load(work.samples, (round_, _WEIGHT, 0), LANES),
            load(work.samples, (round_, _TRANSMITTED, 0), LANES),
        )
        lanes = contributing = positive_lanes(weight)
        while lanes:
            lane, lanes = lowest_lane(lanes), lanes & (lanes - 1)
            channels = load(work.channels, (round_, lane, 0), CHANNELS)
            numbers[0, lane] = total(load(work.sums, (lane, 0), CHANNELS) * channels)
        d_optical_depth, behind = absorb_backward(
            transmitted, weight, choose(weight, load(numbers, (0, 0), LANES), 0), behind
        )
        store(
            numbers,
            (0, 0),
            d_optical_depth * min(load(work.samples, (round_, _OPTICAL_DEPTH, 0), LANES), OPAQUE_OPTICAL_DEPTH),
        )
        while contributing:
            lane, contributing = lowest_lane(contributing), contributing & (contributing - 1)
            d_channels = work.samples[round_, _WEIGHT, lane] * load(work.sums, (lane, 0), CHANNELS)
            _descend(floats, work, round_, lane, with_first(d_channels, numbers[0, lane]) * rates)


@kernel
def learn_rays(
    grid: Grid,
    floats: FloatVoxels,
    work: Any,
    into: Any,
    rates: np.ndarray,
    huber: Any,
    origins: np.ndarray,
    directions: np.ndarray,
    offsets: np.ndarray,
    targets: np.ndarray,
    backgrounds: np.ndarray,
    rgb: np.ndarray,
) -> None:
    """Render whole bundles over their backgrounds, and add to the shader's gradient.

    The voxels move at once, each channel by its gradient times its rate: they are far too many to keep gradients for.
    """
    for start in range(0, len(origins) - LANES + 1, LANES):
        at = slice(start, start + LANES)
        rounds = _trace_floats(grid, floats, work, origins[at], directions[at], offsets[at])
        if rounds:
            for lane in range(LANES):
                store(work.sums, (lane, 0), load(work.coded, (lane, 0), CHANNELS))
            shade(work, grid.shader, directions[at], rgb[at])
            shade_backward(work, into.shader_transposed, into.d_shader, huber, rgb[at], targets[at], backgrounds[at])
            _composite_backward(floats, work, rounds, load(rates, 0, CHANNELS))


@kernel
def look_up(grid: Grid, atlas: np.ndarray, points: np.ndarray, levels: np.ndarray) -> None:
    """Interpolate at points in the grid. Zeros stand for what is not stored, and so for air."""
    (width, height, depth), scale = grid.entries.shape, grid.march_grid.resolution * f32(BLOCK)
    for row in range(len(points)):
        x, y, z = points[row, 0] * scale, points[row, 1] * scale, points[row, 2] * scale
        store(levels, (row, 0), splat(0, CHANNELS))
        if 0 <= x < width * BLOCK and 0 <= y < height * BLOCK and 0 <= z < depth * BLOCK:
            i, j, k = int(x), int(y), int(z)
            entry = grid.entries[i // BLOCK, j // BLOCK, k // BLOCK]
            if entry >= 0:
                corner = entry + (i % BLOCK * SIDE + j % BLOCK) * SIDE + k % BLOCK
                store(levels, (row, 0), _blend_packed(atlas, corner, x - f32(i), y - f32(j), z - f32(k)))
