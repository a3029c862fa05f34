"""Choosing the points along rays at which a field is asked."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayloom.base.threads import over_spans
from rayloom.kernels import compositing, marching
from rayloom.kernels.marching import MARCHER, Lattice
from rayloom.rendering.rays import Rays

# Points in the grid (n, 3) and directions (n, 3) -> density for one unit of the grid (n,), and values (n, channels).
Field = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

_RAYS_FOR_A_THREAD = 256


class Samples(NamedTuple):
    """The samples of many rays, packed ray by ray and front to back."""

    starts: Tensor  # (rays + 1,): ray r has the samples from starts[r] to starts[r + 1].
    owners: Tensor  # (n,): each sample's ray.
    points: Tensor  # (n, 3) in the grid.
    lengths: Tensor  # (n,): the stretch of its ray, in the grid, that each stands for.
    paths: Tensor  # (n,): how far along its ray each lies, in the grid.
    distances: Tensor  # (n,): the same in the field.


def march(rays: Rays, lattice: Lattice, field: Field, cutoff: float, stride: int) -> tuple[Samples, Tensor, Tensor]:
    """Take even steps through the occupied cells, until a ray's light has fallen to `cutoff`.

    Only the field can tell when that is, so it is asked in rounds, at first of `stride` samples a ray.
    Returns the samples, and the field's density and values there, without gradients.
    """
    marchers, light = _launched(rays, lattice), np.ones(len(rays.origins), np.float32)
    rounds: list[tuple[np.ndarray, ...]] = []
    lit, taken = np.arange(len(light)), 0
    while len(lit) or not rounds:
        most = max(stride, taken // 2)  # Long rays take ever more at once: few rounds, and a bounded share wasted.
        owners, points, *along = _next_samples(marchers, lattice, lit, most)
        with torch.no_grad():
            answer = field(torch.from_numpy(points), rays.directions.index_select(0, torch.from_numpy(owners)))
        density, values = (part.float().numpy() for part in answer)
        reached = np.empty(len(owners), bool)
        compositing.dim(owners, density * lattice.step, cutoff, light, reached)
        rounds.append((reached, owners, points, *along, density, values))
        lit = np.flatnonzero((np.bincount(owners, minlength=len(light)) == most) & (light > cutoff))
        taken += most
    reached, owners, *columns = map(np.concatenate, zip(*rounds, strict=True))
    kept = np.flatnonzero(reached)
    kept = kept[np.argsort(owners[kept], kind="stable")]
    rays_of, points_at, distances, paths, *found = (torch.from_numpy(c.take(kept, 0)) for c in (owners, *columns))
    starts = torch.from_numpy(np.bincount(rays_of.numpy() + 1, minlength=len(light) + 1).cumsum())
    lengths = torch.full_like(paths, float(lattice.step))
    return Samples(starts, rays_of, points_at, lengths, paths, distances), found[0], found[1]


def ray_lengths(rays: Rays, lattice: Lattice) -> Tensor:
    """How far each ray runs through the grid, from its first sample on."""
    lengths = np.empty(len(rays.origins), np.float32)
    marching.measure_rays(_launched(rays, lattice), lattice, lengths)
    return torch.from_numpy(lengths)


def samples_at(rays: Rays, lattice: Lattice, paths: Tensor, lengths: Tensor) -> Samples:
    """Samples at the sorted `paths` (rays, n), occupied or not. Every ray must meet the grid."""
    count, each = paths.shape
    points, distances = np.empty((count * each, 3), np.float32), np.empty(count * each, np.float32)
    marching.place_samples(_launched(rays, lattice), lattice, paths.contiguous().numpy(), points, distances)
    starts, owners = torch.arange(count + 1) * each, torch.arange(count).repeat_interleave(each)
    return Samples(
        starts, owners, torch.from_numpy(points), lengths.ravel(), paths.ravel(), torch.from_numpy(distances)
    )


def _launched(rays: Rays, lattice: Lattice) -> np.ndarray:
    marchers = np.zeros(len(rays.origins), MARCHER)
    marching.launch_rays(marchers, lattice, *rays.arrays())
    return marchers


def _next_samples(marchers: np.ndarray, lattice: Lattice, lit: np.ndarray, most: int) -> list[np.ndarray]:
    """Owners, points, distances and paths."""

    def march_some(span: slice) -> list[np.ndarray]:
        room = len(lit[span]) * most
        columns: list[np.ndarray] = [
            np.empty(room, np.int64),
            *(np.empty(shape, np.float32) for shape in ((room, 3), room, room)),
        ]
        found = marching.march_rays(marchers, lattice, lit[span], most, *columns)
        return [column[:found] for column in columns]

    parts = over_spans(march_some, len(lit), _RAYS_FOR_A_THREAD) or [march_some(slice(0))]
    return [np.concatenate(column) for column in zip(*parts, strict=True)]
