"""NeRF in the Wild (Martin-Brualla et al. 2021): each photo has a light of its own, and things that only it shows.

Both parts work on whole rays, so they serve any method, and neither can change the scene's shape.

A *light* is a (3, 1 + channels) matrix. From 1 and the field's values, which begin with the colour, it makes what is
added to that colour. As it is linear, it gives the same picture on each sample as on a ray's composited sums.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rayloom.base.errors import RayloomError
from rayloom.fields.hashgrid import HashGrid
from rayloom.fields.networks import TinyNetwork
from rayloom.geometry.cameras import Camera
from rayloom.geometry.space import Space
from rayloom.methods.corrections import Correction

if TYPE_CHECKING:
    from rayloom.methods.base import Batch, Method

MEAN_LIGHT = "mean"

_MIXING = 0.15  # How readily a light draws on other channels than a colour's own, which it could overfit.
_TRANSIENT_CELLS = (5, 11, 23, 47)  # Across a photo.
_ENTRIES_A_PHOTO, _MOST_TABLE_BITS = 600, 19


def wild_defaults(usual: Mapping[str, Any], space: Space) -> dict[str, Any]:
    """What differs from a method's `usual` defaults. A real sky is seen by few photos, and would learn their clouds."""
    if space.kind == "object":
        return {}
    stricter = {name: factor * usual[name] for name, factor in {"decay": 3, "distortion": 1.5}.items() if name in usual}
    return stricter | {"least_uncertainty": 0.07}


def relit(lights: Tensor, values: Tensor, alpha: Tensor) -> Tensor:
    """`values` (n, channels), premultiplied by `alpha` (n,), under `lights`: one for all, or one for each."""
    added = (lights * torch.cat([alpha[:, None], values], 1)[:, None]).sum(2)
    return torch.cat([values[:, :3] + added, values[:, 3:]], 1)


class Appearance(Correction):
    """A code for each photo, which stands for its light."""

    scales: Tensor

    def __init__(self, names: Sequence[str], channels: int) -> None:
        super().__init__()
        self.numbers = {name: number for number, name in enumerate(names)}
        self.codes = nn.Parameter(torch.zeros(len(names), 3, 1 + channels))
        scales = torch.cat([torch.ones(3, 1), torch.eye(3, channels).clamp(min=_MIXING)], 1)
        self.register_buffer("scales", scales, persistent=False)

    def forward(self) -> Tensor:
        """Every photo's light. They average to none, so the field itself has the mean light."""
        offsets, slopes = ((self.codes - self.codes.mean(0)) * self.scales).tensor_split([1], 2)
        return torch.cat([offsets - slopes.sum(2, keepdim=True) / 2, slopes], 2)  # Slopes turn about mid-grey.

    def named(self, light: str) -> Tensor:
        """The light of a training photo or `MEAN_LIGHT`. "A:B" is halfway from A to B, and "A:B:0.3" so far along."""
        parts, lights = light.split(":"), self().detach()
        try:
            (share,) = map(float, parts[2:] or ["0.5"])
        except ValueError:
            share = math.nan
        if not 0 <= share <= 1:
            raise RayloomError(f"--light takes a name, A:B, or A:B:SHARE with a share from 0 to 1, not {light!r}.")

        def find(name: str) -> Tensor:
            if (number := self.numbers.get(name, self.numbers.get(PurePath(name).stem))) is not None:
                return lights[number]
            if name != MEAN_LIGHT:
                known = ", ".join(list(self.numbers)[:3])
                raise RayloomError(f"No training photo is named {name!r}. --light takes {MEAN_LIGHT}, {known}...")
            return lights.mean(0)

        return find(parts[0]).lerp(find(parts[:2][-1]), share)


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
    """What only one photo shows. One view cannot tell its depth, so it is a layer over the photo, not a volume."""

    axes: Tensor  # (photos, 2, 3): from a direction in the field to a place in the photo, about -0.5 to 0.5.

    def __init__(self, cameras: Sequence[Camera], least_uncertainty: float, cost: float) -> None:
        super().__init__()
        self.least_uncertainty, self.cost = least_uncertainty, cost
        axes = [camera.world_from_camera[:3, :2].T * camera.fx / max(camera.width, camera.height) for camera in cameras]
        self.register_buffer("axes", torch.tensor(np.array(axes), dtype=torch.float32))
        bits = min((_ENTRIES_A_PHOTO * len(cameras)).bit_length(), _MOST_TABLE_BITS)
        self.grid = HashGrid((1, 1, len(cameras)), _TRANSIENT_CELLS, 2**bits)
        self.decoder = TinyNetwork(self.grid.width, 16, 8)

    def forward(self, photos: Tensor, directions: Tensor) -> Layer:
        places = (self.axes[photos] * directions[:, None]).sum(2) + 0.5
        # A whole z is a plane of corners on every level, so photos do not blend into each other.
        raw = self.decoder(self.grid(torch.cat([places, photos[:, None]], 1)))
        opacity = 0.999 * (raw[:, :1] - 3).sigmoid()  # Nearly clear at first, and always with an inverse.
        return Layer(
            opacity, raw[:, 1:4].sigmoid(), self.least_uncertainty + opacity * functional.softplus(raw[:, 4:5])
        )

    def backward(self, method: "Method", batch: "Batch") -> tuple[Tensor, int]:
        """Add the gradient of equation 13 to the layer and to `method`. Returns the colours, and the samples taken.

        For the scene behind the layer, that loss is a squared error with a weight for each ray. Each ray is passed on
        with that probability instead, which has the same mean, and leaves the method its own loss and kernels.
        """
        rays = batch.rays
        assert rays.photos is not None
        layer = self(rays.photos, rays.directions.detach())
        with torch.no_grad():
            weights = ((1 - layer.opacity) * self.least_uncertainty / layer.uncertainty).square()[:, 0]
            chosen = torch.rand_like(weights) * weights.max() <= weights
            taught, spared = chosen.nonzero()[:, 0], (~chosen).nonzero()[:, 0]
            behind, colours = batch._replace(targets=layer.taken_from(batch.targets)), torch.empty_like(batch.targets)
            colours[spared] = method.render_rays(rays.pick(spared)).over(batch.backgrounds[spared])
        colours[taught], samples = method.backward(behind.pick(taught))
        colours = layer.over(colours)
        misfit = (colours - batch.targets).square().mean(1, keepdim=True) / (2 * layer.uncertainty.square())
        (misfit + layer.uncertainty.log() + self.cost * layer.opacity).sum().backward()
        return colours.detach(), samples
