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

    def occupy(self, occupied: np.ndarray) -> None:
        self.gaps.numpy()[:] = chessboard_distance(occupied)

    def confine(self, possible: np.ndarray) -> None:
        """Occupy the `possible` cells, and rule out the others for good."""
        self.peaks.numpy()[:] = possible.view(np.int8) - 1
        self.occupy(possible)

    def refresh(self, density: Density, threshold: float, keep: float, rng: np.random.Generator) -> None:
        """Probe the occupied cells and their neighbours once. Their old peaks fade to the share `keep`."""
        peaks, jitter = self.peaks.numpy().ravel(), rng.random((_JITTERS, 3), np.float32)
        cells = np.flatnonzero((self.gaps.numpy().ravel() <= 1) & (peaks >= 0))

        def probe(span: slice) -> float:
            chosen = cells[span]
            points = np.empty((len(chosen), 3), np.float32)
            cell_points(chosen, self.shape, self.resolution, jitter, points)
            peaks[chosen] = found = np.fmax(peaks[chosen] * keep, density(torch.from_numpy(points)).numpy())
            return float(found.sum())

        total = sum(infer_in_parallel(probe, spans(len(cells), len(cells) // _PROBES_AT_ONCE + thread_count())))
        # A young field is faint everywhere. Never asking more than its mean keeps the grid from emptying.
        self.occupy(self.peaks.numpy() >= min(threshold, 0.999 * total / max(1, len(cells))))
