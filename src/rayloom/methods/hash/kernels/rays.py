"""The `hash` method in one CPU kernel: march, look up, decode, composite, shade and back-propagate.

`fused.py` explains packets, rounds and rows.
appearances: empty, or for each ray a (3, 8) matrix from its composited channels to a change of its diffuse colour.
"""

from typing import Any, NamedTuple

import numpy as np

from rayloom.base.jit import device, i64, kernel, stage
from rayloom.base.memory import aligned_zeros
from rayloom.kernels import network
from rayloom.kernels.fused import (
    CHANNELS,
    OVERFLOW,
    PACKET,
    RAY,
    SAMPLE,
    Loss,
    absorb_samples,
    activate,
    composite_backward,
    find_samples,
    launch_packet,
)
from rayloom.kernels.hashgrid import FEATURES, Levels, look_up
from rayloom.kernels.marching import MARCHER, MarchGrid
from rayloom.kernels.network import Matrices
from rayloom.kernels.shading import shade, shade_backward
from rayloom.kernels.simd import load, store, total

MOST_SAMPLES = 512  # On one training ray. The workspace has room for a packet of those.
_STRAGGLERS = 0.25  # A round starts once the rays that still seek a sample are this share of those that have one.


class Parameters(NamedTuple):
    table: np.ndarray
    levels: Levels
    decoder: Matrices  # Per sample: grid features -> channels.
    shader: Matrices  # Per ray: composited channels and direction -> what to add to the diffuse colour.


class Workspace(NamedTuple):
    """One thread's scratch memory, for a packet."""

    marchers: np.ndarray
    rays: np.ndarray
    active: np.ndarray  # The rays that have not ended yet.
    sums: np.ndarray  # Per ray: the composited channels, later their gradient.
    plain_sums: np.ndarray  # Those channels before the photo's appearance changed them.
    shader: Matrices
    samples: np.ndarray
    points: np.ndarray
    decoder: Matrices


class Networks(NamedTuple):
    """Matrices for each of the two networks: their transposed weights, or their gradients."""

    decoder: Matrices
    shader: Matrices


class KeptSamples(NamedTuple):
    """The samples that have a gradient. The table's is scattered from these later, a level at a time."""

    points: np.ndarray
    ray_indices: np.ndarray
    d_features: np.ndarray  # (levels, samples, 4)


def new_workspace(parameters: Parameters, rows: int) -> Workspace:
    return Workspace(
        marchers=np.zeros(PACKET, MARCHER),
        rays=np.zeros(PACKET, RAY),
        active=np.zeros(PACKET, np.uint32),
        sums=aligned_zeros(PACKET, CHANNELS),
        plain_sums=aligned_zeros(PACKET, CHANNELS),
        shader=network.new_values(parameters.shader, PACKET),
        samples=np.zeros(rows + 1, SAMPLE),
        points=aligned_zeros(rows + 1, 3),
        decoder=network.new_values(parameters.decoder, rows),
    )


def new_kept_samples(levels: int, rows: int) -> KeptSamples:
    return KeptSamples(aligned_zeros(rows, 3), np.zeros(rows, np.uint32), aligned_zeros(levels, rows, FEATURES))


@device
def _apply_appearances(work: Workspace, appearances: np.ndarray) -> None:
    for ray in range(len(appearances)):
        sums = load(work.sums, (ray, 0), CHANNELS)
        store(work.plain_sums, (ray, 0), sums)
        for colour in range(3):
            work.sums[ray, 1 + colour] += total(sums * load(appearances, (ray, colour, 0), CHANNELS))


@device
def _apply_appearances_backward(work: Workspace, appearances: np.ndarray) -> None:
    """Back-propagate the gradient in `work.sums`, and replace `appearances` by their gradient."""
    for ray in range(len(appearances)):
        d_sums = load(work.sums, (ray, 0), CHANNELS)
        for colour in range(3):
            d_colour = work.sums[ray, 1 + colour]
            d_sums += d_colour * load(appearances, (ray, colour, 0), CHANNELS)
            store(appearances, (ray, colour, 0), d_colour * load(work.plain_sums, (ray, 0), CHANNELS))
        store(work.sums, (ray, 0), d_sums)


@stage
def _trace_packet(
    parameters: Parameters,
    work: Workspace,
    march_grid: MarchGrid,
    cutoff: Any,
    training: bool,
    rays: Any,
    rgb: np.ndarray,
) -> int:
    """Render up to `PACKET` rays into `rgb`, premultiplied. Returns the number of samples.

    Training keeps every round's rows for the backward pass; rendering reuses the first ones.
    """
    origins, directions, offsets, appearances = rays
    active, taken = launch_packet(work, march_grid, i64(0), origins, directions, offsets), 0
    while active and (taken + active < len(work.samples) or not training):
        start = taken if training else 0
        found, active = find_samples(work, march_grid, active, work.samples[start:], work.points[start:], _STRAGGLERS)
        stop = start + found
        look_up(parameters.table, parameters.levels, work.points[start:stop], work.decoder[0][start:stop])
        network.forward(parameters.decoder, work.decoder, start, stop)
        samples, outputs = work.samples[start:stop], work.decoder[-1][start:stop]
        active += absorb_samples(work, march_grid, cutoff, training, samples, outputs, work.active[active:])
        taken += found
    if taken or training:
        _apply_appearances(work, appearances)
        shade(work, parameters.shader, directions, rgb)
    else:
        rgb[:] = 0
    return taken


