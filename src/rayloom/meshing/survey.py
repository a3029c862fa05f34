"""Rendering the views that a mesh is made from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from rayloom.base.progress import Report
from rayloom.geometry.cameras import Camera
from rayloom.rendering.boxes import Box, Cropped
from rayloom.rendering.frames import render_frame
from rayloom.rendering.parallel import infer_in_parallel
from rayloom.rendering.rays import Filter, Rays, Rendered, Renderer
from rayloom.rendering.surfaces import SOLID, Firm

_UNKNOWN = -1e6  # As a depth, it puts every voxel too far behind the surface to get a vote.


class Shot(NamedTuple):
    """A view of the model, in the frame and units of the voxels."""

    camera: Camera
    depth: np.ndarray  # Infinite where nothing solid is seen, and negative where the box is missed or hidden.
    rgba: np.ndarray  # uint8, with straight alpha.


@dataclass(frozen=True)
class _Screened(Filter):
    """Its alpha is that of what lies in front of the box, or 1 for a ray that misses the box."""

    box: Box  # In the field's frame.

    def render_rays(self, rays: Rays) -> Rendered:
        near, far = self.box.crossing(rays)
        front = self.renderer.render_rays(rays.within(torch.zeros_like(near), near.where(near < far, 0)))
        return front._replace(alpha=front.alpha.where(near < far, 1))


def survey(renderer: Renderer, cameras: Sequence[Camera], box: Box, voxel: float, report: Report) -> list[Shot]:
    """What lies outside the box gives neither depth nor colour. It only hides sides that the capture could not see."""
    in_field, voxels_from_world, done = box.moved(renderer.space.field_from_world), box.local_from_world(voxel), []

    def shoot(camera: Camera) -> Shot:
        frame = render_frame(Firm(Cropped(renderer, in_field)), camera)
        depth = np.where(frame.alpha >= SOLID, frame.depth / np.float32(voxel), np.float32(np.inf))
        depth[render_frame(_Screened(renderer, in_field), camera).alpha >= SOLID] = _UNKNOWN
        done.append(camera)
        report(len(done) / len(cameras))
        return Shot(camera.moved(voxels_from_world), depth, frame.rgba(renderer.space.background))

    return infer_in_parallel(shoot, cameras)
