"""Choosing the points along rays at which a field is queried."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rayloom.base.threads import over_spans
from rayloom.devices.launching import Records, for_each
from rayloom.devices.tensors import blank
from rayloom.kernels import compositing, marching
from rayloom.kernels.fused import CHANNELS
from rayloom.kernels.gpu_tracing import take_samples
from rayloom.kernels.items import PerItem
from rayloom.kernels.marching import MARCHER, MarchGrid
from rayloom.rendering.rays import Rays

# Points in the grid (n, 3) and directions (n, 3) -> density for one unit of the grid (n,), and values (n, channels).
Query = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

_RAYS_FOR_A_THREAD = 256
_SMALLEST_ROUND, _SMALLEST_ON_A_GPU = 128, 2**17  # A query of fewer samples takes no less time.
_FLOOR = 1e-5  # Of a coarse weight, so that a ray that met nothing is still sampled.


class Samples(NamedTuple):
    """The samples of many rays, packed ray by ray and front to back."""

    starts: Tensor  # (rays + 1,): ray r has the samples from starts[r] to starts[r + 1].
    ray_indices: Tensor  # (n,): each sample's ray.
    points: Tensor  # (n, 3) in the grid.
    lengths: Tensor  # (n,): the stretch of its ray, in the grid, that each stands for.
    t: Tensor  # (n,): how far along its ray each lies, in the grid.
    distances: Tensor  # (n,): the same in the field.


def march(
    rays: Rays, march_grid: MarchGrid, field: Query, cutoff: float, stride: int, about: Tensor | None = None
) -> tuple[Samples, Tensor, Tensor]:
    """Take even steps through the occupied cells, until a ray's transmittance has fallen to `cutoff`.

    Only the field can tell when that is, so it is queried in rounds, at first of `stride` samples a ray.
    Returns the samples, and the field's density and values there, without gradients.
    With each point, the field gets its ray's row of `about`: by default, the direction.
    """
    about = rays.directions if about is None else about
    marchers, active = _launched(rays, march_grid), torch.arange(len(rays.origins), device=rays.origins.device)
    transmittance, counts = torch.ones_like(active, dtype=torch.float32), torch.zeros_like(active)
    rounds: list[tuple[Tensor, ...]] = []
    smallest, taken, step = _SMALLEST_ROUND if active.is_cpu else _SMALLEST_ON_A_GPU, 0, float(march_grid.step)
    while len(active) or not rounds:
        # Rounds grow with a ray's length, so there are few, and only a bounded share of samples lies past its end.
        most = max(stride, taken * stride // 12, smallest // max(1, len(active)))
        starts, ray_indices, points, *along = _next_samples(marchers, march_grid, active, most)
        with torch.no_grad():
            density, values = (part.float() for part in field(points, about.index_select(0, ray_indices)))
        ranks, going = torch.empty_like(ray_indices), torch.empty_like(active, dtype=torch.bool)
        outputs = transmittance, counts, ranks, going
        for_each(len(active), compositing.attenuate, active, starts, density * step, float(cutoff), most, *outputs)
        rounds.append((ranks, ray_indices, points, *along, density, values))
        active, taken = active[going], taken + most
    ranks, *columns = map(torch.cat, zip(*rounds, strict=True))
    starts = _starts(counts)
    order = ranks.new_empty(int(starts[-1]))
    for_each(len(ranks), compositing.line_up, starts, columns[0], ranks, order)
    ray_indices, points, distances, t, density, values = (column.index_select(0, order) for column in columns)
    return Samples(starts, ray_indices, points, torch.full_like(t, step), t, distances), density, values


class PrePass(NamedTuple):
    """What a GPU renders without gradients, before it packs the samples for training."""

    sums: Tensor  # (n, 8): alpha, and the other channels composited.
    disparity: Tensor
    counts: Tensor  # Of each ray's samples.


def pre_pass(kernel: PerItem, field: tuple[Any, ...], rays: Rays, march_grid: MarchGrid, cutoff: float) -> PrePass:
    """March and composite in one of the GPU kernels of `kernels.gpu_tracing`."""
    count, device = len(rays.origins), rays.origins.device
    found = PrePass(blank((count, CHANNELS), device), blank(count, device), blank(count, device, "int64"))
    for_each(count, kernel, field, march_grid, float(cutoff), rays.tensors(), tuple(found))
    return found


def counted(rays: Rays, march_grid: MarchGrid, counts: Tensor, room: int) -> Samples:
    """On a GPU: the first `counts` samples of each ray, in exactly `room` rows. Spare rows lie beyond all `starts`."""
    starts, each = _starts(counts).clamp_(max=room), torch.arange(len(counts), device=counts.device)
    points, t = (torch.zeros(room, *shape, device=counts.device) for shape in ([3], []))
    ray_indices = torch.arange(room, device=counts.device) % len(counts)  # Spread, so atomic sums do not collide.
    columns = ray_indices, points, distances, t = ray_indices, points, torch.ones_like(t), t
    for_each(len(counts), take_samples, _launched(rays, march_grid), march_grid, each, 0, starts, columns)
    return Samples(starts, ray_indices, points, torch.full_like(t, float(march_grid.step)), t, distances)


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


def through_cells(rays: Rays, march_grid: MarchGrid) -> Course:
    """Each ray's way through the occupied cells, to the nearest step of the march grid."""
    step, ends = float(march_grid.step), ray_lengths(rays, march_grid)
    most = int(float(ends.max()) / step) + 2 if len(ends) else 1
    each = torch.arange(len(ends), device=ends.device)
    starts, *_, stops = _next_samples(_launched(rays, march_grid), march_grid, each, most)
    met = starts.diff() > 0
    rays, counts, ends, firsts = rays.pick(met), starts.diff()[met, None], ends[met, None], starts[:-1][met, None]

    def locate(places: Tensor, lengths: Tensor) -> Samples:
        steps = places * counts
        whole = steps.long().minimum(counts - 1)
        t = stops.take(firsts + whole) + (steps - whole - 0.5) * step
        return samples_at(rays, march_grid, t.clamp(-rays.offsets[:, None] * step, ends), lengths)

    return Course(met, rays, counts[:, 0] * step, locate)


