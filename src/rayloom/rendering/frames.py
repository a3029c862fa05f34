"""Whole pictures from any renderer."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from rayloom.base.threads import spans, thread_count
from rayloom.geometry.cameras import Camera
from rayloom.geometry.lenses import pack_lenses
from rayloom.geometry.space import Triple
from rayloom.kernels import pixels
from rayloom.rendering.parallel import infer_in_parallel
from rayloom.rendering.rays import Rays, Renderer

_PATCH = 32  # Rays that a renderer may take together.
_LEAST_ALPHA = 1 / 510  # Below it the 8-bit alpha is 0, and a pixel has no depth.


@dataclass(frozen=True, eq=False)
class Frame:
    rgb: np.ndarray  # (height, width, 3) uint8, over the scene's background, rounded to the nearest level.
    alpha: np.ndarray  # (height, width) float32.
    nearness: np.ndarray  # (height, width) float32: alpha / depth.

    @cached_property
    def depth(self) -> np.ndarray:
        """float32 z along the camera's axis, in the input's units, or 0 where nothing is seen."""
        seen = (self.alpha > _LEAST_ALPHA) & (self.nearness != 0)
        return np.divide(self.alpha, self.nearness, out=np.zeros_like(self.alpha), where=seen)

    def rgba(self, background: Triple) -> np.ndarray:
        """(height, width, 4) uint8 with straight alpha: `rgb` with its `background` taken out again."""
        rgba, alpha = np.zeros((*self.alpha.shape, 4), np.uint8), self.alpha.clip(0, 1)
        rgba[..., :3], rgba[..., 3] = self.rgb, alpha * 255 + 0.5
        partial, behind = (rgba[..., 3] > 0) & (rgba[..., 3] < 255), 255 * np.array(background, np.float32)
        rgba[partial, :3] = (behind + (self.rgb[partial] - behind) / alpha[partial, None]).clip(0, 255) + 0.5
        return rgba


def camera_rays(camera: Camera, field_from_world: np.ndarray, span: slice = slice(None)) -> Rays:
    """The rays through the centres of a run of pixels, which are numbered row by row."""
    numbers = range(camera.width * camera.height)[span]
    rays = _blank_rays(len(numbers))
    pixels.frame_rays(pack_lenses([camera.moved(field_from_world)]), numbers.start, *rays.arrays()[:2])
    return rays


def render_frame(renderer: Renderer, camera: Camera) -> Frame:
    space, count = renderer.space, camera.width * camera.height
    lenses = pack_lenses([camera.moved(space.field_from_world)])
    rgb, alpha, nearness = np.empty((count, 3), np.uint8), np.empty(count, np.float32), np.empty(count, np.float32)
    background, scale = np.array(space.background, np.float32), space.scale

    def render_span(span: slice) -> None:
        rays, numbers = _blank_rays(span.stop - span.start), np.empty(span.stop - span.start, np.uint32)
        pixels.band_rays(lenses, span.start, numbers, rays.origins.numpy(), rays.directions.numpy())
        rendered = tuple(part.float().contiguous().numpy() for part in renderer.render_rays(rays))
        pixels.develop(lenses, scale, background, numbers, rays.directions.numpy(), rendered, (rgb, alpha, nearness))

    infer_in_parallel(render_span, spans(count, max(-(-count // renderer.rays_at_once), thread_count()), _PATCH))
    shape = camera.height, camera.width
    return Frame(rgb.reshape(*shape, 3), alpha.reshape(shape), nearness.reshape(shape))


def _blank_rays(count: int) -> Rays:
    origins, directions = np.empty((2, count, 3), np.float32)
    return Rays(*map(torch.from_numpy, (origins, directions, np.full(count, 0.5, np.float32))))
