"""NeRF (Mildenhall et al. 2020). Sections, equations and figures are that paper's.

A network maps a position to density, and with a direction to colour. A coarse one is queried along each ray, and
tells a fine one where to look. The defaults suit a CPU, and `paper` has the published settings.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor, nn
from torch.nn import functional

from rayloom.base.errors import RayloomError
from rayloom.base.progress import log
from rayloom.base.settings import Octaves, Positive, Share, Weight
from rayloom.fields.base import Preset, RadianceField
from rayloom.fields.encodings import Encoding, FourierFeatures, HashFeatures, encoder, positional_encoding
from rayloom.fields.mlp import MLP, ROWS_AT_ONCE, Linear, Precision, dtype_of, in_blocks
from rayloom.geometry.space import Space
from rayloom.methods.base import FieldMethod
from rayloom.methods.corrections.poses import WindowSettings
from rayloom.methods.losses import BackdropSettings, loss_defaults
from rayloom.methods.steps import Batch, Moment, Outcome
from rayloom.methods.trainable import BatchSize
from rayloom.rendering.rays import Rays, Rendered
from rayloom.rendering.samplers import Course, between, resampled, stratified, through_cells
from rayloom.rendering.volume import Trace

Count = Annotated[int, Field(ge=1, le=1024)]

_REFRESH_EVERY = 64  # Steps between two looks at where the field is empty.
_PATIENT_STEPS = 2048  # Thin parts are learnt late, and never if their cells have been emptied by then.
_DENSE_RAYS_AT_ONCE = 256
_TABLE_PACE = 6  # A hash table learns at so many times the networks' rate.


def _named(encoding: Any) -> Any:
    """`encoding=` is also a switch, and runs have been stored with it as one."""
    return {"true": "positional", "false": "none"}.get(str(encoding).lower(), encoding)


def _position_encoding(settings: "NerfField.Settings") -> FourierFeatures | HashFeatures:
    if settings.encoding == "positional":
        return positional_encoding(3, settings.position_octaves)
    scale = settings.scale or 2**settings.position_octaves / (1 if settings.encoding == "hash" else 64)
    return encoder(settings.encoding, (1, 1, 1), scale, settings.features)


class Network(nn.Module):
    """Figure 7. Density branches off before the direction comes in, so all views share one shape."""

    def __init__(self, settings: "NerfField.Settings") -> None:
        super().__init__()
        width, self.precision = settings.width, settings.precision
        self.view_dependence = settings.view_dependence
        self.position = _position_encoding(settings)
        self.direction = positional_encoding(3, settings.direction_octaves * (settings.encoding != "none"))
        self.trunk = MLP(self.position.width, width, settings.depth, rejoin=5)
        self.to_density = Linear(width, 1)
        self.bottleneck = Linear(width, width)
        self.shader = MLP(width + self.direction.width * self.view_dependence, width // 2, 1)
        self.to_colour = Linear(width // 2, 3)
        nn.init.constant_(self.to_density.bias, 0.1)  # A ReLU that starts below zero everywhere would never learn.

    def forward(self, points: Tensor, directions: Tensor | None = None) -> Tensor:
        """(n, 4): density and colour before their activations. Without directions, (n, 1): density alone."""
        dtype = dtype_of(self.precision, points.device)
        features = self.trunk(self.position(points, dtype))
        density = self.to_density(features)
        if directions is None:
            return density.float()
        features = self.bottleneck(features)
        if self.view_dependence:
            features = torch.cat([features, self.direction(directions, dtype)], 1)
        return torch.cat([density, self.to_colour(self.shader(features))], 1).float()


class NerfField(RadianceField):
    @dataclass(frozen=True)
    class Settings:
        encoding: Annotated[Encoding, BeforeValidator(_named)] = "positional"
        """Of positions. `encoding=False` gives the networks bare coordinates, as in table 2."""
        view_dependence: bool = True
        """Give the networks the direction too."""
        depth: Annotated[int, Field(ge=1, le=16)] = 4
        """Hidden layers before density."""
        width: Annotated[int, Field(ge=8, le=1024)] = 128
        """Of those layers."""
        position_octaves: Octaves = 10
        """Of the positional encoding of points."""
        direction_octaves: Octaves = 4
        """Of the positional encoding of directions."""
        scale: Annotated[float, Field(gt=0, le=16384)] | None = None
        """Of the gaussian and the hash encoding. By default it follows the octaves."""
        features: Count = 48
        """Frequencies of the gaussian encoding."""
        activation: Literal["relu", "softplus"] = "softplus"
        """Of density. Softplus cannot die, as a ReLU can."""
        precision: Precision = "auto"
        """Of the networks' products. auto is bfloat16 where the processor has it."""

    size: Tensor  # The networks see a point of the grid at corner + point * size.
    corner: Tensor

    def __init__(self, space: Space, settings: Any) -> None:
        super().__init__(space, settings)
        if settings.scale and settings.encoding not in ("gaussian", "hash"):
            raise RayloomError(
                "`scale=` is for `encoding='gaussian'` or hash. For positional, use `position_octaves=`."
            )
        self.fine = Network(settings)
        # A forward-facing scene's grid is its frustum with z linear in disparity. As a cube, that is appendix C's NDC.
        extent = torch.tensor(space.extent)
        self.register_buffer("size", 2 / (extent if space.kind == "forward" else torch.ones(3)))
        self.register_buffer("corner", -self.size * extent / 2)

    def field(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        return self.query(self.fine, points, directions)

    def density(self, points: Tensor) -> Tensor:
        return self._activated(in_blocks(self.fine, self.corner + points * self.size)[:, 0])

    def query(
        self, network: Network, points: Tensor, directions: Tensor, noise: Tensor | float = 0
    ) -> tuple[Tensor, Tensor]:
        raw = in_blocks(network, self.corner + points * self.size, directions)
        return self._activated(raw[:, 0] + noise), raw[:, 1:].sigmoid()

    def set_frequency_window(self, opening: float) -> None:
        for encoding in self.modules():
            if isinstance(encoding, FourierFeatures | HashFeatures):
                encoding.set_frequency_window(opening)

    def _activated(self, raw: Tensor) -> Tensor:
        """Density for one unit of the grid, from the networks' for one of their own."""
        density = raw.relu() if self.settings.activation == "relu" else 20 * functional.softplus(raw - 3)
        return density * self.size.min()


def paper(space: Space) -> dict[str, Any]:
    """Section 5.3 and appendix A, and the authors' configurations: for LLFF if the scene is real, else for Blender.

    They trained for 200,000 steps and 500,000. These differences from their code remain:

    - Rays are sampled within the scene's bounds, which are scaled to run from -1 to 1. For an object, `near=2` and
      `far=6` give the published interval instead.
    - Rays go through pixels' centres, and come from all photos at once. The first four steps have fewer rays.
    - The last sample stands for the rest of the interval, not for infinity. The outer two coarse weights count too.
    - Density's bias starts at 0.1, not 0, so that the ReLU cannot start dead.
    - Real scenes get exposure gains, and products may be in bfloat16 unless `precision='float32'`.
    """
    real = space.kind != "object"
    networks = {"depth": 8, "width": 256, "position_octaves": 10, "direction_octaves": 4, "activation": "relu"}
    sampling = {"coarse_samples": 64, "fine_samples": 128, "batch": (4096 if real else 1024) * (64 + 192)}
    descent = {"learning_rate": 5e-4, "decay": 0.1 ** (0.8 if real else 1), "beta2": 0.999, "epsilon": 1e-7}
    photos = {"noise": float(real), "random_background": False}
    later_ideas = {"skip": False, "cutoff": 0, "warm_up": 0, "focus": 0, "distortion": 0, "crowding": 0}
    return {**networks, **sampling, **descent, **photos, **later_ideas, "cells": 2**22}  # The grid is for `--skip`.


class Nerf(NerfField, FieldMethod):
    @dataclass(frozen=True)
    class Settings(NerfField.Settings, BackdropSettings, WindowSettings, FieldMethod.Settings):
        hierarchical: bool = True
        """A coarse network tells the fine one where to look. Without, one network takes the samples of both."""
        coarse_samples: Count = 8
        """Stratified samples on a ray, in training."""
        fine_samples: Count = 12
        """Further samples on a ray, drawn by the coarse network's weights."""
        near: Positive | None = None
        """With `skip=False`, where rays begin, in the input's units. By default, at the scene's bounds."""
        far: Positive | None = None
        """With `near=`, where rays end."""
        warm_up: Annotated[int, Field(ge=0)] = 50
        """Steps over which the learning rate rises."""
        decay: Annotated[float, Field(gt=0, le=1)] = 0.05
        """The last learning rate, as a share of the first."""
        beta2: Share = 0.99
        """Adam's."""
        epsilon: Positive = 1e-12
        """Adam's, for the gradient of the mean loss."""
        noise: Weight = 0.0
        """The deviation of the noise that training adds to density, before its activation."""
        cutoff: Share = 0.02
        batch: BatchSize = 2**14
        learning_rate: Positive = 0.005
        faintest: Positive = 0.015
        head_start: bool = False
        coarse_to_fine: Share = 0.3
        pose_wait: Share = 0.5  # Sooner, a field that is still blurred would spoil the rough poses.
        pose_rate: Positive = 1e-4  # A step has few rays for each photo.

    presets: ClassVar[dict[str, Preset]] = {"paper": paper}
    samples_in_a_piece, rays_at_once, stride = 4 * ROWS_AT_ONCE, 32768, 1

    def __init__(self, space: Space, settings: Settings) -> None:
        near, far = settings.near, settings.far
        if (near or far) and not (near and far and near < far and space.kind == "object"):
            raise RayloomError("`near=` and `far=` go together, the smaller first, and only for an object.")
        coarse = Network(settings) if settings.hierarchical else None
        super().__init__(space, settings)
        self.coarse = coarse
        rays = settings.batch / (2 * settings.coarse_samples + settings.fine_samples)
        self.adam = (0.9, settings.beta2, settings.epsilon * 3 * rays)  # Our loss is a sum, and the paper's a mean.
        self.backdrop = None if settings.random_background else space.background

    @classmethod
    def defaults(cls, space: Space, seconds: float) -> dict[str, Any]:
        """Waves no shorter than a few pixels, and a network that the time can train."""
        octaves = min(10, max(4, round(math.log2(1.5 / space.pixel_size))))
        chosen = {"position_octaves": octaves, "width": 128 if seconds >= 200 else 64}
        if space.kind == "object":
            return chosen
        against_floaters = {name: value for name, value in loss_defaults(space).items() if name != "huber"}
        return against_floaters | chosen | {"coarse_samples": 16, "fine_samples": 16, "samples": 192}

    # Sampling.

    def course(self, rays: Rays) -> Course:
        settings, scale = self.settings, self.space.scale
        if settings.near and not settings.skip:
            return between(rays, settings.near * scale, settings.far * scale)
        grid = self.march_grid()
        return through_cells(rays, grid._replace(step=1 / grid.resolution))

    def passes(self, course: Course, generator: torch.Generator | None = None) -> list[Trace]:
        """Section 5.2: the coarse pass, then the fine one. With a `generator` the samples are random."""
        coarse, fine, rays = self.settings.coarse_samples, self.settings.fine_samples, course.rays
        if self.marcher.masking:  # The few samples that training took of the occupied cells would now miss them.
            coarse, fine = max(coarse, 64), max(fine, 128)

        def trace(network: Network, places: Tensor) -> Trace:  # Equation 3.
            samples, spread = course.samples(places), self.settings.noise if generator else 0
            noise = spread and spread * torch.randn(len(samples.points), generator=generator, device=places.device)
            answer = self.query(network, self.points_of(rays, samples), rays.directions[samples.ray_indices], noise)
            return self.composite(rays, samples, *self.marcher.masked(samples.points, *answer))

        if self.coarse is None:
            return [trace(self.fine, stratified(len(rays.origins), 2 * coarse + fine, generator, self.device))]
        places = stratified(len(rays.origins), coarse, generator, self.device)  # Equation 2.
        first = trace(self.coarse, places)
        more = resampled(places, first.weights.detach().view_as(places), fine, generator)  # Equation 5.
        return [first, trace(self.fine, torch.cat([places, more], 1).sort().values)]

    def render_rays(self, rays: Rays) -> Rendered:
        if self.settings.skip:
            return self._rendered(rays)
        size = _DENSE_RAYS_AT_ONCE * (1 if rays.origins.is_cpu else 16)
        starts = range(0, max(1, len(rays.origins)), size)
        parts = [self._rendered(rays.pick(slice(start, start + size))) for start in starts]
        return Rendered(*map(torch.cat, zip(*parts, strict=True)))

    def _rendered(self, rays: Rays) -> Rendered:
        if not (self.settings.skip or self.settings.cutoff):  # The paper's way.
            course = self.course(rays)
            return Rendered(*map(course.for_all_rays, self.passes(course)[-1].rendered))
        # KiloNeRF's way (Reiser et al. 2021): even steps, front to back, with the fine network alone. A ray that
        # is terminated would have met more of the same surface, not the background, so it counts as opaque.
        rgb, alpha, disparity = self.trace(rays).rendered
        gain = torch.where(alpha >= 1 - self.settings.cutoff, 1 / alpha, 1)
        return Rendered(rgb * gain[:, None], alpha * gain, disparity * gain)

    # Training.

    def loss(self, batch: Batch) -> tuple[Tensor, Outcome]:
        """Equation 6: the squared error of both passes."""
        generator = batch.rays.generator()
        course, loss, queries = self.course(batch.rays), batch.targets.new_zeros(()), 0
        for trace in self.passes(course, generator):
            colours = Rendered(*map(course.for_all_rays, trace.rendered)).over(batch.backgrounds)
            loss = loss + functional.mse_loss(colours, batch.targets, reduction="sum")
            queries += len(trace.weights)
        return loss + self.penalty(trace), Outcome(colours.detach(), queries)

    def prepare(self, moment: Moment) -> None:
        super().prepare(moment)
        if self.settings.skip and self.settings.near and moment.step == 0:
            log.warning("`near=` and `far=` have no effect without `skip=False`.")
        if moment.step > _REFRESH_EVERY and moment.step % _REFRESH_EVERY == 0:
            self.marcher.refresh(self.density, moment.rng, min(1, moment.step / _PATIENT_STEPS) ** 2)

    def batch_samples(self, moment: Moment) -> float:
        return self.settings.batch

    def learning_rate(self, parameter: str, moment: Moment) -> float:
        warm = min(1, (moment.step + 1) / (self.settings.warm_up + 1))
        pace = _TABLE_PACE if parameter.endswith(".table") else 1
        return self.settings.learning_rate * pace * warm * self.settings.decay**moment.progress
