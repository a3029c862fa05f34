"""KiloNeRF's fused kernel: march, group by network, evaluate and composite.

A ray waits in the queue of the network that its next sample belongs to. A network serves its queue until every ray in
it has ended or moved on to another cell, and the networks are swept until no ray waits. So nothing is evaluated in
empty space or behind a surface. Marching and compositing are those of `fused.py`, and so is a *row*.
"""

from typing import Any, NamedTuple

import numpy as np

from rayloom.base.jit import device, i64, kernel, stage
from rayloom.base.memory import aligned_zeros
from rayloom.geometry.space import NOWHERE
from rayloom.kernels.bundles import LANES, begin_legs, bundled, enter, leap
from rayloom.kernels.fused import CHANNELS, RAY, SAMPLE, Loss, absorb_samples, composite_backward, find_samples
from rayloom.kernels.grouped import (
    NOBODY,
    QUERY,
    Bench,
    Networks,
    Queues,
    forward,
    join_queue,
    new_bench,
    new_queues,
    output,
    take_block,
)
from rayloom.kernels.marching import MARCHER, Lattice, launch
from rayloom.kernels.network import BLOCK, Matrices
from rayloom.kernels.simd import (
    choose,
    gather,
    load,
    lowest_lane,
    on_stack,
    positive_lanes,
    splat,
    store,
    to_float32,
    to_int32,
)
from rayloom.kernels.voxels import place

f32 = np.float32

OVERFLOW = -1


class Workspace(NamedTuple):
    """One thread's scratch memory."""

    # For each ray.
    marchers: np.ndarray
    rays: np.ndarray
    sums: np.ndarray  # Alpha and colour, later their gradient.
    pending: np.ndarray  # The query that it waits with.
    # For each row.
    samples: np.ndarray
    queries: np.ndarray
    decoder: Matrices  # Only the outputs.
    # For a block.
    lit: np.ndarray
    found: np.ndarray
    points: np.ndarray
    bench: Bench
    queues: Queues


def new_workspace(networks: Networks, rays: int, queries: np.ndarray, outputs: np.ndarray) -> Workspace:
    """`queries` and `outputs` have as many rows as may be kept, and at least a `BLOCK`."""
    return Workspace(
        marchers=np.empty(rays, MARCHER),
        rays=np.empty(rays, RAY),
        sums=np.empty((rays, CHANNELS), f32),
        pending=aligned_zeros(rays, QUERY),
        samples=np.empty(len(queries), SAMPLE),
        queries=queries,
        decoder=(outputs,),
        lit=np.zeros(BLOCK, np.uint32),
        found=np.zeros(BLOCK + 1, SAMPLE),
        points=aligned_zeros(BLOCK, 3),
        bench=new_bench(networks),
        queues=new_queues(networks, rays),
    )


@stage
def _move_on(networks: Networks, work: Workspace, lattice: Lattice, lit: int) -> int:
    """Queue the first `lit` rays for their next samples. Returns how many had one."""
    found = find_samples(work, lattice, lit, work.found, work.points)
    for i in range(found):
        ray = work.found[i].ray
        for axis in range(3):
            work.pending[ray, axis] = work.points[i, axis]
        join_queue(networks, work.queues, ray, work.points[i])
    return found


@stage
def _approach(lattice: Lattice, origins: Any, directions: Any, offsets: Any, skipped: np.ndarray) -> int:
    """Leap a bundle over the empty start of its first leg. Returns a bit for each ray that may meet anything.

    Most rays meet nothing, and the others soon end, so this is the longest part of nearly every ray.
    """
    bundle, offset = bundled(lattice, origins, directions, offsets)
    region, near = enter(bundle, lattice)
    entered = positive_lanes(region - NOWHERE)
    store(skipped, (0, 0), region)
    number = skipped[0, lowest_lane(entered)] if entered else f32(0)
    legs = begin_legs(bundle, lattice.regions[np.uint32(number)], lattice, near, -offset)
    here, index, (width, height, depth) = 0.5 - abs(region - number), splat(0, LANES), lattice.gaps.shape
    going = min(here, legs.end)
    while positive_lanes(going):
        x, y, z = place(legs, index, 0, width), place(legs, index, 1, height), place(legs, index, 2, depth)
        gap = to_float32(gather(lattice.gaps, (to_int32(x) * height + to_int32(y)) * depth + to_int32(z)))
        going = min(going, gap)
        index += choose(going, leap(legs, x, y, z, gap), 0)
        going = min(going, legs.end - index)
    store(skipped, (0, 0), index)
    return entered & (positive_lanes(-here) | positive_lanes(legs.end - index) | positive_lanes(legs.next - NOWHERE))


