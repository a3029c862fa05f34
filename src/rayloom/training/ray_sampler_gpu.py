"""Choosing the rays of each step on a GPU, which holds the photos and their errors. Nothing here waits for the card."""

import numpy as np
import torch
from torch import Tensor

from rayloom.devices.launching import for_each
from rayloom.devices.tensors import CPU, Delayed, generator_on
from rayloom.geometry.space import Space, Triple
from rayloom.kernels.pixels import draw_ray, note_ray
from rayloom.methods.steps import Batch, Draw
from rayloom.methods.trainable import RayTrainable
from rayloom.rendering.rays import Rays
from rayloom.scenes.photos import Photos
from rayloom.training.ray_sampler import BATCHES_QUEUED, RaySampler, outlier_weights


def sampler_for(method: RayTrainable, photos: Photos, backdrop: Triple | None) -> RaySampler:
    """One that works on the method's device."""
    facts = photos, method.space, method.settings.focus, backdrop or method.backdrop
    return RaySampler(*facts) if method.device == CPU else GpuRaySampler(*facts, method.device)


class GpuRaySampler(RaySampler):
    """A pass over all tiles takes a GPU no time, so there is no queue."""

    def __init__(
        self, photos: Photos, space: Space, focus: float, backdrop: Triple | None, device: torch.device
    ) -> None:
        super().__init__(photos, space, focus, backdrop)
        self._device, self._late, self._draws = device, Delayed(), 0
        self._errors, self._floor = torch.tensor(self.errors, device=device), torch.ones(1, device=device)
        self._first_tile = torch.tensor(photos.album.first_tile, device=device)
        self._plain = torch.tensor(self._plain, device=device)
        self._contrast = self._contrast.to(device)
        self._outlier_weights = torch.ones_like(self._errors)  # For each tile, its photo's.

    def draw(self, count: int, rng: np.random.Generator, chances: np.ndarray | None = None) -> Draw:
        """Exactly `count` rays. Those that fall on masked pixels get an empty window, and so no gradient."""
        if self._draws % BATCHES_QUEUED == 0:
            self._weigh_outliers()
        self._draws += 1
        device, generator = self._device, generator_on(self._device, rng)
        tiles = self._tiles(count, generator, rng.random(), chances)
        photos = torch.searchsorted(self._first_tile, tiles, right=True) - 1
        spots, offsets, backgrounds = (
            torch.rand(count, *n, generator=generator, device=device) for n in ([2], [], [3])
        )
        backgrounds = self._backgrounds(backgrounds)
        origins, directions, windows, targets = drawn = tuple(offsets.new_empty(count, n) for n in (3, 3, 2, 3))
        for_each(count, draw_ray, self._album, self._lenses, (tiles, photos, spots, backgrounds), drawn)
        batch = Batch(Rays(origins, directions, offsets, windows, photos), targets, backgrounds)
        return Draw(batch, tiles, new_pass=self._draws % BATCHES_QUEUED == 0)

    def observe(self, draw: Draw, colours: Tensor) -> float:
        """The estimate is that of the step before."""
        rays, targets, _ = draw.batch
        drawn = draw.tiles, rays.windows, targets, self._errors[draw.tiles]
        terms = colours.new_empty(len(colours), 2)
        for_each(len(colours), note_ray, drawn, colours, self._floor, self._errors, terms)
        squares, weights = self._late(terms.sum(0))
        return squares / (weights + 1e-30)

    def state(self) -> dict[str, np.ndarray | Tensor]:
        return super().state() | {"errors": self._errors}

    def _weigh_outliers(self) -> None:
        totals, counts = self._errors.cumsum(0, dtype=torch.float64)[self._first_tile[1:] - 1], self._first_tile.diff()
        weights = outlier_weights(totals.diff(prepend=totals.new_zeros(1)).float(), self._contrast)
        self._outlier_weights = weights.repeat_interleave(counts, output_size=len(self._errors))

    def _tiles(self, count: int, generator: torch.Generator, turn: float, chances: np.ndarray | None) -> Tensor:
        """One from each of `count` equal shares of the errors. They begin anywhere, since the last may be cut off."""
        errors = self._errors * self._outlier_weights
        self._floor = self._floor_for(errors.mean(0, keepdim=True) + 1e-9)
        weights = errors + self._floor
        if chances is not None:
            weights *= weights.new_tensor(chances).repeat_interleave(self._first_tile.diff(), output_size=len(weights))
        totals = weights.cumsum(0, dtype=torch.float64)
        places = torch.arange(count, dtype=torch.float64, device=self._device)
        places = ((places + torch.rand(count, generator=generator, device=self._device)) / count + turn).frac()
        return torch.searchsorted(totals, places * totals[-1:]).clamp_(max=len(totals) - 1)
