"""NeRF in the Wild (Martin-Brualla et al. 2021): an appearance embedding for each photo, which stands for its light.

An embedding is a (3, 1 + channels) matrix. From 1 and the field's values, which begin with the colour, it makes what is
added to that colour. As it is linear, it gives the same picture on each sample as on a ray's composited sums. So it
serves any method, and cannot change the scene's shape.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Self

import torch
from torch import Tensor, nn

from rayloom.base.errors import RayloomError
from rayloom.geometry.space import Space
from rayloom.methods.corrections.base import Corrected, Correction
from rayloom.rendering.model import Capture
from rayloom.rendering.rays import Rays

MEAN_LIGHT = "mean"

_MIXING = 0.15  # How readily an embedding draws on other channels than a colour's own, which it could overfit.
_STRICTER = {"decay": 3, "distortion": 1.5}


def relit(embeddings: Tensor, values: Tensor, alpha: Tensor) -> Tensor:
    """`values` (n, channels), premultiplied by `alpha` (n,), under `embeddings`: one for all, or one for each."""
    added = (embeddings * torch.cat([alpha[:, None], values], 1)[:, None]).sum(2)
    return torch.cat([values[:, :3] + added, values[:, 3:]], 1)


class Appearance(Correction):
    @dataclass(frozen=True)
    class Settings:
        wild: bool = False
        """For changing light or passers-by: give each photo an appearance embedding, which `light=` then chooses."""

    scales: Tensor

    def __init__(self, names: Sequence[str], channels: int) -> None:
        super().__init__()
        self.numbers = {name: number for number, name in enumerate(names)}
        self.codes = nn.Parameter(torch.zeros(len(names), 3, 1 + channels))
        scales = torch.cat([torch.ones(3, 1), torch.eye(3, channels).clamp(min=_MIXING)], 1)
        self.register_buffer("scales", scales, persistent=False)

    @classmethod
    def defaults(cls, asked: Any, usual: Mapping[str, Any], space: Space) -> dict[str, Any]:
        """A real sky is seen by few photos, and would learn their clouds."""
        if not asked.wild or space.kind == "object":
            return {}
        return {name: factor * usual[name] for name, factor in _STRICTER.items() if name in usual}

    @classmethod
    def create(cls, method: Corrected, capture: Capture) -> Self | None:
        return cls(list(capture.train), method.count_channels()) if method.settings.wild else None

    def forward(self) -> Tensor:
        """Every photo's embedding. They average to 0, so the field itself has the mean appearance."""
        offsets, slopes = ((self.codes - self.codes.mean(0)) * self.scales).tensor_split([1], 2)
        return torch.cat([offsets - slopes.sum(2, keepdim=True) / 2, slopes], 2)  # Slopes turn about mid-grey.

    def adjust(self, rays: Rays, sums: Tensor, alpha: Tensor) -> Tensor:
        return relit(self().index_select(0, rays.photos), sums, alpha)

    def named(self, light: str) -> Tensor:
        """A training photo's embedding, or `MEAN_LIGHT`. "A:B" is halfway from A to B, and "A:B:0.3" so far along."""
        parts, embeddings = light.split(":"), self().detach()
        try:
            (share,) = map(float, parts[2:] or ["0.5"])
        except ValueError:
            share = math.nan
        if not 0 <= share <= 1:
            raise RayloomError(f"`light=` takes a name, A:B, or A:B:SHARE with a share from 0 to 1, not {light!r}.")

        def find(name: str) -> Tensor:
            if (number := self.numbers.get(name, self.numbers.get(PurePath(name).stem))) is not None:
                return embeddings[number]
            if name != MEAN_LIGHT:
                known = ", ".join(list(self.numbers)[:3])
                raise RayloomError(f"No training photo is named {name!r}. `light=` takes {MEAN_LIGHT}, {known}...")
            return embeddings.mean(0)

        return find(parts[0]).lerp(find(parts[:2][-1]), share)
