"""A field whose colour is a product of position and direction, so that each can be tabulated by itself.

    colour(point, direction) = sigmoid(coefficients(point) @ basis(direction))

coefficients: (n, 3, components). basis: (n, components). PlenOctrees' NeRF-SH has harmonics for a basis, and FastNeRF
a network. Either is trained like NeRF, but only where its teacher is not empty, and after imitating that for a while.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from rayloom.baking.students.base import DistillationContext
from rayloom.base.settings import Positive, Weight
from rayloom.fields.encodings import positional_encoding
from rayloom.fields.groups import Group
from rayloom.fields.mlp import MLP, Linear
from rayloom.fields.networks import TinyNetwork
from rayloom.geometry.space import Space
from rayloom.kernels.marching import MarchGrid
from rayloom.methods.hash.defaults import modest_defaults
from rayloom.methods.hash.method import Hash, HashField, density_from
from rayloom.methods.losses import (
    HuberSettings,
    PenaltySettings,
    back_propagate,
    huber_loss,
    loss_defaults,
    ray_penalties,
)
from rayloom.methods.steps import Batch, Moment, Outcome
from rayloom.methods.trainable import BatchSize, RayTrainable
from rayloom.rendering.compositing import composite
from rayloom.rendering.rays import Rays
from rayloom.rendering.samplers import march
from rayloom.rendering.volume import Trace, Volume, unwrapped

_IMITATING = {True: 0.1, False: 0.35}  # Its share of the field's budget, if the teacher's grid is taken over or not.
_AIR, _ROCK = -7.0, 2.0  # Beyond these logarithms of a step's optical depth, one density is as good as another.
_DENSITY_WEIGHT = 0.003  # In imitating: density's error against colour's.
_IMITATION_PACE = 3  # Its learning rates against training's.
_SAMPLES_IN_A_PIECE = 2**13
_EMPTY_POINTS_A_RAY, _EMPTY_LENGTH = 10, 0.05  # The length is in the world's units.


class Factorised(Volume):
    @dataclass(frozen=True)
    class Settings(HuberSettings, PenaltySettings, Volume.Settings, RayTrainable.Settings):
        trunk: Literal["hash", "mlp"] = "hash"
        """The field that is tabulated: a hash grid and two tiny networks, or NeRF's own network."""
        width: Annotated[int, Field(ge=8, le=512, multiple_of=8)] = 64
        """Of the colour's network, or of the MLP."""
        depth: Annotated[int, Field(ge=1, le=16)] = 8
        """Of the MLP."""
        grid_rate: Positive = 0.015
        """The hash grid's learning rate. `learning_rate=` is the networks'."""
        decay: Annotated[float, Field(gt=0, le=1)] | None = None
        """The last learning rate as a share of the first, for a geometric fall. By default it falls linearly."""
        emptiness: Weight = 0.0
        """PlenOctrees' sparsity prior: the penalty on density at random points."""
        learning_rate: Positive = 0.005
        batch: BatchSize = 2**15

    rays_at_once, stride = 8192, 4

    def __init__(self, context: DistillationContext, settings: Settings, basis: nn.Module, components: int) -> None:
        super().__init__(context.space, settings)
        self.context, self.basis, self.components = context, basis, components
        teacher, self._groups = unwrapped(context.teacher), list[Group]()
        self.borrowed = settings.trunk == "hash" and type(teacher) is Hash
        self.trunk: nn.Module
        self.to_density: nn.Module
        self.to_colour: nn.Module
        if settings.trunk == "mlp":
            encoding = positional_encoding(3, 10)
            self.trunk = nn.Sequential(_Centred(), encoding, MLP(encoding.width, settings.width, settings.depth, 5))
            self.to_density, self.to_colour = Linear(settings.width, 1), Linear(settings.width, 3 * components)
        else:
            like = teacher.settings if self.borrowed else Hash.Settings(**modest_defaults(self.space, 60))
            start = HashField(self.space, like)
            if self.borrowed:
                start.load_state_dict(teacher.state_dict(), strict=False)
            self.trunk, self.to_density = start.grid, start.decoder
            self._groups = [Group("table", [start.grid.table], start.grid, like.decay)]
            self.to_colour = _colour_network(self.to_density, settings.width, basis(torch.eye(3)))

    @classmethod
    def defaults(cls, space: Space, seconds: float) -> dict[str, Any]:
        like_hash = modest_defaults(space, max(60, seconds))
        return loss_defaults(space) | {name: like_hash[name] for name in ("samples", "focus")}

    def parameter_groups(self) -> list[Group]:
        return self._groups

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

    def march_grid(self) -> MarchGrid:
        return self.context.occupied_grid._replace(step=np.float32(1 / self.settings.samples))

    def trace(self, rays: Rays) -> Trace:
        """Marching needs only density, and the basis is the same all along a ray."""
        samples = march(rays, self.march_grid(), self._density_alone, self.settings.cutoff, self.stride)[0]
        basis = self.basis(rays.directions).index_select(0, samples.ray_indices)
        return self.composite(rays, samples, *self.tabulated(samples.points, basis))

    def _density_alone(self, points: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        return self.density(points), points[:, :0]

    def learn_from_teacher_and_photos(self, share: float) -> None:
        """Spend this `share` of the bake's budget."""
        for part in (self.trunk, self.to_density):
            part.requires_grad_(not self.borrowed)
        self.context.train(_Imitation(self), share * _IMITATING[self.borrowed], "Imitating")
        self.context.train(_Training(self.requires_grad_()), share * (1 - _IMITATING[self.borrowed]), "Training")


def like_nerf() -> dict[str, Any]:
    """The settings that both papers take from NeRF: trunk, rate, 1024 rays of 192 samples, and squared errors."""
    descent = {"learning_rate": 5e-4, "decay": 0.1, "batch": 1024 * 192, "huber": 1}
    return {"trunk": "mlp", "depth": 8, **descent, "focus": 0, "distortion": 0, "crowding": 0}


def colour_of(coefficients: Tensor, basis: Tensor) -> Tensor:
    return (coefficients * basis[:, None]).sum(2).sigmoid()


class _Training(RayTrainable):
    """On pixels. The surfaces and the empty space are known already, so nothing is annealed."""

    def __init__(self, student: Factorised) -> None:
        super().__init__(student.space, student.settings)
        self.student = student

    def backward(self, batch: Batch) -> Outcome:
        return back_propagate(self, self.loss, batch, self.settings.batch // _SAMPLES_IN_A_PIECE)

    def loss(self, batch: Batch) -> tuple[Tensor, Outcome]:
        settings, space = self.settings, self.space
        loss, outcome = huber_loss(settings, trace := self.student.trace(batch.rays), batch)
        loss = loss + ray_penalties(settings, trace)
        if settings.emptiness and (rays := len(batch.targets)):
            points = torch.rand(_EMPTY_POINTS_A_RAY * rays, 3, generator=batch.rays.generator())
            density = self.student.density(points * torch.tensor(space.extent))
            opacity = 1 - (-_EMPTY_LENGTH * space.scale * density).exp()
            loss = loss + settings.emptiness * 1.5 * rays * opacity.mean()  # Our loss is a sum of half squares.
        return loss, outcome

    def learning_rate(self, parameter: str, moment: Moment) -> float:
        settings = self.settings
        if settings.decay:
            rate = settings.learning_rate * settings.decay**moment.progress
        else:
            rate = super().learning_rate(parameter, moment)
        return rate * (settings.grid_rate / settings.learning_rate if parameter.endswith("trunk.table") else 1)


class _Imitation(_Training):
    """Matches a field to its teacher sample by sample along the photos' rays, which is far quicker than by pixels."""

    def loss(self, batch: Batch) -> tuple[Tensor, Outcome]:
        student, rays, cutoff = self.student, batch.rays, self.settings.cutoff
        samples, density, colours = march(rays, student.march_grid(), student.context.query, cutoff, Volume.stride)
        exponent, coefficients = student.position(samples.points)
        ours = colour_of(coefficients, student.basis(rays.directions).index_select(0, samples.ray_indices))
        loss = composite(samples, density, colours)[0] @ (ours - colours).square().sum(1)
        # Logarithms of optical depth.
        wanted, depth = (density * samples.lengths).log().clamp(_AIR, _ROCK), exponent + samples.lengths.log()
        beyond = (wanted == _AIR) & (depth < _AIR) | (wanted == _ROCK) & (depth > _ROCK)
        loss = loss + _DENSITY_WEIGHT * functional.huber_loss(depth.where(~beyond, wanted), wanted, reduction="sum")
        return loss, Outcome(batch.targets, len(density))

    def learning_rate(self, parameter: str, moment: Moment) -> float:
        return _IMITATION_PACE * super().learning_rate(parameter, moment)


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
