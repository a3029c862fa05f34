"""The default method: a hash grid (Müller et al. 2022) with SNeRG's deferred shading (Hedman et al. 2021).

A tiny network turns grid features into density, diffuse colour and four features, none of which depends on the
direction. They are composited, and a second network adds each *ray's* gloss. That is what makes the method fast on a
CPU, and what lets it be baked into eight 8-bit channels.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rayloom.devices.launching import for_each
from rayloom.fields.hashgrid import HashGrid
from rayloom.fields.networks import TinyNetwork
from rayloom.fields.window import grid_window
from rayloom.geometry.harmonics import HARMONICS, harmonics
from rayloom.geometry.space import Space
from rayloom.kernels.fused import CHANNELS, LOGIT_LIMIT, THICKEST
from rayloom.kernels.gpu_tracing import expand_directions
from rayloom.methods import hash_gpu
from rayloom.methods.base import Batch, Method, Moment, Outcome, Positive, Weight
from rayloom.methods.hash_defaults import hash_defaults
from rayloom.methods.hash_fused import FusedPath
from rayloom.rendering.rays import Rays, Rendered

_LEAST_RATE_IN_FLOAT16 = 0.005

Width = Annotated[int, Field(ge=8, le=256, multiple_of=8)]
Resolution = Annotated[int, Field(ge=1, le=16384)]


def deferred_shading(shader: TinyNetwork, sums: Tensor, alpha: Tensor, directions: Tensor) -> Tensor:
    """Each ray's composited diffuse colour, plus the gloss that `shader` makes of its sums and its direction."""
    alpha = alpha[:, None]
    centred = 4 * torch.cat([alpha, sums], 1) - 2 * alpha
    gloss = shader(torch.cat([centred, _harmonics(directions)], 1))
    return sums[:, :3] + alpha * gloss[:, :3]


def _harmonics(directions: Tensor) -> Tensor:
    if directions.is_cpu or directions.requires_grad:
        return torch.stack(harmonics(*directions.T.contiguous())).T
    terms = directions.new_empty(len(directions), HARMONICS)  # One launch in place of sixty.
    for_each(len(directions), expand_directions, directions, terms)
    return terms


def density_from(exponent: Tensor, step: float) -> Tensor:
    density = exponent.detach().clamp(-LOGIT_LIMIT, LOGIT_LIMIT).exp()
    if exponent.requires_grad:  # The slope of exp, but no steeper than at a sample that is opaque already.
        density = density + density.clamp(max=THICKEST / step) * (exponent - exponent.detach())
    return density


class Hash(Method):
    @dataclass(frozen=True)
    class Settings(Method.Settings):
        learning_rate: Positive = 0.03
        network_rate: Positive = 0.01  # `learning_rate` is the table's.
        decay: Weight = 0.02  # Of the table.
        cells: Annotated[int, Field(ge=64, le=2**27)] = 2**21
        levels: Annotated[int, Field(ge=2, le=16, multiple_of=2)] = 8
        coarsest: Resolution = 24  # Cells along the grid's longest side.
        finest: Resolution = 600
        table_bits: Annotated[int, Field(ge=8, le=24)] = 17  # A level has at most 2^this entries.
        width: Width = 32  # Of the hidden layer that every sample passes through.
        shader_width: Width = 32
        soap: bool = False  # Step the networks by SOAP, not Adam.
        half_table: bool = False  # Train the table in float16, unless its steps would be lost in the rounding.
        fused: bool = True  # False takes the general path, which gives the same results more slowly.

    adam = 0.9, 0.98, 1e-12
    samples_in_a_piece, rays_at_once, preview_size, stride = 2**16, 16384, 1024, 4

    def __init__(self, space: Space, settings: Settings) -> None:
        super().__init__(space, settings)
        resolutions = np.geomspace(settings.coarsest, settings.finest, settings.levels).round().tolist()
        self.grid = HashGrid(space.extent, resolutions, 2**settings.table_bits, settings.decay)
        self.decoder = TinyNetwork(self.grid.width, settings.width, CHANNELS, rounded=True)
        self.shader = TinyNetwork(CHANNELS + HARMONICS, settings.shader_width, settings.shader_width, CHANNELS)
        torch.nn.init.zeros_(self.shader.weights[-1])  # No gloss until the photos ask for it.
        self.grid.halved = settings.half_table and settings.learning_rate >= _LEAST_RATE_IN_FLOAT16
        self.decoder.soap = self.shader.soap = settings.soap
        self.window: Tensor | None = None  # A weight for each of the grid's features, while detail is held back.
        self._choose_path()

    def _choose_path(self) -> None:
        fused, on_cpu = self.settings.fused, self.grid.table.is_cpu
        self._fused = FusedPath(self.grid, self.decoder, self.shader) if fused and on_cpu else None
        if self._fused and self.window is not None:
            self._fused.window = self.window.numpy()[:, None]
        self._on_gpu = hash_gpu.Learner() if fused and not on_cpu else None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The fused path has views of the tensors that this replaces."""
        super()._apply(fn, recurse)
        self._choose_path()
        return self

    @classmethod
    def defaults(cls, space: Space, seconds: float) -> dict[str, Any]:
        return hash_defaults(space, seconds)

    def field(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        features = self.grid(points)
        logits = self.decoder(features if self.window is None else features * self.window)
        return density_from(logits[:, 0].contiguous(), float(self.lattice().step)), logits.sigmoid()[:, 1:]

    def shade(self, sums: Tensor, alpha: Tensor, directions: Tensor) -> Tensor:
        return deferred_shading(self.shader, sums, alpha, directions)

    def open_up(self, opening: float) -> None:
        weights = grid_window(opening, self.settings.levels)
        self.window = weights.to(self.grid.table.device) if opening < 1 else None
        if self._fused:
            self._fused.window = weights.numpy()[:, None] if opening < 1 else None

    def learning_rate(self, parameter: str, moment: Moment) -> float:
        share = 1 if parameter == "grid.table" else self.settings.network_rate / self.settings.learning_rate
        return share * super().learning_rate(parameter, moment)

    def density(self, points: Tensor) -> Tensor:
        return self._fused.density(points) if self._fused else super().density(points)

    def render_rays(self, rays: Rays) -> Rendered:
        plain = not (torch.is_grad_enabled() or self.fenced)
        if self._fused and plain:
            return self._fused.render(rays, self.lattice(), self.settings.cutoff, self.lights(rays.photos))
        return hash_gpu.render(self, rays) if self._on_gpu and plain else super().render_rays(rays)

    def backward(self, batch: Batch) -> Outcome:
        if self._on_gpu and len(batch.targets):
            return self._on_gpu.backward(self, batch)
        if not self._fused:
            return super().backward(batch)
        settings = replace(self.settings, distortion=self.maturity * self.settings.distortion)
        return self._fused.backward(batch, self.lattice(), settings, self.poses, self.lights(batch.rays.photos))
