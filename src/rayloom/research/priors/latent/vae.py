"""NeRF-VAE (Kosiorek et al. 2021): an encoder from posed views to a latent, and a field that the latent conditions.

The latent is a code for the whole scene, followed by a map with a few numbers for each *block* of 2x2x2 voxels. Its
prior is the standard normal. What many blocks share costs fewer nats in the code, so the map is left with the rest.

It departs from the paper where a few hundred scenes and a CPU need it:

- The encoder lifts each view's pixels into voxels, pools them there, and runs a 3D network. The paper runs a 2D network
  on each view, and then averages.
- A third of a step's instances give the evidence lower bound of the views that were encoded. The others must predict
  all their views from the posterior's mean, with their colour channels shuffled.
- Refinement is Adam on the new scene's own lower bound, where the paper trains a recurrent network.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from rayloom.base.settings import Positive, Weight
from rayloom.kernels.hashgrid import FEATURES
from rayloom.methods.hash.method import Hash
from rayloom.methods.steps import Batch
from rayloom.research.priors.latent.conditional import (
    FIT_RAYS,
    Conditional,
    Design,
    Group,
    WeightDelta,
    deviates,
    fit_groups,
)
from rayloom.research.priors.latent.kernels import LIFTED
from rayloom.research.priors.latent.posed import Posed
from rayloom.research.priors.meta import Pacing, Rng

_MAPPED = 4  # The latent's numbers for a block.
_OUTLINE = 8  # The channels of a block that the code sets.
_SUMMARY = 128
_CONTEXTS = (1, 1, 2, 2, 2, 3, 4, 6)  # How many views the encoder is given in training.
_BETA_RISES = 0.3  # Over this share of the budget.
# The networks learn best with codes of about 0.2, and the prior wants about 1. The KL term alone is too weak for that.
_INTO_CODE, _OUT_OF_CODE = 3, 0.2
_SHORTCUT = 3  # The map starts as so many times each block's hull and colour, which the field soon learns to use.
_FEW_MEMBERS = 40
_TEMPERATURE = 0.25  # Of a sample's map. Its blocks are drawn independently, so at 1 they show as blotches.
_BOUND, _WHOLE, _CODE, _MAP = range(4)  # What an instance's rays are rendered from, in `differentiate`.


class VaeDesign(Design):
    kind: Literal["vae"] = "vae"
    channels: Annotated[int, Field(ge=8, le=256)] = 32
    """Of each of the encoder's blocks."""
    noise: Positive = 0.15
    """The deviation of a pixel's colour in the likelihood."""
    beta: Weight = 1
    """The weight of the KL divergence."""

    def module(self, field: Hash, instances: int) -> "Vae":
        return Vae(field, self, instances)


class Posterior(NamedTuple):
    """A diagonal Gaussian for each instance."""

    mean: Tensor
    log_std: Tensor

    def drawn(self, rng: Rng) -> Tensor:
        return self.mean + self.log_std.exp() * deviates(self.mean.shape, rng)

    def divergence(self) -> Tensor:
        """From the prior, in nats."""
        return ((self.mean.square() + (2 * self.log_std).exp() - 1) / 2 - self.log_std).sum(1)


class Mixing(nn.Module):
    """A residual layer with a learnt embedding of each block's position, and a convolution over its neighbours."""

    def __init__(self, blocks: Sequence[int], channels: int) -> None:
        super().__init__()
        self.places = nn.Parameter(0.1 * torch.randn(*blocks, channels))
        self.around, self.within = nn.Conv3d(channels, channels, 3, padding=1), nn.Linear(channels, channels)

    def forward(self, values: Tensor) -> Tensor:
        values = values + self.places
        levelled = functional.layer_norm(values, values.shape[-1:])
        return values + self.within(self.around(levelled.movedim(-1, 1)).movedim(1, -1).relu())


