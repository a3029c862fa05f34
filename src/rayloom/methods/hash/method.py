"""The default method: a hash grid (Müller et al. 2022) with SNeRG's deferred shading (Hedman et al. 2021).

A tiny network turns grid features into density, diffuse colour and four features, none of which depends on the
direction. They are composited, and a second network adds each *ray's* view-dependent colour. That is what makes the
method fast on a CPU, and what lets it be baked into eight 8-bit channels.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rayloom.base.settings import Positive, Weight
from rayloom.devices.computing import torch_threads
from rayloom.devices.launching import for_each
from rayloom.fields.base import RadianceField
from rayloom.fields.groups import Group
from rayloom.fields.hashgrid import HashGrid
from rayloom.fields.networks import TinyNetwork
from rayloom.fields.window import grid_window
from rayloom.geometry.harmonics import HARMONICS, harmonics
from rayloom.geometry.space import Space
from rayloom.kernels.fused import CHANNELS, LOGIT_LIMIT, OPAQUE_OPTICAL_DEPTH
from rayloom.kernels.gpu_tracing import expand_directions
from rayloom.methods.base import Method
from rayloom.methods.corrections.appearance import Appearance
from rayloom.methods.corrections.poses import Poses
from rayloom.methods.fusion import LOSS_HOOKS, RENDER_HOOKS, Composition, inherits
from rayloom.methods.hash import gpu as hash_gpu
from rayloom.methods.hash.defaults import hash_defaults
from rayloom.methods.hash.fused import FusedPath
from rayloom.methods.schedules import linear_decay
from rayloom.methods.steps import Batch, Moment, Outcome
from rayloom.rendering.marcher import Cells
from rayloom.rendering.rays import Rays, Rendered

_LEAST_RATE_IN_FLOAT16 = 0.005

Width = Annotated[int, Field(ge=8, le=256, multiple_of=8)]
Resolution = Annotated[int, Field(ge=1, le=16384)]


def deferred_shading(shader: TinyNetwork, sums: Tensor, alpha: Tensor, directions: Tensor) -> Tensor:
    """Each ray's composited diffuse colour, plus the specular colour that `shader` makes of its sums and direction."""
    alpha = alpha[:, None]
    centred = 4 * torch.cat([alpha, sums], 1) - 2 * alpha
    specular = shader(torch.cat([centred, _harmonics(directions)], 1))
    return sums[:, :3] + alpha * specular[:, :3]


def _harmonics(directions: Tensor) -> Tensor:
    if directions.is_cpu or directions.requires_grad:
        return torch.stack(harmonics(*directions.T.contiguous())).T
    terms = directions.new_empty(len(directions), HARMONICS)  # One launch in place of sixty.
    for_each(len(directions), expand_directions, directions, terms)
    return terms


def jittered(rays: Rays, angle: float) -> Rays:
    """The rays, each turned by up to half of `angle` along every axis."""
    with torch_threads(1):  # PyTorch's other threads would go on to spin on the kernels' cores.
        noise = torch.rand(rays.directions.shape).to(rays.directions) - 0.5
        return rays._replace(directions=torch.nn.functional.normalize(rays.directions + angle * noise))


def density_from(exponent: Tensor, step: float) -> Tensor:
    density = exponent.detach().clamp(-LOGIT_LIMIT, LOGIT_LIMIT).exp()
    if exponent.requires_grad:  # The slope of exp, but no steeper than at a sample that is opaque already.
        density = density + density.clamp(max=OPAQUE_OPTICAL_DEPTH / step) * (exponent - exponent.detach())
    return density


