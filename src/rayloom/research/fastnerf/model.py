"""FastNeRF (Garbin et al. 2021).

One network maps a position to density and a few colours, and another maps a direction to a weight for each of them
(as in PlenOctree). Each has a cache of its own, so memory grows as k^3 + l^2, not as k^3 l^2. The sparse k^3 grid is
the deepest level of an octree, and the directions' table is interpolated. Both are in `research/plenoctree/`.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from rayloom.baking.students.base import DistillationContext
from rayloom.fields.base import Preset
from rayloom.fields.encodings import positional_encoding
from rayloom.fields.mlp import MLP, Linear
from rayloom.geometry.space import Space
from rayloom.research.plenoctree.factorised import Factorised, like_nerf
from rayloom.research.plenoctree.leaves import Leaves


def direction_network(settings: "FastNerf.Settings") -> nn.Module:
    """At first it weighs the first colour alone, from every side."""
    encoding, width = positional_encoding(3, settings.direction_octaves), settings.direction_width
    to_weights = Linear(width, settings.components)
    with torch.no_grad():
        to_weights.weight *= 0.3
        to_weights.bias[0] = 1
    return nn.Sequential(encoding, MLP(encoding.width, width, settings.direction_depth), to_weights)


def table_directions(latitudes: int) -> Tensor:
    """(latitudes + 1, 2 latitudes + 1, 3), from pole to pole. The last longitude is the first again, so it wraps."""
    down = torch.linspace(0, math.pi, latitudes + 1)[:, None]
    around = torch.linspace(-math.pi, math.pi, 2 * latitudes + 1)
    return torch.stack(torch.broadcast_tensors(down.sin() * around.cos(), down.sin() * around.sin(), down.cos()), 2)


def paper(space: Space) -> dict[str, Any]:
    """The paper's networks and its largest cache, which it does not tune.

    Sampling and density differ from the paper as PlenOctree's do. The sparse grid is the same octree, which also finds
    where a ray enters, whereas the paper uses a mesh for that.
    """
    direction = {"direction_depth": 4, "direction_width": 128, "direction_octaves": 4}
    return like_nerf() | direction | {"width": 384, "components": 8, "resolution": 1024, "leaves": 2**25, "tuning": 0}


class FastNerf(Leaves):
    @dataclass(frozen=True)
    class Settings(Leaves.Settings):
        components: Annotated[int, Field(ge=8, le=32, multiple_of=8)] = 8
        """The paper's D: colours at a point, and weights for a direction."""
        direction_depth: Annotated[int, Field(ge=1, le=16)] = 2
        """Hidden layers of the directions' network."""
        direction_width: Annotated[int, Field(ge=8, le=512)] = 32
        """Of those layers."""
        direction_octaves: Annotated[int, Field(ge=0, le=8)] = 1
        """Of the positional encoding of directions."""
        latitudes: Annotated[int, Field(ge=2, le=1024)] = 128
        """In the directions' cache. It has twice as many longitudes."""

    presets: ClassVar[dict[str, Preset]] = {"paper": paper}

    @classmethod
    def blank(cls, space: Space, settings: Any, nodes: int, leaves: int) -> Self:
        table = torch.zeros(settings.latitudes + 1, 2 * settings.latitudes + 1, settings.components)
        return cls(space, settings, nodes, leaves, settings.components, table)

    @classmethod
    def untrained_field(cls, context: DistillationContext, settings: Any) -> Factorised:
        return Factorised(context, settings, direction_network(settings), settings.components)

    @classmethod
    def extracted(cls, field: Factorised) -> Self:
        """Both caches. Each weight is scaled to a harmonic's size, and its colours the other way, to suit 16 bits."""
        seen = field.basis(field.context.sightlines.batch(0, 4096).rays.directions)
        scales = (4 * math.pi * seen.square().mean(0)).sqrt().clamp(min=1e-3)
        cache = cls.filled(field, scales)
        cache.table[:] = field.basis(table_directions(field.settings.latitudes)) / scales
        return cache
