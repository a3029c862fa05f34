"""Choosing the points along rays at which a field is asked."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rayloom.base.threads import over_spans
from rayloom.kernels import compositing, marching
from rayloom.kernels.marching import MARCHER, Lattice
from rayloom.rendering.rays import Rays

# Points in the grid (n, 3) and directions (n, 3) -> density for one unit of the grid (n,), and values (n, channels).
Field = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

_RAYS_FOR_A_THREAD = 256
_SMALLEST_ROUND = 128  # Asking a field about fewer samples takes no less time.
_FLOOR = 1e-5  # Of a coarse weight, so that a ray that met nothing is still sampled.


class Samples(NamedTuple):
    """The samples of many rays, packed ray by ray and front to back."""

    starts: Tensor  # (rays + 1,): ray r has the samples from starts[r] to starts[r + 1].
    owners: Tensor  # (n,): each sample's ray.
    points: Tensor  # (n, 3) in the grid.
    lengths: Tensor  # (n,): the stretch of its ray, in the grid, that each stands for.
    paths: Tensor  # (n,): how far along its ray each lies, in the grid.
    distances: Tensor  # (n,): the same in the field.


def march(
    rays: Rays, lattice: Lattice, field: Field, cutoff: float, stride: int, about: Tensor | None = None
) -> tuple[Samples, Tensor, Tensor]:
    """Take even steps through the occupied cells, until a ray's light has fallen to `cutoff`.

    Only the field can tell when that is, so it is asked in rounds, at first of `stride` samples a ray.
    Returns the samples, and the field's density and values there, without gradients.
    With each point, the field gets its ray's row of `about`: by default, the direction.
    """
    about = rays.directions if about is None else about
    marchers, light = _launched(rays, lattice), np.ones(len(rays.origins), np.float32)
    rounds: list[tuple[np.ndarray, ...]] = []
    lit, taken = np.arange(len(light)), 0
    while len(lit) or not rounds:
        # Long rays take ever more at once: few rounds, and a bounded share wasted.
        most = max(stride, taken * stride // 12, _SMALLEST_ROUND // max(1, len(lit)))
        owners, points, *along = _next_samples(marchers, lattice, lit, most)
        with torch.no_grad():
            answer = field(torch.from_numpy(points), about.index_select(0, torch.from_numpy(owners)))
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


class Course(NamedTuple):
    """The stretches of some rays that are worth sampling, joined end to end. A *place* on them runs from 0 to 1."""

    met: Tensor  # For each ray that was offered, whether it has any such stretch.
    rays: Rays  # Those that do.
    lengths: Tensor  # Of their courses, in the grid.
    locate: Callable[[Tensor, Tensor], Samples]  # From places and the lengths that they stand for, both (rays, n).

    def samples(self, places: Tensor) -> Samples:
        """A sample at each of the sorted `places` (rays, n), standing for the stretch up to the next one."""
        return self.locate(places, places.diff(append=places.new_ones(len(places), 1)) * self.lengths[:, None])

    def for_all_rays(self, values: Tensor) -> Tensor:
        """`values` of the rays that have a course, among zeros for the others."""
        return values.new_zeros(len(self.met), *values.shape[1:]).index_put_((self.met,), values)


def through_cells(rays: Rays, lattice: Lattice) -> Course:
    """Each ray's way through the occupied cells, to the nearest step of the lattice."""
    step, ends = float(lattice.step), ray_lengths(rays, lattice)
    most = int(ends.numpy().max(initial=0) / step) + 2
    owners, _, _, stops = _next_samples(_launched(rays, lattice), lattice, np.arange(len(ends)), most)
    counts = torch.from_numpy(np.bincount(owners, minlength=len(ends)))
    met = counts > 0
    rays, counts, ends = rays.pick(met), counts[met, None], ends[met, None]
    firsts = counts.cumsum(0) - counts

    def locate(places: Tensor, lengths: Tensor) -> Samples:
        steps = places * counts
        whole = steps.long().minimum(counts - 1)
        paths = torch.from_numpy(stops).take(firsts + whole) + (steps - whole - 0.5) * step
        return samples_at(rays, lattice, paths.clamp(-rays.offsets[:, None] * step, ends), lengths)

    return Course(met, rays, counts[:, 0] * step, locate)


def between(rays: Rays, near: float, far: float) -> Course:
    """Each ray between two distances, even outside the grid. Only for an object, whose grid is its field."""
    windows = torch.tensor([near, far]).expand(len(rays.origins), 2) if rays.windows is None else rays.windows
    windows = windows.clamp(near, far)
    met = windows[:, 0] < windows[:, 1]
    rays, (nearest, farthest) = rays.pick(met), windows[met].split(1, 1)

    def locate(places: Tensor, lengths: Tensor) -> Samples:
        distances = nearest.lerp(farthest, places)
        points = rays.origins[:, None] + distances[..., None] * rays.directions[:, None]
        return _packed(points.view(-1, 3), lengths, distances, distances)

    return Course(met, rays, (farthest - nearest)[:, 0], locate)


def stratified(rays: int, count: int, dice: torch.Generator | None) -> Tensor:
    """(rays, count) places, one in each of `count` equal bins: at random, or without `dice` in its middle."""
    within = torch.rand(rays, count, generator=dice) if dice else torch.full((rays, count), 0.5)
    return (torch.arange(count) + within) / count


def resampled(places: Tensor, weights: Tensor, count: int, dice: torch.Generator | None) -> Tensor:
    """`count` new places a ray, as dense round each of the old `places` as that has weight, by inverting the CDF."""
    edges = functional.pad(functional.pad((places[:, 1:] + places[:, :-1]) / 2, (1, 0)), (0, 1), value=1)
    totals = functional.pad((weights + _FLOOR).cumsum(1), (1, 0))
    wanted = stratified(len(places), count, dice) * totals[:, -1:]
    bins = (torch.searchsorted(totals, wanted, right=True) - 1).clamp(max=places.shape[1] - 1)
    within = (wanted - totals.gather(1, bins)) / totals.diff().gather(1, bins)
    return edges.gather(1, bins).lerp(edges.gather(1, bins + 1), within)


def ray_lengths(rays: Rays, lattice: Lattice) -> Tensor:
    """How far each ray runs through the grid, from its first sample on."""
    lengths = np.empty(len(rays.origins), np.float32)
    marching.measure_rays(_launched(rays, lattice), lattice, lengths)
    return torch.from_numpy(lengths)


def samples_at(rays: Rays, lattice: Lattice, paths: Tensor, lengths: Tensor) -> Samples:
    """Samples at the sorted `paths` (rays, n), occupied or not. Every ray must meet the grid."""
    points, distances = np.empty((paths.numel(), 3), np.float32), np.empty(paths.numel(), np.float32)
    marching.place_samples(_launched(rays, lattice), lattice, paths.contiguous().numpy(), points, distances)
    return _packed(torch.from_numpy(points), lengths, paths, torch.from_numpy(distances))


def _packed(points: Tensor, lengths: Tensor, paths: Tensor, distances: Tensor) -> Samples:
    count, each = paths.shape
    starts, owners = torch.arange(count + 1) * each, torch.arange(count).repeat_interleave(each)
    return Samples(starts, owners, points, lengths.ravel(), paths.ravel(), distances.ravel())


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
