"""Finding the blocks worth storing, by following the training cameras' rays through the field.

Nothing is asked of the field except along those rays, so no dense grid of voxels is ever built.
"""

import numpy as np
import torch
from torch import Tensor

from rayloom.baking.blocks import Blocks, grid_shape
from rayloom.baking.sightlines import Sightlines
from rayloom.base.progress import Report
from rayloom.geometry.space import Space
from rayloom.kernels.blocks import BLOCK, CUTOFF, mark_blocks
from rayloom.rendering.compositing import composite, per_ray
from rayloom.rendering.parallel import infer_in_parallel
from rayloom.rendering.samplers import Samples, march
from rayloom.rendering.volume import Volume

NOTHING_SEEN = "The training cameras see nothing of this model, so there is nothing to bake. Train longer."
LEAST_WEIGHT = 0.02
_SUBSTANTIAL = 0.25  # A ray's alpha.
_BATCHES_A_WAVE = 8
_RAYS_A_PIXEL = 2  # More would find nothing new.
_LEAST_RESOLUTION = 4


def survey(field: Volume, sightlines: Sightlines, samples: float, visibility: bool, report: Report) -> np.ndarray:
    """(n, 3): those of about so many `samples` that show in a pixel, or without `visibility` would if uncovered."""
    march_grid, size = field.occupied_grid(), min(field.rays_at_once, 16384)

    def density(points: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        return field.density(points), torch.empty(len(points), 0)

    def look(batch: int) -> tuple[np.ndarray, int]:
        rays = sightlines.batch(batch, size).rays
        found, densities, nothing = march(rays, march_grid, density, CUTOFF * visibility, field.stride)
        weights = composite(found, densities, nothing)[0]
        strengths = weights if visibility else 1 - (-densities * found.lengths).exp()
        shown = found.points.numpy().take(np.flatnonzero((strengths > _least_weights(found, weights)).numpy()), 0)
        return shown, len(weights) if visibility else int((weights > 1e-4).sum())  # About as many rays either way.

    parts: list[tuple[np.ndarray, int]] = []
    most_batches = _RAYS_A_PIXEL * sightlines.pixels / size
    while (progress := max(len(parts) / most_batches, sum(taken for _, taken in parts) / samples)) < 1:
        report(progress)
        parts += infer_in_parallel(look, range(len(parts), len(parts) + _BATCHES_A_WAVE))
    return np.concatenate([points for points, _ in parts])


def _least_weights(samples: Samples, weights: Tensor) -> Tensor:
    """For each sample, the weight below which it is haze. In smoke, no sample has much weight, but together they do."""
    alpha = per_ray(samples, weights)
    usual = per_ray(samples, weights * weights) / alpha
    return torch.where(alpha > _SUBSTANTIAL, (usual / 6).clamp(max=LEAST_WEIGHT), LEAST_WEIGHT)[samples.ray_indices]


def blocks_round(points: np.ndarray, space: Space, finest: int, most: float) -> Blocks:
    """The blocks that `points` need, at the resolution `finest` or else at about the highest at which `most` do."""
    resolution = max(_LEAST_RESOLUTION, finest)
    while True:
        stored = np.zeros(grid_shape(space, resolution), bool)
        mark_blocks(points, float(BLOCK * resolution), stored)
        count = np.count_nonzero(stored)
        if count <= most or resolution == _LEAST_RESOLUTION:
            return Blocks.of(space, resolution, stored)
        # Surfaces grow with the square of the resolution, and haze with its cube.
        resolution = max(_LEAST_RESOLUTION, int(resolution * min(0.98, (most / count) ** 0.4)))
