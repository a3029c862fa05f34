"""The grid that tells rays where a field is empty."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rayloom.base.threads import spans, thread_count
from rayloom.devices.launching import for_each
from rayloom.devices.tensors import blank, dice_on
from rayloom.geometry.space import Space
from rayloom.kernels.marching import Lattice
from rayloom.kernels.occupancy import LONGEST_GAP, cell_points, chessboard_distance, spread_cell
from rayloom.rendering.parallel import infer_in_parallel

Density = Callable[[Tensor], Tensor]  # Points in the grid (n, 3) -> density (n,)

Cells = Any  # A value for each: a NumPy array on the CPU, where that is quicker, and a tensor on a GPU.

_PROBES_AT_ONCE, _PROBES_ON_A_GPU = 16384, 2**19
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

    def lattice(self, step: float, skip: bool = True) -> Lattice:
        numbers, gaps = map(np.float32, (self.resolution, step, self.space.near)), _cells(self.gaps)
        if not skip:
            gaps = np.zeros(gaps.shape, np.uint8) if self.gaps.is_cpu else torch.zeros_like(gaps)
        return Lattice(self.space.regions, gaps, *numbers)

    @property
    def occupied_share(self) -> float:
        return int((_cells(self.gaps) == 0).sum()) / self.gaps.numel()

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

    def refresh(self, density: Density, threshold: float, keep: float, rng: np.random.Generator) -> None:
        """Probe the occupied cells and their neighbours once. Their old peaks fade to the share `keep`."""
        least = self._probe(_cells(self.gaps) <= 1, density, keep, rng).clamp(max=threshold)
        self.occupy(_cells(self.peaks) >= _cells(least))

    def derive(self, density: Density, threshold: float) -> None:
        """Find where a finished field is empty. Cells on a surface are only partly full, so those get more probes."""
        rng, peaks = np.random.default_rng(0), _cells(self.peaks)
        least = _cells(self._probe(peaks >= 0, density, 0, rng).clamp(max=threshold))
        for _ in range(_GROWTHS):
            self._probe(_gaps_round(peaks >= least) == 1, density, 1, rng)
        self.occupy(peaks >= least)

    def _probe(self, which: Cells, density: Density, keep: float, rng: np.random.Generator) -> Tensor:
        """Ask at a random point in each of these cells. Returns just under the mean of their new peaks.

        A young field is faint everywhere. Never asking more of a cell than that keeps the grid from emptying.
        """
        peaks, device = _cells(self.peaks).ravel(), self.peaks.device
        which = which.ravel() & (peaks >= 0)

        def ask(cells: Cells) -> Tensor:
            points = blank((len(cells), 3), device)
            for_each(len(cells), cell_points, cells, self.shape, float(self.resolution), jitter, points)
            return density(points)

        def probe(span: slice) -> float:
            peaks[cells[span]] = found = np.fmax(peaks[cells[span]] * keep, ask(cells[span]).numpy())
            return float(found.sum())

        if self.peaks.is_cpu:
            jitter: Cells = rng.random((_JITTERS, 3), np.float32)
            cells = np.flatnonzero(which)
            total = sum(infer_in_parallel(probe, spans(len(cells), len(cells) // _PROBES_AT_ONCE + thread_count())))
            return torch.tensor(0.999 * (total / max(1, len(cells))))
        # Asking in all cells takes a GPU less time than telling the host how many there are.
        jitter = torch.rand(_JITTERS, 3, generator=dice_on(device, rng), device=device)
        with torch.no_grad():
            found = torch.cat(list(map(ask, torch.arange(len(peaks), device=device).split(_PROBES_ON_A_GPU))))
        peaks.copy_(found.fmax(peaks * keep).where(which, peaks))
        return 0.999 * peaks.where(which, 0).sum() / which.sum().clamp(min=1)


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
