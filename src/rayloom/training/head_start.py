"""Thickening a new field round the points that are known to lie on surfaces."""

import numpy as np
import torch
from scipy.spatial import KDTree

from rayloom.base.jit import working_seconds
from rayloom.geometry.space import transformed
from rayloom.methods.base import FieldMethod
from rayloom.methods.steps import Moment
from rayloom.training.optimiser import Optimiser
from rayloom.training.optimising import minimise

_STEPS, _POINTS = 24, 4096
_AIR, _SURFACE = 0.5, 40.0  # Densities. Both are far from certain, so the photos can soon overrule a wrong point.
_FEW, _MANY = 200, 5000  # Points. Between these counts, the air is made ever thinner where there are none.
_BLUR = 0.01
_MIXES, _NEIGHBOURS = 50_000, 16  # Random places on triangles, whose corners are among so many neighbours.


def give_head_start(method: FieldMethod, world_points: np.ndarray) -> float:
    """Without this, surfaces may first form just in front of the cameras, and stay there. Returns the time taken."""
    space, began = method.space, working_seconds()
    places = space.to_grid(transformed(space.field_from_world, world_points))
    if not len(places := places[np.isfinite(places[:, 0])]):
        return 0
    # A few points do not crowd, and their neighbours lie on other surfaces.
    anchors = torch.from_numpy(spread_over_surfaces(places) if len(places) > _FEW else places).float()
    extent = torch.tensor(space.extent)
    air = _AIR * _FEW / min(max(len(places), _FEW), _MANY)
    wanted = torch.tensor([air] * 3 * _POINTS + [_SURFACE] * _POINTS, device=method.device).log()

    def backward(_: Moment) -> float:
        surface = anchors[torch.randint(len(anchors), (_POINTS,))] + _BLUR * torch.randn(_POINTS, 3)
        points = torch.cat([torch.rand(3 * _POINTS, 3) * extent, surface.clamp(0 * extent, extent)])
        directions = torch.nn.functional.normalize(torch.randn_like(points))
        density = method.field(points.to(method.device), directions.to(method.device))[0]
        (loss := ((density + 1e-6).log() - wanted).square().sum()).backward()
        return loss.item()

    def learning_rate(parameter: str, moment: Moment) -> float:
        return method.learning_rate(parameter, moment._replace(progress=0))  # The method's own schedule, at its start.

    minimise(backward, Optimiser(method), learning_rate, _STEPS)
    return working_seconds() - began


def spread_over_surfaces(points: np.ndarray) -> np.ndarray:
    """Sparse points crowd on texture. This thins them there, and fills the blank surfaces between neighbours."""
    points, rng = _thinned(points), np.random.default_rng(0)
    neighbours = KDTree(points).query(points, range(1, min(_NEIGHBOURS, len(points)) + 1))[1]
    chosen = rng.choice(neighbours, _MIXES)
    corners = np.take_along_axis(chosen, rng.integers(chosen.shape[1], size=(_MIXES, 3)), 1)
    return _thinned(np.einsum("nc,ncx->nx", rng.dirichlet(np.ones(3), _MIXES), points[corners]))


def _thinned(points: np.ndarray) -> np.ndarray:
    return points[np.unique(points // _BLUR, axis=0, return_index=True)[1]]
