"""What the fused CPU kernels share: marching a packet of rays, compositing it, and the backward pass of that.

A packet is small enough for its samples to stay in the cache, and is traced in *rounds*: every ray that is still
active finds its next sample, and those go through the field together. So no sample is evaluated behind an opaque
surface, and many independent memory reads are in flight.
A *row* is a sample's place in the workspace. Rows are in the order of rounds, so each ray's run front to back.

The field gives 8 channels. The first is the logarithm of density; the others go through a sigmoid, and begin with
colour. Once density has been read, a 1 takes its lane, so that compositing sums alpha there.

work: a method's own workspace. It has `marchers`, `rays` and `sums` with a row for each ray, the list `active`, and
`samples` and `decoder[-1]` (the field's outputs) with a row for each sample.
"""

from typing import Any, NamedTuple

import numpy as np

from rayloom.base.jit import device, i64
from rayloom.kernels.bundles import launch_bundles
from rayloom.kernels.compositing import absorb, absorb_backward, cauchy_gradient, separation
from rayloom.kernels.marching import MarchGrid, cell_of, coordinate, distance, skip_ahead, stay_in_grid
from rayloom.kernels.simd import Vector, exp, first, load, on_stack, prefetch, splat, store, total, with_first

f32 = np.float32

PACKET = 128
CHANNELS = 8
LOGIT_LIMIT = 14.0  # Keeps `exp` finite. A density of e^14 is opaque within a millionth of the scene.
OPAQUE_OPTICAL_DEPTH = (
    4.0  # A sample of this optical depth is opaque, so the gradient of its log density is capped here.
)
OVERFLOW = -1  # What a kernel returns if it has too few rows for its samples.
_OUTSIDE = 255  # In place of a value of the distance field, for a ray that has left the grid.

# `moment` sums weight / distance in rendering, and weight * index in training. The rest serve the backward pass.
RAY = np.dtype([(name, "f4") for name in ("transmittance", "moment", "behind", "weight_behind", "moment_behind")])
SAMPLE = np.dtype([("ray", "u4"), ("index", "f4"), ("optical_depth", "f4"), ("weight", "f4"), ("transmitted", "f4")])


class Loss(NamedTuple):
    """The weights and thresholds of the loss, named as a method's settings are."""

    cutoff: np.float32  # The transmittance at which a ray ends.
    huber: np.float32  # The delta of the Huber loss on colour.
    distortion: np.float32  # mip-NeRF 360's distortion loss.
    sparsity: np.float32  # SNeRG's Cauchy loss on density.
    negligible: np.float32  # A sample of no more weight gets no backward pass.
    crowding: np.float32  # The penalty on weight near the camera, against floaters...
    elbow_room: np.float32  # ...which falls linearly to zero at this t.


@device
def launch_packet(work: Any, march_grid: MarchGrid, start: int, origins: Any, directions: Any, offsets: Any) -> int:
    """Begin these rays at the workspace's place `start`. Returns how many may hit something, and so are active."""
    for ray in range(start, start + len(origins)):
        state = work.rays[ray]
        state.transmittance, state.moment, state.behind, state.weight_behind, state.moment_behind = 1, 0, 0, 0, 0
        store(work.sums, (ray, 0), splat(0, CHANNELS))
    return launch_bundles(work.marchers, march_grid, start, origins, directions, offsets, work.active)


@device
def _prefetch_cell(marcher: Any, distance_field: np.ndarray) -> None:
    prefetch(distance_field, cell_of(marcher))


