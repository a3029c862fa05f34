"""Choosing the rays of each step. Tiles of the photos are drawn in proportion to their last error, plus a floor."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayloom.geometry.lenses import aim_lenses
from rayloom.geometry.space import Space, Triple
from rayloom.kernels.pixels import draw_rays, lay_over, note_errors, pick_tiles
from rayloom.methods.steps import Batch, Draw, Moment
from rayloom.rendering.rays import Rays
from rayloom.scenes.photos import Photos

BATCHES_QUEUED = 32
_OUTLIER_ERROR = 1.5  # A photo is an outlier if its relative error is so many times the upper quartile of all photos'.
# A real scene's backgrounds go from its mean colour to random over this share of the budget, or these steps if fewer.
_FADE_IN, _FADE_IN_STEPS = 0.4, 200


def outlier_weights(errors: Tensor, contrast: Tensor) -> Tensor:
    """A factor for each photo, given the sums over its tiles: 1, but for an outlier the less the further out it lies.

    A photo that contradicts the others, such as a failed cut-out, keeps its error however often it is drawn. In
    proportion to that error it would get most of the rays, and outvote them. Errors count relative to contrast, since
    a close-up has more of both.
    """
    relative = (errors / contrast).clamp(min=1e-9)
    return (_OUTLIER_ERROR * relative.sort().values[3 * len(relative) // 4] / relative).clamp(max=1).square()


class RaySampler:
    def __init__(self, photos: Photos, space: Space, focus: float, backdrop: Triple | None) -> None:
        self._album, self._lenses = photos.album, photos.lenses(space.field_from_world)
        self._focus, self._fades_in = focus, backdrop is None and space.kind != "object"
        # Over a random colour, only the true alpha gives the right pixel. A studio's backdrop has to be used as is.
        self._plain: Any = np.array(backdrop or space.background, np.float32)
        self._randomness = 0.0 if backdrop else 1.0  # Backgrounds are `_plain` at 0, and wholly random at 1.
        self.errors = photos.contrast() + np.float32(1e-6)  # A guess, until a tile has been tried.
        self._contrast = self._photo_sums(self.errors)
        self.queue = np.zeros(0, np.int32)
        self.floor = np.ones(1)

    def prepare(self, moment: Moment) -> None:
        """Fade a real scene's random backgrounds in.

        Behind opaque photos they reward density anywhere. A young field would fill with fog, which hides the far
        surfaces, and which the distortion loss then condenses into floaters before the cameras.
        """
        if self._fades_in:
            self._randomness = min(1, max(moment.progress / _FADE_IN, moment.step / _FADE_IN_STEPS))

    def aim(self, field_from_camera: np.ndarray) -> None:
        """Draw from cameras with these (photos, 4, 4) poses from now on."""
        self._lenses = self._lenses.copy()  # A GPU keeps its own copy of an array that it has seen.
        aim_lenses(self._lenses, field_from_camera)

    def draw(self, count: int, rng: np.random.Generator, chances: np.ndarray | None = None) -> Draw:
        """Up to `count` rays: those that fall on masked pixels are left out, and others by their photos' `chances`."""
        if new_pass := len(self.queue) < count:
            self._refill(count, rng)
        tiles, self.queue = np.sort(self.queue[:count]), self.queue[count:]
        if chances is not None:
            tiles = tiles[rng.random(len(tiles)) < chances[self._album.first_tile.searchsorted(tiles, "right") - 1]]
        return self.draw_in(tiles, rng)._replace(new_pass=new_pass)

    def draw_in(self, tiles: np.ndarray, rng: np.random.Generator) -> Draw:
        """A ray in each of these sorted tiles."""
        spots, offsets = rng.random((len(tiles), 2), np.float32), rng.random(len(tiles), np.float32)
        backgrounds = self._backgrounds(rng.random((len(tiles), 3), np.float32))
        (origins, directions, targets), usable = np.empty((3, len(tiles), 3), np.float32), np.empty(len(tiles), bool)
        album, (photos, pixels) = self._album, np.empty((2, len(tiles)), np.int64)
        draw_rays(album.first_pixel, album.first_tile, self._lenses, tiles, spots, photos, pixels, origins, directions)
        rgba = album.pixels.view(np.uint32).take(pixels).view(np.uint8).reshape(-1, 4)
        lay_over(rgba, backgrounds, targets, usable)
        columns: list[np.ndarray] = [origins, directions, offsets, targets, backgrounds, photos, tiles]
        if not usable.all():
            self.errors[tiles[~usable]] *= 0.5
            columns = [column[usable] for column in columns]
        tensors = list(map(torch.from_numpy, columns[:6]))
        return Draw(Batch(Rays(*tensors[:3])._replace(photos=tensors[5]), *tensors[3:5]), columns[6])

    def observe(self, draw: Draw, colours: Tensor) -> float:
        """Note each tile's error, and estimate the mean squared error of all pixels."""
        errors = self.errors.take(draw.tiles)
        estimate = note_errors(colours.numpy(), draw.batch.targets.numpy(), self.floor[0], errors)
        self.errors.put(draw.tiles, errors)
        return estimate

    def state(self) -> dict[str, np.ndarray | Tensor]:
        return {"errors": self.errors, "queue": self.queue, "floor": self.floor}

    def restore_queue(self, queue: np.ndarray) -> None:
        """The one part of the state whose length varies, and whose values index the photos."""
        if queue.ndim != 1 or queue.dtype != np.int32 or not ((queue >= 0) & (queue < len(self.errors))).all():
            raise ValueError("A queued tile is not in the photos.")
        self.queue = queue.copy()

    def _backgrounds(self, random: Any) -> Any:
        return random if self._randomness == 1 else self._randomness * random + (1 - self._randomness) * self._plain

    def _photo_sums(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.add.reduceat(values, self._album.first_tile[:-1]))

    def _floor_for(self, mean_error: Any) -> Any:
        return mean_error * (1 - self._focus) / max(self._focus, 1e-3)

    def _refill(self, count: int, rng: np.random.Generator) -> None:
        """A pass over all tiles queues rays in proportion to their number, so its cost for each ray is constant."""
        queue = np.empty(max(BATCHES_QUEUED * count, len(self.errors) // 8), np.int32)
        weights = outlier_weights(self._photo_sums(self.errors), self._contrast)
        errors = self.errors * weights.numpy().repeat(np.diff(self._album.first_tile))
        mean = float(errors.mean(dtype=float)) + 1e-9
        self.floor[0] = floor = self._floor_for(mean)
        picked = pick_tiles(errors, floor, (mean + floor) * len(errors) / len(queue), rng.random(), queue)
        self.queue = rng.permutation(queue[:picked])
