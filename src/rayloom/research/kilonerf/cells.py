"""Where KiloNeRF needs networks and samples: the cells, and the finer voxels within them, that its teacher fills."""

import itertools
import math

import numpy as np
import torch

from rayloom.baking.students.base import DistillationContext
from rayloom.baking.survey import NOTHING_SEEN, survey
from rayloom.base.errors import RayloomError
from rayloom.base.progress import progress_bar
from rayloom.base.threads import spans_up_to
from rayloom.devices.launching import for_each
from rayloom.geometry.space import Space
from rayloom.kernels.occupancy import cell_points, chessboard_distance
from rayloom.rendering.occupancy import Occupancy
from rayloom.rendering.parallel import infer_in_parallel

MOST_CELLS, FEWEST_VOXELS, MOST_VOXELS = 128, 32, 512  # Along the longest side.

_SURVEY_SAMPLES = 70  # For each voxel of the grid's largest face.
_PROBES_AT_ONCE = 16384


def voxel_grid(space: Space, voxels: int) -> Occupancy:
    """With exactly so many voxels along the longest side."""
    if not FEWEST_VOXELS <= voxels <= MOST_VOXELS:
        raise RayloomError(
            f"`resolution=` times `voxels=` must be from {FEWEST_VOXELS} to {MOST_VOXELS}, not {voxels}."
        )
    return Occupancy(space, round(voxels**3 * math.prod(space.extent)))


def surfaces(context: DistillationContext, voxels: int) -> np.ndarray:
    """Points that show in the training views, enough of them for a grid of so many voxels along its longest side."""
    with progress_bar("Finding surfaces") as report:
        points = survey(context.teacher, context.sightlines, _SURVEY_SAMPLES * voxels**2, True, report)
    if not len(points):
        raise RayloomError(NOTHING_SEEN)
    return points


def resolution_for(points: np.ndarray, cells: int) -> int:
    """The cells along the longest side at which `points` lie in about so many."""
    resolution, some = 16, points[:: len(points) // 2**20 + 1]
    for _ in range(3):  # Surfaces grow with the square of the resolution, and haze with its cube.
        count = np.count_nonzero(_holding(some, resolution, (resolution,) * 3))
        resolution = min(max(round(resolution * (cells / count) ** 0.42), 1), MOST_CELLS)
    return resolution


def occupied_voxels(
    context: DistillationContext, grid: Occupancy, threshold: float, probes: int, seen: np.ndarray | None
) -> np.ndarray:
    """Section 3.4: the voxels in which the teacher's density passes `threshold` at any of `probes`^3 points.

    Given the points that were `seen`, their voxels are occupied and only the neighbours of those are probed. That
    leaves out the hidden insides of things, but backs each surface thickly enough that no ray steps through it.
    """
    context.confine(grid)
    candidates, occupied = grid.gaps.numpy() == 0, np.zeros(grid.shape, bool)
    if seen is not None:
        occupied = _holding(seen, grid.resolution, grid.shape)
        candidates &= chessboard_distance(occupied) == 1
    voxels = np.flatnonzero(candidates)

    def probe(span: slice) -> None:
        left = voxels[span]
        for within in itertools.product((np.arange(probes) + 0.5) / probes, repeat=3):
            points = np.empty((len(left), 3), np.float32)
            for_each(len(left), cell_points, left, grid.shape, grid.resolution, np.array([within], np.float32), points)
            dense = context.teacher.density(torch.from_numpy(points)).numpy() > threshold
            occupied.ravel()[left[dense]] = True
            if not len(left := left[~dense]):
                break
        report(span.start / len(voxels))

    with progress_bar("Probing voxels") as report:
        infer_in_parallel(probe, spans_up_to(len(voxels), _PROBES_AT_ONCE))
    if not occupied.any():
        raise RayloomError(f"The model's density is nowhere above {threshold:g}. Lower `threshold=`, or train longer.")
    return occupied


def number_cells(occupied: np.ndarray, voxels: int) -> np.ndarray:
    """For each cell of `voxels`^3 voxels its number, from 1, or 0 if none of them is occupied."""
    for axis in range(3):
        occupied = np.logical_or.reduceat(occupied, np.arange(0, occupied.shape[axis], voxels), axis)
    return occupied * occupied.cumsum(dtype=np.int32).reshape(occupied.shape)


def points_within(grid: Occupancy, cell: np.ndarray, voxels: int, count: int, rng: np.random.Generator) -> torch.Tensor:
    """Random points in the occupied voxels of a cell, clear of the faces that rounding could carry them across."""
    low = cell * voxels
    occupied = low + np.argwhere(grid.gaps.numpy()[tuple(map(slice, low, low + voxels))] == 0)
    places = rng.choice(occupied, count) + rng.uniform(1e-3, 1 - 1e-3, (count, 3))
    return torch.from_numpy(places / grid.resolution).float()


def _holding(points: np.ndarray, resolution: int, shape: tuple[int, ...]) -> np.ndarray:
    held = np.zeros(shape, bool)
    held.ravel()[np.ravel_multi_index(tuple((points * resolution).astype(np.int32).T), shape, "clip")] = True
    return held
