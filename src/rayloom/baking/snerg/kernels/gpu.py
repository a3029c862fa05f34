"""The SNeRG grid of `voxels.py` on a GPU: its field for the pre-pass of `gpu_tracing.py`, and its lookup."""

import math
from typing import Any

import numpy as np

from rayloom.baking.snerg.kernels.voxels import AIR, FAINTEST, OPAQUE
from rayloom.base.jit import device
from rayloom.kernels.blocks import BLOCK, SIDE
from rayloom.kernels.fused import CHANNELS
from rayloom.kernels.gpu_tracing import pre_pass_through
from rayloom.kernels.items import per_item
from rayloom.kernels.marching import MarchGrid
from rayloom.kernels.simd import lerp

f32 = np.float32


@device
def _voxel_cell(entries: np.ndarray, x: Any, y: Any, z: Any) -> tuple[Any, tuple[Any, Any, Any]]:
    """The lowest corner of the cell round a place in voxels, or a negative number, and the place in that cell."""
    i, j, k = int(x), int(y), int(z)
    entry = entries[i // BLOCK, j // BLOCK, k // BLOCK]
    corner = entry + (i % BLOCK * SIDE + j % BLOCK) * SIDE + k % BLOCK
    return corner if entry >= 0 else -1, (x - f32(i), y - f32(j), z - f32(k))


@device
def _along_z(atlas: np.ndarray, corner: Any, channel: int, z: Any) -> Any:
    return lerp(f32(atlas[corner, channel]), f32(atlas[corner + 1, channel]), z)


@device
def _blended(atlas: np.ndarray, corner: Any, fractions: tuple[Any, Any, Any], channel: int) -> Any:
    (x, y, z), far = fractions, corner + SIDE * SIDE
    near_side = lerp(_along_z(atlas, corner, channel, z), _along_z(atlas, corner + SIDE, channel, z), y)
    return lerp(near_side, lerp(_along_z(atlas, far, channel, z), _along_z(atlas, far + SIDE, channel, z), y), x)


@device
def _voxel_sample(field: Any, _: MarchGrid, x: Any, y: Any, z: Any, channels: np.ndarray) -> Any:
    entries, atlas, gain = field
    corner, fractions = _voxel_cell(entries, x * f32(BLOCK), y * f32(BLOCK), z * f32(BLOCK))
    if corner < 0:
        return f32(0)
    optical_depth = math.exp(min(_blended(atlas, corner, fractions, 0) * gain + f32(AIR), f32(OPAQUE)))
    if optical_depth <= f32(FAINTEST):
        return f32(0)
    for channel in range(1, CHANNELS):
        channels[channel] = _blended(atlas, corner, fractions, channel)
    return optical_depth


# For a field of entries, atlas and gain, as in `voxels.py`.
voxel_pre_pass = pre_pass_through("voxel_pre_pass", _voxel_sample)


@per_item
def look_up_voxels(row: int, entries: np.ndarray, atlas: np.ndarray, places: np.ndarray, levels: np.ndarray) -> None:
    """Interpolate at places in voxels, into `levels`, which begins as zeros."""
    (width, height, depth), x, y, z = entries.shape, places[row, 0], places[row, 1], places[row, 2]
    if f32(0) <= x < f32(width * BLOCK) and f32(0) <= y < f32(height * BLOCK) and f32(0) <= z < f32(depth * BLOCK):
        corner, fractions = _voxel_cell(entries, x, y, z)
        if corner >= 0:
            for channel in range(CHANNELS):
                levels[row, channel] = _blended(atlas, corner, fractions, channel)
