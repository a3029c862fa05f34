"""One instance's photos, for NeRF-VAE and ShaRF: rays through some of the views, and what they show of points."""

import numpy as np
import torch

from rayloom.geometry.space import Space, Triple
from rayloom.methods.steps import Batch
from rayloom.research.priors.latent.kernels import LIFTED, lift
from rayloom.research.priors.meta import Rng
from rayloom.scenes.photos import Photos
from rayloom.training.ray_sampler import RaySampler

_PLAIN = 2.5 / 255
_VARIED = (
    0.5  # How far a plain backdrop is varied. Not wholly, since a part of the object may have the backdrop's colour.
)


class Posed:
    """`views` are numbers of its photos. It keeps no state between calls, so threads and ranks may share it."""

    scaffold: np.ndarray  # For ShaRF to learn from: (z, y, x), how full each voxel is, in levels of 255.

    def __init__(self, photos: Photos, space: Space, backdrop: Triple | None) -> None:
        self.photos, self.views = photos, np.arange(len(photos))
        self._sampler, self._lenses = RaySampler(photos, space, 0, backdrop), photos.lenses(space.field_from_world)
        self._backdrop, self._contrast = 255 * np.array(backdrop or (), np.float32), photos.contrast()

    def pixels(self, views: np.ndarray) -> int:
        return int(np.diff(self.photos.album.first_pixel)[views].sum())

    def rays(self, views: np.ndarray, count: int, rng: Rng) -> Batch:
        """Half are spread evenly over these views, and half in proportion to their tiles' contrast."""
        firsts = self.photos.album.first_tile
        tiles = np.concatenate([np.arange(*firsts[view : view + 2], dtype=np.int32) for view in np.sort(views)])
        reach = np.cumsum(self._contrast[tiles] + self._contrast[tiles].mean() + 1e-6, dtype=float)
        chosen = tiles[reach.searchsorted((np.arange(count) + rng.random()) / count * reach[-1])]
        batch = self._sampler.draw_in(chosen, rng).batch
        if len(self._backdrop):  # A fog in its colour would explain it as well as empty space does, so it must vary.
            plain = (batch.targets - batch.backgrounds).abs().amax(1) < _PLAIN
            other = torch.from_numpy(rng.random((int(plain.sum()), 3), np.float32))
            batch.targets[plain] = batch.backgrounds[plain] = batch.backgrounds[plain].lerp(other, _VARIED)
        return batch

    def lifted(self, views: np.ndarray, points: np.ndarray, fewest: int = 1) -> np.ndarray:
        """(n, 8): what the views show of float32 `points` in the field, as `kernels.lifting.lift` tells it."""
        lifted = np.zeros((len(points), LIFTED), np.float32)
        lift(self.photos.album, self._lenses, views.astype(np.int64), self._backdrop, fewest, points, lifted)
        return lifted

    def hull(self, points: np.ndarray) -> np.ndarray:
        """From 0 to 1: how far each point is within all the outlines, and within the frames that hold a whole one."""
        whole = 0 if self.photos.masked.any() else sum(map(self._is_whole, range(len(self.views))))
        return self.lifted(self.views, points, max(whole, len(self.views) // 2 + 1))[:, 0].clip(0)

    def _is_whole(self, view: int) -> bool:
        image = self.photos.image(view)
        rim = np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])
        shown = rim[rim[:, 3] > 255 * _PLAIN, :3]
        return bool((abs(shown - self._backdrop) < 255 * _PLAIN).all()) if len(self._backdrop) else not len(shown)
