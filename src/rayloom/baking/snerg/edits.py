"""An edited model as one field with one shader, which is what a bake takes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.ndimage import maximum_filter
from torch import Tensor, nn
from torch.nn import functional

from rayloom.baking.sightlines import Sightlines
from rayloom.baking.snerg.kernels.regrid import regrid
from rayloom.baking.snerg.tuning import shader_for
from rayloom.base.progress import Report, progress_bar
from rayloom.devices.computing import torch_threads
from rayloom.devices.seeding import seeded
from rayloom.editing.assembly import Assembly, Layer
from rayloom.fields.networks import TinyNetwork
from rayloom.geometry.cameras import unit
from rayloom.geometry.harmonics import HARMONICS, harmonics
from rayloom.geometry.space import Space
from rayloom.kernels.fused import CHANNELS
from rayloom.kernels.marching import MarchGrid
from rayloom.methods.hash.method import deferred_shading
from rayloom.methods.steps import Moment
from rayloom.rendering.compositing import composite
from rayloom.rendering.occupancy import Occupancy
from rayloom.rendering.parallel import infer_in_parallel
from rayloom.rendering.rays import Rays, Rendered
from rayloom.rendering.samplers import march
from rayloom.rendering.volume import Volume
from rayloom.training.optimiser import Optimiser
from rayloom.training.optimising import minimise

f32 = np.float32

_CELLS = 2**20
_FAINT = 0.02  # Rays with less alpha are not fitted to.
_LEAST_DENSITY = 1e-9  # So that empty voxels next to a surface have its colour.
_MOST_BATCHES, _RAYS_A_BATCH = 96, 4096
_STEPS_A_BATCH, _RAYS_A_STEP, _RATE, _WARM_UP_STEPS = 26, 1024, 0.012, 50
_SHARED_WIDTH = 64  # One part's shader, half as wide, is too narrow for two parts.


@dataclass(frozen=True, eq=False)
class _Source:
    """A part's field, asked at points of the assembly's grid."""

    method: Volume
    layer: Layer
    space: Space  # The assembly's.

    @cached_property
    def _maps(self) -> tuple[np.ndarray, ...]:
        ours, own = self.space.regions.copy(), self.method.space
        matrices = ours["grid_from_field"] @ np.linalg.inv(self.layer.own_from_shared)
        ours["grid_from_field"] = matrices
        pole = own.apex if own.kind == "forward" else np.divide(own.extent, 2)
        return ours, np.linalg.inv(matrices).astype(f32), own.regions, np.array(pole, f32)

    def locate(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Which of the points the part has, where they are in its grid, and how much longer a step is there."""
        (in_field, in_grid), stretch = np.zeros((2, len(points), 3), f32), np.zeros(len(points), f32)
        regrid(points.contiguous().numpy(), *self._maps, in_field, in_grid, stretch)
        kept = stretch > 0
        for box in self.layer.crops:
            kept &= box.holds(in_field)
        for box in self.layer.holes:
            kept &= ~box.holds(in_field)
        rows = np.flatnonzero(kept)
        return torch.from_numpy(rows), torch.from_numpy(in_grid[rows]), torch.from_numpy(stretch[rows])

    def gaps_at(self, places: Tensor) -> Tensor:
        """The clear distance round points of the part's grid. It is negative in an occupied cell."""
        gaps, resolution = torch.from_numpy(self._march_grid.gaps), float(self._march_grid.resolution)
        cells = (places * resolution).long().minimum(torch.tensor(gaps.shape) - 1)
        return (gaps[cells.unbind(1)].float() - 1) / resolution

    def occupied(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`locate`, less the empty cells, in which the field was never trained."""
        rows, places, stretch = self.locate(points)
        kept = (self.gaps_at(places) < 0).nonzero()[:, 0]
        return rows[kept], places[kept], stretch[kept]

    def shade(self, sums: Tensor, alpha: Tensor, directions: Tensor) -> Tensor:
        return self.method.shade(sums, alpha, self.layer.turned(directions)) if self.is_deferred else sums[:, :3]

    @cached_property
    def is_deferred(self) -> bool:
        return self.method.count_channels() == CHANNELS - 1

    @cached_property
    def _march_grid(self) -> MarchGrid:
        return self.method.occupied_grid()


class Blend(Volume):
    """Each part's colour and features pass through a linear map of its own, so that one shader can serve them all.

    Frames still come from the assembly, so the bake is tuned on what the parts' own shaders give.
    """

    @dataclass(frozen=True)
    class Settings(Volume.Settings):
        finest: int = 1

    def __init__(self, assembly: Assembly, methods: list[Volume]) -> None:
        """`methods` has the field of each part."""
        pairs = list(zip(methods, assembly.layers, strict=True))
        samples = max(method.settings.samples * layer.scale for method, layer in pairs)
        finest = max(getattr(m.settings, "finest", 2 * m.settings.samples) * layer.scale for m, layer in pairs)
        settings = self.Settings(samples=int(np.clip(samples, 64, 1024)), finest=round(finest))
        super().__init__(assembly.space, settings)
        self.occupancy = Occupancy(self.space, _CELLS)
        self._assembly, self._sources = assembly, [_Source(*pair, assembly.space) for pair in pairs]
        self.rays_at_once, self.shader = assembly.rays_at_once, _turned(shader_for(methods[0]), assembly.layers[0])
        self.maps = nn.Parameter(torch.eye(CHANNELS)[:, 1:].repeat(len(methods), 1))
        self._find_empty_space()
        self.eval()

    def march_grid(self) -> MarchGrid:
        return self.occupancy.march_grid(1 / self.settings.samples)

    def density(self, points: Tensor) -> Tensor:
        total = torch.zeros(len(points))
        for source in self._sources:
            rows, places, stretch = source.occupied(points)
            total[rows] += source.method.density(places) * stretch
        return total

    def field(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        density, shares = self._unmapped(points, directions)
        return density, shares @ self.maps

    def shade(self, sums: Tensor, alpha: Tensor, directions: Tensor) -> Tensor:
        return deferred_shading(self.shader, sums, alpha, directions)

    def render_rays(self, rays: Rays) -> Rendered:
        return self._assembly.render_rays(rays)

    def refit(self, sightlines: Sightlines, report: Report) -> None:
        """Learn the maps and the shader from the colours that the parts' own shaders give."""
        count = min(_MOST_BATCHES, sightlines.pixels // (3 * _RAYS_A_BATCH) + 4)  # Fewer for small photos.
        batches = infer_in_parallel(lambda n: self._examples(sightlines.batch(n, _RAYS_A_BATCH).rays), range(count))
        shares, alpha, directions, colours = map(torch.cat, zip(*batches, strict=True))
        if not len(alpha):
            return
        generator = torch.Generator()
        self.shader = _widened(self.shader, generator)

        def backward(moment: Moment) -> float:
            report(moment.progress)
            at = torch.randint(len(alpha), (_RAYS_A_STEP,), generator=generator)
            shaded = self.shade(shares[at] @ self.maps, alpha[at], directions[at])
            (loss := functional.mse_loss(shaded, colours[at])).backward()
            return loss.item()

        def learning_rate(_: str, moment: Moment) -> float:
            return _RATE * min((moment.step + 1) / _WARM_UP_STEPS, 1 - moment.progress)

        optimiser = Optimiser(nn.ParameterList([self.maps, *self.shader.parameters()]))
        with torch.enable_grad(), torch_threads(1):
            minimise(backward, optimiser, learning_rate, _STEPS_A_BATCH * count)

    def _examples(self, rays: Rays) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For the rays that meet something: the composited shares, alpha, direction, and the colour to learn."""
        samples, density, shares = march(rays, self.march_grid(), self._unmapped, self.settings.cutoff, self.stride)
        sums = composite(samples, density, shares)[1]
        alpha, colours = sums[:, ::CHANNELS].sum(1), torch.zeros(len(sums), 3)
        for number, source in enumerate(self._sources):
            own = sums[:, number * CHANNELS : (number + 1) * CHANNELS]
            colours += source.shade(own[:, 1:], own[:, 0], rays.directions)
        seen = alpha > _FAINT
        return sums[seen], alpha[seen], rays.directions[seen], colours[seen]

    def _unmapped(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """Density, and for each part side by side: its share of that, times 1 and times its seven channels."""
        shares = torch.zeros(len(points), len(self._sources), CHANNELS)
        for number, source in enumerate(self._sources):
            rows, places, stretch = source.locate(points)
            density, values = source.method.viewed_field(places, source.layer.turned(directions[rows]))
            density = density * stretch * (source.gaps_at(places) < 0) + _LEAST_DENSITY
            values = values if source.is_deferred else functional.pad(values[:, :3], (0, CHANNELS - 4), value=0.5)
            shares[rows, number] = density[:, None] * functional.pad(values, (1, 0), value=1)
        density = shares[..., 0].sum(1)
        return density, shares.flatten(1) / density[:, None].clamp(min=_LEAST_DENSITY)

    def _find_empty_space(self) -> None:
        shape, resolution = self.occupancy.shape, self.occupancy.resolution
        centres = np.minimum((np.indices(shape).reshape(3, -1).T + 0.5) / resolution, self.space.extent)
        points, occupied = torch.tensor(centres, dtype=torch.float32), np.zeros(len(centres), bool)
        for source in self._sources:
            rows, places, stretch = source.locate(points)
            occupied[rows[source.gaps_at(places) < stretch / resolution / 2].numpy()] = True
        self.occupancy.occupy(maximum_filter(occupied.reshape(shape), 3))  # Also cells that a part only reaches into.


def _widened(shader: TinyNetwork, generator: torch.Generator) -> TinyNetwork:
    """The same function, with further hidden units whose outgoing weights are 0."""
    inputs, *hidden = map(len, shader.weights)
    with seeded():
        wide = TinyNetwork(inputs, *(max(width, _SHARED_WIDTH) for width in hidden), CHANNELS)
    for new, old in zip(wide.parameters(), shader.arrays(), strict=True):
        matrix = nn.init.xavier_normal_(new, generator=generator).detach().numpy()
        matrix[:, : old.shape[1]] = 0
        matrix[: len(old), : old.shape[1]] = old
    return wide


def _turned(shader: TinyNetwork, layer: Layer) -> TinyNetwork:
    """Make a part's shader take the assembly's directions. Harmonics turn by a matrix, which joins the first layer."""
    directions = torch.tensor(unit(np.random.default_rng(0).normal(size=(8 * HARMONICS, 3))), dtype=torch.float32)
    shared, own = (torch.stack(harmonics(*ways.T), 1).numpy() for ways in (directions, layer.turned(directions)))
    first = shader.arrays()[0]
    first[CHANNELS:] = np.linalg.lstsq(shared, own)[0] @ first[CHANNELS:]
    return shader


def blend_of(assembly: Assembly, methods: list[Volume]) -> Blend:
    blend = Blend(assembly, methods)
    if len(methods) > 1:  # A part on its own keeps its shader.
        with progress_bar("Fitting one shader") as report:
            blend.refit(Sightlines(list(assembly.cameras().values()), assembly.space), report)
    return blend
