"""Running the fused kernels on the `hash` method's own tensors."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayloom.base.memory import aligned_zeros
from rayloom.base.runner import Arrays, Runner, SampleBuffer
from rayloom.base.threads import pieces
from rayloom.fields.hashgrid import HashGrid, PartialGradient
from rayloom.fields.networks import TinyNetwork, gradient_array
from rayloom.kernels.fused import CHANNELS, OVERFLOW, PACKET, Loss
from rayloom.kernels.hashgrid import position_gradient
from rayloom.kernels.marching import MarchGrid
from rayloom.methods.corrections.poses import Poses
from rayloom.methods.hash.kernels import rays as kernels
from rayloom.methods.hash.kernels.poses import sum_wrenches
from rayloom.methods.hash.kernels.rays import MOST_SAMPLES, KeptSamples, Networks, Parameters, Workspace
from rayloom.methods.steps import Batch, Outcome
from rayloom.rendering.rays import Rays, Rendered

f32 = np.float32

_POINTS_A_CALL = 8 * PACKET


class _PartialGradient(NamedTuple):
    """What one piece of a batch adds, besides the networks' gradients."""

    table: PartialGradient
    twists: np.ndarray | None  # (photos, 6), if the cameras learn in this step.
    samples: int  # Or `OVERFLOW`.


class FusedPath:
    def __init__(self, grid: HashGrid, decoder: TinyNetwork, shader: TinyNetwork) -> None:
        self._grid, self._matrices = grid, [*decoder.parameters(), *shader.parameters()]
        self.window: np.ndarray | None = None  # (features, 1): it is applied to the decoder's first matrix.
        self._decoder, self._shader = decoder.arrays(), shader.arrays()
        self._transposed = tuple(aligned_zeros(*matrix.T.shape) for matrix in self._matrices)
        self._rendering = Runner(lambda: kernels.new_workspace(self._parameters, PACKET))
        self._training: Runner[Workspace] | None = None
        self._kept = SampleBuffer(lambda rows: kernels.new_kept_samples(len(grid.spans), rows))

    @property
    def _parameters(self) -> Parameters:
        first, *rest = self._decoder
        decoder = self._decoder if self.window is None else (first * self.window, *rest)
        return Parameters(self._grid.array(), self._grid.levels, decoder, self._shader)

    def density(self, points: Tensor) -> Tensor:
        arrays = _, density = points.detach().float().contiguous().numpy(), np.empty(len(points), f32)
        self._rendering.over_rows(partial(kernels.query_density, self._parameters), arrays, _POINTS_A_CALL)
        return torch.from_numpy(density)

    def render(self, rays: Rays, march_grid: MarchGrid, cutoff: float, appearances: Tensor | None = None) -> Rendered:
        count, parameters = len(rays.origins), self._parameters
        outputs = np.empty((count, 3), f32), np.empty(count, f32), np.empty(count, f32)

        def render(work: Workspace, *rows: np.ndarray) -> None:
            kernels.render_rays(parameters, work, march_grid, f32(cutoff), *rows)

        self._rendering.over_rows(render, (*rays.arrays(), _for_each_ray(appearances, count), *outputs), PACKET)
        return Rendered(*map(torch.from_numpy, outputs))

    def backward(
        self, batch: Batch, march_grid: MarchGrid, settings: Any, poses: Poses | None, appearances: Tensor | None
    ) -> Outcome:
        colours, rays = np.empty((len(batch.targets), 3), f32), batch.rays.arrays()
        moving = poses if poses is not None and poses.rate and batch.rays.photos is not None else None
        photos = batch.rays.photos.contiguous().numpy() if moving and batch.rays.photos is not None else None
        parameters, loss, cuts = self._parameters, kernel_loss(settings), pieces(len(colours), PACKET)
        runner, transposed = self._runner_for(settings.samples), self._transpose(parameters)
        if self._grid.pending:  # An earlier batch's are views of the samples that this one overwrites.
            self._grid.pending = list(map(_copied, self._grid.pending))

        def learn(
            kept: KeptSamples, rows: dict[int, slice]
        ) -> tuple[Arrays, np.ndarray, list[_PartialGradient]] | None:
            d_appearances = _for_each_ray(appearances, len(colours))  # The kernel replaces them by their gradient.
            arrays = *rays, d_appearances, batch.targets.numpy(), batch.backgrounds.numpy(), colours

            def learn_piece(work: Workspace, gradients: Arrays, at: slice) -> _PartialGradient:
                own = rows[at.start]
                into = self._by_network(gradients), kept, own.start, own.stop
                samples, end = kernels.learn_rays(
                    parameters, work, march_grid, loss, transposed, *into, *(a[at] for a in arrays)
                )
                table, twists = (kept.points[own.start : end], kept.d_features[:, own.start : end]), None
                if moving and photos is not None:
                    twists = _twists(parameters, moving, table, kept.ray_indices[own], rays[1][at], photos[at])
                return _PartialGradient(table, twists, samples)

            gradients, parts = runner.learn(learn_piece, cuts)
            return None if any(part.samples == OVERFLOW for part in parts) else (gradients, d_appearances, parts)

        gradients, d_appearances, parts = self._kept.filled(learn, cuts, settings.batch)
        self._grid.back_propagate([part.table for part in parts])
        if self.window is not None:
            gradients[0][:] *= self.window
        for matrix, gradient in zip(self._matrices, gradients, strict=True):
            gradient_array(matrix)[:] += gradient
        if moving and parts:
            moving.back_propagate(torch.from_numpy(np.sum([p.twists for p in parts if p.twists is not None], 0)))
        if appearances is not None:
            appearances.backward(torch.from_numpy(d_appearances))
        return Outcome(torch.from_numpy(colours), sum(part.samples for part in parts))

    def _runner_for(self, samples: int) -> Runner[Workspace]:
        if self._training is None:
            rows = PACKET * max(MOST_SAMPLES, samples)  # Early in training, rays cross the whole grid.
            shapes = [tuple(matrix.shape) for matrix in self._matrices]
            self._training = Runner(lambda: kernels.new_workspace(self._parameters, rows), shapes)
        return self._training

    def _transpose(self, parameters: Parameters) -> Networks:
        for transposed, matrix in zip(self._transposed, parameters.decoder + parameters.shader, strict=True):
            transposed[:] = matrix.T
        return self._by_network(self._transposed)

    def _by_network(self, matrices: Arrays) -> Networks:
        return Networks(matrices[: len(self._decoder)], matrices[len(self._decoder) :])


def _twists(parameters: Parameters, poses: Poses, samples: PartialGradient, *rays: np.ndarray) -> np.ndarray:
    """(photos, 6): the gradient of each camera's twist. `rays` are as `sum_wrenches` takes them."""
    (points, d_features), d_twists = samples, np.zeros(poses.moves.shape, f32)
    d_points = np.zeros_like(points)
    position_gradient(parameters.table, parameters.levels, points, d_features, d_points)
    sum_wrenches(poses.space.regions, poses.field_from_grid.numpy(), points, d_points, *rays, d_twists)
    return d_twists


def kernel_loss(settings: Any) -> Loss:
    return Loss(*(f32(getattr(settings, name)) for name in Loss._fields))


def _for_each_ray(appearances: Tensor | None, count: int) -> np.ndarray:
    """A copy that the kernels may overwrite."""
    if appearances is None:
        return np.empty((0, 3, CHANNELS), f32)
    return appearances.detach().expand(count, -1, -1).numpy().copy()


def _copied(samples: PartialGradient) -> PartialGradient:
    points, d_features = samples
    return points.copy(), d_features[:, : len(points)].copy()
