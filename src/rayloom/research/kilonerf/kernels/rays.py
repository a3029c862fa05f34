"""KiloNeRF's fused kernel: march, group by network, evaluate and composite.

A ray waits in the queue of the network that its next sample belongs to. A network serves its queue until every ray in
it has ended or moved on to another cell, and the networks are swept until no ray waits. So nothing is evaluated in
empty space or behind a surface. Marching and compositing are those of `fused.py`, and so is a *row*.
"""

from typing import Any, NamedTuple

import numpy as np

from rayloom.base.jit import device, kernel, stage
from rayloom.base.memory import aligned_zeros
from rayloom.kernels.compositing import huber_gradient
from rayloom.kernels.fused import (
    CHANNELS,
    OVERFLOW,
    RAY,
    SAMPLE,
    Loss,
    absorb_samples,
    composite_backward,
    find_samples,
    launch_packet,
)
from rayloom.kernels.marching import MARCHER, MarchGrid
from rayloom.kernels.network import BLOCK, Matrices
from rayloom.kernels.simd import load, splat, store
from rayloom.research.kilonerf.kernels.grouped import (
    END,
    QUERY,
    BlockWorkspace,
    Networks,
    Queues,
    forward,
    join_queue,
    new_block_workspace,
    new_queues,
    output,
    take_block,
)

f32 = np.float32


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
    active: np.ndarray
    found: np.ndarray
    points: np.ndarray
    block: BlockWorkspace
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
        active=np.zeros(BLOCK, np.uint32),
        found=np.zeros(BLOCK + 1, SAMPLE),
        points=aligned_zeros(BLOCK, 3),
        block=new_block_workspace(networks),
        queues=new_queues(networks, rays),
    )


@stage
def _move_on(networks: Networks, work: Workspace, march_grid: MarchGrid, active: int) -> int:
    """Queue the first `active` rays for their next samples. Returns how many had one."""
    found, _ = find_samples(work, march_grid, active, work.found, work.points, 0.0)
    for i in range(found):
        ray = work.found[i].ray
        for axis in range(3):
            work.pending[ray, axis] = work.points[i, axis]
        join_queue(networks, work.queues, ray, work.points[i])
    return found


@device
def _launch_block(
    work: Workspace, march_grid: MarchGrid, start: int, origins: Any, directions: Any, offsets: Any
) -> int:
    at = slice(start, start + BLOCK)
    active = launch_packet(work, march_grid, start, origins[at], directions[at], offsets[at])
    for ray in work.active[:active]:
        for axis in range(3):
            work.pending[ray, 3 + axis] = directions[ray, axis]
    return active


@device
def _evaluate_block(networks: Networks, network: int, work: Workspace, start: int) -> int:
    """Take rays from the network's queue, and fill in rows from `start` on with their samples. Returns how many."""
    count = take_block(work.queues, network, work.block.chosen)
    forward(networks, network, work.block, work.pending, count)
    for i in range(count):
        ray, row = work.block.chosen[i], np.uint64(start + i)
        work.samples[row].ray, work.samples[row].index = ray, work.marchers[ray].index - f32(1)
        store(work.queries, (row, 0), load(work.pending, (ray, 0), QUERY))
        store(work.decoder[0], (row, 0), output(networks, work.block, i))
    return count


@kernel
def trace(
    networks: Networks,
    work: Workspace,
    march_grid: MarchGrid,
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
        waiting += _move_on(
            networks, work, march_grid, _launch_block(work, march_grid, start, origins, directions, offsets)
        )
    while waiting:
        for turn in range(len(networks.weights)):
            network = len(networks.weights) - 1 - turn if sweeps % 2 else turn  # Alternate, to follow rays both ways.
            while work.queues.first[network] != END:
                start = taken if training else 0
                if start + BLOCK > len(work.samples):
                    return OVERFLOW
                count = _evaluate_block(networks, network, work, start)
                rows = slice(start, start + count)
                active = absorb_samples(
                    work, march_grid, cutoff, training, work.samples[rows], work.decoder[0][rows], work.active
                )
                waiting += _move_on(networks, work, march_grid, active) - count
                taken += count
        sweeps += 1
    return taken


@kernel
def collect(work: Workspace, rgb: np.ndarray, alpha: np.ndarray, disparity: np.ndarray) -> None:
    for ray in range(len(rgb)):
        alpha[ray], disparity[ray] = work.sums[ray, 0], work.rays[ray].moment
        for colour in range(3):
            rgb[ray, colour] = work.sums[ray, 1 + colour]


@kernel
def trace_backward(
    work: Workspace, march_grid: MarchGrid, loss: Loss, rows: int, targets: Any, backgrounds: Any, colours: Any
) -> None:
    """Lay the traced rays over their backgrounds, and replace the rows' outputs by the gradient of the loss."""
    for ray in range(len(colours)):
        alpha, d_alpha = work.sums[ray, 0], f32(0)
        for colour in range(3):
            colours[ray, colour] = work.sums[ray, 1 + colour] + (f32(1) - alpha) * backgrounds[ray, colour]
        store(work.sums, (ray, 0), splat(0, CHANNELS))
        for colour in range(3):
            d_colour = huber_gradient(colours[ray, colour] - targets[ray, colour], loss.huber)
            work.sums[ray, 1 + colour] = d_colour
            d_alpha -= d_colour * backgrounds[ray, colour]
        work.sums[ray, 0] = d_alpha
    composite_backward(work, march_grid, loss, rows)
    for row in range(rows):
        if not work.samples[row].weight > loss.negligible:
            work.queries[row, 0] = -1  # Outside the grid, so it goes to the untrained `AIR` network.
