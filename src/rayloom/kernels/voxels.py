"""Rendering and tuning a sparse voxel grid with deferred shading (SNeRG, Hedman et al. 2021).

The cells of the lattice are *blocks* of 4x4x4 voxels. To interpolate within a block takes 5x5x5 *corners*.
entries: int32 for each block, the number of its first corner, or minus its gap if it is empty.
A voxel has 8 channels, all interpolated before use. The first is the logarithm of the thickness of one step.

For rendering, `atlas` is (corners, 8) uint8. For tuning, `owners` names each corner's row in float32 `voxels`, so that
blocks share the voxels on their faces. The last row is the void, which stands for all voxels that are not stored.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rayloom.base.jit import device, i64, kernel, stage
from rayloom.base.memory import aligned_zeros
from rayloom.geometry.harmonics import HARMONICS, harmonics
from rayloom.geometry.space import NOWHERE
from rayloom.kernels import network
from rayloom.kernels.bundles import LANES, Legs, begin_legs, bundled, enter, leap, place
from rayloom.kernels.compositing import absorb, absorb_backward
from rayloom.kernels.fused import CHANNELS, THICKEST, shade, shade_backward
from rayloom.kernels.hashgrid import lerp
from rayloom.kernels.marching import MOST_LEGS, Lattice, distance
from rayloom.kernels.network import Matrices
from rayloom.kernels.simd import (
    Vector,
    choose,
    exp,
    first,
    gather,
    halves,
    join,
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

BLOCK = 4
SIDE = BLOCK + 1
CORNERS = SIDE**3
AIR, ROCK = -7.0, 5.0  # The least and the greatest logarithm of thickness.
OPAQUE = 4.0  # Once interpolated it is cut off here, which keeps `exp` within its range.
FAINTEST = 0.004  # A thinner sample is left out, so that air absorbs nothing at all.
CUTOFF = 0.01
MOST_ROUNDS = 2048  # Of samples, on a bundle that is to be learnt from.

_EDGE = 2 * CHANNELS  # Two corners that are neighbours along z, and so in memory.
_X, _Y, _Z, _THICKNESS, _WEIGHT, _PASSED = range(6)


class Grid(NamedTuple):
    lattice: Lattice
    entries: np.ndarray
    gain: np.float32  # The first channel times this, plus `AIR`, is the logarithm of thickness.
    basis: np.ndarray  # (8, 8): from alpha and the composited channels to alpha, diffuse colour and features.
    shader: Matrices


class Workspace(NamedTuple):
    """One thread's scratch memory. A *round* is the next sample of each ray in a bundle."""

    coded: np.ndarray  # Per ray: the composited channels.
    sums: np.ndarray  # The same in tuning, where they need no `basis`. Later their gradient.
    shader: Matrices  # The values of its layers in tuning, with a row for each ray...
    across: Matrices  # ...and in rendering, with a column for each.
    nearness: np.ndarray
    corners: np.ndarray  # (rounds, lanes): the lowest corner of each sample's cell.
    facts: np.ndarray  # (rounds, 6, lanes): its place in that cell, and its part in compositing.
    channels: np.ndarray  # (rounds, lanes, 8)


class Loose(NamedTuple):
    """Voxels that can still change."""

    owners: np.ndarray
    voxels: np.ndarray
    seen: np.ndarray  # For each voxel, the sum of its shares in the pixels that were learnt from.


class ShaderGradients(NamedTuple):
    shader_transposed: Matrices
    d_shader: Matrices


def new_workspace(shader: Matrices, rounds: int = 1) -> Workspace:
    return Workspace(
        coded=aligned_zeros(LANES, CHANNELS),
        sums=aligned_zeros(LANES, CHANNELS),
        shader=network.new_values(shader, LANES),
        across=tuple(aligned_zeros(width, LANES) for width in [*map(len, shader), CHANNELS]),
        nearness=aligned_zeros(LANES),
        corners=aligned_zeros(rounds, LANES).view(np.int32),
        facts=aligned_zeros(rounds, 6, LANES),
        channels=aligned_zeros(rounds, LANES, CHANNELS),
    )


