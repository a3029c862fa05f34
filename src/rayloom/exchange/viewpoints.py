"""Cameras for Gaussians that come without any. All is in the local frame of `importing`.

Training leaves Gaussians densest where the photos looked. So a good view is one in which many pixels show the centre of
one. From behind a wall, from under the floor or from a side that was never photographed, few do.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rayloom.base.progress import progress_bar
from rayloom.geometry.cameras import Camera, look_at, pixels_showing
from rayloom.rendering.frames import Frame

LENS = Camera.centred(np.eye(4), 1280, 960, np.radians(60))

_BEARINGS = np.radians(np.arange(-90, 270, 30))
_ELEVATIONS = np.radians([5, 20, 35, 50])
_DISTANCES = (4, 2, 1, 0.5)  # In radii of the subject.
_SMALLEST = 0.01
_GOOD = 0.75  # As a share of the best score.
_BEHIND = 1.05  # A centre is hidden if it is so many times as deep as what its pixel shows.
_OPEN = 0.6  # The share of an object's Gaussians that can be seen from outside. A room hides more.
_DETAILED = 0.35  # The share of an object's picture that shows centres. The backs of walls have fewer.


class Probe(NamedTuple):
    render: Callable[[Camera], Frame]
    points: np.ndarray  # A sample of the centres.

    def seen(self, camera: Camera) -> tuple[np.ndarray, float, float]:
        """Which points show, the share of the pixels that have one, and the share that is covered."""
        small = camera.downscaled((4 * camera.width * camera.height / len(self.points)) ** 0.5)
        (shown, pixels, depths), frame = pixels_showing(small, self.points), self.render(small)
        in_front = depths * frame.disparity.ravel()[pixels] <= _BEHIND * frame.alpha.ravel()[pixels]
        shown[shown] = in_front
        return shown, len(np.unique(pixels[in_front])) / frame.alpha.size, float(frame.alpha.mean())


def round_object(probe: Probe, centre: np.ndarray, radius: float) -> list[Camera] | None:
    """Rings from which a ball of this radius shows whole. None if they see what looks like a room from outside."""
    distance = radius * np.hypot(1, LENS.fy / LENS.cy)
    rings = [_ring(centre, distance, elevation) for elevation in _ELEVATIONS[[2, 0, 3]]]
    shown, detailed, covered = zip(*map(probe.seen, rings[0]), strict=True)
    is_object = np.any(shown, 0).mean() > _OPEN and sum(detailed) >= _DETAILED * sum(covered)
    return [camera for ring in rings for camera in ring] if is_object else None


def within_scene(probe: Probe) -> list[Camera]:
    """The good views of the subject, the best first. They are as far off as frames it, unless walls are in the way."""
    distances, found = _subject_radius(probe.points) * np.array(_DISTANCES), []
    rings = [[camera for height in _ELEVATIONS for camera in _ring(np.zeros(3), each, height)] for each in distances]
    with progress_bar("Finding viewpoints") as report:
        for cameras in rings:
            found.append([probe.seen(camera)[1] for camera in cameras])
            report(len(found) / len(rings))
    good = np.quantile(found, 0.8, axis=1)
    chosen = np.argmax(good >= _GOOD * good.max())
    scores = np.array(found[chosen])
    order = np.argsort(-scores, kind="stable")[: max(3, np.sum(scores >= _GOOD * scores.max()))]
    return [rings[chosen][number] for number in order]


def _subject_radius(points: np.ndarray) -> float:
    """Within a subject, the share of the points grows faster than the radius. Beyond it, more slowly."""
    shares = np.linspace(0.05, 0.9, 35)
    radii = np.quantile(np.linalg.norm(points, axis=1), shares).clip(_SMALLEST)
    return float(radii[np.argmax(shares / radii)])


def _ring(centre: np.ndarray, distance: float, elevation: float) -> list[Camera]:
    level = np.column_stack([np.cos(_BEARINGS), np.sin(_BEARINGS), 0 * _BEARINGS])
    ways = np.cos(elevation) * level + (0, 0, np.sin(elevation))
    return [LENS.posed(look_at(centre + distance * way, centre)) for way in ways]
