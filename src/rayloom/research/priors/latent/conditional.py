"""The conditional field that NeRF-VAE and ShaRF share: one `hash` field, and networks that adapt it to an instance.

Those networks decode a latent into a *weight delta*: a volume of features that is added to one level of the grid, and
changes to the decoder's two matrices. So a latent is decoded once for an instance, not once for a sample; the fused
kernels render it; and the field with one delta applied is an ordinary run.

Volumes are (instances, z, y, x, channels), as the grid lays out a level.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor, nn

from rayloom.fields.networks import gradient_array
from rayloom.kernels.hashgrid import FEATURES
from rayloom.methods.hash.method import Hash, Width
from rayloom.methods.steps import Batch, Moment
from rayloom.research.priors.latent.posed import Posed
from rayloom.research.priors.meta import Rng
from rayloom.training.optimiser import Optimiser
from rayloom.training.optimising import minimise

FIT_RAYS = 2  # The rays in a step of a fit, as a multiple of an instance's in training.
# Table entries and codes seldom get a gradient, so they need higher rates.
_RATE_FACTORS = {"field.grid.table": 3, "shape.grid.table": 3, "codes": 5}
_STRIDE = 2  # Marching steps in training are so many times as long as in frames.
_FAR_AWAY = 1e6


class Design(BaseModel):
    """The settings that both kinds have."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    voxels: Annotated[int, Field(ge=12, le=96)] = 32
    """Along the longest side of the finest level."""
    width: Width = 32
    """Of the field's hidden layer."""
    code: Annotated[int, Field(ge=1, le=512)] = 32
    """The length of an instance's latent code."""
    group: Annotated[int, Field(ge=1, le=64)] = 4
    """Instances in a task."""

    @property
    def photo_side(self) -> int:
        """Larger photos are shrunk, since the grid could not follow them."""
        return 3 * self.voxels

    def sizes(self) -> dict[str, int]:
        """The field's settings that shape its tensors. No level is hashed."""
        grid = {"levels": 4, "coarsest": 3, "finest": self.voxels - 2, "table_bits": (self.voxels**3 - 1).bit_length()}
        return grid | {"width": self.width, "cells": (3 * self.voxels // 2) ** 3}


class WeightDelta(NamedTuple):
    volume: Tensor  # (instances, z, y, x, 4)
    hidden: Tensor  # (instances, features, width)
    output: Tensor  # (instances, width, 8). The first column makes density, and the others colour.


class Group(NamedTuple):
    """One task's instances."""

    numbers: np.ndarray  # Their places in the class.
    instances: Sequence[Posed]
    rays: int  # For each.
    progress: float


class Conditional(nn.Module):
    def __init__(self, field: Hash, level: int) -> None:
        """Volumes go to that `level` of the grid."""
        super().__init__()
        self.field, self._span = field, field.grid.spans[level]
        self.resolution = float(field.grid.levels.scale[level])
        self.voxels = tuple(int(side * self.resolution) + 2 for side in reversed(field.space.extent))
        field.marcher.coarseness = _STRIDE
        nn.init.normal_(field.grid.table, std=0.1)  # The changes act on these features, so they must not be 0.

    def decode(self, latent: Tensor) -> WeightDelta:
        """A delta for each row of `latent`."""
        raise NotImplementedError

    def sampled(self, rng: Rng) -> Tensor:
        """One latent, drawn from the prior."""
        raise NotImplementedError

    def differentiate(self, group: Group, rng: Rng) -> float:
        """Add the gradient of the group's loss to `grad`, and return the mean squared error of its rays."""
        raise NotImplementedError

    def rate_factor(self, parameter: str) -> float:
        """Its share of the learning rate. Adam moves all of a unit's weights at once, so a wide layer gets less."""
        weights = self.get_parameter(parameter)
        if parameter.endswith(".weight") and weights.dim() > 1:
            return min(1, (32 / weights[0].numel()) ** 0.6)
        return _RATE_FACTORS.get(parameter, 1)

    def places(self, shape: Sequence[int]) -> np.ndarray:
        """(n, 3): where in the grid the voxels of a volume of this shape are."""
        return np.indices(shape).reshape(3, -1).T[:, ::-1] / self.resolution

    def points(self, shape: Sequence[int]) -> np.ndarray:
        """The same in the field."""
        places, space = self.places(shape), self.field.space
        with np.errstate(divide="ignore", invalid="ignore"):  # The rim of a grid that is not an object's is infinity.
            points = places if space.kind == "object" else np.nan_to_num(space.from_grid(places), nan=_FAR_AWAY)
        return np.ascontiguousarray(points.clip(-_FAR_AWAY, _FAR_AWAY), np.float32)

    def data_loss(self, delta: WeightDelta, batches: Sequence[Batch]) -> tuple[Tensor, float]:
        """Render a batch of rays with each delta. Returns a surrogate loss, and their mean squared error.

        The true loss is half the sum of the squared errors, and the kernels add its gradient to the field's `grad`.
        The surrogate has the same gradient with respect to `delta`, which autograd then takes on to the networks.
        """
        gradients = self._changing(lambda value: torch.from_numpy(gradient_array(value)))
        d_delta, errors = [part.new_empty(part.shape) for part in delta], []
        for index, batch in enumerate(batches):
            for d_part, gradient in zip(d_delta, gradients, strict=True):
                torch.neg(gradient, out=d_part[index])
            with self.applying(delta, index) as field:
                errors.append(field.backward(batch).colours - batch.targets)
            for d_part, gradient in zip(d_delta, gradients, strict=True):
                d_part[index] += gradient
        surrogate = torch.stack([(part * d_part).sum() for part, d_part in zip(delta, d_delta, strict=True)]).sum()
        return surrogate, float(torch.cat(errors).square().mean())

    @contextmanager
    def applying(self, delta: WeightDelta, index: int = 0) -> Iterator[Hash]:
        """Inside the block, the field is that instance."""
        changing = self._changing(Tensor.detach)
        saved = [own.clone() for own in changing]
        for own, change in zip(changing, delta, strict=True):
            own += change[index].detach()
        try:
            yield self.field
        finally:
            for own, before in zip(changing, saved, strict=True):
                own.copy_(before)

    def _changing(self, part_of: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Views of what a delta changes, in the field's values or in their gradients."""
        level = part_of(self.field.grid.table)[self._span].view(-1, FEATURES)
        return [level[: math.prod(self.voxels)].view(*self.voxels, -1), *map(part_of, self.field.decoder.weights)]

    def changes_to(self, layer: int, code: int, columns: int | None = None) -> nn.Module:
        """A network from a code to a change of one of the field's matrices, or of so many of its columns."""
        rows, all_columns = self.field.decoder.weights[layer].shape
        linear = nn.Linear(code, rows * (columns or all_columns), bias=False)
        nn.init.normal_(linear.weight, std=0.01)
        return nn.Sequential(linear, nn.Unflatten(1, (rows, -1)))


def fit_groups(loss: Callable[[], Tensor], groups: Sequence[tuple[float, Sequence[Tensor]]], steps: int) -> None:
    """Adam, for each group of parameters at its own rate, which falls."""
    rates, values = zip(*((rate, value) for rate, group in groups for value in group), strict=True)
    for value in values:
        value.grad = None

    @torch.enable_grad()
    def backward(_: Moment) -> float:
        (total := loss()).backward(inputs=values)
        return total.item()

    optimiser = Optimiser(nn.ParameterList(values), (0.8, 0.99))
    minimise(backward, optimiser, lambda index, moment: rates[int(index)] * (1 - 0.9 * moment.progress), steps)


def deviates(shape: Sequence[int], rng: Rng) -> Tensor:
    """Standard normal ones. PyTorch's own generator is shared by all threads, so it would not repeat."""
    return torch.from_numpy(rng.standard_normal(shape, np.float32))
