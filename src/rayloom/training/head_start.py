"""Thickening a new field round the points that are known to lie on surfaces."""

import numpy as np
import torch

from rayloom.base.jit import working_seconds
from rayloom.geometry.space import transformed
from rayloom.methods.base import FieldMethod
from rayloom.methods.steps import Moment
from rayloom.training.optimiser import Optimiser
from rayloom.training.optimising import minimise

_STEPS, _POINTS = 24, 4096
_AIR, _SURFACE = 0.5, 40.0  # Densities. Both are far from certain, so the photos can soon overrule a wrong point.
_BLUR = 0.01


def give_head_start(method: FieldMethod, world_points: np.ndarray) -> float:
    """Without this, surfaces may first form just in front of the cameras, and stay there. Returns the time taken."""
    space, began = method.space, working_seconds()
    places = space.to_grid(transformed(space.field_from_world, world_points))
    anchors = torch.from_numpy(places[np.isfinite(places[:, 0])]).float()
    if not len(anchors):
        return 0
    extent = torch.tensor(space.extent)
    wanted = torch.tensor([_AIR] * 3 * _POINTS + [_SURFACE] * _POINTS, device=method.device).log()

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
