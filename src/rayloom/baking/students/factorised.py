"""A field whose colour is a product of position and direction, so that each can be tabulated by itself.

    colour(point, direction) = sigmoid(coefficients(point) @ basis(direction))

coefficients: (n, 3, components). basis: (n, components). PlenOctrees' NeRF-SH has harmonics for a basis, and FastNeRF
a network. Either is trained like NeRF, but only where its teacher is not empty, and after imitating that for a while.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from rayloom.baking.students.base import Lessons
from rayloom.fields.encodings import positional_encoding
from rayloom.fields.hashgrid import HashGrid
from rayloom.fields.mlp import MLP, Linear
from rayloom.fields.networks import TinyNetwork
from rayloom.geometry.space import Space
from rayloom.kernels.marching import Lattice
from rayloom.methods.base import Batch, Method, Moment, Outcome, Positive, Trace, Weight
from rayloom.methods.hash import Hash, density_from
from rayloom.methods.hash_defaults import modest_defaults
from rayloom.rendering.compositing import composite
from rayloom.rendering.rays import Rays
from rayloom.rendering.samplers import march

_IMITATING = {True: 0.1, False: 0.35}  # Its share of the field's budget, if the teacher's grid is taken over or not.
_AIR, _ROCK = -7.0, 2.0  # Beyond these logarithms of a step's thickness, one density is as good as another.
_DENSITY_WEIGHT, _HASTE = 0.003, 3  # In imitating: density's error against colour's, and its rates against training's.
_EMPTY_POINTS_A_RAY, _EMPTY_LENGTH = 10, 0.05  # The length is in the world's units.


class Factorised(Method):
    @dataclass(frozen=True)
    class Settings(Method.Settings):
        trunk: Literal["hash", "mlp"] = "hash"  # A grid and two tiny networks, or NeRF's own network.
        width: Annotated[int, Field(ge=8, le=512, multiple_of=8)] = 64  # Of the colour's network, or of the MLP.
        depth: Annotated[int, Field(ge=1, le=16)] = 8  # Of the MLP.
        learning_rate: Positive = 0.005  # Of the networks...
        grid_rate: Positive = 0.015  # ...and of the grid.
        decay: Annotated[float, Field(gt=0, le=1)] | None = None  # The last rate over the first, for a geometric fall.
        emptiness: Weight = 0.0  # PlenOctrees' penalty on density at random points.
        batch: Annotated[int, Field(ge=64, le=2**24)] = 2**15
        cells: Annotated[int, Field(ge=64, le=64)] = 64  # Its teacher's occupancy grid stands in for its own.

    samples_in_a_piece, rays_at_once, stride = 2**13, 8192, 4

    def __init__(self, lessons: Lessons, settings: Settings, basis: nn.Module, components: int) -> None:
        super().__init__(lessons.space, settings)
        self.lessons, self.basis, self.components = lessons, basis, components
        self.borrowed = settings.trunk == "hash" and type(lessons.teacher) is Hash
        self.trunk: nn.Module
        self.to_density: nn.Module
        self.to_colour: nn.Module
        if settings.trunk == "mlp":
            encoding = positional_encoding(3, 10)
            self.trunk = nn.Sequential(_Centred(), encoding, MLP(encoding.width, settings.width, settings.depth, 5))
            self.to_density, self.to_colour = Linear(settings.width, 1), Linear(settings.width, 3 * components)
        else:
            self.trunk, self.to_density = _grid_and_decoder(lessons)
            self.to_colour = _colour_network(self.to_density, settings.width, basis(torch.eye(3)))

    @classmethod
    def defaults(cls, space: Space, seconds: float) -> dict[str, Any]:
        like_hash = modest_defaults(space, max(60, seconds))
        return super().defaults(space, seconds) | {name: like_hash[name] for name in ("samples", "focus")}

    def position(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The logarithm of density, and the coefficients."""
        features = self.trunk(points)
        return self.to_density(features)[:, 0], self.to_colour(features).view(-1, 3, self.components)

    def tabulated(self, points: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
        """`field`, given each point's basis."""
        exponent, coefficients = self.position(points)
        return density_from(exponent, 1 / self.settings.samples), colour_of(coefficients, basis)

    def field(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        return self.tabulated(points, self.basis(directions))

    def density(self, points: Tensor) -> Tensor:
        return density_from(self.to_density(self.trunk(points))[:, 0], 1 / self.settings.samples)

    def lattice(self) -> Lattice:
        return self.lessons.lattice._replace(step=np.float32(1 / self.settings.samples))

    def trace(self, rays: Rays) -> Trace:
        """Marching needs only density, and the basis is the same all along a ray."""
        samples = march(rays, self.lattice(), self._density_alone, self.settings.cutoff, self.stride)[0]
        basis = self.basis(rays.directions).index_select(0, samples.owners)
        return self.composite(rays, samples, *self.tabulated(samples.points, basis))

    def _density_alone(self, points: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        return self.density(points), points[:, :0]

    def loss(self, batch: Batch) -> tuple[Tensor, Outcome]:
        loss, outcome = super().loss(batch)
        if self.settings.emptiness and (rays := len(batch.targets)):
            dice = batch.rays.dice()
            points = torch.rand(_EMPTY_POINTS_A_RAY * rays, 3, generator=dice) * torch.tensor(self.space.extent)
            opacity = 1 - (-_EMPTY_LENGTH * self.space.scale * self.density(points)).exp()
            loss = loss + self.settings.emptiness * 1.5 * rays * opacity.mean()  # Our loss is a sum of half squares.
        return loss, outcome

    def prepare(self, moment: Moment) -> None:
        """Its surfaces and its empty space are known already, so nothing is brought in gradually."""

    def learning_rate(self, parameter: str, moment: Moment) -> float:
        settings = self.settings
        if settings.decay:
            rate = settings.learning_rate * settings.decay**moment.progress
        else:
            rate = super().learning_rate(parameter, moment)
        return rate * (settings.grid_rate / settings.learning_rate if parameter.endswith("trunk.table") else 1)

    def learn_from_teacher_and_photos(self, share: float) -> None:
        """Spend this `share` of the bake's budget."""
        for part in (self.trunk, self.to_density):
            part.requires_grad_(not self.borrowed)
        self.lessons.train(_Imitation(self), share * _IMITATING[self.borrowed], "Imitating")
        self.lessons.train(self.requires_grad_(), share * (1 - _IMITATING[self.borrowed]), "Training")


def like_nerf() -> dict[str, Any]:
    """The settings that both papers take from NeRF: trunk, rate, 1024 rays of 192 samples, and squared errors."""
    descent = {"learning_rate": 5e-4, "decay": 0.1, "batch": 1024 * 192, "huber": 1}
    return {"trunk": "mlp", "depth": 8, **descent, "focus": 0, "distortion": 0, "crowding": 0}


def colour_of(coefficients: Tensor, basis: Tensor) -> Tensor:
    return (coefficients * basis[:, None]).sum(2).sigmoid()


class _Imitation(Method):
    """Matches a field to its teacher sample by sample along the photos' rays, which is far quicker than by pixels."""

    samples_in_a_piece = Factorised.samples_in_a_piece

    def __init__(self, pupil: Factorised) -> None:
        super().__init__(pupil.space, pupil.settings)
        self.pupil = pupil

    def loss(self, batch: Batch) -> tuple[Tensor, Outcome]:
        pupil, rays = self.pupil, batch.rays
        samples, density, colours = march(rays, pupil.lattice(), pupil.lessons.ask, self.settings.cutoff, self.stride)
        exponent, coefficients = pupil.position(samples.points)
        ours = colour_of(coefficients, pupil.basis(rays.directions).index_select(0, samples.owners))
        loss = composite(samples, density, colours)[0] @ (ours - colours).square().sum(1)
        wanted, thickness = (density * samples.lengths).log().clamp(_AIR, _ROCK), exponent + samples.lengths.log()
        beyond = (wanted == _AIR) & (thickness < _AIR) | (wanted == _ROCK) & (thickness > _ROCK)
        loss = loss + _DENSITY_WEIGHT * functional.huber_loss(thickness.where(~beyond, wanted), wanted, reduction="sum")
        return loss, Outcome(batch.targets, len(density))

    def prepare(self, moment: Moment) -> None:
        """There is no occupancy grid to refresh."""

    def learning_rate(self, parameter: str, moment: Moment) -> float:
        return _HASTE * self.pupil.learning_rate(parameter, moment)


class _Centred(nn.Module):
    def forward(self, points: Tensor) -> Tensor:
        return 2 * points - 1


def _colour_network(decoder: TinyNetwork, width: int, basis: Tensor) -> TinyNetwork:
    """Its first component begins as the diffuse colour that a `hash` decoder gives."""
    (hidden, channels), components = decoder.arrays(), basis.shape[1]
    network = TinyNetwork(len(hidden), max(width, len(channels)), 3 * components)
    first, last = network.arrays()
    last *= 0.1
    first[:, : len(channels)] = hidden
    last[: len(channels), ::components] = channels[:, 1:4] / basis[:, 0].mean().item()
    return network


def _grid_and_decoder(lessons: Lessons) -> tuple[HashGrid, TinyNetwork]:
    """Copies of a `hash` teacher's, or else new ones of the same kind."""
    if type(teacher := lessons.teacher) is Hash:
        twin = Hash(lessons.space, replace(teacher.settings, soap=False, half_table=False))
        twin.grid.load_state_dict(teacher.grid.state_dict())
        twin.decoder.load_state_dict(teacher.decoder.state_dict())
    else:
        twin = Hash(lessons.space, Hash.Settings(**modest_defaults(lessons.space, 60)))
    return twin.grid, twin.decoder
