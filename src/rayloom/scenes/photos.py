"""The training photos in memory: 8 bits a channel, end to end, with a summary of each 8x8 tile."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rayloom.base.errors import RayloomError
from rayloom.base.memory import available_bytes
from rayloom.base.progress import log, progress_bar
from rayloom.base.reuse import forget, reused
from rayloom.base.threads import in_parallel
from rayloom.geometry.cameras import Camera
from rayloom.geometry.lenses import pack_lenses
from rayloom.kernels.pixels import MASKED, TILE, Album, tidy_photo
from rayloom.scenes.scene import View
from rayloom.scenes.sizing import photo_bytes

_ROOM = 2**30  # For a model in training.


@dataclass(frozen=True, eq=False)
class Photos:
    cameras: Sequence[Camera]
    album: Album
    lowest: np.ndarray  # (tiles, 4) uint8: the least of each channel within a tile.
    highest: np.ndarray  # The greatest.
    masked: np.ndarray  # (tiles,) bool: whether any of its pixels is.

    @classmethod
    def blank(cls, cameras: Sequence[Camera]) -> "Photos":
        """All transparent. The pixels take no memory until they are written."""
        first_pixel, first_tile = first_pixels_and_tiles(cameras)
        album = Album(np.zeros((first_pixel[-1], 4), np.uint8), first_pixel, first_tile)
        tiles = first_tile[-1]
        return cls(
            cameras, album, np.full((tiles, 4), 255, np.uint8), np.zeros((tiles, 4), np.uint8), np.zeros(tiles, bool)
        )

    @classmethod
    def load(cls, views: Sequence[View], *, quiet: bool = False) -> "Photos":
        """Where a command is `reusing`, the pixels are kept for its next step, if they leave the memory roomy."""
        if not all(isinstance(view.image, Path) for view in views):
            return cls._decoded(views, quiet)
        photos = reused("photos", list(map(_source_of, views)), lambda: cls._decoded(views, quiet))
        if available_bytes() < 2 * photo_bytes(views) + _ROOM:  # That step would shrink them to fit beside these.
            forget("photos")
        return replace(photos, cameras=[view.camera for view in views])

    @classmethod
    def _decoded(cls, views: Sequence[View], quiet: bool) -> "Photos":
        photos = cls.blank([view.camera for view in views])
        with nullcontext(lambda _: None) if quiet else progress_bar("Loading") as report:

            def load_one(index: int) -> None:
                photos._fill(index, views[index])
                report(index / len(views))

            in_parallel(load_one, range(len(views)))
        photos._check(views)
        return photos

    def __len__(self) -> int:
        return len(self.cameras)

    def only(self, index: int) -> "Photos":
        """One of the photos, in the same memory."""
        pixels, tiles = (firsts[index : index + 2] for firsts in (self.album.first_pixel, self.album.first_tile))
        album, own = Album(self.album.pixels[slice(*pixels)], pixels - pixels[0], tiles - tiles[0]), slice(*tiles)
        return Photos([self.cameras[index]], album, self.lowest[own], self.highest[own], self.masked[own])

    def image(self, index: int) -> np.ndarray:
        start, stop = self.album.first_pixel[index : index + 2]
        return self.album.pixels[start:stop].reshape(self.cameras[index].height, -1, 4)

    def tiles_of(self, index: int, values: np.ndarray) -> np.ndarray:
        """One photo's part of an array over all tiles, in rows and columns."""
        start, stop = self.album.first_tile[index : index + 2]
        return values[start:stop].reshape(*tile_shape(self.cameras[index]), *values.shape[1:])

    def lenses(self, frame_from_world: np.ndarray) -> np.ndarray:
        return pack_lenses([camera.moved(frame_from_world) for camera in self.cameras])

    def contrast(self) -> np.ndarray:
        """For each tile, from 0 to 1."""
        return (self.highest - self.lowest) @ np.full(4, 1 / 1020, np.float32)

    def _fill(self, index: int, view: View) -> None:
        image, highest = self.image(index), self.tiles_of(index, self.highest)
        image[:] = view.pixels()
        tidy_photo(image, self.tiles_of(index, self.lowest), highest)
        if (mask := view.mask()) is not None:
            rows, columns = np.nonzero(~mask)
            image[rows, columns], self.tiles_of(index, self.masked)[rows // TILE, columns // TILE] = MASKED, True

    def _check(self, views: Sequence[View]) -> None:
        """Among photos that show something, a wholly transparent one is a failed cut-out, and is masked."""
        blank = [index for index in range(len(self)) if not self.tiles_of(index, self.highest)[..., 3].any()]
        if len(blank) == len(self):
            raise RayloomError("Every training image is blank. Check that the right files were exported.")
        for index in blank:
            self.image(index)[:], self.tiles_of(index, self.masked)[:] = MASKED, True
        if blank:
            names = ", ".join(views[index].name for index in blank[:20])
            log.warning("Leaving out %d wholly transparent images: %s.", len(blank), names)
        if self.masked.all() and not any(self.image(index)[..., 3].any() for index in range(len(self))):
            raise RayloomError("The masks leave no pixel to train on. Are they inverted?")


def _source_of(view: View) -> tuple[object, ...]:
    """All that decides its pixels."""
    return view.image, view.camera.width, view.camera.height, view.upright, view.masks, view.outline, view.face


def first_pixels_and_tiles(cameras: Sequence[Camera]) -> tuple[np.ndarray, np.ndarray]:
    """Where each camera's begin, when all are numbered end to end. The last entries count them."""
    pixels = [camera.width * camera.height for camera in cameras]
    return np.cumsum([0, *pixels]), np.cumsum([0, *(np.prod(tile_shape(camera)) for camera in cameras)])


def tile_shape(camera: Camera) -> tuple[int, int]:
    return -(-camera.height // TILE), -(-camera.width // TILE)
