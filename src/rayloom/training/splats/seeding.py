"""The first Gaussians: on the surfaces that a model shows to the training cameras, and a dome behind them all."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from rayloom.base.errors import NoSurfaceError
from rayloom.base.threads import spans_up_to, thread_count
from rayloom.geometry.cameras import unit
from rayloom.methods.splats.gaussians import MEANS, morton_order, new_table
from rayloom.rendering.model import Renderer
from rayloom.rendering.parallel import infer_in_parallel
from rayloom.rendering.surfaces import SOLID, MedianDepth
from rayloom.scenes.photos import Photos
from rayloom.training.ray_sampler import RaySampler
from rayloom.training.splats.sky import Sky

_RAYS_A_SEED = 2
_FOCUS = 0.5  # The share of the rays that go where the photos have contrast.
_FURTHEST = 50  # As a multiple of the median distance. The sky is put there.
_OPACITY = 0.5
_DOME, _DOME_OPACITY, _DOME_NEIGHBOURS = 1000, 0.9, 64


class Seeds(NamedTuple):
    table: np.ndarray  # In the field's frame, and in Morton order.
    distance: float  # The median, from a camera to what it sees.


def seeds_of(model: Renderer, photos: Photos, count: int, rng: np.random.Generator) -> Seeds:
    points, colours, distances = _surface_points(model, photos, _RAYS_A_SEED * count, rng)
    # A surface that many photos see has many points, and needs no more Gaussians for that.
    room = _spacing(points, 8)[:, -1] / distances
    chosen = np.argsort(rng.exponential(size=len(points)) / room.clip(1e-9, np.quantile(room, 0.9) + 1e-9))[:count]
    points, colours, typical, distances = (
        points[chosen],
        colours[chosen],
        float(np.median(distances)),
        distances[chosen],
    )
    sizes = np.clip(0.6 * _spacing(points, 3).mean(1), 1e-4 * distances, 0.01 * distances)
    table = new_table(points, sizes[:, None], colours, _OPACITY, Rotation.random(len(points), rng))
    if model.space.kind != "object":
        positions = photos.lenses(model.space.field_from_world)["position"]
        table = np.vstack([table, _dome(points, colours, positions)])
    return Seeds(table[morton_order(table[:, MEANS])], typical)


def _surface_points(model: Renderer, photos: Photos, count: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Where rays end, their colours, and how far they went. A mean depth would hang in the air beside an edge."""
    rays = RaySampler(photos, model.space, _FOCUS, None).draw(count, rng).batch.rays._replace(photos=None)
    spans = spans_up_to(len(rays.origins), min(model.rays_at_once, 2**14))
    parts = infer_in_parallel(lambda at: MedianDepth(model).render_rays(rays.pick(at)), spans)
    rgb, alpha, disparity = (torch.cat(part).numpy() for part in zip(*parts, strict=True))
    # A very young field is haze, in which the densest rays must do.
    solid = (alpha >= min(SOLID, alpha.max() / 2)) & (disparity > 0)
    if not solid.any():
        raise NoSurfaceError("The model shows the training cameras nothing to put Gaussians on. Train for longer.")
    distances = np.divide(alpha, disparity, out=np.full_like(alpha, np.inf), where=solid)
    distances = np.minimum(distances, _FURTHEST * np.median(distances[solid]))
    over_background = rgb + (1 - alpha[:, None]) * np.array(model.space.background)
    colours = np.where(solid[:, None], rgb / alpha.clip(1e-6)[:, None], over_background)
    points = rays.origins.numpy() + distances[:, None] * rays.directions.numpy()
    if sky := Sky.find(photos, model.space):
        moved = sky.hidden_by(points) | ~solid
        distances[moved] = max(_FURTHEST * np.median(distances[solid]), 2 * sky.near_limit(points))
        points = rays.origins.numpy() + distances[:, None] * rays.directions.numpy()
    kept = solid | (model.space.kind != "object")
    return points[kept], colours[kept].clip(0, 1), distances[kept]


def _spacing(points: np.ndarray, neighbours: int) -> np.ndarray:
    """The distances to each point's nearest others, or infinity where there are too few."""
    tree = KDTree(points, balanced_tree=False, compact_nodes=False)
    order = tree.indices  # Queries that follow the tree stay in the cache.
    distances = np.empty((len(points), neighbours))
    distances[order] = tree.query(points[order], neighbours + 1, workers=thread_count())[0][:, 1:]
    return distances.clip(max=1e9)


def _dome(points: np.ndarray, colours: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Where no photo looked, one sees this: the colours of the surfaces in the nearest directions, behind them."""
    centre, heights = positions.mean(0), 1 - (2 * np.arange(_DOME) + 1) / _DOME
    turns = np.arange(_DOME) * np.pi * (3 - 5**0.5)
    directions = np.column_stack([np.cos(turns), np.sin(turns), np.zeros(_DOME)]) * np.sqrt(1 - heights**2)[:, None]
    directions[:, 2] = heights
    reaches = np.linalg.norm(points - centre, axis=1)
    nearest = KDTree(unit(points - centre + 1e-9)).query(
        directions, [*range(1, min(_DOME_NEIGHBOURS, len(points)) + 1)]
    )[1]
    least = max(np.quantile(reaches, 0.95), 2 * np.linalg.norm(positions - centre, axis=1).max())
    radii = 1.3 * np.maximum(reaches[nearest].max(1), least)[:, None]
    sizes = 0.6 * (4 * np.pi / _DOME) ** 0.5 * radii
    return new_table(
        centre + radii * directions, sizes, colours[nearest].mean(1), _DOME_OPACITY, Rotation.identity(_DOME)
    )