def between(rays: Rays, near: float, far: float) -> Course:
    """Each ray between two distances, even outside the grid. Only for an object, whose grid is its field."""
    windows = (
        rays.origins.new_tensor([near, far]).expand(len(rays.origins), 2) if rays.windows is None else rays.windows
    )
    windows = windows.clamp(near, far)
    met = windows[:, 0] < windows[:, 1]
    rays, (nearest, farthest) = rays.pick(met), windows[met].split(1, 1)

    def locate(places: Tensor, lengths: Tensor) -> Samples:
        distances = nearest.lerp(farthest, places)
        points = rays.origins[:, None] + distances[..., None] * rays.directions[:, None]
        return _packed(points.view(-1, 3), lengths, distances, distances)

    return Course(met, rays, (farthest - nearest)[:, 0], locate)


def stratified(rays: int, count: int, generator: torch.Generator | None, device: torch.device | None = None) -> Tensor:
    """(rays, count) places, one in each of `count` equal bins: at random, or without `generator` in its middle."""
    within = torch.rand(rays, count, generator=generator, device=device) if generator else 0.5
    return (torch.arange(count, device=device).expand(rays, -1) + within) / count


def resampled(places: Tensor, weights: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
    """`count` new places a ray, as dense round each of the old `places` as that has weight, by inverting the CDF."""
    edges = functional.pad(functional.pad((places[:, 1:] + places[:, :-1]) / 2, (1, 0)), (0, 1), value=1)
    totals = functional.pad((weights + _FLOOR).cumsum(1), (1, 0))
    wanted = stratified(len(places), count, generator, places.device) * totals[:, -1:]
    bins = (torch.searchsorted(totals, wanted, right=True) - 1).clamp(max=places.shape[1] - 1)
    within = (wanted - totals.gather(1, bins)) / totals.diff().gather(1, bins)
    return edges.gather(1, bins).lerp(edges.gather(1, bins + 1), within)


def ray_lengths(rays: Rays, march_grid: MarchGrid) -> Tensor:
    """How far each ray runs through the grid, from its first sample on."""
    lengths = blank(len(rays.origins), rays.origins.device)
    for_each(len(lengths), marching.measure_rays, _launched(rays, march_grid), march_grid, lengths)
    return lengths


def samples_at(rays: Rays, march_grid: MarchGrid, t: Tensor, lengths: Tensor) -> Samples:
    """Samples at the sorted `t` (rays, n), occupied or not. Every ray must meet the grid."""
    points, distances = blank((t.numel(), 3), t.device), blank(t.numel(), t.device)
    for_each(len(t), marching.place_samples, _launched(rays, march_grid), march_grid, t, points, distances)
    return _packed(points, lengths, t, distances)


def _packed(points: Tensor, lengths: Tensor, t: Tensor, distances: Tensor) -> Samples:
    (count, each), numbers = t.shape, torch.arange(len(t) + 1, device=t.device)
    ray_indices = numbers[:count, None].expand(count, each).flatten()
    return Samples(numbers * each, ray_indices, points, lengths.ravel(), t.ravel(), distances.ravel())


def _starts(counts: Tensor) -> Tensor:
    return functional.pad(counts.cumsum(0), (1, 0))


def _launched(rays: Rays, march_grid: MarchGrid) -> Records:
    marchers = Records.zeros(len(rays.origins), MARCHER, rays.origins.device)
    for_each(len(rays.origins), marching.launch_rays, marchers, march_grid, *rays.tensors())
    return marchers


def _columns(rows: int, device: torch.device) -> tuple[Tensor, ...]:
    return blank(rows, device, "int64"), blank((rows, 3), device), blank(rows, device), blank(rows, device)


def _next_samples(marchers: Records, march_grid: MarchGrid, active: Tensor, most: int) -> tuple[Tensor, ...]:
    """Where each of the `active` rays starts, and the ray indices, points, distances and t of their next samples."""
    if not active.is_cpu:  # Threads that run at once cannot pack as they go, so they count first.
        starts = active.new_zeros(len(active) + 1)
        for_each(len(active), take_samples, marchers, march_grid, active, most, starts, _columns(0, active.device))
        columns = _columns(int(starts.cumsum_(0)[-1]), active.device)
        for_each(len(active), take_samples, marchers, march_grid, active, 0, starts, columns)
        return starts, *columns
    rays, counts = active.numpy(), np.empty(len(active), np.int64)

    def march_some(span: slice) -> list[np.ndarray]:
        columns = tuple(column.numpy() for column in _columns(len(rays[span]) * most, active.device))
        found = marching.march_rays(marchers.numpy(), march_grid, rays[span], most, counts[span], columns)
        return [column[:found] for column in columns]

    parts = over_spans(march_some, len(active), _RAYS_FOR_A_THREAD) or [march_some(slice(0))]
    packed = (torch.from_numpy(np.concatenate(column)) for column in zip(*parts, strict=True))
    return _starts(torch.from_numpy(counts)), *packed
