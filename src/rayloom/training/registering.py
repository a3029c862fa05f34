"""Finding a photo's pose in a finished model, by Gauss-Newton on the colours of some of its pixels.

The model is only ever rendered: slopes are differences between renders. So any kind of model will do, and none can
be changed by it. The differences start wide, which sees past fine texture, and narrow to under a pixel.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rayloom.fields.twists import exponential
from rayloom.methods.corrections.poses import even_mixers, placed
from rayloom.rendering.model import Renderer
from rayloom.rendering.rays import Rays
from rayloom.scenes.photos import Photos
from rayloom.scenes.scene import View
from rayloom.training.ray_sampler import RaySampler

_RAYS, _FOCUS = 2048, 0.9  # Nearly all are drawn where the photo has contrast.
_WIDEST = 0.03  # In radians.
_MOST_ROUNDS = 24
_STRIDES = (1.0, 2.5, 6.0)  # Wide differences overrate the curvature, and so ask for too short a step.
_ROBUST_FROM = 0.1  # A colour error beyond this counts less and less.


@torch.no_grad()
def registered(renderer: Renderer, view: View, other_starts: Sequence[np.ndarray] = ()) -> View:
    """`view` with the pose from which the model looks most like it: near its own, or one of `other_starts`."""
    space, camera, rgba, mask = renderer.space, view.camera, view.pixels(), view.mask()
    if not rgba[..., 3][... if mask is None else mask].any():
        return view
    photos = Photos.load([View(view.name, camera, rgba) if mask is None else view])
    sampler = RaySampler(photos, space, _FOCUS, space.background)
    rays, targets, backgrounds = sampler.draw(_RAYS, np.random.default_rng(0)).batch
    poses = placed([camera, *map(camera.posed, other_starts)], space)
    directions = rays.directions.double() @ poses[0, :3, :3]  # In the camera's axes.

    def residuals(pose: Tensor) -> Tensor:
        origins = pose[:3, 3].float().repeat(len(directions), 1)
        own = Rays(origins, (directions @ pose[:3, :3].T).float(), torch.full_like(rays.offsets, 0.5))
        return (renderer.render_rays(own).over(backgrounds) - targets).double().ravel()

    def best_of(candidates: Tensor) -> tuple[int, Tensor]:
        tried = torch.stack([residuals(pose) for pose in candidates])
        return (best := int((tried / _ROBUST_FROM).square().log1p().sum(1).argmin())), tried[best]

    best, residual = best_of(poses)
    pose, width, world_from_field = poses[best], _WIDEST, np.linalg.inv(space.field_from_world)
    mixer = even_mixers([camera.posed(world_from_field @ pose.numpy())], space)[0].T
    for _ in range(_MOST_ROUNDS):
        ahead, behind = (exponential(side * width * mixer) @ pose for side in (1, -1))
        slopes = torch.stack([residuals(a) - residuals(b) for a, b in zip(ahead, behind, strict=True)]) / (2 * width)
        trusted = slopes / (1 + (residual / _ROBUST_FROM).square())
        moves = -torch.linalg.pinv(trusted @ slopes.T, rtol=1e-6, hermitian=True) @ (trusted @ residual)
        steps = torch.tensor([0, *_STRIDES])[:, None] * moves
        best, residual = best_of(candidates := exponential(steps @ mixer) @ pose)
        pose = candidates[best]
        if steps[best].norm() < width / 2:
            if width * camera.fx < 1:
                break
            width /= 2.5
    return view.posed(world_from_field @ pose.numpy())
