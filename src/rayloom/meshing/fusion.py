"""From depth maps to a surface (Curless and Levoy 1996). Lengths are in voxels.

Only the blocks next to something that was seen take part, so a solid's unseen inside and underside get no faces.
"""

from collections.abc import Sequence

import numpy as np
from skimage.measure import marching_cubes

from rayloom.base.threads import in_parallel, spans_up_to
from rayloom.geometry.lenses import pack_lenses
from rayloom.meshing.kernels import BLOCK, fuse_depth, mark_blocks
from rayloom.meshing.surface import Surface
from rayloom.meshing.survey import DepthView
from rayloom.rendering.surfaces import offsets_of

f32 = np.float32

_BAND, _BEHIND = 2.5, 3.0  # How far in front of a surface and behind it a view can tell the distance.
_REACH = 2.0  # Voxels so near to a point that was seen take part.
_DOUBT = 0.05  # The weight of a standing vote for the inside, which settles voxels that no view sees.
# Many views look past an edge and few into it, so at 0 thin parts would shrink inside their rendered outlines.
_LEVEL = 0.28
_BLOCKS_AT_ONCE = 1024  # Their sums stay in the cache while all views vote.


def fuse(depth_views: Sequence[DepthView], sides: np.ndarray) -> Surface:
    """The surface that the depth_views agree on, within the box from the origin to `sides`."""
    marks = np.zeros(np.ceil((sides + 1) / BLOCK).astype(int), bool)
    in_parallel(lambda depth_view: mark_blocks(_points(depth_view), f32(_REACH), marks), depth_views)
    blocks = np.argwhere(marks)
    return _zero_level(marks, blocks, _signed_distances(depth_views, blocks), sides)


def _points(depth_view: DepthView) -> np.ndarray:
    solid = np.isfinite(depth_view.depth) & (depth_view.depth > 0)
    return offsets_of(np.where(solid, depth_view.depth, 0), depth_view.camera)[
        solid
    ] + depth_view.camera.position.astype(f32)


def _signed_distances(depth_views: Sequence[DepthView], blocks: np.ndarray) -> np.ndarray:
    lenses, corners = (
        [pack_lenses([depth_view.camera]) for depth_view in depth_views],
        np.ascontiguousarray(blocks * BLOCK, f32),
    )
    distances = np.empty((len(blocks), BLOCK**3), f32)

    def vote(at: slice) -> None:
        sums = np.full((len(corners[at]), BLOCK**3, 2), (-_DOUBT, _DOUBT), f32)
        for lens, depth_view in zip(lenses, depth_views, strict=True):
            fuse_depth(lens, depth_view.depth, corners[at], f32(_BAND), f32(_BEHIND), sums)
        distances[at] = sums[..., 0] / sums[..., 1] - f32(_LEVEL)

    in_parallel(vote, spans_up_to(len(blocks), _BLOCKS_AT_ONCE))
    return distances.reshape(-1, BLOCK, BLOCK, BLOCK)


def _zero_level(marks: np.ndarray, blocks: np.ndarray, distances: np.ndarray, sides: np.ndarray) -> Surface:
    (i, j, k), (x, y, z) = blocks.T, marks.shape
    volume, known = (np.zeros((x * BLOCK, y * BLOCK, z * BLOCK), kind) for kind in (f32, bool))
    for dense, sparse in ((volume, distances), (known, True)):
        dense.reshape(x, BLOCK, y, BLOCK, z, BLOCK)[i, :, j, :, k, :] = sparse
    for axis in range(3):  # The mask names a cube by its highest corner, and all eight must be known.
        along = known.swapaxes(0, axis)
        along[1:] &= along[:-1]
        along[int(sides[axis]) + 1 :] = False
    try:
        vertices, faces, *_ = marching_cubes(volume, 0, mask=known)
    except (RuntimeError, ValueError):  # The distance never changes its sign.
        return Surface(np.zeros((0, 3)), np.zeros((0, 3), np.int32))
    return Surface(vertices, faces)
