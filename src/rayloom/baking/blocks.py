"""Which blocks of a sparse voxel grid are stored, and where.

Stored blocks are numbered in the grid's own order, z fastest, and so are the 64 voxels within each.
Voxel (i, j, k) lies at (i, j, k) / (4 * resolution) in the grid.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rayloom.geometry.space import Space
from rayloom.kernels.blocks import BLOCK, CORNERS, SIDE
from rayloom.kernels.marching import MarchGrid
from rayloom.kernels.occupancy import chessboard_distance

VOXELS = BLOCK**3
MOST_BLOCKS = 2_000_000  # Their corners fill 2 GB, and are numbered in 32 bits.
MOST_ENTRIES, MOST_RESOLUTION = 2**25, 2048  # Of the grid of blocks, which becomes a 3D texture.

_VOXEL_PLACES = np.indices((BLOCK,) * 3).reshape(3, -1).T
_NEIGHBOURS = np.indices((2,) * 3).reshape(3, -1).T
_CORNER_PLACES = np.indices((SIDE,) * 3).reshape(3, -1)
_CORNER_NEIGHBOUR = np.ravel_multi_index(tuple(_CORNER_PLACES // BLOCK), (2,) * 3)
_CORNER_VOXEL = np.ravel_multi_index(tuple(_CORNER_PLACES % BLOCK), (BLOCK,) * 3).astype(np.int32)


def grid_shape(space: Space, resolution: int) -> tuple[int, int, int]:
    x, y, z = (math.ceil(side * resolution) for side in space.extent)
    return x, y, z


@dataclass(frozen=True, eq=False)
class Blocks:
    space: Space
    resolution: int  # Blocks in one unit of the grid.
    gaps: np.ndarray  # uint8, as the marcher takes them: 0 where a block is stored.

    @classmethod
    def of(cls, space: Space, resolution: int, stored: np.ndarray) -> "Blocks":
        return cls(space, resolution, chessboard_distance(stored))

    def __len__(self) -> int:
        return len(self.places)

    @cached_property
    def places(self) -> np.ndarray:
        """(blocks, 3): where each stored block is."""
        return np.column_stack(np.unravel_index(np.flatnonzero(self.gaps == 0), self.gaps.shape))

    @cached_property
    def entries(self) -> np.ndarray:
        entries = np.negative(self.gaps, dtype=np.int32)
        entries[tuple(self.places.T)] = np.arange(len(self)) * CORNERS
        return entries

    def march_grid(self, step: float) -> MarchGrid:
        return MarchGrid(self.space.regions, self.gaps, *map(np.float32, (self.resolution, step, self.space.near)))

    def keeping(self, kept: np.ndarray) -> "Blocks":
        """Only the stored blocks that `kept` marks."""
        stored = np.zeros(self.gaps.shape, bool)
        stored[tuple(self.places[kept].T)] = True
        return Blocks.of(self.space, self.resolution, stored)

    def points(self, span: slice) -> np.ndarray:
        """(n, 3): the voxels of a run of blocks, kept within the box that fields are defined on."""
        points = (self.places[span, None] * BLOCK + _VOXEL_PLACES).reshape(-1, 3).astype(np.float32)
        return np.minimum(points / (BLOCK * self.resolution), np.array(self.space.extent, np.float32))

    def owners(self, span: slice = slice(None)) -> np.ndarray:
        """int32: the voxel at each corner of a run of blocks. One past the last stands for all that are not stored."""
        places, shape = self.places[span, None] + _NEIGHBOURS, np.array(self.gaps.shape)
        entries = self.entries[tuple(np.minimum(places, shape - 1).transpose(2, 0, 1))]
        numbers = np.where((entries >= 0) & (places < shape).all(2), entries // CORNERS, len(self)).astype(np.int32)
        owners: np.ndarray = np.take(numbers * VOXELS, _CORNER_NEIGHBOUR, 1)
        owners += _CORNER_VOXEL
        return np.minimum(owners, len(self) * VOXELS, out=owners).ravel()
