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
from rayloom.geometry.cameras import unit
from rayloom.scenes.images import opened

_RADIUS = 4  # Of a patch, in samples. A wider one spans several depths, and a narrower one matches by chance.
_MOST_PIXELS = 500_000  # Larger images are shrunk, so that a patch holds texture and not only noise.
_ROUNDS = 6
# Correlations. Descriptors vouch for an observation, and those from far aside, which match worst, hold the poses best.
_LEAST_FOR_OBSERVED, _LEAST_FOR_GUESSED = 0.7, 0.85
_DAMPING = 1e-3  # An edge or a round blob leaves some of the warp open.
_MOST_SLIDING = 4.6  # Samples that a patch may move for a difference of length 1. A smoother one matches anywhere near.
_LEAST_COSINE, _MOST_ZOOM = 0.87, 1.5
_MOST_GUESSES = 1600  # In each image.
_CELLS_ALONG, _ENOUGH_FIRM = 4, 8  # A grid over an image, and the firm points that hold one of its cells.

_SQUARE = square(2 * _RADIUS + 1)
_DISC = _SQUARE[:, np.hypot(*_SQUARE[:2]) < _RADIUS + 0.5]


class Patches:
    """A template for each of a model's points, cut from the image that sees it most centrally."""

    def __init__(self, model: pycolmap.Reconstruction, files: Sequence[Path]) -> None:
        self._files, self._ids = files, np.array(sorted(model.point3D_ids()))
        images, points = _with_points(model), self._points(model)
        seen = [self._tracks_in(image) for image in images]
        views, tracks = np.repeat(range(len(images)), list(map(len, seen))), np.concatenate(seen)
        parts = (_projection(model, image, points[own]) for image, own in zip(images, seen, strict=True))
        sights, slopes = map(np.concatenate, zip(*parts, strict=True))
        references = _most_central(unit(sights), tracks)
        sources = views[references]
        pixels = np.concatenate(list(map(_observed, images)))[references]
        spacings = np.array([_spacing(model.camera(image.camera_id)) for image in images])[sources]
        # To begin with, each patch is taken to face its reference's camera.
        self._sights, self._facing = sights[references], np.linalg.pinv(slopes[references]) * spacings[:, None, None]
        warps = np.concatenate([slopes[references] @ self._facing, pixels[..., None]], 2) / spacings[:, None, None]
        self._templates, self._solvers = (
            np.empty((len(points), *rows, _DISC.shape[1]), np.float32) for rows in ((), (6,))
        )

        def cut(view: int) -> None:
            own = sources == view
            self._templates[own], self._solvers[own] = _templates(self._picture(model, images[view]), warps[own])

        in_parallel(cut, range(len(images)))
        self._is_firm = np.linalg.norm(self._solvers[:, 2::3], axis=(1, 2)) < _MOST_SLIDING

    def align_observations(self, model: pycolmap.Reconstruction, tolerance: float) -> None:
        """An observation that matches nowhere within `tolerance` pixels is removed: most lie on an outline.

        An image that would lose half of them, as a blurred one may, keeps them where they were.
        """
        images, points = _with_points(model), self._points(model)

        def search(image: pycolmap.Image) -> tuple[list[int], np.ndarray, np.ndarray]:
            tracks, pixels = self._tracks_in(image), _observed(image)
            pixels, correlations = self._found(model, image, tracks, points[tracks], pixels, tolerance)
            return image.get_observation_point2D_idxs(), pixels, correlations > _LEAST_FOR_OBSERVED

        for image, (indices, pixels, matched) in zip(images, in_parallel(search, images), strict=True):
            is_clear = matched.mean() > 0.5
            for index, pixel, matches in zip(indices, pixels, matched, strict=True):
                observation = image.point2D(index)
                if matches:
                    observation.xy = pixel
                elif is_clear and observation.has_point3D():  # A point goes with its last observation but one.
                    model.delete_observation(image.image_id, index)

    def extend_tracks(self, model: pycolmap.Reconstruction, tolerance: float) -> None:
        """Guided matching: look for each point in the further images that should show it, and append what is found.

        Descriptors link an image to a few partners only, and errors add up along such chains.
        """
        images, points = _with_points(model), self._points(model)

        def search(image: pycolmap.Image) -> tuple[np.ndarray, np.ndarray]:
            wanted = self._is_firm & _look_alike(points - image.projection_center(), self._sights)
            wanted[self._tracks_in(image)] = False
            tracks = np.random.default_rng(image.image_id).permutation(np.flatnonzero(wanted))
            camera = model.camera(image.camera_id)
            pixels = np.reshape(camera.img_from_cam(image.cam_from_world() * points[tracks]), (-1, 2))
            inside = np.flatnonzero(((pixels > 0) & (pixels < (camera.width, camera.height))).all(1))[:_MOST_GUESSES]
            tracks = tracks[inside]
            pixels, correlations = self._found(model, image, tracks, points[tracks], pixels[inside], tolerance)
            matched = correlations > _LEAST_FOR_GUESSED
            return self._ids[tracks[matched]], pixels[matched]

        for image, found in zip(images, in_parallel(search, images), strict=True):
            for number, pixel in zip(*found, strict=True):
                image.points2D.append(pycolmap.Point2D(pixel))
                model.add_observation(number, pycolmap.TrackElement(image.image_id, image.num_points2D() - 1))

    def dispensable(self, model: pycolmap.Reconstruction) -> list[int]:
        """The points whose patches slide, but for those in a part of an image that has too few others.

        If a sharp subject alone held the poses, a smooth background would not line up.
        """
        spare = ~self._is_firm & np.isfinite(self._points(model)[:, 0])
        for image in _with_points(model):
            tracks, cells = self._tracks_in(image), _cells(model.camera(image.camera_id), _observed(image))
            spare[tracks[np.bincount(cells, self._is_firm[tracks])[cells] < _ENOUGH_FIRM]] = False
        return self._ids[spare].tolist()

    def _found(
        self,
        model: pycolmap.Reconstruction,
        image: pycolmap.Image,
        tracks: np.ndarray,
        points: np.ndarray,
        pixels: np.ndarray,
        tolerance: float,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Where the patches of these `tracks` fit best round `pixels`, and their correlations: 0 if that is far off."""
        spacing, slopes = _spacing(model.camera(image.camera_id)), _projection(model, image, points)[1]
        warps = np.concatenate([slopes @ self._facing[tracks], pixels[..., None]], 2) / spacing
        picture = self._picture(model, image)
        warps, correlations = _aligned(picture, warps, self._templates[tracks], self._solvers[tracks])
        found = warps[..., 2] * spacing
        return found, correlations * (np.linalg.norm(found - pixels, axis=1) < tolerance)

    def _picture(self, model: pycolmap.Reconstruction, image: pycolmap.Image) -> np.ndarray:
        with opened(self._files[image.image_id - 1]) as file:
            file.draft("L", None)
            return np.asarray(grey_of(file).reduce(_spacing(model.camera(image.camera_id)))).astype(np.float32)

    def _points(self, model: pycolmap.Reconstruction) -> np.ndarray:
        """NaN for those that the model has lost since."""
        exists, lost = model.exists_point3D, np.full(3, np.nan)
        return np.array([model.point3D(number).xyz if exists(number) else lost for number in self._ids])

    def _tracks_in(self, image: pycolmap.Image) -> np.ndarray:
        return np.searchsorted(self._ids, [each.point3D_id for each in image.get_observation_points2D()])


def _with_points(model: pycolmap.Reconstruction) -> list[pycolmap.Image]:
    return [image for image in map(model.image, model.reg_image_ids()) if image.num_points3D]


def _observed(image: pycolmap.Image) -> np.ndarray:
    """The pixels (n, 2) at which an image sees its points."""
    return np.array([each.xy for each in image.get_observation_points2D()])


def _cells(camera: pycolmap.Camera, pixels: np.ndarray) -> np.ndarray:
    places = (pixels * _CELLS_ALONG / (camera.width, camera.height)).astype(int)
    return places.clip(0, _CELLS_ALONG - 1) @ (1, _CELLS_ALONG)


def _look_alike(sights: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Whether two lines of sight to a point differ so little, in angle and in length, that one patch serves both."""
    lengths, other_lengths = np.linalg.norm([sights, others], axis=2)
    is_parallel = (sights * others).sum(1) > _LEAST_COSINE * lengths * other_lengths
    return is_parallel & (lengths < _MOST_ZOOM * other_lengths) & (other_lengths < _MOST_ZOOM * lengths)


def _spacing(camera: pycolmap.Camera) -> int:
    """The pixels from one of a patch's samples to the next."""
    return max(1, round(math.sqrt(camera.width * camera.height / _MOST_PIXELS)))


def _projection(
    model: pycolmap.Reconstruction, image: pycolmap.Image, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The lines of sight (n, 3) from `image` to `points`, and the Jacobians (n, 2, 3) of their pixels."""
    pose, focal = image.cam_from_world().matrix(), model.camera(image.camera_id).mean_focal_length()
    local = points @ pose[:, :3].T + pose[:, 3]
    depths = local[:, 2, None, None]
    slopes = focal / depths * (pose[:2, :3] - local[:, :2, None] / depths * pose[2, :3])
    return local @ pose[:, :3], slopes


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
