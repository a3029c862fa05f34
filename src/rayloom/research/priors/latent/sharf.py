"""ShaRF (Rematas et al. 2021): a shape code makes a scaffold of voxels, which conditions the field.

There is no encoder. Each instance of the class owns a latent (2, code), of shape and of appearance, and a new one's is
searched for. Appearance changes only the weights that make colour, so it cannot change an outline.

Unlike in the paper, the shape network is a grid and a tiny network, not transposed convolutions. The field also gets
the scaffold's slopes and the shape code, so `scaffold=False` takes away the scaffold and nothing else. Both networks
learn together, and a fit prefers codes that are usual in the class.
"""

from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from rayloom.fields.hashgrid import HashGrid
from rayloom.fields.networks import TinyNetwork
from rayloom.kernels.fused import CHANNELS
from rayloom.kernels.hashgrid import FEATURES
from rayloom.methods.hash.method import Hash
from rayloom.research.priors.latent.conditional import (
    FIT_RAYS,
    Conditional,
    Design,
    Group,
    WeightDelta,
    deviates,
    fit_groups,
)
from rayloom.research.priors.latent.posed import Posed
from rayloom.research.priors.meta import Pacing, Rng

# Weights in the loss, for each ray: two while the class is learnt, and two in a fit.
_VOXELS, _SMALL_CODES, _USUAL_CODES, _SYMMETRY = 0.15, 1e-5, 5e-6, 1
_SHAPING, _COLOURING = 0.006, 0.005  # The networks' rates in a fit, as shares of the codes'.
_FULL = 3  # A full voxel's feature. It is large because log density is linear in it.
_SAMPLED, _MOST_ASYMMETRY = 16, 0.15  # Instances that are tested for symmetry, and the most that they may lack.


class SharfDesign(Design):
    kind: Literal["sharf"] = "sharf"
    scaffold: bool = True
    """Condition the field on a scaffold of voxels. Without it, the field has only the codes."""
    meshes: bool = True
    """Learn scaffolds from the instances' meshes. Without them, they are learnt from silhouettes."""

    def module(self, field: Hash, instances: int) -> "Sharf":
        return Sharf(field, self, instances)


class ShapeNetwork(nn.Module):
    """From shape codes to their scaffolds' logits. Like the field, it is a grid and a tiny network that a code changes.

    Transposed convolutions memorise a few hundred shapes, and then fit new ones poorly.
    """

    def __init__(self, owner: Conditional, code: int) -> None:
        super().__init__()
        field, self._voxels = owner.field, owner.voxels
        self._places = torch.tensor(owner.places(owner.voxels), dtype=torch.float32)
        self.grid = HashGrid(field.space.extent, field.grid.levels.scale[:4].tolist(), 2**field.settings.table_bits)
        nn.init.normal_(self.grid.table, std=0.1)
        self.network = TinyNetwork(self.grid.width, field.settings.width, CHANNELS)
        self.changes = nn.ModuleList([owner.changes_to(0, code), owner.changes_to(1, code, 1)])

    def forward(self, codes: Tensor) -> Tensor:
        features, named = self.grid(self._places), self.network.named_parameters()
        changed = {name: own + change(codes) for (name, own), change in zip(named, self.changes, strict=True)}
        each = ({name: matrices[index] for name, matrices in changed.items()} for index in range(len(codes)))
        logits = torch.stack([functional_call(self.network, weights, features)[:, 0] for weights in each])
        return logits.view(-1, *self._voxels) - 2  # Most voxels are empty.


