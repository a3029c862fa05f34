"""Running the fused kernels on the `hash` method's own tensors: scratch memory, threads and gradients."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayloom.base.memory import Lender, aligned_zeros
from rayloom.base.threads import in_parallel, over_spans, spans, thread_count
from rayloom.fields.hashgrid import HashGrid, Pull
from rayloom.fields.networks import TinyNetwork, gradient_array
from rayloom.kernels import fused
from rayloom.kernels.fused import CHANNELS, MOST_SAMPLES, PACKET, Gradients, Parameters, Workspace
from rayloom.kernels.hashgrid import FEATURES, position_gradient
from rayloom.kernels.marching import Lattice
from rayloom.kernels.poses import sum_wrenches
from rayloom.methods.base import Batch, Method, Outcome
from rayloom.methods.poses import Poses
from rayloom.rendering.rays import Rays, Rendered

f32 = np.float32


class _Desk(NamedTuple):
    """All that one thread writes while it trains."""

    work: Workspace
    into: Gradients


class _Lesson(NamedTuple):
    """What one thread has learnt for the table."""

    pulls: list[Pull]
    owners: list[np.ndarray]  # For each pull, its points' rays.
    samples: int


class FusedPath:
    def __init__(self, grid: HashGrid, decoder: TinyNetwork, shader: TinyNetwork) -> None:
        self._grid, self._matrices = grid, [*decoder.parameters(), *shader.parameters()]
        self.window: np.ndarray | None = None  # (features, 1): it is applied to the decoder's first matrix.
        self._decoder, self._shader = decoder.arrays(), shader.arrays()
        self._transposed = tuple(aligned_zeros(*matrix.T.shape) for matrix in self._matrices)
        self._workspaces = Lender(lambda: fused.new_workspace(self._parameters, PACKET))
        self._desks: list[_Desk] = []

    @property
    def _parameters(self) -> Parameters:
        first, *rest = self._decoder
        decoder = self._decoder if self.window is None else (first * self.window, *rest)
        return Parameters(self._grid.array(), self._grid.levels, decoder, self._shader)

    def density(self, points: Tensor) -> Tensor:
        places, density = points.detach().float().contiguous().numpy(), np.empty(len(points), f32)

        def query(at: slice) -> None:
            with self._workspaces.borrowed() as work:
                fused.query_density(self._parameters, work, places[at], density[at])

        over_spans(query, len(places))
        return torch.from_numpy(density)

    def render(self, rays: Rays, lattice: Lattice, cutoff: float, lights: Tensor | None = None) -> Rendered:
        count = len(rays.origins)
        inputs = (*rays.arrays(), _for_each_ray(lights, count))
        outputs = np.empty((count, 3), f32), np.empty(count, f32), np.empty(count, f32)

        def render(at: slice) -> None:
            points, (*sources, rgb, alpha, nearness) = np.empty((PACKET, 3), f32), (a[at] for a in inputs + outputs)
            with self._workspaces.borrowed() as work:
                fused.render_rays(self._parameters, work, lattice, f32(cutoff), *sources, points, rgb, alpha, nearness)

        over_spans(render, count, PACKET)
        return Rendered(*map(torch.from_numpy, outputs))

    def backward(
        self, batch: Batch, lattice: Lattice, settings: Method.Settings, poses: Poses | None, lights: Tensor | None
    ) -> Outcome:
        colours = np.empty((len(batch.targets), 3), f32)
        d_lights = _for_each_ray(lights, len(colours))  # They go in as the lights themselves.
        arrays = (*batch.rays.arrays(), d_lights, batch.targets.numpy(), batch.backgrounds.numpy(), colours)
        loss = kernel_loss(settings)
        shares = spans(len(colours), thread_count(), PACKET)
        self._lay_desks(len(shares), settings)
        moving = poses if poses is not None and poses.rate and batch.rays.photos is not None else None

        def learn(desk: _Desk, share: slice) -> tuple[_Lesson, Any]:
            lesson = self._learn(desk, lattice, loss, [array[share] for array in arrays])
            return lesson, moving and self._wrenches(moving, batch.rays.pick(share), lesson)

        results = in_parallel(lambda task: learn(*task), zip(self._desks, shares, strict=False))
        self._grid.back_propagate([pull for lesson, _ in results for pull in lesson.pulls])
        if self.window is not None:
            for _, into in self._desks:
                into.d_decoder[0][:] *= self.window
        if moving and results:
            moving.back_propagate(torch.from_numpy(sum(wrenches for _, wrenches in results)))
        for _, into in self._desks[: len(shares)]:
            for matrix, share in zip(self._matrices, into.d_decoder + into.d_shader, strict=True):
                gradient_array(matrix)[:] += share
                share[:] = 0
        if lights is not None:
            lights.backward(torch.from_numpy(d_lights))
        return Outcome(torch.from_numpy(colours), sum(lesson.samples for lesson, _ in results))

    def _learn(self, desk: _Desk, lattice: Lattice, loss: fused.Loss, arrays: list[np.ndarray]) -> _Lesson:
        pulls: list[Pull] = []
        owners, samples, done = [], 0, 0
        while True:
            rays, taken, kept = fused.learn_rays(self._parameters, desk.work, lattice, loss, *arrays, desk.into)
            pull, samples = (desk.into.points[:kept], desk.into.d_features), samples + taken
            owners.append(desk.into.owners[:kept] + done)
            if rays == len(arrays[0]):
                return _Lesson([*pulls, pull], owners, samples)
            pulls.append(_copied(pull))  # The desk is full.
            arrays, done = [array[rays:] for array in arrays], done + rays

    def _wrenches(self, poses: Poses, rays: Rays, lesson: _Lesson) -> np.ndarray:
        """(photos, 6): the gradient of each camera's twist."""
        assert rays.photos is not None
        wrenches, about = np.zeros(poses.moves.shape, f32), (rays.arrays()[1], rays.photos.contiguous().numpy())
        maps = poses.space.regions, poses.field_from_grid.numpy()
        for (points, d_features), owners in zip(lesson.pulls, lesson.owners, strict=True):
            d_points = np.zeros_like(points)
            position_gradient(self._grid.array(), self._grid.levels, points, d_features, d_points)
            sum_wrenches(*maps, points, d_points, owners, *about, wrenches)
        return wrenches

    def _lay_desks(self, count: int, settings: Method.Settings) -> None:
        rows = PACKET * max(MOST_SAMPLES, settings.samples)  # A young field's rays cross the whole grid.
        self._desks += [self._new_desk(settings.batch // count, rows) for _ in range(count - len(self._desks))]
        if self._grid.pending:  # An earlier batch's pulls still lie on the desks.
            self._grid.pending = list(map(_copied, self._grid.pending))
        for transposed, matrix in zip(
            self._transposed, self._parameters.decoder + self._parameters.shader, strict=True
        ):
            transposed[:] = matrix.T

    def _new_desk(self, samples: int, rows: int) -> _Desk:
        room, split = 2 * samples + rows + PACKET, len(self._parameters.decoder)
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
        return _Desk(fused.new_workspace(self._parameters, rows), into)


def kernel_loss(settings: Method.Settings) -> fused.Loss:
    return fused.Loss(*(f32(getattr(settings, name)) for name in fused.Loss._fields))


def _for_each_ray(lights: Tensor | None, count: int) -> np.ndarray:
    """A copy that the kernels may overwrite."""
    return np.empty((0, 3, CHANNELS), f32) if lights is None else lights.detach().expand(count, -1, -1).numpy().copy()


def _copied(pull: Pull) -> Pull:
    points, d_features = pull
    return points.copy(), d_features[:, : len(points)].copy()
