"""Blocks of voxels: the unit in which a bake finds out what to store.

A block has 4x4x4 voxels. To interpolate within it takes 5x5x5 *corners*.
"""

import numpy as np

from rayloom.base.jit import kernel

BLOCK = 4
SIDE = BLOCK + 1
CORNERS = SIDE**3
CUTOFF = 0.01  # A ray through blocks ends at this transmittance, so nothing behind that has to be stored.


@kernel
def mark_blocks(points: np.ndarray, scale: float, stored: np.ndarray) -> None:
    """Mark the blocks that hold the corners of each point's cell, given the voxels in one unit."""
    width, height, depth = stored.shape
    for i in range(len(points)):
        x, y, z = int(points[i, 0] * scale), int(points[i, 1] * scale), int(points[i, 2] * scale)
        for a in range(max(0, x // BLOCK), min((x + 1) // BLOCK + 1, width)):
            for b in range(max(0, y // BLOCK), min((y + 1) // BLOCK + 1, height)):
                for c in range(max(0, z // BLOCK), min((z + 1) // BLOCK + 1, depth)):
                    stored[a, b, c] = True
