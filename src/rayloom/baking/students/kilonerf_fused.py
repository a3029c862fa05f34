"""Running KiloNeRF's kernels: scratch memory and threads.

Rays are shared among the threads for tracing, and networks for all else. So no two threads add to one gradient.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rayloom.base.memory import aligned_zeros
from rayloom.base.threads import in_parallel, spans, thread_count
from rayloom.kernels import grouped, kilonerf
from rayloom.kernels.fused import CHANNELS
from rayloom.kernels.grouped import HEADS, QUERY, Networks
from rayloom.kernels.marching import Lattice
from rayloom.kernels.network import BLOCK
from rayloom.methods.base import Batch, Method, Outcome
from rayloom.methods.hash_fused import kernel_loss
from rayloom.rendering.parallel import rendered_by
from rayloom.rendering.rays import Rays, Rendered

f32 = np.float32

_TASKS_A_THREAD = 4  # Networks differ in their load.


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
    queues, threads = grouped.new_queues(networks, len(queries)), thread_count()
    for run in runs:
        grouped.line_up(networks, queues, queries, run.start, run.stop)
    in_parallel(
        lambda at: kernel(networks, queues, grouped.new_bench(networks), at.start, at.stop, queries, *more),
        spans(len(networks.weights), 1 + _TASKS_A_THREAD * (threads - 1)),
    )


def render(networks: Networks, rays: Rays, lattice: Lattice, cutoff: float) -> Rendered:
    def trace(origins: np.ndarray, directions: np.ndarray, offsets: np.ndarray, *outputs: np.ndarray) -> None:
        work = kilonerf.new_workspace(networks, len(origins), *aligned_zeros(2, BLOCK, CHANNELS))
        kilonerf.trace(networks, work, lattice, f32(cutoff), False, origins, directions, offsets)
        kilonerf.collect(work, *outputs)

    return rendered_by(trace, rays)


class Tuner:
    """Back-propagates batches. It keeps the memory for their samples from step to step."""

    def __init__(self) -> None:
        self._rows = aligned_zeros(2, 0, CHANNELS)  # Each sample's query, and its output.

    def backward(
        self, networks: Networks, gradients: np.ndarray, batch: Batch, lattice: Lattice, settings: Method.Settings
    ) -> Outcome:
        colours = np.empty((len(batch.targets), 3), f32)
        arrays = (*batch.rays.arrays(), batch.targets.numpy(), batch.backgrounds.numpy(), colours)
        loss, shares = kernel_loss(settings), spans(len(colours), thread_count())

        def trace(task: tuple[slice, slice]) -> slice | None:
            (at, room), (queries, outputs) = task, self._rows
            work = kilonerf.new_workspace(networks, at.stop - at.start, queries[room], outputs[room])
            taken = kilonerf.trace(networks, work, lattice, loss.cutoff, True, *(array[at] for array in arrays[:3]))
            if taken == kilonerf.OVERFLOW:
                return None
            kilonerf.trace_backward(work, lattice, loss, taken, *(array[at] for array in arrays[3:]))
            return slice(room.start, room.start + taken)

        rows = max(self._rows.shape[1], 2 * settings.batch, BLOCK * len(shares))
        while True:
            if rows > self._rows.shape[1]:
                self._rows = aligned_zeros(2, rows, CHANNELS)
            runs = [run for run in in_parallel(trace, zip(shares, spans(rows, len(shares) or 1), strict=False)) if run]
            if len(runs) == len(shares):
                break
            rows *= 2
        _serve(grouped.back_propagate, networks, self._rows[0], runs, self._rows[1], gradients)
        return Outcome(torch.from_numpy(colours), sum(run.stop - run.start for run in runs))
