"""Running the fused kernels on the `hash` method's own tensors: scratch memory, threads and gradients."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayloom.base.memory import Lender, aligned_zeros
from rayloom.base.threads import in_parallel, over_spans, spans, thread_count
from rayloom.fields.hashgrid import HashGrid, Pull
from rayloom.fields.networks import TinyNetwork, gradient_array
from rayloom.kernels import fused
from rayloom.kernels.fused import MOST_SAMPLES, PACKET, Gradients, Parameters, Workspace
from rayloom.kernels.hashgrid import FEATURES
from rayloom.kernels.marching import Lattice
from rayloom.methods.base import Batch, Method, Outcome
from rayloom.rendering.rays import Rays, Rendered

f32 = np.float32

_TRAINING_ROWS = PACKET * MOST_SAMPLES


class _Desk(NamedTuple):
    """All that one thread writes while it trains."""

    work: Workspace
    into: Gradients


class FusedPath:
    def __init__(self, grid: HashGrid, decoder: TinyNetwork, shader: TinyNetwork) -> None:
        self._grid, self._matrices = grid, [*decoder.parameters(), *shader.parameters()]
        self._parameters = Parameters(grid.table.detach().numpy(), grid.levels, decoder.arrays(), shader.arrays())
        self._transposed = tuple(aligned_zeros(*matrix.T.shape) for matrix in self._matrices)
        self._workspaces = Lender(lambda: fused.new_workspace(self._parameters, PACKET))
        self._desks: list[_Desk] = []

    def density(self, points: Tensor) -> Tensor:
        places, density = points.detach().float().contiguous().numpy(), np.empty(len(points), f32)

        def query(at: slice) -> None:
            with self._workspaces.borrowed() as work:
                fused.query_density(self._parameters, work, places[at], density[at])

        over_spans(query, len(places))
        return torch.from_numpy(density)

    def render(self, rays: Rays, lattice: Lattice, cutoff: float) -> Rendered:
        inputs, count = rays.arrays(), len(rays.origins)
        outputs = np.empty((count, 3), f32), np.empty(count, f32), np.empty(count, f32)

        def render(at: slice) -> None:
            points, (*sources, rgb, alpha, nearness) = np.empty((PACKET, 3), f32), (a[at] for a in inputs + outputs)
            with self._workspaces.borrowed() as work:
                fused.render_rays(self._parameters, work, lattice, f32(cutoff), *sources, points, rgb, alpha, nearness)

        over_spans(render, count, PACKET)
        return Rendered(*map(torch.from_numpy, outputs))

    def backward(self, batch: Batch, lattice: Lattice, settings: Method.Settings) -> Outcome:
        colours = np.empty((len(batch.targets), 3), f32)
        arrays = (*batch.rays.arrays(), batch.targets.numpy(), batch.backgrounds.numpy(), colours)
        loss = fused.Loss(*(f32(getattr(settings, name)) for name in fused.Loss._fields))
        shares = spans(len(colours), thread_count(), PACKET)
        self._lay_desks(len(shares), settings.batch)
        results = in_parallel(
            lambda task: self._learn(task[0], lattice, loss, [array[task[1]] for array in arrays]),
            zip(self._desks, shares, strict=False),
        )
        self._grid.back_propagate([pull for pulls, _ in results for pull in pulls])
        for _, into in self._desks[: len(shares)]:
            for matrix, share in zip(self._matrices, into.d_decoder + into.d_shader, strict=True):
                gradient_array(matrix)[:] += share
                share[:] = 0
        return Outcome(torch.from_numpy(colours), sum(samples for _, samples in results))

    def _learn(
        self, desk: _Desk, lattice: Lattice, loss: fused.Loss, arrays: list[np.ndarray]
    ) -> tuple[list[Pull], int]:
        pulls: list[Pull] = []
        samples = 0
        while True:
            rays, taken, kept = fused.learn_rays(self._parameters, desk.work, lattice, loss, *arrays, desk.into)
            pull, samples = (desk.into.points[:kept], desk.into.d_features), samples + taken
            if rays == len(arrays[0]):
                return [*pulls, pull], samples
            pulls.append(_copied(pull))  # The desk is full.
            arrays = [array[rays:] for array in arrays]

    def _lay_desks(self, count: int, samples: int) -> None:
        self._desks += [self._new_desk(samples // count) for _ in range(count - len(self._desks))]
        if self._grid.pending:  # An earlier batch's pulls still lie on the desks.
            self._grid.pending = list(map(_copied, self._grid.pending))
        for transposed, matrix in zip(
            self._transposed, self._parameters.decoder + self._parameters.shader, strict=True
        ):
            transposed[:] = matrix.T

    def _new_desk(self, samples: int) -> _Desk:
        room, split = 2 * samples + _TRAINING_ROWS + PACKET, len(self._parameters.decoder)
        gradients = tuple(aligned_zeros(*matrix.shape) for matrix in self._matrices)
        into = Gradients(
            decoder_transposed=self._transposed[:split],
            shader_transposed=self._transposed[split:],
            d_decoder=gradients[:split],
            d_shader=gradients[split:],
            points=aligned_zeros(room, 3),
            owners=np.zeros(room, np.uint32),
            d_features=aligned_zeros(len(self._grid.spans), room, FEATURES),
        )
        return _Desk(fused.new_workspace(self._parameters, _TRAINING_ROWS), into)


def _copied(pull: Pull) -> Pull:
    points, d_features = pull
    return points.copy(), d_features[:, : len(points)].copy()