@device
def _launch_block(work: Workspace, lattice: Lattice, start: int, origins: Any, directions: Any, offsets: Any) -> int:
    lit, promising, skipped = 0, i64(0), on_stack(1, LANES, np.float32)
    for ray in range(start, min(start + BLOCK, len(origins))):
        lane = np.uint64(ray) % np.uint64(LANES)
        if not lane:
            at = slice(ray, ray + LANES)
            promising = _approach(lattice, origins[at], directions[at], offsets[at], skipped)
        state = work.rays[ray]
        state.light, state.moment, state.behind, state.weight_behind, state.moment_behind = 1, 0, 0, 0, 0
        store(work.sums, (ray, 0), splat(0, CHANNELS))
        marcher = work.marchers[ray]
        if promising >> i64(lane) & 1 and launch(marcher, lattice, origins[ray], directions[ray], offsets[ray]):
            marcher.index, work.lit[lit] = max(marcher.index, skipped[0, lane]), ray
            lit += 1
            for axis in range(3):
                work.pending[ray, 3 + axis] = directions[ray, axis]
    return lit


@device
def _evaluate_block(networks: Networks, network: int, work: Workspace, start: int) -> int:
    """Take rays from the network's queue, and fill in rows from `start` on with their samples. Returns how many."""
    count = take_block(work.queues, network, work.bench.chosen)
    forward(networks, network, work.bench, work.pending, count)
    for i in range(count):
        ray, row = work.bench.chosen[i], np.uint64(start + i)
        work.samples[row].ray, work.samples[row].index = ray, work.marchers[ray].index - f32(1)
        store(work.queries, (row, 0), load(work.pending, (ray, 0), QUERY))
        store(work.decoder[0], (row, 0), output(networks, work.bench, i))
    return count


@kernel
def trace(
    networks: Networks,
    work: Workspace,
    lattice: Lattice,
    cutoff: Any,
    training: bool,
    origins: np.ndarray,
    directions: np.ndarray,
    offsets: np.ndarray,
) -> int:
    """Composite rays into `work.sums`. Returns the number of samples, or `OVERFLOW`, which spoils the workspace.

    Training keeps every sample's row for the backward pass; rendering uses the same few again and again.
    """
    waiting = taken = sweeps = 0
    for start in range(0, len(origins), BLOCK):
        waiting += _move_on(networks, work, lattice, _launch_block(work, lattice, start, origins, directions, offsets))
    while waiting:
        for turn in range(len(networks.weights)):
            network = len(networks.weights) - 1 - turn if sweeps % 2 else turn  # One way or the other follows each ray.
            while work.queues.first[network] != NOBODY:
                start = taken if training else 0
                if start + BLOCK > len(work.samples):
                    return OVERFLOW
                count = _evaluate_block(networks, network, work, start)
                rows = slice(start, start + count)
                lit = absorb_samples(work, lattice, cutoff, training, work.samples[rows], work.decoder[0][rows])
                waiting += _move_on(networks, work, lattice, lit) - count
                taken += count
        sweeps += 1
    return taken


@kernel
def collect(work: Workspace, rgb: np.ndarray, alpha: np.ndarray, nearness: np.ndarray) -> None:
    for ray in range(len(rgb)):
        alpha[ray], nearness[ray] = work.sums[ray, 0], work.rays[ray].moment
        for colour in range(3):
            rgb[ray, colour] = work.sums[ray, 1 + colour]


@kernel
def trace_backward(
    work: Workspace, lattice: Lattice, loss: Loss, rows: int, targets: Any, backgrounds: Any, colours: Any
) -> None:
    """Lay the traced rays over their backgrounds, and replace the rows' outputs by the gradient of the loss."""
    for ray in range(len(colours)):
        alpha, d_alpha = work.sums[ray, 0], f32(0)
        for colour in range(3):
            colours[ray, colour] = work.sums[ray, 1 + colour] + (f32(1) - alpha) * backgrounds[ray, colour]
        store(work.sums, (ray, 0), splat(0, CHANNELS))
        for colour in range(3):
            d_colour = min(max(colours[ray, colour] - targets[ray, colour], -loss.huber), loss.huber)
            work.sums[ray, 1 + colour] = d_colour
            d_alpha -= d_colour * backgrounds[ray, colour]
        work.sums[ray, 0] = d_alpha
    composite_backward(work, lattice, loss, rows)
    for row in range(rows):
        if not work.samples[row].weight > loss.negligible:
            work.queries[row, 0] = -1  # Outside the grid, where nothing learns.
