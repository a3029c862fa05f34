"""Models whose shape is known on paper."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from rayloom import Camera, Method
from rayloom.geometry.cameras import look_at
from rayloom.geometry.space import Space
from rayloom.rendering.model import Capture

RED, GREEN, BLUE = torch.eye(3)


@dataclass(frozen=True, eq=False)
class Solid:
    """A `Model` of `paint`, which takes points in the world and returns density in a world unit, and colour."""

    paint: object
    space: Space
    cameras: list
    steps: int = 256
    folder = Path("solid")
    rays_at_once = 16384

    def __post_init__(self):
        space, paint = self.space, self.paint

        class Painted(Method):
            def field(self, points, directions):
                field = points.numpy() if space.kind == "object" else space.from_grid(points.numpy().astype(float))
                density, colour = paint(torch.tensor(space.to_world(field)).nan_to_num(1e6))
                return (density / space.scale).float(), colour.float().expand(len(points), 3)

        method = Painted(space, Method.Settings(samples=self.steps, cells=32**3, cutoff=0.002)).eval()
        method.occupancy.derive(method.density, 1e-3)
        method.occupancy.occupy(method.occupancy.gaps.numpy() <= 1)
        object.__setattr__(self, "method", method)

    @property
    def capture(self):
        return Capture(train={f"{n:02}": camera for n, camera in enumerate(self.cameras)}, test={})

    def render_rays(self, rays):
        return self.method.render_rays(rays)


def dome(centre, distance, count, lowest=-0.9, size=(64, 48), fov=0.9):
    heights, turns = np.linspace(lowest, 0.9, count), np.arange(count) * np.pi * (3 - 5**0.5)
    rings = np.sqrt(1 - heights**2)
    outward = np.column_stack([rings * np.cos(turns), rings * np.sin(turns), heights])
    return [Camera.centred(look_at(centre + distance * way, centre), *size, fov) for way in outward]


def ball(centre, radius, colour=None, views=14):
    """Without a colour, its upper half is red and its lower half blue."""
    centre = np.array(centre, float)

    def paint(points):
        offsets = points - torch.tensor(centre)
        halves = torch.where(offsets[:, 2:] > 0, RED, BLUE)
        return 1e4 / radius * (offsets.norm(dim=1) < radius), halves if colour is None else colour

    space = Space.around(centre - 1.2 * radius, centre + 1.2 * radius, radius / 16)
    return Solid(paint, space, dome(centre, 4 * radius, views))


def ball_in_a_room():
    """A ball of radius 0.5 that lies on the floor z = 0 at (3, 4), between walls that are 6 away."""
    centre = np.array([3, 4, 0.5])

    def paint(points):
        offsets = points - torch.tensor(centre)
        inside, room = offsets.norm(dim=1) < 0.5, (points[:, 2] < 0) | (offsets.abs().amax(1) > 6)
        return 1e5 * (inside | room), torch.where(inside[:, None], RED, GREEN)

    world = Space.around(centre - 3, centre + 3, 0.04)
    space = Space("unbounded", world.field_from_world, (1, 1, 1), world.pixel_size, near=0.02, shell=0.25)
    return Solid(paint, space, dome(centre, 2.5, 7, lowest=0.2), steps=192)