@device
def _packed_edge(atlas: np.ndarray, corner: Any) -> Vector:
    return to_float32(load(atlas, (corner, 0), _EDGE))


@device
def _loose_edge(loose: Loose, corner: Any) -> Vector:
    low, high = loose.owners[np.uint64(corner)], loose.owners[np.uint64(corner + 1)]
    return join(load(loose.voxels, (low, 0), CHANNELS), load(loose.voxels, (high, 0), CHANNELS))


def _blender(edge: Callable[[Any, Any], Vector]) -> Callable[..., Vector]:
    """Build the function that interpolates within the cell whose lowest corner is `at`."""

    @device
    def blend(source: Any, at: Any, x: Any, y: Any, z: Any) -> Vector:
        near = lerp(edge(source, at), edge(source, at + SIDE), y)
        far = lerp(edge(source, at + SIDE * SIDE), edge(source, at + SIDE * SIDE + SIDE), y)
        low, high = halves(lerp(near, far, x))
        return lerp(low, high, z)

    return blend


_blend_packed, _blend_loose = _blender(_packed_edge), _blender(_loose_edge)


@device
def _note_share(work: Workspace, round_: int, axis: int, place: Vector) -> Vector:
    """Returns the cell within the block."""
    within = (place - np.floor(place)) * BLOCK
    store(work.facts, (round_, axis, 0), within - np.floor(within))
    return np.floor(within)


def _tracer(blend: Callable[..., Vector], keep_rounds: bool) -> Callable[..., int]:
    """Build the function that composites a bundle into `work.coded`, and returns the number of rounds that it took."""

    @device
    def interpolate(source: Any, work: Workspace, round_: int, lanes: int) -> Vector:
        """Fill in the samples' channels, and return the first of each."""
        firsts = on_stack(1, LANES, np.float32)
        while lanes:
            lane, lanes = lowest_lane(lanes), lanes & (lanes - 1)
            x, y, z = work.facts[round_, _X, lane], work.facts[round_, _Y, lane], work.facts[round_, _Z, lane]
            channels = blend(source, work.corners[round_, lane], x, y, z)
            firsts[0, lane] = first(channels)
            store(work.channels, (round_, lane, 0), with_first(channels, 1))
        return load(firsts, (0, 0), LANES)

    @device
    def march(grid: Grid, source: Any, work: Workspace, legs: Legs, end: Vector, light: Vector, rounds: int) -> Any:
        index, (width, height, depth) = max(np.ceil(legs.begin), 0), grid.entries.shape
        while rounds < MOST_ROUNDS or not keep_rounds:
            going = min(end - index, light - CUTOFF)
            if not positive_lanes(going):
                break
            x, y, z = place(legs, index, 0, width), place(legs, index, 1, height), place(legs, index, 2, depth)
            entry = gather(grid.entries, (to_int32(x) * height + to_int32(y)) * depth + to_int32(z))
            gap = max(-to_float32(entry), 0)
            inside = min(going, 0.5 - gap)
            lanes = positive_lanes(inside)
            if lanes:
                round_ = rounds if keep_rounds else 0
                cell = (_note_share(work, round_, _X, x) * SIDE + _note_share(work, round_, _Y, y)) * SIDE
                store(work.corners, (round_, 0), entry + to_int32(cell + _note_share(work, round_, _Z, z)))
                thickness = exp(min(interpolate(source, work, round_, lanes) * grid.gain + AIR, OPAQUE))
                thickness = choose(min(thickness - FAINTEST, inside), thickness, 0)
                weight, light = absorb(light, thickness)
                _add_round(work, round_, thickness, weight, light)
                if not keep_rounds:
                    nearness = choose(weight, weight / distance(legs, index), 0)
                    store(work.nearness, 0, load(work.nearness, 0, LANES) + nearness)
                rounds += positive_lanes(weight) != 0
            index += leap(legs, x, y, z, gap)
        return light, rounds

    @stage
    def trace(grid: Grid, source: Any, work: Workspace, origins: Any, directions: Any, offsets: Any) -> int:
        bundle, offset = bundled(grid.lattice, origins, directions, offsets)
        region, near = enter(bundle, grid.lattice)
        begin, light, rounds, regions = -offset, splat(1, LANES), i64(0), on_stack(1, LANES, np.float32)
        store(work.nearness, 0, splat(0, LANES))
        for lane in range(0, LANES, 2):
            store(work.coded, (lane, 0), splat(0, _EDGE))
        for _ in range(MOST_LEGS * LANES):
            lanes = positive_lanes(min(region - NOWHERE, light - CUTOFF))
            if not lanes:
                break
            store(regions, (0, 0), region)
            number = regions[0, lowest_lane(lanes)]
            here = 0.5 - abs(region - number)
            legs = begin_legs(bundle, grid.lattice.regions[np.uint32(number)], grid.lattice, near, begin)
            light, rounds = march(grid, source, work, legs, choose(here, legs.end, 0), light, rounds)
            region, near = choose(here, legs.next, region), choose(here, distance(legs, legs.end), near)
            begin = choose(here, legs.end, begin)
        return rounds

    return trace


