"""What a bake is tuned on: the training photos, or else the field's own colours for the same rays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from rayloom.baking.sightlines import PixelRays, Sightlines
from rayloom.base.threads import spans_up_to
from rayloom.geometry.cameras import Camera
from rayloom.geometry.space import Triple
from rayloom.kernels.pixels import lay_over
from rayloom.methods.corrections.exposure import Exposure
from rayloom.methods.steps import Batch, Draw
from rayloom.rendering.model import Capture
from rayloom.rendering.volume import Volume
from rayloom.scenes.photos import Photos
from rayloom.training.ray_sampler import RaySampler

Teacher = Callable[[PixelRays, np.random.Generator], Batch]

_EXPOSURE_RAYS = 1024  # For each photo.


@dataclass(frozen=True, eq=False)
class Source:
    field: Volume
    capture: Capture
    photos: Photos | None  # Of the capture's training views, in their order.
    backdrop: Triple | None = None
    shrink: float = 1

    @property
    def cameras(self) -> Sequence[Camera]:
        if self.photos:
            return self.photos.cameras
        return [camera.downscaled(self.shrink) for camera in self.capture.viewpoints]


class RenderSampler(RaySampler):
    """Gives the training loop a field's colours in place of photos. Only the rays that are drawn get rendered."""

    def __init__(self, field: Volume, cameras: Sequence[Camera], focus: float) -> None:
        super().__init__(Photos.blank(cameras), field.space, focus, None)
        self._field = field

    @torch.no_grad()
    def draw(self, count: int, rng: np.random.Generator, chances: np.ndarray | None = None) -> Draw:
        draw = super().draw(count, rng)
        rays, targets, backgrounds = draw.batch
        for at in spans_up_to(len(targets), self._field.rays_at_once):
            targets[at] = self._field.render_rays(rays.pick(at)).over(backgrounds[at])
        return draw


def field_teacher(field: Volume) -> Teacher:
    def teach(pixel_rays: PixelRays, rng: np.random.Generator) -> Batch:
        backgrounds = torch.from_numpy(rng.random((len(pixel_rays.pixels), 3), np.float32))
        return Batch(pixel_rays.rays, field.render_rays(pixel_rays.rays).over(backgrounds), backgrounds)

    return teach


def photo_teacher(photos: Photos, backdrop: Triple | None, field: Volume, sightlines: Sightlines) -> Teacher:
    """As in training, pixels lie over random colours or the `backdrop`, and are brought to the field's exposure."""
    exposure = Exposure(len(photos))

    def teach(pixel_rays: PixelRays, rng: np.random.Generator) -> Batch:
        backgrounds = rng.random((len(pixel_rays.pixels), 3), np.float32)
        if backdrop:
            backgrounds[:] = backdrop
        targets, usable = np.empty_like(backgrounds), np.empty(len(backgrounds), bool)
        rgba = photos.album.pixels.view(np.uint32).take(pixel_rays.pixels).view(np.uint8).reshape(-1, 4)
        lay_over(rgba, backgrounds, targets, usable)
        rays = pixel_rays.rays._replace(photos=torch.from_numpy(pixel_rays.photos))
        batch = Batch(rays, torch.from_numpy(targets), torch.from_numpy(backgrounds))
        if field.space.kind != "object":
            exposure.correct(Draw(batch, None))
        return batch if usable.all() else batch.pick(torch.from_numpy(usable))

    if field.space.kind != "object":
        pixel_rays = sightlines.batch(0, min(_EXPOSURE_RAYS * len(photos), 16 * field.rays_at_once))
        if len((batch := teach(pixel_rays, np.random.default_rng(0))).targets):
            rendered = field.render_rays(batch.rays._replace(photos=None)).over(batch.backgrounds)
            exposure.observe(Draw(batch, None), rendered)
            exposure.estimate()
    return teach


def no_teacher(pixel_rays: PixelRays, _: np.random.Generator) -> Batch:
    """For a pass that only counts what is seen."""
    black = torch.zeros(len(pixel_rays.pixels), 3)
    return Batch(pixel_rays.rays, black, black)
