"""The default method: a hash grid (Müller et al. 2022) with SNeRG's deferred shading (Hedman et al. 2021).

A tiny network turns grid features into density, diffuse colour and four features, none of which depends on the
direction. They are composited, and a second network adds each *ray's* gloss. That is what makes the method fast on a
CPU, and what lets it be baked into eight 8-bit channels.
"""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rayloom.fields.hashgrid import HashGrid
from rayloom.fields.networks import TinyNetwork
from rayloom.geometry.harmonics import HARMONICS, harmonics
from rayloom.geometry.space import Space
from rayloom.kernels.fused import CHANNELS, LOGIT_LIMIT, THICKEST
from rayloom.methods.base import Batch, Method, Moment, Outcome, Positive, Weight
from rayloom.methods.hash_fused import FusedPath
from rayloom.rendering.rays import Rays, Rendered

Width = Annotated[int, Field(ge=8, le=256, multiple_of=8)]
Resolution = Annotated[int, Field(ge=1, le=16384)]


class Hash(Method):
    @dataclass(frozen=True)
    class Settings(Method.Settings):
        learning_rate: Positive = 0.03
        network_rate: Positive = 0.01
        decay: Weight = 0.02
        cells: Annotated[int, Field(ge=64, le=2**27)] = 2**21
        levels: Annotated[int, Field(ge=2, le=16, multiple_of=2)] = 8
        coarsest: Resolution = 24  # Cells along the grid's longest side.
        finest: Resolution = 600
        table_bits: Annotated[int, Field(ge=8, le=24)] = 17  # A level has at most 2^this entries.
        width: Width = 32
        shader_width: Width = 32
        fused: bool = True  # False takes the general path, which gives the same results more slowly.

    rays_at_once, preview_size = 16384, 1024

    def __init__(self, space: Space, settings: Settings) -> None:
        super().__init__(space, settings)
        resolutions = np.geomspace(settings.coarsest, settings.finest, settings.levels).round().tolist()
        self.grid = HashGrid(space.extent, resolutions, 2**settings.table_bits, settings.decay)
        self.decoder = TinyNetwork(self.grid.width, settings.width, CHANNELS)
        self.shader = TinyNetwork(CHANNELS + HARMONICS, settings.shader_width, settings.shader_width, CHANNELS)
        torch.nn.init.zeros_(self.shader.weights[-1])  # No gloss until the photos ask for it.
        self._fused = FusedPath(self.grid, self.decoder, self.shader) if settings.fused else None

    @classmethod
    def defaults(cls, space: Space, seconds: float) -> dict[str, Any]:
        finest = 0.95 / space.pixel_size
        if space.kind != "object":
            return dict(
                finest=round(finest),
                samples=round(finest / 3),
                table_bits=18,
                faintest=0.03,
                distortion=0.02,
                batch=32768,
                focus=0.5,
            )
        return dict(
            finest=round(finest),
            samples=max(96, round(finest / 2.25)),
            table_bits=18,
            faintest=0.03,
            distortion=0.02,
            batch=32768,
            focus=0.7,
        )

    def field(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.decoder(self.grid(points))
        density = logits[:, 0].detach().clamp(-LOGIT_LIMIT, LOGIT_LIMIT).exp()
        if logits.requires_grad:  # The slope of exp, but no steeper than at a sample that is opaque already.
            slope = density.clamp(max=THICKEST / float(self.lattice().step))
            density = density + slope * (logits[:, 0] - logits[:, 0].detach())
        return density, logits.sigmoid()[:, 1:]

    def shade(self, sums: Tensor, alpha: Tensor, directions: Tensor) -> Tensor:
        alpha = alpha[:, None]
        centred = 4 * torch.cat([alpha, sums], 1) - 2 * alpha
        gloss = self.shader(torch.cat([centred, torch.stack(harmonics(*directions.T), 1)], 1))
        return sums[:, :3] + alpha * gloss[:, :3]

    def prepare(self, moment: Moment) -> None:
        import dataclasses

        from rayloom.methods.base import X

        self.s0 = getattr(self, "s0", self.settings)
        if X["dramp"]:
            self.settings = dataclasses.replace(
                self.s0, distortion=self.s0.distortion * min(1, moment.progress / X["dramp"])
            )
        super().prepare(moment)
        levels = self.settings.levels
        self.grid.learning = min(
            levels, int(levels / 2 * (1 + moment.progress / (X["ctf"] + 1e-9)) + 1e-3) + (X["ctf"] == 0) * levels
        )

    def learning_rate(self, parameter: str, moment: Moment) -> float:
        share = 1 if parameter == "grid.table" else self.settings.network_rate / self.settings.learning_rate
        return share * super().learning_rate(parameter, moment)

    def density(self, points: Tensor) -> Tensor:
        return self._fused.density(points) if self._fused else super().density(points)

    def render_rays(self, rays: Rays) -> Rendered:
        if self._fused and not torch.is_grad_enabled():
            return self._fused.render(rays, self.lattice(), self.settings.cutoff)
        return super().render_rays(rays)

    def backward(self, batch: Batch) -> Outcome:
        return self._fused.backward(batch, self.lattice(), self.settings) if self._fused else super().backward(batch)
