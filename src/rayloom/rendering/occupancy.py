"""The grid that tells rays where a field is empty."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from rayloom.base.threads import spans, thread_count
from rayloom.geometry.space import Space
from rayloom.kernels.marching import Lattice
from rayloom.kernels.occupancy import cell_points, chessboard_distance
from rayloom.rendering.parallel import infer_in_parallel

Density = Callable[[Tensor], Tensor]  # Points in the grid (n, 3) -> density (n,)

_PROBES_AT_ONCE = 16384
_GROWTHS = 4
_JITTERS = 4099  # A prime, so that the pattern of probes does not line up with the rows of the grid.


class Occupancy(nn.Module):
    """Each cell remembers the greatest density that was lately found in it. At first all are occupied."""

    gaps: Tensor
    peaks: Tensor  # -1 where nothing may ever be.

    def __init__(self, space: Space, cells: int) -> None:
        super().__init__()
        self.space = space
        self.shape, self.resolution = space.grid(cells)
        self.register_buffer("gaps", torch.zeros(self.shape, dtype=torch.uint8))
        self.register_buffer("peaks", torch.zeros(self.shape))

    def lattice(self, step: float) -> Lattice:
        numbers = map(np.float32, (self.resolution, step, self.space.near))
        return Lattice(self.space.regions, self.gaps.numpy(), *numbers)

    @property
    def occupied_share(self) -> float:
        return float(np.mean(self.gaps.numpy() == 0))

    def holds(self, points: Tensor) -> Tensor:
        """Whether each point of the grid lies in an occupied cell."""
        cells = (points * self.resolution).floor().long()
        nearest = cells.clamp(min=0).minimum(torch.tensor(self.shape) - 1)
        return (self.gaps[nearest.unbind(1)] == 0) & (cells == nearest).all(1)

    def occupy(self, occupied: np.ndarray) -> None:
        self.gaps.numpy()[:] = chessboard_distance(occupied)

    def confine(self, possible: np.ndarray) -> None:
        """Occupy the `possible` cells, and rule out the others for good."""
        self.peaks.numpy()[:] = possible.view(np.int8) - 1
        self.occupy(possible)

    def refresh(self, density: Density, threshold: float, keep: float, rng: np.random.Generator) -> None:
        """Probe the occupied cells and their neighbours once. Their old peaks fade to the share `keep`."""
        mean = self._probe(self.gaps.numpy() <= 1, density, keep, rng)
        # A young field is faint everywhere. Never asking more than its mean keeps the grid from emptying.
        self.occupy(self.peaks.numpy() >= min(threshold, 0.999 * mean))

    def derive(self, density: Density, threshold: float) -> None:
        """Find where a finished field is empty. Cells on a surface are only partly full, so those get more probes."""
        rng, peaks = np.random.default_rng(0), self.peaks.numpy()
        threshold = min(threshold, 0.999 * self._probe(peaks >= 0, density, 0, rng))
        for _ in range(_GROWTHS):
            self._probe(chessboard_distance(peaks >= threshold) == 1, density, 1, rng)
        self.occupy(peaks >= threshold)

    def _probe(self, which: np.ndarray, density: Density, keep: float, rng: np.random.Generator) -> float:
        """Ask at a random point in each of these cells, and return the mean of their new peaks."""
        peaks, jitter = self.peaks.numpy().ravel(), rng.random((_JITTERS, 3), np.float32)
        cells = np.flatnonzero(which.ravel() & (peaks >= 0))

        def probe(span: slice) -> float:
            chosen = cells[span]
            points = np.empty((len(chosen), 3), np.float32)
            cell_points(chosen, self.shape, self.resolution, jitter, points)
            peaks[chosen] = found = np.fmax(peaks[chosen] * keep, density(torch.from_numpy(points)).numpy())
            return float(found.sum())

        total = sum(infer_in_parallel(probe, spans(len(cells), len(cells) // _PROBES_AT_ONCE + thread_count())))
        return total / max(1, len(cells))
