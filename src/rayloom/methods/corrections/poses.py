"""BARF (Lin et al. 2021): the training cameras' poses are learnt along with the field, whose detail comes in late.

Rays are drawn from the cameras as they now stand. So each step learns a twist that starts at zero, where its effect on
a sample is linear, and then moves its camera by that twist's exponential. Twists are in the field's frame.

A turn and a sideways shift look almost alike, which makes plain descent crawl. So what is learnt are six *moves* for
each camera, mixed into a twist such that each shifts the picture by as much, and unlike the others (Park et al. 2023).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.linalg import cross
from torch.nn import functional

from rayloom.base.settings import Positive, Share
from rayloom.fields.twists import exponential
from rayloom.geometry.cameras import Camera
from rayloom.geometry.space import Space
from rayloom.methods.corrections.base import Aim, Corrected, Correction
from rayloom.methods.steps import Moment
from rayloom.rendering.model import Capture
from rayloom.rendering.rays import Rays
from rayloom.rendering.samplers import Samples

_PROBES = 7  # Along each side of the grid.
_OUT_OF_VIEW = 0.01  # The weight of a probe that a camera does not see, in case it sees none.
_CAMERAS_AT_ONCE = 256
_WARM_UP = 0.06  # Of the budget.
_LAST_RATE = 0.02  # As a share of the first.
_SHUT = 0.2  # The share of its time for which the window stays shut.


@dataclass(frozen=True)
class WindowSettings:
    """Of a method whose field has a frequency window."""

    coarse_to_fine: Share = 0.0
    """With `refine_poses=True`, the share of the budget over which BARF's frequency window lets detail in."""


class Poses(Correction):
    @dataclass(frozen=True)
    class Settings:
        refine_poses: bool = False
        """Correct the training cameras' poses too. `rayloom poses RUN` exports them."""
        rough_poses: Literal["before", "during", "given"] = "before"
        """When poses that are far off are brought near: in a stage before the run, during it, or not at all."""
        pose_rate: Positive = 5e-4
        """How far a step may shift a picture, in radians."""
        pose_every: Annotated[int, Field(ge=1, le=64)] = 4
        """The cameras move once in so many steps."""
        pose_wait: Share = 0.1
        """The share of the budget for which the cameras rest, so as not to suit a young field's wrong depths."""

    field_from_camera: Tensor  # (photos, 4, 4) float64.
    mixers: Tensor  # (photos, 6, 6): from moves to a twist.
    drifts: Tensor  # (photos * 6, 7), orthonormal: the moves that turn, shift or scale all cameras as one.
    opening: Tensor  # Of the field's frequency window, from 0 to 1.
    grid_from_field: Tensor  # (regions, 4, 4)
    field_from_grid: Tensor
    boxes: Tensor  # (2, regions, 3): their lowest corners and their highest.

    def __init__(self, cameras: Sequence[Camera], space: Space) -> None:
        super().__init__()
        self.space, self.rate = space, 0.0
        self.moves = nn.Parameter(torch.zeros(len(cameras), 6))
        poses, mixers = placed(cameras, space), even_mixers(cameras, space)
        self.register_buffer("field_from_camera", poses)
        self.register_buffer("mixers", mixers.float())
        self.register_buffer("drifts", _drifts(poses, mixers).float())
        self.register_buffer("opening", torch.zeros(()))
        maps, low, high = (torch.tensor(space.regions[name].copy()) for name in ("grid_from_field", "low", "high"))
        inverses, boxes = maps.double().inverse().float().contiguous(), torch.stack([low, high])
        for name, value in {"grid_from_field": maps, "field_from_grid": inverses, "boxes": boxes}.items():
            self.register_buffer(name, value, persistent=False)

    @classmethod
    def create(cls, method: Corrected, capture: Capture) -> Self | None:
        return cls(list(capture.train.values()), method.space) if method.settings.refine_poses else None

    def loaded(self, method: Corrected) -> None:
        method.set_frequency_window(float(self.opening))

    def start(self, aim: Aim) -> None:
        aim(self.field_from_camera.cpu().numpy())

    def prepare(self, method: Corrected, moment: Moment) -> None:
        """Set this step's `rate`, which is 0 while the cameras rest, and open the method's window further."""
        step, progress, settings = moment.step, moment.progress, method.settings
        warmth = min(1, max(0, (progress - settings.pose_wait) / _WARM_UP))
        self.rate = settings.pose_rate * warmth * _LAST_RATE ** (progress**2) * (step % settings.pose_every == 0)
        if (before := float(self.opening)) < 1:
            share = settings.coarse_to_fine if isinstance(settings, WindowSettings) else 0
            opening = (progress / share - _SHUT) / (1 - _SHUT) if share else 1
            self.opening.fill_(min(1, max(before, opening)))  # A run that is extended does not lose its detail again.
            method.set_frequency_window(float(self.opening))

    def learning_rate(self, moment: Moment) -> float:
        return self.rate

    def tie(self, rays: Rays, samples: Samples, points: Tensor) -> Tensor:
        """`kernels.poses.sum_wrenches` gives the fused path the same gradient."""
        if rays.photos is None or not self.rate:
            return points
        twists = (self.mixers * self.moves[:, None]).sum(2).index_select(0, rays.photos[samples.ray_indices])
        regions = ((self.boxes[0] <= points[:, None]) & (points[:, None] <= self.boxes[1])).all(2).byte().argmax(1)
        # Places in the field stay homogeneous, as they may be infinitely far.
        places = (self.field_from_grid[regions] * functional.pad(points, (0, 1), value=1)[:, None]).sum(2)
        motions = cross(twists[:, :3], places[:, :3]) + twists[:, 3:] * places[:, 3:]
        directions = rays.directions[samples.ray_indices]
        # Sliding a ray along itself changes nothing but where it is sampled.
        motions = motions - directions * (motions * directions).sum(1, keepdim=True)
        mapped = (self.grid_from_field[regions, :, :3] * motions[:, None]).sum(2)
        return points + mapped[:, :3] - points * mapped[:, 3:]

    def back_propagate(self, wrenches: Tensor) -> None:
        """Add to the gradient of `moves`, given that of the twists."""
        gradient = (self.mixers * wrenches[:, :, None]).sum(1)
        self.moves.grad = gradient if self.moves.grad is None else self.moves.grad + gradient

    def finish(self, aim: Aim) -> None:
        if self.rate:
            self.move()
            self.start(aim)

    @torch.no_grad()
    def move(self) -> None:
        """Carry out the moves, without the part that photos cannot tell, so that the cameras keep their frame."""
        moves = self.moves - (self.drifts @ (self.moves.view(-1) @ self.drifts)).view(-1, 6)
        twists = (self.mixers * moves[:, None]).sum(2).double()
        self.field_from_camera.copy_(exponential(twists) @ self.field_from_camera)
        self.moves.zero_()

    def recorded(self, capture: Capture) -> Capture:
        return capture.refined(self.applied_to(list(capture.train.values())))

    def applied_to(self, cameras: Sequence[Camera]) -> list[Camera]:
        """`cameras` with the poses that have been learnt, in the world."""
        poses = np.linalg.inv(self.space.field_from_world) @ self.field_from_camera.cpu().numpy()
        return [camera.posed(pose) for camera, pose in zip(cameras, poses, strict=True)]


