"""NeRF-W's protocol for photo collections: find a test photo's light from its left half, and score its right half."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rayloom.devices.tensors import moved
from rayloom.methods.base import Method
from rayloom.rendering.frames import camera_rays
from rayloom.scenes.masks import MaskImage
from rayloom.scenes.scene import View
from rayloom.training.metrics import ground_truth

_RAYS, _ROUNDS = 2048, 3
_ROBUST_FROM = 0.1  # A larger error may be a passer-by.
_PRIOR = 0.1  # Against the sum of squared errors, the cost of a light that is one deviation from the mean one.


def right_half(view: View) -> View:
    width, height = view.camera.width, view.camera.height
    return replace(view, masks=(*view.masks, MaskImage(np.tile(np.arange(width) >= width // 2, (height, 1)))))


@torch.no_grad()
def in_light_of(method: Method, view: View) -> Method:
    """Gauss-Newton over the ways in which the training photos' lights differ. Colour is nearly linear in them."""
    assert method.appearance is not None
    camera, lights = view.camera, method.appearance()
    left = (np.arange(camera.width) < camera.width // 2) & (True if (mask := view.mask()) is None else mask)
    pixels = np.flatnonzero(np.broadcast_to(left, (camera.height, camera.width)))
    pixels = np.random.default_rng(0).permutation(pixels)[:_RAYS]
    rays = camera_rays(camera, method.space.field_from_world).pick(torch.from_numpy(pixels))
    rays = moved(rays, method.device)
    truth = lights.new_tensor(ground_truth(view.pixels(), method.space.background).reshape(-1, 3)[pixels] / 255)
    _, sizes, axes = torch.linalg.svd(lights.flatten(1), full_matrices=False)
    ways, background = axes * sizes[:, None] / len(lights) ** 0.5, lights.new_tensor(method.space.background)

    def lit(shares: Tensor) -> Method:
        return method.under((shares @ ways).view_as(lights[0]))

    def misses(shares: Tensor) -> Tensor:
        return (lit(shares).render_rays(rays).over(background) - truth).ravel()

    shares, steps = ways.new_zeros(len(ways)), torch.eye(len(ways), device=ways.device)
    slopes = torch.stack([misses(step) for step in steps]) - misses(shares)
    for _ in range(_ROUNDS):
        trusted = slopes / (1 + ((miss := misses(shares)) / _ROBUST_FROM).square())
        shares = shares - torch.linalg.solve(trusted @ slopes.T + _PRIOR * steps, trusted @ miss + _PRIOR * shares)
    return lit(shares)
