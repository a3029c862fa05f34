"""Laying blocks out as pictures.

A *sheet* is one channel of a run of blocks. Each block is a tile of 8x8 pixels, which is the unit of JPEG's transform
and of H.264's: its four slices lie in the quadrants, mirrored so that voxels that touch across a fold are neighbours.
"""

import math

import numpy as np

from rayloom.baking.blocks import VOXELS

WIDTH, MOST_ROWS = 2048, 1024  # Within H.264's level 4, which phones decode.
_TILE = 8
_ACROSS = WIDTH // _TILE
BLOCKS_A_SHEET = WIDTH * MOST_ROWS // VOXELS
_ROW_MULTIPLE = 64  # Some video decoders take nothing smaller.

_slices = np.arange(VOXELS).reshape(4, 4, 4)
TILE_VOXELS = np.block([[_slices[0], _slices[1, :, ::-1]], [_slices[3, ::-1], _slices[2, ::-1, ::-1]]]).ravel()


def runs(count: int, most: int) -> list[slice]:
    return [slice(start, min(count, start + most)) for start in range(0, count, most)]


def picture_shape(values: int) -> tuple[int, int]:
    return math.ceil(values / WIDTH / _ROW_MULTIPLE) * _ROW_MULTIPLE, WIDTH


def padded(values: np.ndarray) -> np.ndarray:
    """Flat values as a picture, row by row. The last one fills what is left."""
    rows, _ = picture_shape(len(values))
    return np.pad(values, (0, rows * WIDTH - len(values)), "edge").reshape(rows, WIDTH)


def to_sheet(voxels: np.ndarray) -> np.ndarray:
    tiles = padded(voxels).reshape(-1, VOXELS).take(TILE_VOXELS, 1)
    return tiles.reshape(-1, _ACROSS, _TILE, _TILE).swapaxes(1, 2).reshape(-1, WIDTH)


def from_sheet(sheet: np.ndarray, blocks: int) -> np.ndarray:
    tiles = sheet.reshape(-1, _TILE, _ACROSS, _TILE).swapaxes(1, 2).reshape(-1, VOXELS)
    return tiles[:blocks].take(np.argsort(TILE_VOXELS), 1).ravel()