def placed(cameras: Sequence[Camera], space: Space) -> Tensor:
    """(n, 4, 4) float64 `field_from_camera`."""
    poses = space.field_from_world @ np.array([camera.world_from_camera for camera in cameras])
    poses[:, :3, :3] /= space.scale
    return torch.from_numpy(poses)


def even_mixers(cameras: Sequence[Camera], space: Space) -> Tensor:
    """(n, 6, 6) float64. Each column is a twist that shifts the directions of what its camera sees by a radian (RMS).

    The first three turn the camera. The others take it round the scene and towards it, turning to make up for that.
    """
    points = space.from_grid((np.indices((_PROBES,) * 3).reshape(3, -1).T + 0.5) / _PROBES * space.extent)
    probes, poses = torch.from_numpy(points[np.isfinite(points[:, 0])]), placed(cameras, space)
    cosines = torch.tensor([1 / math.hypot(1, c.width / c.fx / 2, c.height / c.fy / 2) for c in cameras])
    parts = zip(poses.split(_CAMERAS_AT_ONCE), cosines.split(_CAMERAS_AT_ONCE), strict=True)
    own = torch.linalg.cholesky(torch.cat([_sensitivity(probes, *part) for part in parts])).inverse().mT
    turns, shifts = poses[:, :3, :3] @ own[:, :3], poses[:, :3, :3] @ own[:, 3:]
    return torch.cat([turns, shifts + cross(poses[:, :3, 3:], turns, dim=1)], 1)


def _sensitivity(probes: Tensor, poses: Tensor, cosines: Tensor) -> Tensor:
    """(n, 6, 6): the mean of J^T J, where J takes a twist in the camera's own axes to the flow of a probe."""
    seen = (probes - poses[:, None, :3, 3]) @ poses[:, :3, :3]
    distances = seen.norm(dim=2, keepdim=True)
    directions, axes = functional.normalize(seen, dim=2), torch.eye(3, dtype=seen.dtype)[None, None]
    distances = distances.maximum(distances.median(1, keepdim=True).values / 4)  # No probe may outweigh all others.
    across = axes - directions[..., None] * directions[:, :, None]
    flows = torch.cat([cross(axes, directions[:, :, None]), across / distances[..., None]], 2)
    weights = functional.normalize((directions[..., 2] > cosines[:, None]).double() + _OUT_OF_VIEW, p=1, dim=1)
    return torch.einsum("npia,npja->nij", flows * weights[..., None, None], flows)


def _drifts(poses: Tensor, mixers: Tensor) -> Tensor:
    spread = functional.pad(poses[:, :3, 3] - poses[:, :3, 3].mean(0), (3, 0))
    twists = torch.cat([torch.eye(6).expand_as(mixers), spread[..., None]], 2)
    ways, sizes, _ = torch.linalg.svd(torch.linalg.solve(mixers, twists).flatten(0, 1), full_matrices=False)
    return (ways * (sizes > 1e-9 * sizes[0])).contiguous()  # Cameras at one point have no scale to keep.