class HashField(RadianceField):
    @dataclass(frozen=True)
    class Settings:
        levels: Annotated[int, Field(ge=2, le=16, multiple_of=2)] = 8
        """Of the multiresolution hash grid."""
        coarsest: Resolution = 24
        """Cells along the longest side of the first level."""
        finest: Resolution = 600
        """Cells along the longest side of the last level."""
        table_bits: Annotated[int, Field(ge=8, le=24)] = 17
        """A level has at most 2^this entries."""
        width: Width = 32
        """Of the hidden layer that every sample passes through."""
        shader_width: Width = 32
        """Of the two hidden layers that every ray passes through."""
        fused: bool = True
        """Run in fused kernels. Without, PyTorch gives the same results more slowly."""

    def __init__(self, space: Space, settings: Any) -> None:
        super().__init__(space, settings)
        resolutions = np.geomspace(settings.coarsest, settings.finest, settings.levels).round().tolist()
        self.grid = HashGrid(space.extent, resolutions, 2**settings.table_bits)
        self.decoder = TinyNetwork(self.grid.width, settings.width, CHANNELS, rounded=True)
        self.shader = TinyNetwork(CHANNELS + HARMONICS, settings.shader_width, settings.shader_width, CHANNELS)
        torch.nn.init.zeros_(self.shader.weights[-1])  # It starts without view dependence.
        self.window: Tensor | None = None  # A weight for each of the grid's features, while detail is held back.
        self.stock_modules = self.grid, self.decoder, self.shader  # A subclass may put others in their place.
        self._bind_kernels()

    def _bind_kernels(self) -> None:
        self._kernels = FusedPath(*self.stock_modules) if self.settings.fused and self.grid.table.is_cpu else None
        self._pass_window()

    def _pass_window(self) -> None:
        if self._kernels:
            self._kernels.window = None if self.window is None else self.window.numpy()[:, None]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The kernels have views of the tensors that this replaces."""
        super()._apply(fn, recurse)
        self._bind_kernels()
        return self

    @property
    def _fusable(self) -> bool:
        return self.settings.fused and self.stock_modules == (self.grid, self.decoder, self.shader)

    def field(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        features = self.grid(points)
        logits = self.decoder(features if self.window is None else features * self.window)
        return density_from(logits[:, 0].contiguous(), self.step_length()), logits.sigmoid()[:, 1:]

    def density(self, points: Tensor) -> Tensor:
        if self._kernels and self._fusable and not torch.is_grad_enabled() and inherits(self, HashField, ("field",)):
            return self._kernels.density(points)
        return super().density(points)

    def shade(self, sums: Tensor, alpha: Tensor, directions: Tensor) -> Tensor:
        return deferred_shading(self.shader, sums, alpha, directions)

    def set_frequency_window(self, opening: float) -> None:
        self.window = grid_window(opening, self.settings.levels).to(self.device) if opening < 1 else None
        self._pass_window()


@dataclass(frozen=True)
class TableSettings:
    """How a `HashField` is stepped. `learning_rate` is its table's."""

    network_rate: Positive = 0.01
    """The networks' learning rate. `learning_rate=` is the hash table's."""
    decay: Weight = 0.02
    """The hash table's weight decay."""
    variation: Weight = 0.0
    """The penalty on the hash table's total variation, which smooths what few photos leave open."""
    soap: bool = False
    """On a CPU, step the networks by SOAP, not Adam."""
    half_table: bool = False
    """On a CPU, train the table in float16, unless its steps would be lost in the rounding."""


def hash_groups(field: HashField, settings: Any) -> list[Group]:
    half = settings.half_table and settings.learning_rate >= _LEAST_RATE_IN_FLOAT16
    grid, *networks = field.stock_modules
    matrices = [matrix for network in networks for matrix in network.parameters()]
    table = Group("table", [grid.table], grid, settings.decay, half, settings.variation)
    return [table, Group("soap" if settings.soap else "adam", matrices)]


def hash_rate(settings: Any, parameter: str, moment: Moment) -> float:
    share = 1 if parameter == "grid.table" else settings.network_rate / settings.learning_rate
    return share * linear_decay(settings.learning_rate, moment)


class Hash(HashField, Method):
    @dataclass(frozen=True)
    class Settings(TableSettings, HashField.Settings, Method.Settings):
        learning_rate: Positive = 0.03
        cells: Cells = 2**21
        jitter: Weight = 0.0
        """Training rays are turned at random within this angle, in radians, so that no single pixel is learnt."""
        teacher: Annotated[float, Field(ge=0, le=0.4)] = 0.0
        """The budget's share, up to 0.4, for Gaussians that teach the field. 0 is none; few forward photos get 0.25."""

    adam = 0.9, 0.98, 1e-12
    samples_in_a_piece, rays_at_once, preview_size, stride = 2**16, 16384, 1024, 4

    def __init__(self, space: Space, settings: Settings) -> None:
        super().__init__(space, settings)
        self._on_gpu = hash_gpu.Learner()

    @classmethod
    def defaults(cls, space: Space, seconds: float) -> dict[str, Any]:
        return hash_defaults(space, seconds)

    def parameter_groups(self) -> list[Group]:
        return hash_groups(self, self.settings)

    def learning_rate(self, parameter: str, moment: Moment) -> float:
        return hash_rate(self.settings, parameter, moment)

    def render_rays(self, rays: Rays) -> Rendered:
        if torch.is_grad_enabled() or self.marcher.masking or not (self._fusable and _FUSED_FRAME.matches(self)):
            return super().render_rays(rays)
        if not self._kernels:
            return hash_gpu.render(self, rays)
        embeddings = self.appearance_embeddings(rays.photos)
        return self._kernels.render(rays, self.march_grid(), self.settings.cutoff, embeddings)

    def learn(self, batch: Batch) -> Outcome:
        if angle := self.settings.jitter:
            batch = batch._replace(rays=jittered(batch.rays, angle))
        return super().learn(batch)

    def backward(self, batch: Batch) -> Outcome:
        if not (self._fusable and _FUSED_STEP.matches(self)):
            return super().backward(batch)
        if not self._kernels:
            return self._on_gpu.backward(self, batch) if len(batch.targets) else super().backward(batch)
        settings = replace(self.settings, distortion=self.penalty_ramp * self.settings.distortion)
        poses: Any = self.photo_corrections.get("poses")
        embeddings = self.appearance_embeddings(batch.rays.photos)
        return self._kernels.backward(batch, self.march_grid(), settings, poses, embeddings)


_FUSED_FRAME = Composition(Hash, RENDER_HOOKS, (Poses, Appearance))
_FUSED_STEP = Composition(Hash, LOSS_HOOKS, (Poses, Appearance))
