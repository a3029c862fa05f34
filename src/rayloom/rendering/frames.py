"""Whole pictures from any renderer."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from rayloom.base.threads import pieces
from rayloom.devices.launching import for_each
from rayloom.devices.tensors import CPU, blank, on_host
from rayloom.geometry.cameras import Camera
from rayloom.geometry.lenses import pack_lenses
from rayloom.geometry.space import Triple
from rayloom.kernels import pixels
from rayloom.rendering.model import Renderer
from rayloom.rendering.parallel import infer_in_parallel
from rayloom.rendering.rays import Rays, device_of

_PATCH = 32  # Rays that a renderer may take together.
_LEAST_ALPHA = 1 / 510  # Below it the 8-bit alpha is 0, and a pixel has no depth.
_GPU_FACTOR = 16  # A GPU takes so many times a renderer's `rays_at_once`.
_FEWEST_RAYS = 1024

_gpu_turn = threading.RLock()  # Frames take turns, or each thread would need as much of the card's memory again.


@dataclass(frozen=True, eq=False)
class Frame:
    rgb: np.ndarray  # (height, width, 3) uint8, over the scene's background, rounded to the nearest level.
    alpha: np.ndarray  # (height, width) float32.
    disparity: np.ndarray  # (height, width) float32: alpha / depth.

    @cached_property
    def depth(self) -> np.ndarray:
        """float32 z along the camera's axis, in the input's units, or 0 where nothing is seen."""
        seen = (self.alpha > _LEAST_ALPHA) & (self.disparity != 0)
        return np.divide(self.alpha, self.disparity, out=np.zeros_like(self.alpha), where=seen)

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
    rays = _blank_rays(len(numbers), CPU)
    pixels.frame_rays(pack_lenses([camera.moved(field_from_world)]), numbers.start, *rays.arrays()[:2])
    return rays


def render_rgb(renderer: Renderer, camera: Camera) -> np.ndarray:
    """A frame's `rgb` alone, which a rasteriser has sooner."""
    rasterise = getattr(renderer, "render_rgb", None)
    return rasterise(camera) if rasterise else render_frame(renderer, camera).rgb


def render_frame(renderer: Renderer, camera: Camera, on_pixels: Callable[[int], None] = lambda _: None) -> Frame:
    """`on_pixels` is told how many more are done, since one frame of a slow field takes many seconds."""
    if rasterise := getattr(renderer, "render_camera", None):  # Then its rays would be the slower way.
        picture = rasterise(camera)
        on_pixels(picture.alpha.size)
        return picture
    space, count, device = renderer.space, camera.width * camera.height, device_of(renderer)
    lenses, background = pack_lenses([camera.moved(space.field_from_world)]), tuple(map(float, space.background))
    frame = blank((count, 3), device, "uint8"), blank(count, device), blank(count, device)

    def render_span(span: slice) -> None:
        rays, numbers = _band_rays(lenses, span, device)
        rendered = tuple(part.float() for part in renderer.render_rays(rays))
        for_each(
            len(numbers), pixels.develop, lenses, space.scale, background, numbers, rays.directions, rendered, frame
        )
        on_pixels(len(numbers))

    if device == CPU:
        infer_in_parallel(render_span, pieces(count, _PATCH, renderer.rays_at_once // 4, renderer.rays_at_once))
    else:
        with _gpu_turn, torch.no_grad():
            _as_memory_allows(render_span, count, _GPU_FACTOR * renderer.rays_at_once)
    (rgb, alpha, disparity), shape = map(on_host, frame), (camera.height, camera.width)
    return Frame(rgb.reshape(*shape, 3), alpha.reshape(shape), disparity.reshape(shape))


def _as_memory_allows(work: Callable[[slice], None], count: int, at_once: int) -> None:
    done = 0
    while done < count:
        span = slice(done, min(done + at_once, count))
        try:
            work(span)
            done = span.stop
        except torch.OutOfMemoryError:
            if (at_once := (span.stop - span.start) // 2) < _FEWEST_RAYS:
                raise


def _band_rays(lenses: np.ndarray, span: slice, device: torch.device) -> tuple[Rays, Tensor]:
    """A run of a frame's rays, and their pixels' numbers."""
    rays, numbers = _blank_rays(span.stop - span.start, device), blank(span.stop - span.start, device, "int32")
    if device == CPU:
        pixels.band_rays(lenses, span.start, numbers.numpy(), rays.origins.numpy(), rays.directions.numpy())
    else:
        for_each(len(numbers), pixels.band_ray, lenses, span.start, numbers, rays.origins, rays.directions)
    return rays, numbers


def _blank_rays(count: int, device: torch.device) -> Rays:
    return Rays(blank((count, 3), device), blank((count, 3), device), blank(count, device).fill_(0.5))
