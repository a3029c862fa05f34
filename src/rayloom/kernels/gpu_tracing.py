"""Marching on a GPU, with a thread for each ray.

A *scout* follows its ray through a field of 8 channels until it is opaque. It leaves the composited channels, with
alpha in the first, and the number of samples that it took. That is a whole frame but for shading, and it tells
training which samples to ask for, with no wait for the host.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from rayloom.base.jit import device
from rayloom.geometry.harmonics import HARMONICS, harmonics
from rayloom.kernels.compositing import absorb
from rayloom.kernels.fused import CHANNELS, LOGIT_LIMIT
from rayloom.kernels.gpu_grid import cell_of, interpolated
from rayloom.kernels.hashgrid import FEATURES, lerp
from rayloom.kernels.items import PerItem, local, per_item
from rayloom.kernels.marching import MARCHER, Lattice, advance, coordinate, distance, go_on, launch, take
from rayloom.kernels.voxels import AIR, BLOCK, FAINTEST, OPAQUE, SIDE

f32 = np.float32


@per_item
def take_samples(
    item: int, marchers: np.ndarray, lattice: Lattice, rays: np.ndarray, most: int, starts: np.ndarray, columns: Any
) -> None:
    """Pack the next samples of each of `rays` between its `starts`. With `most`, only count up to so many of them.

    The count goes to the end of the ray's span, to be summed. One kernel does both, so that both round alike.
    """
    ray, own = rays[item], local(1, MARCHER)
    own[0] = marchers[ray]
    if most:
        first, full = 0, most
    else:
        first, full = starts[item], starts[item + 1]
    stop = take(own[0], lattice, ray, first, full, columns, most == 0)
    if most:
        starts[item + 1] = stop
    else:
        marchers[ray] = own[0]


def _scout(name: str, sample: Callable[..., Any]) -> PerItem:
    """`sample(field, lattice, x, y, z, channels)` takes a place in cells, fills all but the first of the channels, and
    returns the thickness of a step there."""

    def scout(ray: int, field: Any, lattice: Lattice, cutoff: Any, rays: Any, found: Any) -> None:
        (origins, directions, offsets), (sums, nearness, counts) = rays, found
        marcher, channels, totals = local(1, MARCHER)[0], local(CHANNELS, f32), local(CHANNELS, f32)
        for channel in range(CHANNELS):
            channels[channel], totals[channel] = f32(1), f32(0)
        light, near, count = f32(1), f32(0), 0
        launch(marcher, lattice, origins[ray], directions[ray], offsets[ray])
        while light > cutoff and _seek(marcher, lattice):
            index = marcher.index - f32(1)
            x, y, z = coordinate(marcher, index, 0), coordinate(marcher, index, 1), coordinate(marcher, index, 2)
            weight, light = absorb(light, sample(field, lattice, x, y, z, channels))
            for channel in range(CHANNELS):
                totals[channel] += weight * channels[channel]
            near, count = near + weight / distance(marcher, index), count + 1
        for channel in range(CHANNELS):
            sums[ray, channel] = totals[channel]
        nearness[ray], counts[ray] = near, count

    scout.__qualname__ = name
    return per_item(scout)


@device
def _seek(marcher: Any, lattice: Lattice) -> bool:
    """Go just past the next sample. In a loop of its own, so that a warp's threads all ask the field together."""
    while go_on(marcher, lattice):
        if advance(marcher, lattice.gaps):
            return True
    return False


