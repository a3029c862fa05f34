"""The sampler of a field that trains: even steps through an occupancy grid, which follows the field as it changes."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from torch import Tensor

from rayloom.base.settings import Positive
from rayloom.geometry.space import Space
from rayloom.kernels.marching import MarchGrid
from rayloom.rendering.occupancy import Density, Occupancy
from rayloom.rendering.rays import Rays
from rayloom.rendering.samplers import Query
from rayloom.rendering.volume import Trace, Volume

Cells = Annotated[int, Field(ge=64, le=2**27)]


@dataclass(eq=False)
class Marcher:
    @dataclass(frozen=True)
    class Settings(Volume.Settings):
        skip: bool = True
        """Empty-space skipping: rays leap over the empty cells of an occupancy grid."""
        cells: Cells = 64**3
        """In the occupancy grid."""
        faintest: Positive = 0.03
        """A cell is empty unless one step through it has this optical depth."""

    occupancy: Occupancy
    settings: Settings
    coarseness: float = 1  # Steps in training are so many times as long as those of a frame.
    masking: bool = False  # Whether rays now enter cells that training skipped, where the field has learnt nothing.

    @property
    def threshold(self) -> float:
        """The density that occupies a cell."""
        return self.settings.faintest * self.settings.samples

    def grid(self, training: bool) -> MarchGrid:
        return self.occupancy.march_grid(
            (self.coarseness if training else 1) / self.settings.samples, self.settings.skip
        )

    def refresh(self, density: Density, rng: np.random.Generator, strictness: float = 1) -> None:
        """Probe the field anew. With a `strictness` under 1, fainter cells stay occupied."""
        if self.settings.skip:
            self.occupancy.refresh(density, strictness * self.threshold, rng)

    def masked(self, points: Tensor, density: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """A field's answer, less the density in cells that it was not trained in."""
        return density * self.occupancy.holds(points) if self.masking else density, values


class Marched(Volume):
    """A field that is sampled by a `Marcher`."""

    def __init__(self, space: Space, settings: Any, occupancy: Occupancy | None = None) -> None:
        super().__init__(space, settings)
        self.occupancy = occupancy or Occupancy(space, settings.cells)
        self.marcher = Marcher(self.occupancy, settings)

    def march_grid(self) -> MarchGrid:
        return self.marcher.grid(self.training)

    def occupied_grid(self) -> MarchGrid:
        if not (self.settings.skip or self.marcher.masking):  # Trained without skipping, it has no empty cells yet.
            self.derive_occupancy()
        return self.occupancy.march_grid(self.step_length())

    def marched(self, rays: Rays, field: Query, about: Tensor) -> Trace:
        return super().marched(rays, lambda points, rows: self.marcher.masked(points, *field(points, rows)), about)

    def derive_occupancy(self) -> None:
        """Find where the finished field is empty."""
        self.occupancy.derive(self.density, self.marcher.threshold)

    def switch(self, skip: bool | None, terminate: bool | None, *, imported: bool = False) -> None:
        """Turn skipping and early termination on or off for a trained field. None leaves one as it is."""
        settings = self.settings
        self.marcher.masking = skip is False and settings.skip and not imported
        if skip and not settings.skip:
            self.derive_occupancy()
        if terminate is not None:
            usual = settings.cutoff or self.Settings.cutoff or Volume.Settings.cutoff
            settings = replace(settings, cutoff=terminate * usual)
        self.settings = self.marcher.settings = settings if skip is None else replace(settings, skip=skip)
