"""NeRF-W's protocol for photo collections: fit a test photo's embedding on its left half, and score the right."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rayloom.devices.tensors import moved
from rayloom.methods.base import BaseMethod
from rayloom.rendering.frames import camera_rays
from rayloom.scenes.masks import MaskImage
from rayloom.scenes.scene import View
from rayloom.training.metrics import ground_truth

_RAYS, _ROUNDS = 2048, 3
_ROBUST_FROM = 0.1  # A larger error may be a passer-by.
_PRIOR = 0.1  # Against the sum of squared errors, the cost of an embedding that is one deviation from the mean one.


def right_half(view: View) -> View:
    width, height = view.camera.width, view.camera.height
    return replace(view, masks=(*view.masks, MaskImage(np.tile(np.arange(width) >= width // 2, (height, 1)))))


@torch.no_grad()
def with_appearance_of(method: BaseMethod, view: View) -> BaseMethod:
    """Gauss-Newton over the principal axes of the training photos' embeddings. Colour is nearly linear in them."""
    camera, embeddings = view.camera, method.photo_corrections["appearance"]()
    left = (np.arange(camera.width) < camera.width // 2) & (True if (mask := view.mask()) is None else mask)
    pixels = np.flatnonzero(np.broadcast_to(left, (camera.height, camera.width)))
    pixels = np.random.default_rng(0).permutation(pixels)[:_RAYS]
    rays = camera_rays(camera, method.space.field_from_world).pick(torch.from_numpy(pixels))
    rays = moved(rays, method.device)
    truth = embeddings.new_tensor(ground_truth(view.pixels(), method.space.background).reshape(-1, 3)[pixels] / 255)
    _, sizes, axes = torch.linalg.svd(embeddings.flatten(1), full_matrices=False)
    basis, background = axes * sizes[:, None] / len(embeddings) ** 0.5, embeddings.new_tensor(method.space.background)

    def viewed(shares: Tensor) -> BaseMethod:
        return method.under((shares @ basis).view_as(embeddings[0]))

    def residuals(shares: Tensor) -> Tensor:
        return (viewed(shares).render_rays(rays).over(background) - truth).ravel()

    shares, steps = basis.new_zeros(len(basis)), torch.eye(len(basis), device=basis.device)
    slopes = torch.stack([residuals(step) for step in steps]) - residuals(shares)
    for _ in range(_ROUNDS):
        trusted = slopes / (1 + ((residual := residuals(shares)) / _ROBUST_FROM).square())
        shares = shares - torch.linalg.solve(trusted @ slopes.T + _PRIOR * steps, trusted @ residual + _PRIOR * shares)
    return viewed(shares)
