"""Editing NSVF's voxels. An edit's copy of such a run has only the voxels that its parts still show."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from rayloom.editing.assembly import Part
from rayloom.methods.nsvf.voxels import SparseVoxels
from rayloom.rendering.boxes import Box
from rayloom.rendering.model import Model
from rayloom.training.runs import Run, open_run, stage_run


def voxels_of(model: Model) -> SparseVoxels | None:
    grid = getattr(model.method, "occupancy", None) if isinstance(model, Run) else None
    return grid if isinstance(grid, SparseVoxels) else None


def save_shown_voxels(source: Run, parts: Sequence[Part], folder: Path) -> None:
    """Write the run `source` without the voxels that all of these parts of it have cut away."""
    run = open_run(source.folder, type(source.method))  # The caller's stays whole.
    voxels = voxels_of(run)
    assert voxels
    corners = run.space.to_world(run.space.from_grid(voxels.corner_points().double().numpy()))
    rows = voxels.corner_rows().numpy()
    shown = np.logical_or.reduce([_shown(part, corners, rows) for part in parts])
    shown[0] |= not shown.any()  # A run cannot have none.
    voxels.keep(torch.from_numpy(shown))
    stage_run(folder, run)


def _shown(part: Part, corners: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Voxels are convex. So one is gone if all its corners lie beyond the same face of a crop, or in the same hole."""
    beyond = (side > 0 for box in part.crops for side in _heights(box, corners))
    within = (_heights(box, corners).max(0) <= 0 for box in part.holes)
    shown = np.ones(len(rows), bool)
    for gone in (*beyond, *within):
        shown &= ~gone[rows].all(1)
    return shown


def _heights(box: Box, points: np.ndarray) -> np.ndarray:
    """(6, n): how far outside each face the points lie. NaN, which fails every test, for those at infinity."""
    along, half = box.axes @ (points - box.centre).T, np.divide(box.sides, 2)[:, None]
    return np.vstack([along - half, -along - half])
