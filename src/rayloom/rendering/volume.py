"""Volume rendering in PyTorch: sampler -> field -> composite -> shade. It is the oracle of every fused kernel."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from rayloom.base.settings import Share
from rayloom.devices.tensors import CPU, moved, on_host
from rayloom.fields.base import RadianceField, SceneModule
from rayloom.kernels.marching import MarchGrid
from rayloom.rendering.compositing import composite, per_ray
from rayloom.rendering.rays import Rays, Rendered
from rayloom.rendering.samplers import Query, Samples, march


class Trace(NamedTuple):
    """Rendered rays, with the samples that made them."""

    rendered: Rendered
    samples: Samples
    weights: Tensor  # (samples,): each one's share of its pixel.
    density: Tensor  # (samples,)
    rays: Rays


@dataclass(frozen=True)
class BackwardSettings:
    negligible: Share = 0.003
    """A sample of less weight is rendered, but gets no gradient."""


class Renderable(SceneModule):
    """A module that is a `Renderer`, whether it marches its rays or rasterises for them."""

    rays_at_once = 4096

    def render_rays(self, rays: Rays) -> Rendered:
        """Colour, alpha and disparity for each ray."""
        raise NotImplementedError


class Volume(RadianceField, Renderable):
    """A field with a grid to march through. Runs and baked forms are volumes, and any volume can be baked."""

    @dataclass(frozen=True)
    class Settings:
        samples: Annotated[int, Field(ge=4, le=8192)] = 256
        """Steps of a ray along the longest side of the scene's box."""
        cutoff: Share = 0.005
        """Early termination: a ray ends when its transmittance falls to this. 0 never ends one."""

    stride = 6  # Samples a ray in the first round of marching.

    def march_grid(self) -> MarchGrid:
        """The cells in which rays take samples, and the length of their steps."""
        raise NotImplementedError

    def occupied_grid(self) -> MarchGrid:
        """`march_grid` without the empty cells. The field may never have been trained in those."""
        return self.march_grid()

    def step_length(self) -> float:
        return float(self.march_grid().step)

    def viewed_field(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """`field` as frames show it, which is what a bake stores."""
        return self.field(points, directions)

    def render_rays(self, rays: Rays) -> Rendered:
        return self.trace(rays).rendered

    def trace(self, rays: Rays) -> Trace:
        """Render `rays`, and keep their samples for a loss."""
        return self.marched(rays, self.field, rays.directions)

    def marched(self, rays: Rays, field: Query, about: Tensor) -> Trace:
        """`trace` for a `field` that takes, with each point, its ray's row of `about`."""
        settings = self.settings
        samples, density, values = march(rays, self.march_grid(), field, settings.cutoff, self.stride, about)
        if torch.is_grad_enabled():  # Query again, with gradients, where they are worth having.
            weights = composite(samples, density, values[:, :0])[0]
            negligible = settings.negligible if isinstance(settings, BackwardSettings) else 0
            # A field that has faded everywhere must still learn, or it would stay blank for good.
            weighty = (weights > weights.mean().clamp(max=negligible)).nonzero()[:, 0]
            points = self.points_of(rays, samples).index_select(0, weighty)
            again = field(points, about.index_select(0, samples.ray_indices[weighty]))
            density, values = (
                old.index_copy(0, weighty, new.float()) for old, new in zip((density, values), again, strict=True)
            )
        return self.composite(rays, samples, density, values)

    def points_of(self, rays: Rays, samples: Samples) -> Tensor:
        """Where to query the field with gradients."""
        return samples.points

    def composite(self, rays: Rays, samples: Samples, density: Tensor, values: Tensor) -> Trace:
        weights, sums = composite(samples, density, values)
        alpha, disparity = per_ray(samples, weights), per_ray(samples, weights / samples.distances)
        return Trace(self.shaded(rays, sums, alpha, disparity), samples, weights, density, rays)

    def shaded(self, rays: Rays, sums: Tensor, alpha: Tensor, disparity: Tensor) -> Rendered:
        return Rendered(self.shade(sums, alpha, rays.directions), alpha, disparity)


class Remote(Volume):
    """A volume on a GPU, for work on the CPU: queries and answers are copied across."""

    def __init__(self, volume: Volume) -> None:
        super().__init__(volume.space, volume.settings)
        self.volume, self.rays_at_once, self.stride = volume, volume.rays_at_once, volume.stride

    @property
    def device(self) -> torch.device:
        return CPU

    def march_grid(self) -> MarchGrid:
        grid = self.volume.occupied_grid()
        return grid._replace(gaps=on_host(grid.gaps))

    def field(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        return self._query(self.volume.viewed_field, points, directions)

    def density(self, points: Tensor) -> Tensor:
        return self._query(self.volume.density, points)

    def shade(self, sums: Tensor, alpha: Tensor, directions: Tensor) -> Tensor:
        return self._query(self.volume.shade, sums, alpha, directions)

    def render_rays(self, rays: Rays) -> Rendered:
        return self._query(self.volume.render_rays, rays)

    def _query(self, function: Any, *arguments: Any) -> Any:
        return moved(function(*moved(arguments, self.volume.device)), CPU)


def from_the_cpu(volume: Volume) -> Volume:
    return volume if volume.device == CPU else Remote(volume)


def unwrapped(volume: Volume) -> Volume:
    """The inverse of `from_the_cpu`."""
    return volume.volume if isinstance(volume, Remote) else volume
