"""Running KiloNeRF's kernels.

Threads share out rays to trace, and networks for all else. So no two threads add to one gradient.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayloom.base.memory import aligned_zeros
from rayloom.base.runner import Runner, SampleBuffer
from rayloom.base.threads import in_parallel, pieces
from rayloom.kernels.fused import CHANNELS, OVERFLOW
from rayloom.kernels.marching import MarchGrid
from rayloom.kernels.network import BLOCK
from rayloom.methods.hash.fused import kernel_loss
from rayloom.methods.steps import Batch, Outcome
from rayloom.rendering.parallel import rendered_by
from rayloom.rendering.rays import Rays, Rendered
from rayloom.research.kilonerf.kernels import grouped
from rayloom.research.kilonerf.kernels import rays as kilonerf
from rayloom.research.kilonerf.kernels.grouped import HEADS, QUERY, Networks

f32 = np.float32

_RAYS_A_NETWORK = 32  # In a piece, or threads trace equal shares: each piece fetches every network's weights again.


def as_queries(points: Tensor, directions: Tensor) -> np.ndarray:
    queries = np.zeros((len(points), QUERY), f32)
    queries[:, :3], queries[:, 3:6] = points.detach().numpy(), directions.detach().numpy()
    return queries


def evaluate(networks: Networks, points: Tensor, directions: Tensor) -> Tensor:
    """(n, 4): the logarithm of density, and colour before its sigmoid."""
    queries, outputs = as_queries(points, directions), np.empty((len(points), CHANNELS), f32)
    _serve(grouped.evaluate, networks, queries, [slice(0, len(queries))], outputs)
    return torch.from_numpy(outputs[:, :HEADS])


def _serve(
    kernel: Callable[..., None], networks: Networks, queries: np.ndarray, runs: list[slice], *more: np.ndarray
) -> None:
    """Group these runs of the queries by network, and give all groups to a kernel."""
    queues = grouped.new_queues(networks, len(queries))
    for run in runs:
        grouped.line_up(networks, queues, queries, run.start, run.stop)
    Runner(lambda: grouped.new_block_workspace(networks)).over_pieces(
        lambda work, at: kernel(networks, queues, work, at.start, at.stop, queries, *more),
        pieces(len(networks.weights)),
    )


def render(networks: Networks, rays: Rays, march_grid: MarchGrid, cutoff: float) -> Rendered:
    def trace(origins: np.ndarray, directions: np.ndarray, offsets: np.ndarray, *outputs: np.ndarray) -> None:
        work = kilonerf.new_workspace(networks, len(origins), *aligned_zeros(2, BLOCK, CHANNELS))
        kilonerf.trace(networks, work, march_grid, f32(cutoff), False, origins, directions, offsets)
        kilonerf.collect(work, *outputs)

    return rendered_by(trace, rays)


class Tuner:
    """Back-propagates batches. It keeps the memory for their samples from step to step."""

    def __init__(self) -> None:
        self._samples = SampleBuffer(lambda rows: aligned_zeros(2, rows, CHANNELS))  # Queries, and their outputs.

    def backward(
        self, networks: Networks, gradients: np.ndarray, batch: Batch, march_grid: MarchGrid, settings: Any
    ) -> Outcome:
        colours = np.empty((len(batch.targets), 3), f32)
        arrays = (*batch.rays.arrays(), batch.targets.numpy(), batch.backgrounds.numpy(), colours)
        loss, cuts = kernel_loss(settings), pieces(len(colours), smallest=_RAYS_A_NETWORK * len(networks.weights))

        def trace(samples: np.ndarray, rows: slice, at: slice) -> slice | None:
            work = kilonerf.new_workspace(networks, at.stop - at.start, *samples[:, rows])
            taken = kilonerf.trace(networks, work, march_grid, loss.cutoff, True, *(array[at] for array in arrays[:3]))
            if taken == OVERFLOW:
                return None
            kilonerf.trace_backward(work, march_grid, loss, taken, *(array[at] for array in arrays[3:]))
            return slice(rows.start, rows.start + taken)

        def learn(samples: np.ndarray, rows: dict[int, slice]) -> int | None:
            runs = [run for run in in_parallel(lambda at: trace(samples, rows[at.start], at), cuts) if run]
            if len(runs) < len(cuts):
                return None
            _serve(grouped.back_propagate, networks, samples[0], runs, samples[1], gradients)
            return sum(run.stop - run.start for run in runs)

        return Outcome(torch.from_numpy(colours), self._samples.filled(learn, cuts, settings.batch))
