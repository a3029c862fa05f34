"""Neural Sparse Voxel Fields (Liu et al. 2020).

The scene lives in a set of voxels. A point's embedding is interpolated from the corners of its voxel, and one network
turns that into density and colour; it never sees the position. Training alternately *prunes* the voxels that have
turned out empty and *splits* the rest, so capacity and samples gather at the surfaces. The defaults suit a CPU, and
`paper` has the published settings.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import AfterValidator, BeforeValidator, Field
from torch import Tensor, nn
from torch.nn import functional

from rayloom.base.errors import RayloomError
from rayloom.base.memory import require_memory
from rayloom.base.settings import Octaves, Positive, Share, Weight
from rayloom.base.threads import spans
from rayloom.fields.base import Preset
from rayloom.fields.encodings import positional_encoding
from rayloom.fields.groups import Group
from rayloom.fields.networks import TinyNetwork
from rayloom.geometry.space import Space
from rayloom.methods.base import FieldMethod
from rayloom.methods.losses import BackdropSettings, HuberSettings, huber_loss, loss_defaults
from rayloom.methods.nsvf.fused import run_fused
from rayloom.methods.nsvf.voxels import SparseVoxels, trilinear
from rayloom.methods.steps import Batch, Moment, Outcome
from rayloom.methods.trainable import BatchSize
from rayloom.rendering.parallel import infer_in_parallel
from rayloom.rendering.rays import Rays
from rayloom.rendering.volume import BackwardSettings, Trace

Width = Annotated[int, Field(ge=8, le=1024, multiple_of=8)]
Depth = Annotated[int, Field(ge=1, le=16)]
Schedule = Annotated[  # On the command line, 0.1,0.3 or none.
    tuple[Share, ...],
    BeforeValidator(lambda value: value.split(",") * (value != "none") if isinstance(value, str) else value),
    AfterValidator(lambda shares: tuple(sorted(shares))),
]

_MOST_CELLS = 2**27  # Of the last grid. Each costs five bytes, voxel or not.
_PROBES_AT_ONCE = 16384
_PATIENT_STEPS = 512  # A young field has not yet told thin parts from air, and pruning cannot be undone.
_LOGIT_LIMIT = 12
_OUTPUTS = 8  # The narrowest layer that a `TinyNetwork` can have.


@dataclass(frozen=True)
class NetworkSettings:
    embedding: Width = 16
    """Values at each corner of a voxel."""
    embedding_octaves: Octaves = 1
    """Of the positional encoding of embeddings."""
    direction_octaves: Octaves = 2
    """Of the positional encoding of directions."""
    width: Width = 64
    """Of the hidden layers."""
    depth: Depth = 1
    """Hidden layers between the embedding and the features."""
    features: Width = 16
    """What density and colour are both made from."""
    colour_depth: Depth = 1
    """Hidden layers between the features and colour."""
    density_width: Annotated[int, Field(ge=0, le=1024, multiple_of=8)] = 0
    """Of a hidden layer between the features and density. 0 takes the first feature as it is."""
    layer_norm: bool = False
    """Normalise each hidden layer, as the authors do."""
    fused: bool = True
    """Run the network as one kernel. Without, PyTorch gives the same results more slowly."""


class Network(nn.Module):
    """The one network that all voxels share. Density branches off before the direction comes in."""

    def __init__(self, settings: NetworkSettings) -> None:
        super().__init__()
        layers, width, features = _normalised if settings.layer_norm else TinyNetwork, settings.width, settings.features
        self.embedding = positional_encoding(settings.embedding, settings.embedding_octaves)
        self.embedding.frequencies *= math.pi
        self.direction = positional_encoding(3, settings.direction_octaves)
        views = self.direction.width + -self.direction.width % 8
        self.trunk = layers(self.embedding.width, *[width] * settings.depth, features)
        self.settle = nn.Sequential(nn.LayerNorm(features), nn.ReLU()) if settings.layer_norm else nn.Identity()
        self.to_density = layers(features, settings.density_width, _OUTPUTS) if settings.density_width else None
        self.to_colour = layers(features + views, *[width] * settings.colour_depth, _OUTPUTS)
        self.fused = settings.fused and not (settings.layer_norm or settings.density_width)

    def views(self, directions: Tensor) -> Tensor:
        """The directions' encoding. Ones fill it up to a multiple of 8, and serve as a bias."""
        return functional.pad(self.direction(directions), (0, -self.direction.width % 8), value=1)

    def forward(self, embeddings: Tensor, views: Tensor | None = None) -> Tensor:
        """(n, 4): density before its activation, and colour. Without views, (n, 1): density alone."""
        if self.fused and embeddings.is_cpu and not (torch.is_grad_enabled() if views is None else views.requires_grad):
            return run_fused([*self.trunk.parameters()], [*self.to_colour.parameters()], embeddings, views)
        features = self.settle(self.trunk(self.embedding(embeddings)))
        density = (features if self.to_density is None else self.to_density(features))[:, :1]
        if views is None:
            return density
        return torch.cat([density, self.to_colour(torch.cat([features, views], 1))[:, :3].sigmoid()], 1)