class Sharf(Conditional):
    def __init__(self, field: Hash, design: SharfDesign, instances: int) -> None:
        super().__init__(field, level=3)
        code = design.code
        self.codes = nn.Parameter(0.05 * torch.randn(instances, 2, code))
        self.hidden, self.density = self.changes_to(0, code), self.changes_to(1, code, 1)
        self.colour = self.changes_to(1, code, CHANNELS - 1)
        self.shape = ShapeNetwork(self, code) if design.scaffold else None

    def decode(self, latent: Tensor) -> WeightDelta:
        return self._decode(latent)[0]

    def _decode(self, latent: Tensor) -> tuple[WeightDelta, Tensor | None]:
        """With the scaffold's logits. The volume holds the occupancy and its gradient, which gives the normal."""
        (shape, appearance), logits = latent.unbind(1), None
        if self.shape:
            occupancy = _FULL * (logits := self.shape(shape)).sigmoid()
            gradients = (occupancy.roll(-1, axis) - occupancy.roll(1, axis) for axis in (1, 2, 3))
            volume = torch.stack([occupancy, *gradients], -1)
        else:
            volume = latent.new_zeros(len(latent), *self.voxels, FEATURES)
        return WeightDelta(
            volume, self.hidden(shape), torch.cat([self.density(shape), self.colour(appearance)], -1)
        ), logits

    def sampled(self, rng: Rng) -> Tensor:
        return self._like_the_class(deviates(self.codes.shape[1:], rng))

    def differentiate(self, group: Group, rng: Rng) -> float:
        delta, logits = self._decode(latent := self.codes[group.numbers])
        data_loss, error = self.data_loss(
            delta, [instance.rays(instance.views, group.rays, rng) for instance in group.instances]
        )
        penalty = _SMALL_CODES * latent.square().sum()
        if logits is not None:
            wanted = torch.from_numpy(np.stack([instance.scaffold for instance in group.instances])) / 255
            penalty = penalty + _VOXELS * len(latent) * functional.binary_cross_entropy_with_logits(logits, wanted)
        (data_loss + group.rays * penalty).backward()
        return error

    def search(self, instance: Posed, pacing: Pacing, rng: Rng) -> Tensor:
        """A new instance's latent. The networks are fitted to it too, so call this on a copy.

        First both codes and the shape network move. Then the scaffold is fixed, and the appearance and the field move.
        """
        rays, rate, later = FIT_RAYS * pacing.inner_batch, pacing.inner_rate, pacing.fit_steps // 3
        both, mirrors = [nn.Parameter(torch.zeros(self.codes.shape[2])) for _ in range(2)], self._mirrors()

        def loss() -> Tensor:
            delta, logits = self._decode(self._like_the_class(normal := torch.stack([*both])))
            penalty = _USUAL_CODES * normal.square().sum()
            if logits is not None:
                penalty = penalty + _SYMMETRY * sum(_asymmetry(logits.sigmoid(), *mirror) for mirror in mirrors)
            return self.data_loss(delta, [instance.rays(instance.views, rays, rng)])[0] + rays * penalty

        shaping = list(self.shape.parameters()) if self.shape else []
        colouring = [self.field.grid.table, *self.field.decoder.parameters()]
        fit_groups(loss, [(rate, both), (_SHAPING * rate, shaping)], pacing.fit_steps - later)
        fit_groups(loss, [(rate / 3, both[1:]), (_COLOURING * rate, colouring)], later)
        return self._like_the_class(torch.stack([*both]).detach())

    @torch.no_grad()
    def _mirrors(self) -> list[tuple[int, float]]:
        """The planes that the class's scaffolds are symmetric about: an axis of a volume, and a place along it."""
        if not self.shape:
            return []
        scaffolds = self.shape(self.codes[:_SAMPLED, 0]).sigmoid()
        masses = {axis: scaffolds.movedim(axis, 0).flatten(1).sum(1) for axis in (1, 2, 3)}
        planes = [(axis, float((mass * torch.arange(len(mass))).sum() / mass.sum())) for axis, mass in masses.items()]
        return [
            plane for plane in planes if _asymmetry(scaffolds, *plane) < _MOST_ASYMMETRY * scaffolds.square().mean()
        ]

    def _like_the_class(self, normal: Tensor) -> Tensor:
        """The latent (1, 2, code) for standard `normal` numbers (2, code), if the instances' codes are Gaussian."""
        mean = self.codes.detach().mean(0)
        centred = (self.codes.detach() - mean).transpose(0, 1)
        spreads, axes = torch.linalg.eigh(centred.mT @ centred / len(self.codes))
        return (mean + (axes @ (normal * spreads.clamp(min=0).sqrt())[..., None])[..., 0])[None]


def _asymmetry(scaffolds: Tensor, axis: int, middle: float) -> Tensor:
    """Their mean squared difference from their mirror images, once they are resampled so that `middle` is central."""
    places = torch.arange(scaffolds.shape[axis])
    centred = scaffolds.movedim(axis, -1) @ (1 - (places + middle - places[-1] / 2 - places[:, None]).abs()).relu()
    return (centred - centred.flip(-1)).square().mean()
