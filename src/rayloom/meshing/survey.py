"""Rendering the views that a mesh is made from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rayloom.base.progress import Report
from rayloom.geometry.cameras import Camera
from rayloom.rendering.boxes import Box
from rayloom.rendering.frames import render_frame
from rayloom.rendering.glimpses import UpTo
from rayloom.rendering.parallel import infer_in_parallel
from rayloom.rendering.rays import Renderer
from rayloom.rendering.surfaces import SOLID, Firm

_MARGIN = 2  # Voxels.


class Shot(NamedTuple):
    """A view of the model, in the frame and units of the voxels."""

    camera: Camera
    depth: np.ndarray  # Infinite where nothing solid is seen.
    rgba: np.ndarray  # uint8, with straight alpha.


def survey(renderer: Renderer, cameras: Sequence[Camera], box: Box, voxel: float, report: Report) -> list[Shot]:
    # A ray that misses the box calls all it passes empty, so no voxel may share a pixel with such a ray.
    firm = Firm(UpTo(renderer, box.grown(_MARGIN * voxel).moved(renderer.space.field_from_world)))
    voxels_from_world, done = box.local_from_world(voxel), []

    def shoot(camera: Camera) -> Shot:
        frame = render_frame(firm, camera)
        depth = np.where(frame.alpha >= SOLID, frame.depth / np.float32(voxel), np.float32(np.inf))
        done.append(camera)
        report(len(done) / len(cameras))
        return Shot(camera.moved(voxels_from_world), depth, frame.rgba(renderer.space.background))

    return infer_in_parallel(shoot, cameras)
