"""Rays through the pixels of the training cameras, by the 8x8 tiles of `kernels/pixels.py`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from rayloom.geometry.cameras import Camera
from rayloom.geometry.lenses import pack_lenses
from rayloom.geometry.space import Space
from rayloom.kernels.pixels import TILE, draw_rays
from rayloom.rendering.rays import Rays
from rayloom.scenes.photos import first_pixels_and_tiles


class PixelRays(NamedTuple):
    rays: Rays
    photos: np.ndarray
    pixels: np.ndarray  # Numbered through all photos.


class Sightlines:
    def __init__(self, cameras: Sequence[Camera], space: Space) -> None:
        self._lenses = pack_lenses([camera.moved(space.field_from_world) for camera in cameras])
        self._first_pixel, self._first_tile = first_pixels_and_tiles(cameras)
        self._tiles = int(self._first_tile[-1])
        self._order = np.random.default_rng(0).permutation(self._tiles).astype(np.int32)
        self.pixels = self._tiles * TILE * TILE

    def batch(self, number: int, size: int, together: int = 1, tiles: int = 1) -> PixelRays:
        """One of an endless series that covers all views evenly. Each `together` rays share a row of `tiles`."""
        rng, groups = np.random.default_rng([number, together]), size // together
        firsts = self._order.take(np.arange(number * groups, (number + 1) * groups), mode="wrap")
        chosen = np.sort((firsts[:, None] + np.arange(tiles, dtype=np.int32)).ravel() % np.int32(self._tiles))
        chosen = chosen.repeat(together // tiles)
        spots, offsets = rng.random((len(chosen), 2), np.float32), rng.random(len(chosen), np.float32)
        (origins, directions), (photos, pixels) = np.empty((2, len(chosen), 3), "f4"), np.empty((2, len(chosen)), "i8")
        draw_rays(self._first_pixel, self._first_tile, self._lenses, chosen, spots, photos, pixels, origins, directions)
        return PixelRays(Rays(*map(torch.from_numpy, (origins, directions, offsets))), photos, pixels)
