"""A field whose pictures are known on paper, and which has no deferred shading."""

import numpy as np
import torch

from rayloom import Camera, Method
from rayloom.baking.teachers import Source
from rayloom.geometry.cameras import look_at
from rayloom.geometry.space import Space
from rayloom.rendering.model import Capture

RADIUS = 0.3


class Ball(Method):
    """Even fog in the middle of the unit cube, whose colour is its position."""

    def __init__(self, density, voxels):
        super().__init__(Space("object", np.eye(4), (1, 1, 1), 1 / voxels), Method.Settings(samples=voxels // 2))
        self.sigma = density

    def field(self, points, directions):
        return self.sigma * ((points - 0.5).norm(dim=1) < RADIUS), points.clamp(0, 1)


def camera_from(direction, size):
    return Camera.centred(look_at(0.5 + 2 * np.asarray(direction), (0.5, 0.5, 0.5)), size, size, 0.36)


def ball(density, voxels, size=48):
    """Seen from the six ends of the axes."""
    cameras = {f"{i}": camera_from(axis, size) for i, axis in enumerate([*np.eye(3), *-np.eye(3)])}
    return Source(Ball(torch.tensor(float(density)), voxels).eval(), Capture(train=cameras, test={}), None)
