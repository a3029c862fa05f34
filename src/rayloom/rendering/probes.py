"""Looking at a box from the capture's cameras, and a quick look at where a model's surfaces are."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from rayloom.base.progress import Report, counting
from rayloom.geometry.cameras import Camera, pixels_showing
from rayloom.rendering.boxes import Box
from rayloom.rendering.frames import render_frame
from rayloom.rendering.model import Renderer
from rayloom.rendering.parallel import infer_in_parallel
from rayloom.rendering.paths import spread_out
from rayloom.rendering.rays import Filter, Rays, Rendered
from rayloom.rendering.sky import sky_in
from rayloom.rendering.surfaces import SOLID, MedianDepth, offsets_of

_ENOUGH_SIDE = 64  # Beyond it, a probe's pictures are no larger than the photos, from which the model learnt no more.
_SAME_DEPTH = 0.012  # Two depths agree within this share.


@dataclass(frozen=True)
class UpTo(Filter):
    """Renders what lies in a box or hides it, so that no view shows a side which the capture could not see."""

    box: Box  # In the field's frame.

    def render_rays(self, rays: Rays) -> Rendered:
        near, far = self.box.crossing(rays)
        return self.renderer.render_rays(rays.within(torch.zeros_like(near), far.where(near < far, 0)))


def framed(camera: Camera, box: Box | None, zoom: float, longest_side: int) -> Camera | None:
    """A pinhole with up to `zoom` times the camera's pixels each way, cut down to those that show the box, if any."""
    low, high = np.zeros(2), np.array([camera.width, camera.height], float)
    if box:
        corners = (box.corners - camera.position) @ camera.world_from_camera[:3, :3]
        if (corners[:, 2] > 0).all():
            pixels = corners[:, :2] / corners[:, 2:] * (camera.fx, camera.fy) + (camera.cx, camera.cy)
            low, high = np.maximum(low, np.floor(pixels.min(0))), np.minimum(high, pixels.max(0))
        if (high <= low).any() or (corners[:, 2] <= 0).all():
            return None
    zoom = min(zoom, longest_side / (high - low).max())
    (width, height), (cx, cy) = np.ceil(zoom * (high - low)), zoom * ((camera.cx, camera.cy) - low)
    return Camera(camera.world_from_camera, width, height, zoom * camera.fx, zoom * camera.fy, cx, cy)


def facing(cameras: Sequence[Camera], box: Box | None, count: int) -> list[Camera]:
    """Up to `count` of the cameras that have some of the box in view, well apart."""
    able = [camera for camera in cameras if framed(camera, box, 1, 1)]
    return [able[index] for index in spread_out(able, count)] if able else []


class DepthProbe(NamedTuple):
    """Points on a model's surfaces, a row for each."""

    points: np.ndarray  # In the world.
    depths: np.ndarray
    footprints: np.ndarray  # The width there of one of the camera's own pixels.
    off_centre: np.ndarray  # 0 in the middle of the picture, 1 at the middle of an edge.
    depth_maps: Sequence[tuple[Camera, np.ndarray]]  # From which the points come.

    def votes(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shares of the views that have each point in their picture, and that agree on a surface there."""
        watching, agreeing = np.zeros((2, len(points)))
        for camera, depth in self.depth_maps:
            shown, pixels, depths = pixels_showing(camera, points)
            watching += shown
            agreeing[shown] += abs(depth.ravel()[pixels] / depths - 1) < _SAME_DEPTH
        return watching / len(self.depth_maps), agreeing / len(self.depth_maps)


def probe_depth(
    renderer: Renderer,
    cameras: Sequence[Camera],
    box: Box | None = None,
    views: int = 32,
    side: int = 128,
    report: Report = lambda fraction, note="": None,
) -> DepthProbe:
    """What small pictures from some of the cameras show, within the box if there is one."""
    median = MedianDepth(UpTo(renderer, box.moved(renderer.space.field_from_world)) if box else renderer)
    side = min(side, max([_ENOUGH_SIDE, *(max(camera.width, camera.height) for camera in cameras)]))
    pairs = [(camera, small) for camera in facing(cameras, box, views) if (small := framed(camera, box, np.inf, side))]
    on_pixels = counting(report, sum(small.width * small.height for _, small in pairs))

    def look(pair: tuple[Camera, Camera]) -> DepthProbe:
        camera, small = pair
        frame = render_frame(median, small, on_pixels)
        points = camera.position + offsets_of(frame.depth, small)
        solid = (frame.alpha >= SOLID) & ~sky_in(renderer, camera, small, frame.rgb)
        rows, columns = (solid & (box.holds(points) if box else True)).nonzero()
        depths = frame.depth[rows, columns]
        off_centre = np.hypot((2 * columns + 1) / small.width - 1, (2 * rows + 1) / small.height - 1)
        return DepthProbe(points[rows, columns], depths, depths / camera.fx, off_centre, [(small, frame.depth)])

    nothing = np.zeros((0, 3)), *np.zeros((3, 0)), ()
    *columns, maps = zip(nothing, *infer_in_parallel(look, pairs), strict=True)
    points, depths, footprints, off_centre = map(np.concatenate, columns)
    return DepthProbe(points, depths, footprints, off_centre, list(chain(*maps)))
