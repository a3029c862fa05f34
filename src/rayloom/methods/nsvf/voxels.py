"""NSVF's sparse voxels, with an embedding at each corner. Neighbours share their corners, so the field has no seams.

Corners are numbered in raster order, so the set of voxels alone says which row of `embeddings` belongs to which.
"""

import math
from itertools import product

import numpy as np
import torch
from torch import Tensor

from rayloom.base.threads import over_spans
from rayloom.fields.rows import Rows
from rayloom.geometry.space import Space
from rayloom.methods.nsvf.kernels.corners import locate_points
from rayloom.rendering.occupancy import Occupancy

CORNERS = list(product((0, 1), repeat=3))


def trilinear(fractions: Tensor) -> Tensor:
    """The weights (n, 8) of a voxel's corners, at places (n, 3) in it that run from 0 to 1."""
    x, y, z = torch.stack([1 - fractions, fractions], 2).unbind(1)
    return (x[:, :, None, None] * y[:, None, :, None] * z[:, None, None, :]).flatten(1)


class SparseVoxels(Occupancy):
    """The voxels are the occupied cells, so the marcher samples inside them and nowhere else."""

    numbers: Tensor  # (x + 1, y + 1, z + 1): each corner's row, or -1 where no voxel has that corner.

    def __init__(self, space: Space, cells: int, width: int, spread: float) -> None:
        super().__init__(space, cells)
        del self.peaks  # What is pruned never comes back, so there is nothing to remember.
        self.level = 0  # How often the voxels have been split.
        self.register_buffer("numbers", torch.zeros(0), persistent=False)
        self.embeddings = Rows(torch.zeros(0, width))
        self.embeddings.resize(self._arrange(np.ones(self.shape, bool)))
        torch.nn.init.normal_(self.embeddings, std=spread)

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The embeddings at points of the grid, and whether each point lies in a voxel. If not, its embedding is 0."""
        in_torch = points.requires_grad or not points.is_cpu
        rows, weights, inside = (self._locate_in_torch if in_torch else self._locate)(points * self.resolution)
        return self.embeddings.blend(rows, weights), inside

    @property
    def present(self) -> np.ndarray:
        return self.gaps.cpu().numpy() == 0

    def corner_rows(self) -> Tensor:
        """(voxels, 8), the voxels in raster order."""
        x, y, z = (self.gaps == 0).nonzero().T
        return torch.stack([self.numbers[x + a, y + b, z + c] for a, b, c in CORNERS], 1)

    def corner_points(self) -> Tensor:
        """Where in the grid each embedding lies."""
        return (self.numbers >= 0).nonzero() / self.resolution

    def confine(self, possible: np.ndarray) -> None:
        """Remove the voxels outside the `possible` cells, and the corners that only they had."""
        before = self.numbers
        self._arrange(self.present & possible)
        origins = before[self.numbers >= 0]
        self.embeddings.replace(self.embeddings.detach().index_select(0, origins), origins)

    def keep(self, kept: Tensor) -> None:
        """`confine`, with a flag for each voxel."""
        possible = self.present
        possible[possible] = kept.cpu().numpy()
        self.confine(possible)

    @torch.no_grad()
    def split(self) -> None:
        """Cut each voxel in eight. New corners lie midway between old ones and take their mean, so the field stays."""
        before, children = self.numbers, self.present.repeat(2, 0).repeat(2, 1).repeat(2, 2)
        self._refine()
        self._arrange(children[: self.shape[0], : self.shape[1], : self.shape[2]])
        x, y, z = (self.numbers >= 0).nonzero().T
        x, y, z = (torch.stack([axis, axis + 1]) >> 1 for axis in (x, y, z))  # Twice the same, if it is an old plane.
        rows = torch.stack([before[x[a], y[b], z[c]] for a, b, c in CORNERS], 1)
        means = self.embeddings.blend(rows, self.embeddings.new_full(rows.shape, 1 / 8))
        self.embeddings.replace(means, rows[:, 0], calm=1 / 4)  # A corner now meets a quarter of the rays.

    def fit(self, gaps: np.ndarray, levels: int) -> None:
        """Make room for the voxels that stored `gaps` describe, if at most so many splits give a grid of that shape."""
        while self.level < levels and self.shape != gaps.shape:
            self._refine()
        if self.shape != gaps.shape or gaps.all():
            raise ValueError("it has no voxels of a size that the settings allow")
        self.embeddings.resize(self._arrange(gaps == 0))

    def _refine(self) -> None:
        self.level, self.resolution = self.level + 1, 2 * self.resolution
        x, y, z = (math.ceil(side * self.resolution) for side in self.space.extent)
        self.shape = x, y, z

    def _arrange(self, present: np.ndarray) -> int:
        """Make these cells the voxels, and number their corners. Returns how many corners there are."""
        x, y, z = self.shape
        used = np.zeros((x + 1, y + 1, z + 1), bool)
        for a, b, c in CORNERS:
            used[a : a + x, b : b + y, c : c + z] |= present
        numbers, count = np.full(used.shape, -1, np.int32), np.count_nonzero(used)
        numbers[used] = np.arange(count, dtype=np.int32)
        self.numbers, self.gaps = torch.from_numpy(numbers).to(self.gaps.device), self.gaps.new_empty(self.shape)
        self.occupy(np.ascontiguousarray(present))
        self.count = int(np.count_nonzero(present))
        return int(count)

    def _locate(self, places: Tensor) -> tuple[Tensor, ...]:
        grids, count = (self.gaps.numpy(), self.numbers.numpy()), len(places)
        found = np.empty((count, 8), np.int32), np.empty((count, 8), np.float32), np.empty(count, bool)
        arrays = places.float().contiguous().numpy(), *found
        over_spans(lambda at: locate_points(*grids, *(array[at] for array in arrays)), count)
        return tuple(map(torch.from_numpy, found))

    def _locate_in_torch(self, places: Tensor) -> tuple[Tensor, ...]:
        """The same in PyTorch: on any device, and with a gradient for the places."""
        within = ((places >= 0) & (places < places.new_tensor(self.shape))).all(1)
        places = places.where(within[:, None], 0)
        x, y, z = places.long().T
        inside = within & (self.gaps[x, y, z] == 0)
        rows = torch.stack([self.numbers[x + a, y + b, z + c] for a, b, c in CORNERS], 1)
        return rows * inside[:, None], trilinear(places.frac()) * inside[:, None], inside