def _normalised(*widths: int) -> nn.Module:
    """The authors' layers: linear, layer normalisation and ReLU, of which the last has only the first."""
    layers = nn.Sequential()
    for inputs, outputs in pairwise(widths):
        linear = nn.Linear(inputs, outputs)
        nn.init.kaiming_normal_(linear.weight)
        layers.extend([linear, nn.LayerNorm(outputs), nn.ReLU()])
    return layers[:-2]


def _check_room(voxels: int, embedding: int, copies: int, flag: str) -> None:
    remedy = f"Close other programs, or train with a lower {flag} or `embedding=`."
    require_memory(f"A field of up to {voxels:,} voxels", voxels * (100 + 4 * embedding * copies), remedy)


def paper(space: Space) -> dict[str, Any]:
    """The authors' configuration, for a scene whose longest side is 2 units and for 150,000 steps.

    These differences from their code remain:

    - The first voxels are those that the photos' outlines leave possible.
    - A batch is 2^19 samples from all photos, not 2,048 rays from each of 4. Rays end at `cutoff` in training too, and
      may cross any number of voxels.
    - Probes include a voxel's faces and corners. After a prune or a split, corners inherit the optimiser's state.
    - Colour passes through a sigmoid, directions are encoded as in `nerf`, and the background is not learnt.
    """
    voxels = {"cells": 1000, "samples": 8 * 8 * space.grid(1000)[1], "splits": (5 / 150, 25 / 150, 75 / 150)}
    pruning = {"prune_every": 2500, "probes": 16, "threshold": 2 * math.log(2)}
    inputs = {"embedding": 32, "spread": 32**-0.5, "embedding_octaves": 6, "direction_octaves": 4}
    networks = {"width": 256, "depth": 2, "features": 256, "density_width": 128, "colour_depth": 4, "layer_norm": True}
    # Their loss is 128 times the squared error of colours from -1 to 1. Ours is half that of colours from 0 to 1.
    loss = {"activation": "relu", "huber": 1, "decisiveness": 1 / (128 * 4 * 2), "random_background": False}
    descent = {"learning_rate": 1e-3, "network_rate": 1e-3, "beta2": 0.999, "batch": 2**19, "lean": False}
    later_ideas = {"negligible": 0, "focus": 0, "distortion": 0, "crowding": 0, "head_start": False}
    return {**voxels, **pruning, **inputs, **networks, **loss, **descent, **later_ideas, "cutoff": 0.01}


