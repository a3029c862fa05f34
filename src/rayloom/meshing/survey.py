"""Rendering the views that a mesh is made from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from rayloom.base.progress import Report, counting
from rayloom.geometry.cameras import Camera
from rayloom.rendering.boxes import Box, Cropped
from rayloom.rendering.frames import render_frame
from rayloom.rendering.parallel import infer_in_parallel
from rayloom.rendering.rays import Filter, Rays, Rendered, Renderer
from rayloom.rendering.surfaces import SOLID, MedianDepth

_MARGIN = 2  # Voxels.
_UNKNOWN = -1e6  # As a depth, it puts every voxel too far behind the surface to get a vote.


class DepthView(NamedTuple):
    """A view of the model, in the frame and units of the voxels."""

    camera: Camera
    depth: np.ndarray  # Infinite where nothing solid is seen, and negative where the box is missed or hidden.
    rgba: np.ndarray  # uint8, with straight alpha.


@dataclass(frozen=True)
class _Surroundings(Filter):
    """Renders the margin just behind a box. A ray that misses the box, or cannot see it, is opaque and has no depth."""

    box: Box  # Both are in the field's frame.
    with_margin: Box

    def render_rays(self, rays: Rays) -> Rendered:
        near, far = self.box.crossing(rays)
        front = self.renderer.render_rays(rays.within(torch.zeros_like(near), near.where(near < far, 0)))
        blind = (near >= far) | (front.alpha >= SOLID)
        behind = self.renderer.render_rays(rays.within(far, self.with_margin.crossing(rays)[1].where(~blind, 0)))
        return behind._replace(alpha=behind.alpha.where(~blind, 1))


def survey(renderer: Renderer, cameras: Sequence[Camera], box: Box, voxel: float, report: Report) -> list[DepthView]:
    """What lies outside the box gives no colour. It only hides the sides that the capture could not see."""
    exact, grown = (each.moved(renderer.space.field_from_world) for each in (box, box.grown(_MARGIN * voxel)))
    renderers = MedianDepth(Cropped(renderer, exact)), _Surroundings(renderer, exact, grown)
    voxels_from_world = box.local_from_world(voxel)
    on_pixels = counting(report, len(renderers) * sum(camera.width * camera.height for camera in cameras))

    def shoot(camera: Camera) -> DepthView:
        frame, around = (render_frame(each, camera, on_pixels) for each in renderers)
        # A ray that leaves the box may still share its pixel with a voxel in a floor that goes on outside.
        depth = np.where(around.alpha >= SOLID, around.depth, np.float32(np.inf))
        depth = np.where(frame.alpha >= SOLID, frame.depth, depth) / np.float32(voxel)
        depth[(around.alpha >= SOLID) & (around.depth == 0)] = _UNKNOWN
        return DepthView(camera.moved(voxels_from_world), depth, frame.rgba(renderer.space.background))

    return infer_in_parallel(shoot, cameras)
