"""The views that a mesh is made from: the model's depth, and the photos wherever they show what the model does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from scipy.ndimage import binary_dilation, grey_opening, median_filter

from rayloom.base.progress import Report, counting
from rayloom.geometry.cameras import Camera
from rayloom.geometry.lenses import pack_lenses
from rayloom.meshing.filters import blurred, enlarged
from rayloom.meshing.kernels.survey import resample
from rayloom.rendering.boxes import Box, Cropped, crossing
from rayloom.rendering.frames import Frame, render_frame
from rayloom.rendering.model import Renderer
from rayloom.rendering.parallel import infer_in_parallel
from rayloom.rendering.rays import Filter, Rays, Rendered
from rayloom.rendering.sky import sky_in
from rayloom.rendering.surfaces import SOLID, MedianDepth
from rayloom.scenes.scene import View

f32 = np.float32

EMPTY, HIDDEN = f32(1e6), f32(-1e6)  # As depths: every voxel lies far in front of the one, and far behind the other.
_VEIL = 0.1  # The share of a ray's alpha at which the surface is taken to lie.
_FRINGE = 0.2  # Soft Gaussians spread this share before a matt wall too, so their haze is measured from behind it.
_MOSTLY = 0.45  # With haze in more than this share of its solid pixels, a whole view is taken to be veiled.
_CLEAR = 0.15  # A photo is not used where more alpha than this lies in front of the boxes,
_ALIKE = 40  # nor where its mean over a few pixels differs from the model's by more levels than this.
_TRIMMED = np.rint(255 * np.linspace(0, 1, 256) ** 1.5).astype(np.uint8)  # A model's alpha spills over an outline.
_SAME_OUTLINE = 1.03  # A photo's outline is used if it has no more than so many times the area of the model's.


class Shot(NamedTuple):
    original: Camera
    camera: Camera  # A pinhole in its place, with about a pixel to a voxel.
    photo: View | None


class DepthView(NamedTuple):
    """A view of the model, in the frame and units of the voxels."""

    camera: Camera
    depth: np.ndarray  # Or `EMPTY`, or `HIDDEN` by something outside the boxes.
    haze: np.ndarray  # For each 3x3 pixels: how far behind that depth the mean one lies, as it does under gloss.
    rgba: np.ndarray  # uint8, with straight alpha, and twice as many pixels each way.


@dataclass(frozen=True)
class _InFront(Filter):
    boxes: Sequence[Box]  # In the field's frame.

    def render_rays(self, rays: Rays) -> Rendered:
        near, far = crossing(self.boxes, rays)
        return self.renderer.render_rays(rays.within(torch.zeros_like(near), near.where(near < far, 0)))


def doubled(camera: Camera) -> Camera:
    return camera.resized(2 * camera.width, 2 * camera.height)


def survey(
    renderer: Renderer,
    shots: Sequence[Shot],
    boxes: Sequence[Box],
    voxels_from_world: np.ndarray,
    report: Report,
    soft: bool,
) -> list[DepthView]:
    """What lies outside any of the boxes gives no colour. It only hides the sides that the capture could not see."""
    space, scale = renderer.space, f32(np.linalg.norm(voxels_from_world[:3, 0]))
    boxes = [box.moved(space.field_from_world) for box in boxes]
    on_pixels = counting(report, sum(camera.width * camera.height * (1 if photo else 5) for _, camera, photo in shots))

    def shoot(shot: Shot) -> DepthView:
        original, camera, photo = shot
        frame, haze = _surface_in(renderer, boxes, camera, 1 / float(scale), on_pixels, soft)
        cover = _on_all_pixels(render_frame(_InFront(renderer, boxes), _every_third(camera)).alpha, camera)
        depth = np.where(cover >= SOLID, HIDDEN, np.where(frame.alpha >= SOLID, frame.depth * scale, EMPTY))
        if photo:
            rgba = _with_photo(frame.rgba(space.background), cover < _CLEAR, photo, camera)
        else:
            rgba = render_frame(Cropped(renderer, boxes), doubled(camera), on_pixels).rgba(space.background)
        if (sky := sky_in(renderer, original, camera, frame.rgb) & (depth > 0)).any():
            depth[sky], rgba[enlarged(sky, 2)] = EMPTY, 0
        return DepthView(camera.moved(voxels_from_world), depth, haze * scale, rgba)

    return infer_in_parallel(shoot, shots)


def _surface_in(
    renderer: Renderer, boxes: Sequence[Box], camera: Camera, voxel: float, on_pixels: Callable[[int], None], soft: bool
) -> tuple[Frame, np.ndarray]:
    """A frame with the surface's depth, and the haze of each 3x3 pixels.

    Where the view is mostly clear, a narrow veil is only the blurred edge of something nearer, so the median holds.
    """
    front, haze = _veil_and_haze(renderer, boxes, _every_third(camera), soft)
    if np.sum(haze > voxel) > _MOSTLY * np.sum(front > 0):
        return render_frame(Cropped(_front_of(renderer), boxes), camera, on_pixels), median_filter(haze, 3)
    frame, haze = render_frame(Cropped(MedianDepth(renderer), boxes), camera, on_pixels), grey_opening(haze, 3)
    veil = _on_all_pixels(np.where(binary_dilation(haze > voxel) & (front > 0), front, np.inf), camera)
    np.minimum(frame.depth, veil, out=frame.depth)
    return frame, haze


def _veil_and_haze(
    renderer: Renderer, boxes: Sequence[Box], camera: Camera, soft: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Both are 0 where nothing solid is seen."""
    front, mean = (render_frame(Cropped(each, boxes), camera) for each in (_front_of(renderer), renderer))
    start = render_frame(Cropped(_front_of(renderer, _FRINGE), boxes), camera) if soft else front
    return front.depth * (mean.alpha >= SOLID), (mean.depth - start.depth) * (mean.alpha >= SOLID)


