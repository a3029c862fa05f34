"""Least-squares matching: each observation of a point moves to where its image best matches one reference patch.

A SIFT keypoint is the centre of a blob, and slides over the surface as the view turns. Such errors do not average out,
but bend a walk. A patch that is matched under an affine warp stays on its spot.

warps: (n, 2, 3), from a patch's (x, y, 1) to pixels. patches: (n, samples).
"""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pycolmap

from rayloom.base.threads import in_parallel
from rayloom.capture.sfm.sampling import grey_of, sampled, square
from rayloom.scenes.images import opened

_RADIUS = 5  # Of a patch, in samples.
_MOST_PIXELS = 500_000  # Larger images are shrunk, so that a patch holds texture and not only noise.
_ROUNDS = 6
_LEAST_CORRELATION = 0.9
_DAMPING = 1e-3  # An edge or a round blob leaves some of the warp open.

_SQUARE = square(2 * _RADIUS + 1)
_DISC = _SQUARE[:, np.hypot(*_SQUARE[:2]) < _RADIUS + 0.5]


def align_observations(model: pycolmap.Reconstruction, files: Sequence[Path], tolerance: float) -> None:
    """An observation that matches nowhere within `tolerance` pixels is removed: most lie on an outline.

    An image that would lose half of them, as a blurred one may, keeps them where they were.
    """
    images = [model.image(number) for number in model.reg_image_ids() if model.image(number).num_points3D]
    if not images:
        return
    seen = [(view, index) for view, image in enumerate(images) for index in image.get_observation_point2D_idxs()]
    views, observations = np.array(seen)[:, 0], [images[view].point2D(index) for view, index in seen]
    ids, tracks = np.unique([observation.point3D_id for observation in observations], return_inverse=True)
    points = np.array([model.point3D(number).xyz for number in ids])[tracks]
    pixels = np.array([observation.xy for observation in observations])
    parts = (_projection(model, image, points[views == view]) for view, image in enumerate(images))
    directions, slopes = map(np.concatenate, zip(*parts, strict=True))
    references = _most_central(directions, tracks)
    spacings = np.array([_spacing(model.camera(image.camera_id)) for image in images])
    # To begin with, each patch is taken to face its reference's camera.
    facing = np.linalg.pinv(slopes[references]) * spacings[views[references], None, None]
    warps = np.concatenate([slopes @ facing[tracks], pixels[..., None]], 2)
    templates, solvers = (np.empty((len(ids), *rows, _DISC.shape[1]), np.float32) for rows in ((), (6,)))
    correlations = np.empty(len(views))

    def picture(view: int) -> np.ndarray:
        with opened(files[images[view].image_id - 1]) as file:
            file.draft("L", None)
            return np.asarray(grey_of(file).reduce(int(spacings[view]))).astype(np.float32)

    def cut(view: int) -> None:
        rows = references[views[references] == view]
        templates[tracks[rows]], solvers[tracks[rows]] = _templates(picture(view), warps[rows] / spacings[view])

    def align(view: int) -> None:
        rows, spacing = views == view, spacings[view]
        own = tracks[rows]
        found, correlations[rows] = _aligned(picture(view), warps[rows] / spacing, templates[own], solvers[own])
        warps[rows] = found * spacing

    in_parallel(cut, range(len(images)))
    in_parallel(align, range(len(images)))
    matched = (correlations > _LEAST_CORRELATION) & (np.linalg.norm(warps[..., 2] - pixels, axis=1) < tolerance)
    is_clear = np.bincount(views, matched) > np.bincount(views) / 2
    for row, (view, index) in enumerate(seen):
        if matched[row]:
            observations[row].xy = warps[row, :, 2]
        elif is_clear[view] and observations[row].has_point3D():  # A point goes with its last observation but one.
            model.delete_observation(images[view].image_id, index)


def _spacing(camera: pycolmap.Camera) -> int:
    """The pixels from one of a patch's samples to the next."""
    return max(1, round(math.sqrt(camera.width * camera.height / _MOST_PIXELS)))


def _projection(
    model: pycolmap.Reconstruction, image: pycolmap.Image, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The unit directions (n, 3) in which `image` sees `points`, and the Jacobians (n, 2, 3) of their pixels."""
    pose, focal = image.cam_from_world().matrix(), model.camera(image.camera_id).mean_focal_length()
    local = points @ pose[:, :3].T + pose[:, 3]
    depths = local[:, 2, None, None]
    slopes = focal / depths * (pose[:2, :3] - local[:, :2, None] / depths * pose[2, :3])
    return local @ pose[:, :3] / _lengths(local), slopes


def _most_central(directions: np.ndarray, tracks: np.ndarray) -> np.ndarray:
    """For each track, the observation whose direction is nearest to their mean."""
    sums = np.column_stack([np.bincount(tracks, part) for part in directions.T])
    order = np.lexsort((-(directions * sums[tracks]).sum(1), tracks))
    return order[np.unique(tracks[order], return_index=True)[1]]


def _templates(picture: np.ndarray, warps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Patches of mean 0 and length 1, so that exposure does not matter, and their solvers (n, 6, samples).

    A solver takes another patch's difference from its template to the Gauss-Newton step of the warp.
    """
    patches, halves = _centred(sampled(picture, warps, _DISC)), np.eye(3, dtype=np.float32)[:2, :, None] / 2
    slopes = (sampled(picture, warps, _DISC + half) - sampled(picture, warps, _DISC - half) for half in halves)
    templates, along_x, along_y = np.stack([patches, *slopes]) / _lengths(patches)
    jacobians = _centred(np.concatenate([along_x[:, None] * _DISC, along_y[:, None] * _DISC], 1))
    jacobians -= jacobians @ templates[..., None] * templates[:, None]  # A change of contrast is normalised away.
    normal = jacobians @ jacobians.mT
    # A blank patch beside an edge has slopes so steep that float32 would lose a fixed damping.
    damping = _DAMPING + 1e-6 * np.trace(normal, axis1=1, axis2=2)[:, None, None]
    return templates, np.linalg.inv(normal + damping * np.eye(6, dtype=np.float32)) @ jacobians


def _aligned(
    picture: np.ndarray, warps: np.ndarray, templates: np.ndarray, solvers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Inverse compositional Gauss-Newton. Returns the warps, and each patch's correlation with its template."""
    for _ in range(_ROUNDS):
        patches = _centred(sampled(picture, warps, _DISC))
        patches /= _lengths(patches)
        warps = warps - warps[..., :2] @ (solvers @ (patches - templates)[..., None]).reshape(-1, 2, 3)
    return warps, (patches * templates).sum(1)


def _centred(rows: np.ndarray) -> np.ndarray:
    return rows - rows.mean(-1, keepdims=True)


def _lengths(rows: np.ndarray) -> np.ndarray:
    return np.linalg.norm(rows, axis=1, keepdims=True) + 1e-6  # A blank patch has none.