@cache
def hash_scout(width: int) -> PerItem:
    """For a field of table, levels and two matrices. A constant `width` keeps the hidden layer in registers."""

    @device
    def sample(field: Any, lattice: Lattice, x: Any, y: Any, z: Any, channels: np.ndarray) -> Any:
        (table, levels, inner, outer), hidden, logits = field, local(width, f32), local(CHANNELS, f32)
        x, y, z = x / lattice.resolution, y / lattice.resolution, z / lattice.resolution
        for unit in range(width):
            hidden[unit] = f32(0)
        for level in range(len(inner) // FEATURES):
            edges, shares = cell_of(levels, level, x, y, z)
            for feature in range(FEATURES):
                value, weights = interpolated(table, edges, shares, feature), inner[level * FEATURES + feature]
                for unit in range(width):
                    hidden[unit] += value * weights[unit]
        for channel in range(CHANNELS):
            logit = f32(0)
            for unit in range(width):
                logit += max(hidden[unit], f32(0)) * outer[unit, channel]
            logits[channel] = math.exp(min(max(logit, f32(-LOGIT_LIMIT)), f32(LOGIT_LIMIT)))
        for channel in range(1, CHANNELS):
            channels[channel] = logits[channel] / (logits[channel] + f32(1))
        return logits[0] * lattice.step

    return _scout(f"hash_scout_{width}", sample)


@device
def _voxel_cell(entries: np.ndarray, x: Any, y: Any, z: Any) -> tuple[Any, tuple[Any, Any, Any]]:
    """The lowest corner of the cell round a place in voxels, or a negative number, and the place in that cell."""
    i, j, k = int(x), int(y), int(z)
    entry = entries[i // BLOCK, j // BLOCK, k // BLOCK]
    corner = entry + (i % BLOCK * SIDE + j % BLOCK) * SIDE + k % BLOCK
    return corner if entry >= 0 else -1, (x - f32(i), y - f32(j), z - f32(k))


@device
def _along_z(atlas: np.ndarray, corner: Any, channel: int, z: Any) -> Any:
    return lerp(f32(atlas[corner, channel]), f32(atlas[corner + 1, channel]), z)


@device
def _blended(atlas: np.ndarray, corner: Any, shares: tuple[Any, Any, Any], channel: int) -> Any:
    (x, y, z), far = shares, corner + SIDE * SIDE
    near_side = lerp(_along_z(atlas, corner, channel, z), _along_z(atlas, corner + SIDE, channel, z), y)
    return lerp(near_side, lerp(_along_z(atlas, far, channel, z), _along_z(atlas, far + SIDE, channel, z), y), x)


@device
def _voxel_sample(field: Any, _: Lattice, x: Any, y: Any, z: Any, channels: np.ndarray) -> Any:
    entries, atlas, gain = field
    corner, shares = _voxel_cell(entries, x * f32(BLOCK), y * f32(BLOCK), z * f32(BLOCK))
    if corner < 0:
        return f32(0)
    thickness = math.exp(min(_blended(atlas, corner, shares, 0) * gain + f32(AIR), f32(OPAQUE)))
    if thickness <= f32(FAINTEST):
        return f32(0)
    for channel in range(1, CHANNELS):
        channels[channel] = _blended(atlas, corner, shares, channel)
    return thickness


voxel_scout = _scout("voxel_scout", _voxel_sample)  # For a field of entries, atlas and gain, as in `voxels.py`.


@per_item
def look_up_voxels(row: int, entries: np.ndarray, atlas: np.ndarray, places: np.ndarray, levels: np.ndarray) -> None:
    """Interpolate at places in voxels, into `levels`, which begins as zeros."""
    (width, height, depth), x, y, z = entries.shape, places[row, 0], places[row, 1], places[row, 2]
    if f32(0) <= x < f32(width * BLOCK) and f32(0) <= y < f32(height * BLOCK) and f32(0) <= z < f32(depth * BLOCK):
        corner, shares = _voxel_cell(entries, x, y, z)
        if corner >= 0:
            for channel in range(CHANNELS):
                levels[row, channel] = _blended(atlas, corner, shares, channel)


@per_item
def expand_directions(ray: int, directions: np.ndarray, terms: np.ndarray) -> None:
    basis = harmonics(directions[ray, 0], directions[ray, 1], directions[ray, 2])
    for term in range(HARMONICS):
        terms[ray, term] = basis[term]