def typical_haze(renderer: Renderer, cameras: Sequence[Camera], boxes: Sequence[Box], soft: bool) -> float:
    """The mean of a `DepthView`'s haze, in the world's units."""
    boxes = [box.moved(renderer.space.field_from_world) for box in boxes]

    def look(camera: Camera) -> np.ndarray:
        front, haze = _veil_and_haze(renderer, boxes, camera, soft)
        return haze[front > 0]

    gaps = np.concatenate([np.zeros(1), *infer_in_parallel(look, cameras)])
    return float(gaps.clip(0, np.quantile(gaps, 0.8)).mean())  # The largest are at edges.


def _front_of(renderer: Renderer, share: float = _VEIL) -> Renderer:
    """A model shows gloss as a faint veil at the true surface, with the highlights lying deep behind it."""
    return MedianDepth(renderer, share, rounds=3)


def _every_third(camera: Camera) -> Camera:
    """Its pixels' centres are those of the middle ones of 3x3."""
    width, height = (3 * -(-side // 3) for side in (camera.width, camera.height))
    return replace(camera, width=width, height=height).downscaled(3)


def _on_all_pixels(sparse: np.ndarray, camera: Camera) -> np.ndarray:
    return enlarged(sparse, 3)[: camera.height, : camera.width]


def _resized(picture: np.ndarray, camera: Camera) -> np.ndarray:
    return np.array(Image.fromarray(picture).resize((camera.width, camera.height), Image.Resampling.BILINEAR))


def _with_photo(render: np.ndarray, clear: np.ndarray, photo: View, camera: Camera) -> np.ndarray:
    """The render at twice its size, replaced by the photo wherever the two show the same thing."""
    rgba, (taken, known) = _resized(render, doubled(camera)), _through(doubled(camera), photo)
    rgba[..., 3] = _TRIMMED[rgba[..., 3]]
    small = np.asarray(Image.fromarray(taken).reduce(2))
    both = ((np.minimum(small[..., 3], render[..., 3]) > 250) & known[::2, ::2]).astype(f32)
    differences = (blurred(both * (small[..., c].astype(f32) - render[..., c]), 2) for c in range(3))
    alike = np.maximum.reduce([abs(part) for part in differences]) <= _ALIKE * blurred(both, 2)
    outlined, covered = (np.sum((part[..., 3] > 128) & known[::2, ::2]) for part in (small, render))
    if outlined > _SAME_OUTLINE * covered:  # It shows more than is meshed, so the model's outline holds.
        alike &= both > 0
    used = enlarged(alike & clear, 2) & known
    np.copyto(rgba.view(np.uint32)[..., 0], taken.view(np.uint32)[..., 0], where=used)
    return rgba


def _through(camera: Camera, photo: View) -> tuple[np.ndarray, np.ndarray]:
    """The photo as a pinhole in its place sees it, and which of those pixels it has."""
    photo = photo.downscaled(max(1, photo.camera.fx // camera.fx))
    pixels, mask = photo.pixels(), photo.mask()
    lenses = pack_lenses([each.posed(np.eye(4)) for each in (photo.camera, camera)])
    picture, known = np.zeros((camera.height, camera.width, 4), np.uint8), np.empty((camera.height, camera.width), bool)
    if mask is not None:
        resample(lenses, np.repeat(mask[..., None] * np.uint8(255), 4, 2), picture, known)
    usable = mask is None or picture[..., 3] == 255
    resample(lenses, np.array(pixels), picture, known)
    return picture, known & usable