@device
def _add_round(work: Workspace, round_: int, thickness: Vector, weight: Vector, passed: Vector) -> None:
    store(work.facts, (round_, _THICKNESS, 0), thickness)
    store(work.facts, (round_, _WEIGHT, 0), weight)
    store(work.facts, (round_, _PASSED, 0), passed)
    lanes = positive_lanes(weight)
    while lanes:
        lane, lanes = lowest_lane(lanes), lanes & (lanes - 1)
        share = work.facts[round_, _WEIGHT, lane] * load(work.channels, (round_, lane, 0), CHANNELS)
        store(work.coded, (lane, 0), load(work.coded, (lane, 0), CHANNELS) + share)


_trace_packed, _trace_loose = _tracer(_blend_packed, keep_rounds=False), _tracer(_blend_loose, keep_rounds=True)


@device
def _shade_bundle(grid: Grid, work: Workspace, directions: np.ndarray) -> tuple[Vector, ...]:
    """`fused.shade` with a ray in each lane, which halves its cost. Returns alpha, red, green and blue."""
    coded, sums = on_stack(CHANNELS, LANES, np.float32), on_stack(CHANNELS, LANES, np.float32)
    axes = on_stack(3, LANES, np.float32)
    for lane in range(LANES):
        for channel in range(CHANNELS):
            coded[channel, lane] = work.coded[lane, channel]
        for axis in range(3):
            axes[axis, lane] = directions[np.uint64(min(lane, len(directions) - 1)), axis]
    network.multiply(grid.basis.T, coded, sums, i64(network.REPLACE))
    alpha, inputs, gloss = _row(sums, 0), work.across[0], work.across[-1]
    for channel in range(CHANNELS):
        store(inputs, (channel, 0), 4 * _row(sums, channel) - 2 * alpha)
    terms = harmonics(_row(axes, 0), _row(axes, 1), _row(axes, 2))
    for term in range(HARMONICS):
        store(inputs, (CHANNELS + term, 0), terms[term])
    for layer in range(len(grid.shader) - 1):
        network.multiply(grid.shader[layer].T, work.across[layer], work.across[layer + 1], i64(network.RELU))
    network.multiply(grid.shader[-1].T[:3], work.across[-2], gloss, i64(network.REPLACE))
    red, green, blue = _row(gloss, 0), _row(gloss, 1), _row(gloss, 2)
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
    nearness: np.ndarray,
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
            alpha[ray], nearness[ray] = results[0, lane], work.nearness[lane]
            for colour in range(3):
                rgb[ray, colour] = results[1 + colour, lane]


