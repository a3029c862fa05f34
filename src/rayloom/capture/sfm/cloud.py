"""The sparse points of a finished model: its own, and those of the tracks that the mapper did without."""

from collections.abc import Sequence

import numpy as np
import pycolmap

from rayloom.capture.sfm.features import Features
from rayloom.capture.sfm.pairs import Links
from rayloom.capture.sfm.tracks import tracks_of
from rayloom.geometry.cameras import unit

_FEWEST_RAYS = 3  # Two meet wherever a false match lies on its epipolar line.
_LEAST_SPREAD = np.radians(1)  # Of the rays round their mean. Closer ones leave the depth open.


def cloud(
    model: pycolmap.Reconstruction, features: Sequence[Features], spare: Links, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Positions (n, 3) and colours (n, 3)."""
    own = list(model.points3D.values())
    sightings = (point.track.element(0) for point in own)
    colours = np.reshape([features[each.image_id - 1].colours[each.point2D_idx] for each in sightings], (-1, 3))
    points, more_colours = _triangulated(model, features, tracks_of(features, spare), tolerance)
    return np.vstack([*(point.xyz for point in own), points]), np.vstack([colours, more_colours]).astype(np.uint8)


def _triangulated(
    model: pycolmap.Reconstruction, features: Sequence[Features], tracks: Sequence[np.ndarray], tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """The point nearest to each track's rays, if all of them pass within `tolerance` pixels of it."""
    images = [model.image(number) for number in model.reg_image_ids()]
    if not images:
        return np.empty((0, 3)), np.empty((0, 3))
    sizes, rays = np.bincount(np.concatenate([tracks[image.image_id - 1] for image in images])), []
    for image in images:
        own, camera = tracks[image.image_id - 1], model.camera(image.camera_id)
        found, own = features[image.image_id - 1].only(sizes[own] >= _FEWEST_RAYS), own[sizes[own] >= _FEWEST_RAYS]
        ideal = np.column_stack([camera.cam_from_img(found.positions.astype(float)), np.ones(len(own))])
        directions = unit(np.nan_to_num(ideal) @ image.cam_from_world().rotation.matrix())
        limits = np.full(len(own), camera.cam_from_img_threshold(tolerance))
        rays.append((own, np.tile(image.projection_center(), (len(own), 1)), directions, limits, found.colours))
    numbers, origins, directions, limits, colours = map(np.concatenate, zip(*rays, strict=True))
    _, firsts, numbers, counts = np.unique(numbers, return_index=True, return_inverse=True, return_counts=True)

    def means(values: np.ndarray) -> np.ndarray:
        return np.column_stack([np.bincount(numbers, column) / counts for column in values.T])

    across = np.eye(3) - directions[:, :, None] * directions[:, None]
    normal = means(across.reshape(-1, 9)).reshape(-1, 3, 3) + 1e-12 * np.eye(3)  # Rays may be parallel.
    points = np.linalg.solve(normal, means((across @ origins[..., None])[..., 0])[..., None])[..., 0]
    misses = np.linalg.norm(unit(points[numbers] - origins) - directions, axis=1) > limits
    sound = (np.bincount(numbers, misses) == 0) & (np.linalg.norm(means(directions), axis=1) < np.cos(_LEAST_SPREAD))
    return points[sound], colours[firsts[sound]]