@kernel
def render_rays(
    parameters: Parameters,
    work: Workspace,
    march_grid: MarchGrid,
    cutoff: Any,
    origins: np.ndarray,
    directions: np.ndarray,
    offsets: np.ndarray,
    appearances: np.ndarray,
    rgb: np.ndarray,
    alpha: np.ndarray,
    disparity: np.ndarray,
) -> None:
    for start in range(0, len(origins), PACKET):
        at = slice(start, start + PACKET)
        rays = origins[at], directions[at], offsets[at], appearances[at]
        training = start < 0  # Not the literal False, for which Numba would compile a second `_trace_packet`.
        _trace_packet(parameters, work, march_grid, cutoff, training, rays, rgb[at])
        for ray in range(len(rgb[at])):
            alpha[start + ray], disparity[start + ray] = work.sums[ray, 0], work.rays[ray].moment


@device
def _keep_significant(work: Workspace, negligible: Any, rows: int, first_ray: int, kept: KeptSamples, end: int) -> int:
    """Compact the rows whose weight is not `negligible`, and append their samples to `kept`. Returns how many."""
    count, points, ray_indices = np.uint64(0), kept.points[end:], kept.ray_indices[end:]
    for row in range(rows):
        ray_indices[count] = first_ray + work.samples[row].ray
        work.samples[count].ray = row  # From here on: the row that this one is copied from.
        count += np.uint64(work.samples[row].weight > negligible)
    for values in work.decoder:
        for row in range(i64(count)):
            for column in range(0, values.shape[1], CHANNELS):
                store(values, (row, column), load(values, (work.samples[row].ray, column), CHANNELS))
    for row in range(i64(count)):
        for axis in range(3):
            points[row, axis] = work.points[work.samples[row].ray, axis]
    return i64(count)


@device
def _decode_backward(
    work: Workspace, transposed: Matrices, d_decoder: Matrices, rows: int, d_features: np.ndarray, end: int
) -> None:
    for start in range(0, rows, network.BLOCK):
        stop = min(start + network.BLOCK, rows)
        network.backward(transposed, work.decoder, d_decoder, start, stop)
        for level in range(len(d_features)):
            for row in range(start, stop):
                store(d_features, (level, end + row, 0), load(work.decoder[0], (row, level * FEATURES), FEATURES))


@kernel
def learn_rays(
    parameters: Parameters,
    work: Workspace,
    march_grid: MarchGrid,
    loss: Loss,
    transposed: Networks,
    gradients: Networks,
    kept: KeptSamples,
    first_row: int,
    stop_row: int,
    origins: np.ndarray,
    directions: np.ndarray,
    offsets: np.ndarray,
    appearances: np.ndarray,
    targets: np.ndarray,
    backgrounds: np.ndarray,
    rgb: np.ndarray,
) -> tuple[int, int]:
    """Render rays over their backgrounds, add to `gradients`, and fill in `kept` from `first_row` on.

    Returns the number of samples, or `OVERFLOW` if they would pass `stop_row`, and the row after the last kept one.
    """
    taken, end = 0, first_row
    for start in range(0, len(origins), PACKET):
        at = slice(start, start + PACKET)
        rays = origins[at], directions[at], offsets[at], appearances[at]
        rows = _trace_packet(parameters, work, march_grid, loss.cutoff, start >= 0, rays, rgb[at])
        if end + rows > stop_row:
            return OVERFLOW, end
        shade_backward(work, transposed.shader, gradients.shader, loss.huber, rgb[at], targets[at], backgrounds[at])
        _apply_appearances_backward(work, appearances[at])
        composite_backward(work, march_grid, loss, rows)
        count = _keep_significant(work, loss.negligible, rows, start, kept, end)
        _decode_backward(work, transposed.decoder, gradients.decoder, count, kept.d_features, end)
        taken, end = taken + rows, end + count
    return taken, end


@kernel
def query_density(parameters: Parameters, work: Workspace, points: np.ndarray, density: np.ndarray) -> None:
    for start in range(0, len(points), PACKET):
        block = points[start : start + PACKET]
        look_up(parameters.table, parameters.levels, block, work.decoder[0])
        network.forward(parameters.decoder, work.decoder, i64(0), len(block))
        for row in range(len(block)):
            density[start + row] = activate(load(work.decoder[-1], (row, 0), CHANNELS))[0]