@device
def find_samples(
    work: Any, march_grid: MarchGrid, count: int, samples: Any, points: np.ndarray, stragglers: float
) -> tuple[int, int]:
    """Take the first `count` active rays to their next samples. Returns how many have one, and how many still seek.

    The rays take turns, and the grid is read in a short loop of its own, so that many reads are in flight at once.
    For the same reason, up to the share `stragglers` are left to seek on in the next round.
    """
    marchers, seeking, clearances, found = work.marchers, work.active, on_stack(1, PACKET, np.uint8), np.uint64(0)
    while count > stragglers * found:
        for i in range(count):
            marcher = marchers[seeking[i]]
            clearances[0, i] = (
                march_grid.gaps[cell_of(marcher)] if stay_in_grid(marcher, march_grid) else np.uint8(_OUTSIDE)
            )
        kept = np.uint64(0)
        for i in range(count):
            ray, clearance = seeking[i], clearances[0, i]
            samples[found].ray, seeking[kept], clearances[0, kept] = ray, ray, clearance
            found += np.uint64(clearance == 0)
            kept += np.uint64((clearance != 0) & (clearance != _OUTSIDE))
        count = i64(kept)
        for i in range(count):
            skip_ahead(marchers[seeking[i]], clearances[0, i])
            _prefetch_cell(marchers[seeking[i]], march_grid.gaps)
    for row in range(i64(found)):
        marcher = marchers[samples[row].ray]
        samples[row].index = index = marcher.index
        marcher.index += f32(1)
        _prefetch_cell(marcher, march_grid.gaps)
        for axis in range(3):
            points[row, axis] = coordinate(marcher, index, axis) / march_grid.resolution
    return i64(found), count


@device
def activate(logits: Vector) -> tuple[Any, Vector]:
    """Density, and the channels with a 1 in its place. One `exp` serves both."""
    grown = exp(min(max(logits, -LOGIT_LIMIT), LOGIT_LIMIT))
    return first(grown), with_first(grown / (grown + 1), 1)


@device
def absorb_samples(
    work: Any, march_grid: MarchGrid, cutoff: Any, training: bool, samples: Any, outputs: Any, active: Any
) -> int:
    """Composite a round's samples. Returns how many of their rays go on, and lists those in `active`."""
    for row in range(len(samples)):
        density, channels = activate(load(outputs, (row, 0), CHANNELS))
        samples[row].optical_depth = density * march_grid.step
        store(outputs, (row, 0), channels)
    for row in range(len(samples)):
        sample = samples[row]
        ray, marcher = work.rays[sample.ray], work.marchers[sample.ray]
        weight, transmittance = absorb(ray.transmittance, sample.optical_depth)
        sample.weight, sample.transmitted, ray.transmittance = weight, transmittance, transmittance
        ray.moment += weight * sample.index if training else weight / distance(marcher, sample.index)
        share = weight * load(outputs, (row, 0), CHANNELS)
        store(work.sums, (sample.ray, 0), load(work.sums, (sample.ray, 0), CHANNELS) + share)
    count = np.uint64(0)
    for row in range(len(samples)):
        active[count], transmittance = samples[row].ray, samples[row].transmitted
        count += np.uint64(transmittance > cutoff)
    return i64(count)


@device
def composite_backward(work: Any, march_grid: MarchGrid, loss: Loss, rows: int) -> None:
    """Replace the decoder's outputs by the gradient of its logits."""
    outputs = work.decoder[-1]
    for row in range(rows - 1, -1, -1):
        sample = work.samples[np.uint64(row)]
        ray = work.rays[sample.ray]
        channels, d_sums = load(outputs, (row, 0), CHANNELS), load(work.sums, (sample.ray, 0), CHANNELS)
        apart = separation(sample.index, f32(1) - ray.transmittance, ray.moment, ray.weight_behind, ray.moment_behind)
        ray.weight_behind += sample.weight
        ray.moment_behind += sample.weight * sample.index
        d_weight = total(d_sums * channels) + f32(2) * loss.distortion * march_grid.step * apart
        d_weight += loss.crowding * max(f32(0), f32(1) - sample.index * march_grid.step / loss.elbow_room)
        d_optical_depth, ray.behind = absorb_backward(sample.transmitted, sample.weight, d_weight, ray.behind)
        d_optical_depth += loss.sparsity * cauchy_gradient(sample.optical_depth, march_grid.step)
        d_logits = sample.weight * d_sums * channels * (1 - channels)
        store(
            outputs,
            (row, 0),
            with_first(d_logits, d_optical_depth * min(sample.optical_depth, f32(OPAQUE_OPTICAL_DEPTH))),
        )
