"""Choosing the rays of each step on a GPU, which holds the photos and their errors. Nothing here waits for the card."""

import numpy as np
import torch
from torch import Tensor

from rayloom.devices.launching import for_each
from rayloom.devices.tensors import CPU, Delayed, dice_on
from rayloom.geometry.space import Space, Triple
from rayloom.kernels.pixels import draw_ray, note_ray
from rayloom.methods.base import Batch, Method
from rayloom.rendering.rays import Rays
from rayloom.scenes.photos import Photos
from rayloom.training.exposure import settle
from rayloom.training.picker import BATCHES_QUEUED, Draw, Picker, outlier_weights


def picker_for(method: Method, photos: Photos, backdrop: Triple | None) -> Picker:
    """One that works on the method's device."""
    facts = photos, method.space, method.settings.focus, backdrop or method.backdrop
    picker = Picker(*facts) if method.device == CPU else GpuPicker(*facts, method.device)
    if method.settings.wild:  # Its lights include the exposure.
        picker.exposure = None
    return picker


class GpuPicker(Picker):
    """A pass over all tiles takes a GPU no time, so there is no queue."""

    def __init__(
        self, photos: Photos, space: Space, focus: float, backdrop: Triple | None, device: torch.device
    ) -> None:
        super().__init__(photos, space, focus, backdrop)
        self._device, self._late, self._draws = device, Delayed(), 0
        self._errors, self._floor = torch.tensor(self.errors, device=device), torch.ones(1, device=device)
        self._gains = torch.ones(len(photos), 3, device=device)
        self._sums = torch.zeros(len(photos), 2, 3, dtype=torch.float64, device=device)
        self._first_tile = torch.tensor(photos.album.first_tile, device=device)
        self._plain = torch.tensor(self._plain, device=device)
        self._contrast = self._contrast.to(device)
        self._outlier_weights = torch.ones_like(self._errors)  # For each tile, its photo's.

    def draw(self, count: int, rng: np.random.Generator, chances: np.ndarray | None = None) -> Draw:
        """Exactly `count` rays. Those that fall on masked pixels meet nothing, and so teach nothing."""
        if self._draws % BATCHES_QUEUED == 0:
            self._weigh_outliers()
        self._draws += 1
        if self.exposure and self._draws % BATCHES_QUEUED == 0:
            settle(self._gains, self._sums)
        device, dice = self._device, dice_on(self._device, rng)
        tiles = self._tiles(count, dice, rng.random(), chances)
        photos = torch.searchsorted(self._first_tile, tiles, right=True) - 1
        spots, offsets, backgrounds = (torch.rand(count, *n, generator=dice, device=device) for n in ([2], [], [3]))
        backgrounds = self._backgrounds(backgrounds)
        origins, directions, windows, targets = drawn = tuple(offsets.new_empty(count, n) for n in (3, 3, 2, 3))
        for_each(count, draw_ray, self._album, self._lenses, self._gains, (tiles, photos, spots, backgrounds), drawn)
        return Draw(Batch(Rays(origins, directions, offsets, windows, photos), targets, backgrounds), photos, tiles)

    def learn(self, draw: Draw, colours: Tensor) -> float:
        """The estimate is that of the step before."""
        drawn = draw.tiles, draw.photos, draw.batch.rays.windows, draw.batch.targets, self._errors[draw.tiles]
        state = self._errors, self._gains, self._sums if self.exposure else self._sums[:0]
        terms = colours.new_empty(len(colours), 2)
        for_each(len(colours), note_ray, drawn, colours, self._floor, state, terms)
        squares, weights = self._late(terms.sum(0))
        return squares / (weights + 1e-30)

    def state(self) -> dict[str, np.ndarray | Tensor]:
        ours = {"errors": self._errors, "gains": self._gains, "sums": self._sums}
        return {name: ours.get(name, value) for name, value in super().state().items()}

    def _weigh_outliers(self) -> None:
        totals, counts = self._errors.cumsum(0, dtype=torch.float64)[self._first_tile[1:] - 1], self._first_tile.diff()
        weights = outlier_weights(totals.diff(prepend=totals.new_zeros(1)).float(), self._contrast)
        self._outlier_weights = weights.repeat_interleave(counts, output_size=len(self._errors))

    def _tiles(self, count: int, dice: torch.Generator, turn: float, chances: np.ndarray | None) -> Tensor:
        """One from each of `count` equal shares of the errors. They begin anywhere, since the last may be cut off."""
        errors = self._errors * self._outlier_weights
        self._floor = self._floor_for(errors.mean(0, keepdim=True) + 1e-9)
        weights = errors + self._floor
        if chances is not None:
            weights *= weights.new_tensor(chances).repeat_interleave(self._first_tile.diff(), output_size=len(weights))
        totals = weights.cumsum(0, dtype=torch.float64)
        places = torch.arange(count, dtype=torch.float64, device=self._device)
        places = ((places + torch.rand(count, generator=dice, device=self._device)) / count + turn).frac()
        return torch.searchsorted(totals, places * totals[-1:]).clamp_(max=len(totals) - 1)