@device
def _descend(loose: Loose, work: Workspace, round_: int, lane: Any, move: Vector) -> None:
    at, weight = work.corners[round_, lane], work.facts[round_, _WEIGHT, lane]
    x, y, z = work.facts[round_, _X, lane], work.facts[round_, _Y, lane], work.facts[round_, _Z, lane]
    for i in range(2):
        for j in range(2):
            for k in range(2):
                share = (x if i else f32(1) - x) * (y if j else f32(1) - y) * (z if k else f32(1) - z)
                voxel = loose.owners[np.uint64(at + (i * SIDE + j) * SIDE + k)]
                if voxel + 1 < len(loose.voxels):
                    store(loose.voxels, (voxel, 0), load(loose.voxels, (voxel, 0), CHANNELS) - move * share)
                    loose.seen[np.uint64(voxel)] += weight * share


@stage
def _composite_backward(loose: Loose, work: Workspace, rounds: int, rates: Vector) -> None:
    behind, numbers = splat(0, LANES), on_stack(1, LANES, np.float32)
    for round_ in range(rounds - 1, -1, -1):
        weight, passed = load(work.facts, (round_, _WEIGHT, 0), LANES), load(work.facts, (round_, _PASSED, 0), LANES)
        lanes = weighty = positive_lanes(weight)
        while lanes:
            lane, lanes = lowest_lane(lanes), lanes & (lanes - 1)
            channels = load(work.channels, (round_, lane, 0), CHANNELS)
            numbers[0, lane] = total(load(work.sums, (lane, 0), CHANNELS) * channels)
        d_thickness, behind = absorb_backward(passed, weight, choose(weight, load(numbers, (0, 0), LANES), 0), behind)
        store(numbers, (0, 0), d_thickness * min(load(work.facts, (round_, _THICKNESS, 0), LANES), THICKEST))
        while weighty:
            lane, weighty = lowest_lane(weighty), weighty & (weighty - 1)
            d_channels = work.facts[round_, _WEIGHT, lane] * load(work.sums, (lane, 0), CHANNELS)
            _descend(loose, work, round_, lane, with_first(d_channels, numbers[0, lane]) * rates)


@kernel
def learn_rays(
    grid: Grid,
    loose: Loose,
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
        rounds = _trace_loose(grid, loose, work, origins[at], directions[at], offsets[at])
        if rounds:
            for lane in range(LANES):
                store(work.sums, (lane, 0), load(work.coded, (lane, 0), CHANNELS))
            shade(work, grid.shader, directions[at], rgb[at])
            shade_backward(work, into, huber, rgb[at], targets[at], backgrounds[at])
            _composite_backward(loose, work, rounds, load(rates, 0, CHANNELS))


@kernel
def look_up(grid: Grid, atlas: np.ndarray, points: np.ndarray, levels: np.ndarray) -> None:
    """Interpolate at points in the grid. Zeros stand for what is not stored, and so for air."""
    (width, height, depth), scale = grid.entries.shape, grid.lattice.resolution * f32(BLOCK)
    for row in range(len(points)):
        x, y, z = points[row, 0] * scale, points[row, 1] * scale, points[row, 2] * scale
        store(levels, (row, 0), splat(0, CHANNELS))
        if 0 <= x < width * BLOCK and 0 <= y < height * BLOCK and 0 <= z < depth * BLOCK:
            i, j, k = int(x), int(y), int(z)
            entry = grid.entries[i // BLOCK, j // BLOCK, k // BLOCK]
            if entry >= 0:
                corner = entry + (i % BLOCK * SIDE + j % BLOCK) * SIDE + k % BLOCK
                store(levels, (row, 0), _blend_packed(atlas, corner, x - f32(i), y - f32(j), z - f32(k)))


@kernel
def mark_blocks(points: np.ndarray, scale: float, stored: np.ndarray) -> None:
    """Mark the blocks that hold the corners of each point's cell, given the voxels in one unit."""
    width, height, depth = stored.shape
    for i in range(len(points)):
        x, y, z = int(points[i, 0] * scale), int(points[i, 1] * scale), int(points[i, 2] * scale)
        for a in range(max(0, x // BLOCK), min((x + 1) // BLOCK + 1, width)):
            for b in range(max(0, y // BLOCK), min((y + 1) // BLOCK + 1, height)):
                for c in range(max(0, z // BLOCK), min((z + 1) // BLOCK + 1, depth)):
                    stored[a, b, c] = True