class Vae(Conditional):
    def __init__(self, field: Hash, design: VaeDesign, instances: int) -> None:
        super().__init__(field, level=2)
        self.design, self._map_alone = design, _FEW_MEMBERS / (_FEW_MEMBERS + instances)
        self.blocks = blocks = z, y, x = tuple(-(-side // 2) for side in self.voxels)
        points = self.points((2 * z, 2 * y, 2 * x)).reshape(z, 2, y, 2, x, 2, 3)
        self._points = points.transpose(0, 2, 4, 1, 3, 5, 6).reshape(-1, 3)  # Block by block.
        channels, code = design.channels, design.code
        self.look = nn.Sequential(nn.Linear(2**3 * LIFTED, channels), Mixing(blocks, channels))
        self.to_code = nn.Sequential(
            nn.LayerNorm(channels),
            nn.Linear(channels, _MAPPED),
            nn.Flatten(),
            nn.Linear(z * y * x * _MAPPED, _SUMMARY),
            nn.LayerNorm(_SUMMARY),
            nn.ReLU(),
            nn.Linear(_SUMMARY, 2 * code),
        )
        self.to_map = nn.Sequential(
            nn.Linear(channels + _OUTLINE, channels), nn.ReLU(), nn.Linear(channels, 2 * _MAPPED)
        )
        self.outline = nn.Sequential(nn.Linear(code, z * y * x * _OUTLINE), nn.Unflatten(1, (*blocks, _OUTLINE)))
        self.to_voxels = nn.Sequential(
            nn.Linear(_OUTLINE + _MAPPED, channels),
            Mixing(blocks, channels),
            nn.Linear(channels, 2 * channels),
            nn.ReLU(),
            nn.Linear(2 * channels, 2**3 * FEATURES),
            nn.Unflatten(-1, (2, 2, 2, FEATURES)),
        )
        self.hidden, self.output = self.changes_to(0, code), self.changes_to(1, code)

    def encode(self, lifted: Sequence[np.ndarray], coded: Tensor | int = 1) -> Posterior:
        """From each instance's views, lifted to the voxels and pooled there, so that their number and order are free.

        The map is conditioned on the code's outline. An instance that is not `coded` has a code of zeros.
        """
        shown = torch.from_numpy(np.stack(lifted)).view(len(lifted), *self.blocks, -1, LIFTED)
        seen = self.look(shown.flatten(-2))
        code, code_sharpness = self.to_code(seen).chunk(2, 1)
        code = _INTO_CODE * coded * code
        mapped, sharpness = self.to_map(torch.cat([seen, self.outline(_OUT_OF_CODE * code)], -1)).chunk(2, -1)
        mapped = mapped + _SHORTCUT * shown[..., :_MAPPED].mean(-2)
        log_std = -functional.softplus(2 + torch.cat([code_sharpness, sharpness.flatten(1)], 1))  # It starts narrow.
        return Posterior(torch.cat([code, mapped.flatten(1)], 1), log_std)

    def decode(self, latent: Tensor) -> WeightDelta:
        code, mapped = _OUT_OF_CODE * latent[:, : self.design.code], latent[:, self.design.code :]
        by_block = self.to_voxels(torch.cat([self.outline(code), mapped.unflatten(1, (*self.blocks, _MAPPED))], -1))
        volume, (z, y, x) = (
            by_block.permute(0, 1, 4, 2, 5, 3, 6, 7).flatten(5, 6).flatten(3, 4).flatten(1, 2),
            self.voxels,
        )
        return WeightDelta(volume[:, :z, :y, :x], self.hidden(code), self.output(code))

    def sampled(self, rng: Rng) -> Tensor:
        mapped = _TEMPERATURE * deviates((1, _MAPPED * math.prod(self.blocks)), rng)
        return torch.cat([deviates((1, self.design.code), rng), mapped], 1)

    def differentiate(self, group: Group, rng: Rng) -> float:
        """A third of the instances give the evidence lower bound of the views that the encoder saw.

        With so few views that bound ignores the far side. So the other instances must predict all their views from
        the posterior's mean. Some get only its code, which would otherwise learn no shape. Some get only its map, and
        more of them in a small class, which the code would otherwise memorise.
        """
        roles = (np.arange(len(group.instances)) + rng.integers(3)) % 3
        roles[(roles != _BOUND) & (rng.random(len(roles)) < self._map_alone)] = _MAP
        lifted, batches, weights = [], [], []
        for instance, bound in zip(group.instances, roles == _BOUND, strict=True):
            seen = rng.permutation(instance.views)[: rng.choice(_CONTEXTS)]
            lifted.append(instance.lifted(seen, self._points))
            batch = instance.rays(seen if bound else instance.views, group.rays, rng)
            batches.append(batch if bound else _recoloured(lifted[-1], batch, rng))
            weights.append(bound * self._weight(group.rays, instance.pixels(seen)))
        role = torch.from_numpy(roles)[:, None]
        posterior = self.encode(lifted, role != _MAP)
        kept = (role != _CODE) | (torch.arange(posterior.mean.shape[1]) < self.design.code)
        latent = posterior.drawn(rng).where(role == _BOUND, kept * posterior.mean)
        data_loss, error = self.data_loss(self.decode(latent), batches)
        divergence = posterior.divergence() @ latent.new_tensor(weights)
        (data_loss + min(1, group.progress / _BETA_RISES) * divergence).backward()
        return error

    def infer(self, instance: Posed, pacing: Pacing, rng: Rng) -> Posterior:
        """One pass of the encoder over all the views. Any `fit_steps` then raise this instance's own lower bound."""
        encoded, rays = self.encode([instance.lifted(instance.views, self._points)]), FIT_RAYS * pacing.inner_batch
        posterior = Posterior(*(nn.Parameter(part.detach().clone()) for part in encoded))

        def loss() -> Tensor:
            data_loss = self.data_loss(self.decode(posterior.drawn(rng)), [instance.rays(instance.views, rays, rng)])[0]
            return data_loss + self._weight(rays, instance.pixels(instance.views)) * posterior.divergence().sum()

        fit_groups(loss, [(pacing.inner_rate, posterior)], pacing.fit_steps)
        return posterior

    def _weight(self, rays: int, pixels: int) -> float:
        """Of the KL divergence, against the loss of so many `rays` drawn from so many `pixels`."""
        return self.design.beta * self.design.noise**2 * rays / pixels


def _recoloured(lifted: np.ndarray, batch: Batch, rng: Rng) -> Batch:
    """Shuffle red, green and blue, in `lifted` too, or the encoder would memorise a small class by its colours."""
    order = rng.permutation(3)
    lifted[:, 1:4] = lifted[:, 1 + order]
    return Batch(batch.rays, *(colours[:, order].contiguous() for colours in batch[1:]))
