"""The grid that tells rays where a field is empty."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rayloom.base.threads import spans, thread_count
from rayloom.devices.launching import for_each
from rayloom.devices.tensors import blank, generator_on
from rayloom.geometry.space import Space
from rayloom.kernels.marching import MarchGrid
from rayloom.kernels.occupancy import LONGEST_GAP, cell_points, chessboard_distance, fade, spread_cell
from rayloom.rendering.parallel import infer_in_parallel

Density = Callable[[Tensor], Tensor]  # Points in the grid (n, 3) -> density (n,)

Cells = Any  # A value for each: a NumPy array on the CPU, where that is quicker, and a tensor on a GPU.

_PROBES_AT_ONCE, _PROBES_ON_A_GPU = 16384, 2**19
_GROWTHS, _LAST_CHANCES = 4, 8
_KEEP = 0.7  # The share of its peak that a cell keeps through a refresh.
_JITTERS = 4099  # A prime, so that the pattern of probes does not line up with the rows of the grid.


class Occupancy(nn.Module):
    """Each cell remembers the greatest density that was lately found in it. At first all are occupied."""

    gaps: Tensor  # The distance field: from each cell to the nearest occupied one, in cells.
    peaks: Tensor  # -1 where nothing may ever be.

    def __init__(self, space: Space, cells: int) -> None:
        super().__init__()
        self.space = space
        self.shape, self.resolution = space.grid(cells)
        self.register_buffer("gaps", torch.zeros(self.shape, dtype=torch.uint8))
        self.register_buffer("peaks", torch.zeros(self.shape))

    def march_grid(self, step: float, skip: bool = True) -> MarchGrid:
        numbers, gaps = map(np.float32, (self.resolution, step, self.space.near)), _cells(self.gaps)
        if not skip:
            gaps = np.zeros(gaps.shape, np.uint8) if self.gaps.is_cpu else torch.zeros_like(gaps)
        return MarchGrid(self.space.regions, gaps, *numbers)

    def holds(self, points: Tensor) -> Tensor:
        """Whether each point of the grid lies in an occupied cell."""
        cells = (points * self.resolution).floor().long()
        nearest = cells.clamp(min=0).minimum(cells.new_tensor(self.shape) - 1)
        return (self.gaps[nearest.unbind(1)] == 0) & (cells == nearest).all(1)

    def occupy(self, occupied: np.ndarray | Tensor) -> None:
        _cells(self.gaps)[:] = _gaps_round(_cells(torch.as_tensor(occupied, device=self.gaps.device)))

    def confine(self, possible: np.ndarray) -> None:
        """Occupy the `possible` cells, and rule out the others for good."""
        self.peaks.copy_(torch.from_numpy(possible.view(np.int8) - 1))
        self.occupy(possible)

    def refresh(self, density: Density, threshold: float, rng: np.random.Generator) -> None:
        """Fade the peaks of the occupied cells and their neighbours, and probe them anew.

        A surface may cross only a corner of its cell, and would get a hole there, so no cell goes after one probe.
        """
        if self.peaks.is_cpu:
            least: Cells = self._probe_faint(density, threshold, rng)
        else:
            least = self._probe(self.gaps <= 1, density, _KEEP, rng).clamp(max=threshold)
            for _ in range(_LAST_CHANCES // 4):  # On a GPU, all cells get these further probes.
                self._probe((self.gaps == 0) & (least == threshold), density, 1, rng)
        self.occupy(_cells(self.peaks) >= least)

    def derive(self, density: Density, threshold: float) -> None:
        """Find where a finished field is empty. Cells on a surface are only partly full, so those get more probes."""
        rng, peaks = np.random.default_rng(0), _cells(self.peaks)
        least = _cells(self._probe(peaks >= 0, density, 0, rng).clamp(max=threshold))
        for _ in range(_GROWTHS):
            self._probe(_gaps_round(peaks >= least) == 1, density, 1, rng)
        self.occupy(peaks >= least)

    def _probe_faint(self, density: Density, threshold: float, rng: np.random.Generator) -> float:
        """Probe only the cells that may be lost or gained. Returns the least peak that now counts as occupied."""
        peaks, gaps = self.peaks.numpy().ravel(), self.gaps.numpy().ravel()
        faint = np.empty(len(peaks) + 1, np.int32)
        count, faded, total = fade(peaks, gaps, np.float32(_KEEP), np.float32(threshold), faint)
        faint = faint[:count]
        if (mean := _under_mean(total + self._probe_cells(faint, density, 1, rng), faded)) < threshold:
            return mean
        doubtful = faint[gaps[faint] == 0]
        for _ in range(_LAST_CHANCES):
            doubtful = doubtful[peaks[doubtful] < threshold]
            self._probe_cells(doubtful, density, 1, rng)
        return threshold

    def _probe(self, which: Cells, density: Density, keep: float, rng: np.random.Generator) -> Tensor:
        """Probe a random point in each of these cells. Returns `_under_mean` of their new peaks."""
        peaks, device = _cells(self.peaks).ravel(), self.peaks.device
        which = which.ravel() & (peaks >= 0)
        if self.peaks.is_cpu:
            cells = np.flatnonzero(which).astype(np.int32)
            return torch.tensor(_under_mean(self._probe_cells(cells, density, keep, rng), len(cells)))
        # Probing all cells takes a GPU less time than counting the chosen ones for the host.
        jitter = torch.rand(_JITTERS, 3, generator=generator_on(device, rng), device=device)
        with torch.no_grad():
            parts = torch.arange(len(peaks), device=device).split(_PROBES_ON_A_GPU)
            found = torch.cat([self._query(cells, density, jitter) for cells in parts])
        peaks.copy_(found.fmax(peaks * keep).where(which, peaks))
        return _under_mean(peaks.where(which, 0).sum(), which.sum())

    def _probe_cells(self, cells: np.ndarray, density: Density, keep: float, rng: np.random.Generator) -> float:
        """On the CPU. Returns the sum of their new peaks."""
        peaks, jitter = self.peaks.numpy().ravel(), rng.random((_JITTERS, 3), np.float32)

        def probe(span: slice) -> float:
            found = np.fmax(peaks.take(cells[span]) * keep, self._query(cells[span], density, jitter).numpy())
            peaks.put(cells[span], found)
            return float(found.sum())

        return sum(infer_in_parallel(probe, spans(len(cells), len(cells) // _PROBES_AT_ONCE + thread_count())))

    def _query(self, cells: Cells, density: Density, jitter: Cells) -> Tensor:
        points = blank((len(cells), 3), self.peaks.device)
        for_each(len(cells), cell_points, cells, self.shape, float(self.resolution), jitter, points)
        return density(points)


def _under_mean(total: Any, count: Any) -> Any:
    """The highest threshold that is used. A young field is faint everywhere, and a fixed one would empty the grid."""
    return 0.999 * total / (count + 1e-9)


def _cells(values: Tensor) -> Cells:
    return values.numpy() if values.is_cpu else values


def _gaps_round(occupied: Cells) -> Cells:
    if isinstance(occupied, np.ndarray):
        return chessboard_distance(occupied)
    gaps = (~occupied).flatten().byte() * LONGEST_GAP
    for axis in range(3):
        before, gaps = gaps, torch.empty_like(gaps)
        for_each(len(gaps), spread_cell, before, math.prod(occupied.shape[axis + 1 :]), gaps)
    return gaps.view(occupied.shape)