class Nsvf(FieldMethod):
    @dataclass(frozen=True)
    class Settings(NetworkSettings, BackwardSettings, BackdropSettings, HuberSettings, FieldMethod.Settings):
        cells: Annotated[int, Field(ge=64, le=2**24)] = 2**13
        """Voxels before the first split. `samples=` applies after the last."""
        splits: Schedule = (0.03, 0.1, 0.25)
        """When each voxel is cut in eight, as shares of the budget: 0.1,0.3 or none."""
        most_voxels: Annotated[int, Field(ge=64, le=2**24)] = 3_000_000
        """A split waits until it would make no more."""
        prune_every: Annotated[int, Field(ge=0)] = 128
        """Steps between two removals of the empty voxels. 0 never prunes."""
        probes: Annotated[int, Field(ge=2, le=32)] = 3
        """Pruning looks at the cube of so many points in a voxel."""
        threshold: Positive | None = None
        """A fixed density to prune below, in place of what `faintest=` gives."""
        spread: Weight = 0.01
        """The deviation of the first embeddings."""
        activation: Literal["relu", "exp"] = "exp"
        """Of density."""
        network_rate: Positive = 0.004
        """The network's learning rate. `learning_rate=` is the embeddings'."""
        beta2: Share = 0.99
        """Adam's."""
        lean: bool = True
        """Step only the embeddings that were used, by RMSprop. Without, Adam steps all."""
        decisiveness: Weight = 3e-4
        """The beta prior: a penalty on rays whose transmittance is neither 0 nor 1."""
        faintest: Positive = 0.05
        batch: BatchSize = 2**15
        learning_rate: Positive = 0.05

    presets: ClassVar[dict[str, Preset]] = {"paper": paper}
    samples_in_a_piece, rays_at_once, preview_size, stride = 2**15, 16384, 400, 4

    occupancy: SparseVoxels

    def __init__(self, space: Space, settings: Settings) -> None:
        if settings.cells * 8 ** len(settings.splits) > _MOST_CELLS:
            raise RayloomError(
                f"{len(settings.splits)} splits of {settings.cells:,} cells would make a grid of over "
                f"{_MOST_CELLS:,}. Give fewer `splits=` or `cells=`."
            )
        _check_room(settings.cells, settings.embedding, 1, "`cells=`")
        super().__init__(space, settings, SparseVoxels(space, settings.cells, settings.embedding, settings.spread))
        self.network = Network(settings)
        self.adam = (0.9, settings.beta2, 1e-12)
        self.backdrop = None if settings.random_background else space.background
        if settings.layer_norm:  # Such layers are wide, and autograd keeps all that they compute.
            self.samples_in_a_piece, self.rays_at_once, self.preview_size = 2**13, 1024, 100

    @classmethod
    def defaults(cls, space: Space, seconds: float) -> dict[str, Any]:
        """More time buys smaller voxels, down to two pixels."""
        volume, splits = math.prod(space.extent), cls.Settings.splits
        cells = 5.3e6 * math.sqrt(min(seconds, 900) / 60)  # After the last split.
        finest = max(48, min((cells / volume) ** (1 / 3), 0.5 / space.pixel_size))
        splits = splits[1:] if finest < 96 else splits
        return loss_defaults(space) | {
            "cells": max(64, round(volume * (finest / 2 ** len(splits)) ** 3)),
            "splits": splits,
            "samples": round(1.5 * finest),
            "prune_every": max(32, round(6 * seconds**0.6)),
            "batch": 2**16 if seconds > 150 else 2**15,
        }

    @property
    def voxels(self) -> SparseVoxels:
        return self.occupancy

    # The field.

    def field(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        return self._seen(points, self.network.views(directions))

    def density(self, points: Tensor) -> Tensor:
        return self._seen(points, None)[0]

    def trace(self, rays: Rays) -> Trace:
        return self.marched(rays, self._seen, self.network.views(rays.directions))  # Encoded once for each ray.

    def _seen(self, points: Tensor, views: Tensor | None) -> tuple[Tensor, Tensor]:
        embeddings, inside = self.voxels(points)
        raw = self.network(embeddings, views)
        return self._activated(raw[:, 0].contiguous()) * inside, raw[:, 1:]

    def _activated(self, raw: Tensor) -> Tensor:
        """For one unit of the grid, which is two of the paper's."""
        return 2 * raw.relu() if self.settings.activation == "relu" else raw.clamp(max=_LOGIT_LIMIT).exp()

    def derive_occupancy(self) -> None:
        """The voxels already say where the field is empty."""

    # Training.

    def loss(self, batch: Batch) -> tuple[Tensor, Outcome]:
        loss, outcome = huber_loss(self.settings, trace := self.trace(batch.rays), batch)
        return loss + self.penalty(trace), outcome

    def penalty(self, trace: Trace) -> Tensor:
        """The paper's beta prior on a ray's transmittance. It is least at 0 and at 1."""
        transmittance = 1 - trace.rendered.alpha
        others = super().penalty(trace)
        return others + self.settings.decisiveness * (transmittance * (1 - transmittance) / 0.11).log1p().sum()

    def prepare(self, moment: Moment) -> None:
        settings, voxels = self.settings, self.voxels
        due = sum(moment.progress >= share for share in settings.splits)
        if settings.prune_every:  # However short the budget, only what has been pruned is worth splitting.
            due = min(due, moment.step // settings.prune_every)
        super().prepare(moment)
        self.marcher.coarseness = 2 ** (len(settings.splits) - max(due, voxels.level))  # Steps follow the voxels' size.
        if settings.prune_every and moment.step and moment.step % settings.prune_every == 0:
            threshold = settings.threshold or self.marcher.threshold / self.marcher.coarseness
            kept = self.solid(threshold * min(1, moment.step / _PATIENT_STEPS))
            moment.agree([kept])
            if kept.any():
                voxels.keep(kept)
        while voxels.level < due and 8 * voxels.count <= settings.most_voxels:
            voxels.split()

    def check_memory(self) -> None:
        """Better now than at the last split, which holds the embeddings several times over."""
        settings, first = self.settings, self.voxels.count
        most = max(first, min(settings.most_voxels, first * 8 ** len(settings.splits)))
        _check_room(
            most, settings.embedding, 4 if settings.lean else 7, "`most_voxels=`" if most > first else "`cells=`"
        )

    def solid(self, threshold: float) -> Tensor:
        """For each voxel, whether density exceeds `threshold` at any point of a lattice that spans it."""
        corners, embeddings = self.voxels.corner_rows(), self.voxels.embeddings
        places = torch.cartesian_prod(*[torch.linspace(0, 1, self.settings.probes)] * 3)
        lattice = trilinear(places[(places - 0.5).norm(dim=1).argsort(descending=True, stable=True)]).to(corners.device)

        def probe(span: slice) -> Tensor:
            """One probe settles most voxels, so only the others get more: the outermost points first."""
            found, done = corners.new_zeros(span.stop - span.start, dtype=torch.bool), 0
            while done < len(lattice) and len(doubtful := (~found).nonzero()[:, 0]):
                weights = lattice[done : done + max(1, min(done, _PROBES_AT_ONCE // len(doubtful)))]
                rows = corners[span][doubtful].repeat_interleave(len(weights), 0)
                raw = self.network(embeddings.blend(rows, weights.repeat(len(doubtful), 1)))
                found[doubtful] = (self._activated(raw).view(len(doubtful), -1) > threshold).any(1)
                done += len(weights)
            return found

        return torch.cat(infer_in_parallel(probe, spans(len(corners), len(corners) // _PROBES_AT_ONCE + 2)))

    def parameter_groups(self) -> list[Group]:
        return [Group("rows" if self.settings.lean else "adam", [self.voxels.embeddings])]

    def learning_rate(self, parameter: str, moment: Moment) -> float:
        share = self.settings.network_rate / self.settings.learning_rate if parameter.startswith("network") else 1
        return share * super().learning_rate(parameter, moment)

    # Storing.

    def make_room(self, stored: Mapping[str, np.ndarray]) -> None:
        self.voxels.fit(stored.get("occupancy.gaps", np.zeros(0)), len(self.settings.splits))

    def describe(self) -> dict[str, Any]:
        voxels = self.voxels
        return {
            "voxels": voxels.count,
            "corners": len(voxels.embeddings),
            "voxel_grid": list(voxels.shape),
            "splits_done": voxels.level,
        }
