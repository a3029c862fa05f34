"""Where the photos show clear sky, nothing is near.

Its colour is the same at any depth, so training alone leaves it as haze among the roofs. All is in the field's frame.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from rayloom.geometry.cameras import Camera, pixels_showing, unit
from rayloom.geometry.space import Space
from rayloom.methods.splats.gaussians import MEANS, SCALES, rotations_of
from rayloom.rendering.sky import above_horizon, is_sky_coloured, open_patches
from rayloom.scenes.photos import Photos

_MOST_PHOTOS, _SIDE = 32, 128
_BLOWN = 235  # A white below this may be a ceiling's.
_LEAST_VOTES, _LEAST_SHARE = 2, 0.3  # Of the photos that face a point. One alone may take a sunlit wall for sky.
_NEAR = 8  # As a multiple of the points' median distance from the middle of the cameras.


@dataclass(frozen=True)
class Sky:
    cameras: Sequence[Camera]
    masks: Sequence[np.ndarray]
    up: np.ndarray

    @classmethod
    def find(cls, photos: Photos, space: Space) -> "Sky | None":
        if space.kind == "object":
            return None
        cameras, masks = [], []
        for index in range(0, len(photos), -(-len(photos) // _MOST_PHOTOS)):
            stride = -(-max(photos.image(index).shape) // _SIDE)
            rgb = photos.image(index)[stride // 2 :: stride, stride // 2 :: stride, :3]
            camera = photos.cameras[index].resized(*rgb.shape[1::-1])
            patches = open_patches(rgb, _is_clear(rgb), above_horizon(camera, space.up))
            cameras.append(camera.moved(space.field_from_world))
            masks.append(ndimage.binary_fill_holes(patches) & is_sky_coloured(rgb))  # With clouds, but not a lamp.
        up = unit(space.field_from_world[:3, :3] @ space.up)
        return cls(cameras, masks, up) if sum(mask.any() for mask in masks) >= _LEAST_VOTES else None

    def near_limit(self, points: np.ndarray) -> float:
        return _NEAR * float(np.median(self._reaches(points)))

    def hidden_by(self, points: np.ndarray) -> np.ndarray:
        """Which of the points are near, although the photos show the sky in their place."""
        facing, votes = np.zeros((2, len(points)), np.int16)
        for camera, mask in zip(self.cameras, self.masks, strict=True):
            shown, pixels, _ = pixels_showing(camera, points)
            facing += shown
            votes[shown] += mask.ravel()[pixels]
        is_sky = votes >= np.maximum(_LEAST_VOTES, _LEAST_SHARE * facing)
        return is_sky & (self._reaches(points) < self.near_limit(points))

    def haze_among(self, table: np.ndarray) -> np.ndarray:
        """Which of the Gaussians reach into it, with their top a standard deviation above their mean."""
        heights = np.linalg.norm(rotations_of(table).apply(self.up, inverse=True) * np.exp(table[:, SCALES]), axis=1)
        return self.hidden_by((table[:, MEANS] + heights[:, None] * self.up).astype(np.float32))

    def _reaches(self, points: np.ndarray) -> np.ndarray:
        return np.linalg.norm(points - np.mean([camera.position for camera in self.cameras], 0), axis=1)


def _is_clear(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(rgb.astype(np.int16), -1, 0)
    return ((blue > 110) & (blue > red + 30) & (blue >= green)) | (rgb.min(2) >= _BLOWN)
