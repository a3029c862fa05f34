"""NeRF in the Wild's transients (Martin-Brualla et al. 2021): what only one photo shows, such as a passer-by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rayloom.base.settings import Positive, Weight
from rayloom.fields.hashgrid import HashGrid
from rayloom.fields.networks import TinyNetwork
from rayloom.geometry.cameras import Camera
from rayloom.geometry.space import Space
from rayloom.methods.corrections.base import Backward, Corrected, Correction
from rayloom.methods.steps import Batch, Outcome
from rayloom.rendering.model import Capture

_TRANSIENT_CELLS = (5, 11, 23, 47)  # Across a photo.
_ENTRIES_A_PHOTO, _MOST_TABLE_BITS = 600, 19


class Layer(NamedTuple):
    """What lies in front of the scene, for some rays."""

    opacity: Tensor  # (n, 1)
    colour: Tensor  # (n, 3)
    uncertainty: Tensor  # (n, 1): the paper's beta, the expected size of a pixel's error.

    def over(self, colours: Tensor) -> Tensor:
        return colours.lerp(self.colour, self.opacity)

    def taken_from(self, colours: Tensor) -> Tensor:
        """The inverse of `over`."""
        return (colours - self.opacity * self.colour) / (1 - self.opacity)


class Transients(Correction):
    """One view cannot tell depth, so they are a layer over the photo, not a volume."""

    @dataclass(frozen=True)
    class Settings:
        transients: bool = True
        """With `wild=True`, also give each photo a layer for what only it shows."""
        transient_cost: Weight = 0.1
        """The penalty on that layer's opacity."""
        least_uncertainty: Positive = 0.1
        """NeRF-W's beta_min: errors below this never count as transient."""

    axes: Tensor  # (photos, 2, 3): from a direction in the field to a place in the photo, about -0.5 to 0.5.

    def __init__(self, cameras: Sequence[Camera], least_uncertainty: float, cost: float) -> None:
        super().__init__()
        self.least_uncertainty, self.cost = least_uncertainty, cost
        axes = [camera.world_from_camera[:3, :2].T * camera.fx / max(camera.width, camera.height) for camera in cameras]
        self.register_buffer("axes", torch.tensor(np.array(axes), dtype=torch.float32))
        bits = min((_ENTRIES_A_PHOTO * len(cameras)).bit_length(), _MOST_TABLE_BITS)
        self.grid = HashGrid((1, 1, len(cameras)), _TRANSIENT_CELLS, 2**bits)
        self.decoder = TinyNetwork(self.grid.width, 16, 8)

    @classmethod
    def defaults(cls, asked: Any, usual: Mapping[str, Any], space: Space) -> dict[str, Any]:
        return {"least_uncertainty": 0.07} if asked.wild and space.kind != "object" else {}

    @classmethod
    def create(cls, method: Corrected, capture: Capture) -> Self | None:
        if not ((settings := method.settings).wild and settings.transients):
            return None
        cameras = [camera.moved(method.space.field_from_world) for camera in capture.train.values()]
        return cls(cameras, settings.least_uncertainty, settings.transient_cost)

    def forward(self, photos: Tensor, directions: Tensor) -> Layer:
        places = (self.axes[photos] * directions[:, None]).sum(2) + 0.5
        # A whole z is a plane of corners on every level, so photos do not blend into each other.
        raw = self.decoder(self.grid(torch.cat([places, photos[:, None]], 1)))
        opacity = 0.999 * (raw[:, :1] - 3).sigmoid()  # Nearly clear at first, and always with an inverse.
        return Layer(
            opacity, raw[:, 1:4].sigmoid(), self.least_uncertainty + opacity * functional.softplus(raw[:, 4:5])
        )

    def backward(self, method: Corrected, proceed: Backward, batch: Batch) -> Outcome:
        """Add the gradient of equation 13 to the layer and to the method.

        For the scene behind the layer, that loss is a squared error with a weight for each ray. Each ray is passed on
        with that probability instead, which has the same mean, and leaves the method its own loss and kernels.
        """
        rays = batch.rays
        assert rays.photos is not None
        layer = self(rays.photos, rays.directions.detach())
        with torch.no_grad():
            weights = ((1 - layer.opacity) * self.least_uncertainty / layer.uncertainty).square()[:, 0]
            chosen = torch.rand_like(weights) * weights.max() <= weights
            kept, dropped = chosen.nonzero()[:, 0], (~chosen).nonzero()[:, 0]
            behind, colours = batch._replace(targets=layer.taken_from(batch.targets)), torch.empty_like(batch.targets)
            colours[dropped] = method.render_rays(rays.pick(dropped)).over(batch.backgrounds[dropped])
        colours[kept], samples = proceed(behind.pick(kept))
        colours = layer.over(colours)
        misfit = (colours - batch.targets).square().mean(1, keepdim=True) / (2 * layer.uncertainty.square())
        (misfit + layer.uncertainty.log() + self.cost * layer.opacity).sum().backward()
        return Outcome(colours.detach(), samples)
