"""The method `splats`: its settings and schedule, and its pictures. `training/splats/` seeds and trains it."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rayloom.base.memory import Pool
from rayloom.base.settings import Positive, Share, Weight
from rayloom.geometry.cameras import Camera
from rayloom.geometry.harmonics import HARMONICS
from rayloom.geometry.lenses import pack_lenses
from rayloom.geometry.space import Space
from rayloom.methods.base import BaseMethod
from rayloom.methods.corrections.appearance import Appearance, relit
from rayloom.methods.corrections.exposure import Exposure
from rayloom.methods.corrections.poses import Poses
from rayloom.methods.splats.bundles import rasterised_rays
from rayloom.methods.splats.gaussians import ABSENT, chunked, columns, hide_filling
from rayloom.methods.splats.kernels.blending import Shading
from rayloom.methods.splats.kernels.descent import Rates
from rayloom.methods.splats.kernels.layout import LANES, OPACITY, ROWS, Viewport
from rayloom.methods.splats.kernels.learning import Loss
from rayloom.methods.splats.rasteriser import Rasteriser
from rayloom.rendering.frames import Frame, camera_rays
from rayloom.rendering.rays import Rays, Rendered

f32 = np.float32

DILATION = 0.3  # In square pixels, as in Kerbl et al. and the viewers that follow them.
BYTES_A_GAUSSIAN = 1500  # In training: itself and its state, twice while they are split or saved, and its splats.
_OUTLIER = 4  # With --wild, an error of so many times the usual one counts a quarter.
_PLAIN = np.eye(3, 4, 1, f32)


class Splats(BaseMethod):
    @dataclass(frozen=True)
    class Settings(Appearance.Settings, Exposure.Settings, Poses.Settings):
        gaussians: Annotated[int, Field(ge=16, le=2**26)] = 100_000
        """The most that densification makes."""
        seeded: Annotated[float, Field(gt=0, le=1)] = 0.8
        """The share of them that start on the NeRF's surfaces."""
        densify_until: Annotated[float, Field(gt=0, le=1)] = 0.6
        """The share of the budget after which none is split or pruned."""
        first_pixels: Positive = 0.26
        """Pixels in the first step, for each of those Gaussians. A step takes every n-th pixel of one photo."""
        last_pixels: Positive = 1.7
        """The same for the last step."""
        degree: Annotated[int, Field(ge=0, le=3)] = 3
        """Of the spherical harmonics."""
        learning_rate: Positive = 0.14
        """Of the means at first, as a share of each Gaussian's size."""
        scale_rate: Positive = 0.055
        """The learning rate of the scales' logarithms."""
        opacity_rate: Positive = 0.15
        """The learning rate of the opacities' logits."""
        rotation_rate: Positive = 0.022
        """The learning rate of the rotations, in radians."""
        colour_rate: Positive = 0.008
        """The learning rate of the constant harmonic."""
        harmonics_rate: Weight = 0.011
        """The learning rate of the view-dependent colour."""
        harmonics_decay: Share = 0.0
        """The share of the view-dependent colour that fades in a step. It keeps colours sane from unseen sides."""
        huber: Positive = 0.1
        """A colour error beyond this counts linearly."""
        structure: Weight = 0.1
        """The weight of SSIM's term for contrast and structure."""
        robustness: Weight = 0.0
        """Until densification ends, a colour error of 1 over this counts a quarter. One photo's occluder is then not
        painted onto the surfaces that the others show."""
        opacity_cost: Weight = 0.001
        """The penalty on opacity, which clears away Gaussians that add little."""
        dropout: Annotated[float, Field(ge=0, le=0.9)] = 0.0
        """The share of Gaussians that a step leaves out, so that none comes to rely on another in few photos."""
        thinnest: Weight = 0.1
        """The least standard deviation, in pixels of the nearest photo."""
        longest: Annotated[float, Field(ge=1)] = 8
        """Against needles: the most that the longest axis may be, as a multiple of the middle one or of a pixel."""
        negligible: Share = 0.004
        """A splat with less weight in a tile is rendered, but gets no gradient there."""
        pose_every: Annotated[int, Field(ge=1, le=64)] = 1

    chunks: Tensor  # In the field's frame, as `kernels.layout` has them.
    focal: Tensor  # Of a typical training photo, in pixels.
    near: Tensor  # A camera leaves out the Gaussians that are nearer, in the field's units.

    rays_at_once, preview_size = 2**17, 1024

    def __init__(self, space: Space, settings: Settings) -> None:
        super().__init__(space, settings)
        for name, value in {
            "chunks": torch.zeros(1, ROWS, LANES),
            "focal": torch.ones(()),
            "near": torch.ones(()),
        }.items():
            self.register_buffer(name, value)
        self._rasterisers = Pool(Rasteriser)

    def make_room(self, stored: Mapping[str, np.ndarray]) -> None:
        if (chunks := stored.get("chunks")) is None or chunks.ndim != 3 or not len(chunks):
            raise ValueError("it holds no Gaussians")
        if not all(name in stored and (stored[name] > 0).all() for name in ("focal", "near")):
            raise ValueError("its focal length and its near plane must be positive")
        self.chunks = torch.empty(len(chunks), ROWS, LANES)

    def take(self, table: np.ndarray, focal: float, near: float) -> None:
        """Hold these Gaussians. Neighbours in the table should be neighbours in space, for speed."""
        self.chunks = torch.from_numpy(hide_filling(chunked(table), len(table)))
        self.focal, self.near = (torch.tensor(number, dtype=torch.float32) for number in (focal, near))

    def describe(self) -> dict[str, Any]:
        return {"gaussians": int((columns(self.chunks.numpy(), OPACITY) > ABSENT).sum())}

    def count_channels(self) -> int:
        return 3

    def set_frequency_window(self, opening: float) -> None:
        """The NeRF before it has brought the poses near, so all detail is shown from the start."""

    # Rendering.

    def viewport(self, lens: np.ndarray, *, filtered: bool = False) -> Viewport:
        """Splats are dilated by the same angle at any size of picture, so a larger one shows no gaps.

        If `filtered`, a smaller picture's splats are widened to its pixels too, so that they do not shimmer.
        """
        fx, fy, cx, cy, width, height = lens[["fx", "fy", "cx", "cy", "width", "height"]][0].item()
        dilation = DILATION * fx * fy / float(self.focal) ** 2
        limit = max(1, 1.5 * max(cx, width - cx) / fx, 1.5 * max(cy, height - cy) / fy)
        sizes = map(f32, (dilation, filtered * max(0, DILATION - dilation), float(self.near), limit, 0))
        return Viewport(*sizes, False, HARMONICS, f32(0))  # type: ignore[call-arg, arg-type]

    def shading(self, background: Any, embedding: Tensor | None = None) -> Shading:
        return Shading(
            tuple(map(f32, background)), _PLAIN if embedding is None else _PLAIN + embedding.detach().numpy()
        )

    @contextmanager
    def _projected(self, camera: Camera) -> Iterator[tuple[Rasteriser, Shading]]:
        lens, embeddings = pack_lenses([camera.moved(self.space.field_from_world)]), self.appearance_embeddings()
        with self._rasterisers.borrowed() as rasteriser:
            rasteriser.project(self.chunks.numpy(), lens, self.viewport(lens, filtered=True))
            yield rasteriser, self.shading(self.space.background, None if embeddings is None else embeddings[0])

    def render_rgb(self, camera: Camera) -> np.ndarray:
        with self._projected(camera) as (rasteriser, shading):
            return rasteriser.draw_rgb(shading)

    def render_camera(self, camera: Camera) -> Frame:
        with self._projected(camera) as (rasteriser, shading):
            rgb, alpha, disparity = rasteriser.draw(shading, self.space.scale)
        if camera.projection == "fisheye":  # From distance to depth.
            directions = camera_rays(camera.posed(np.eye(4)), np.eye(4)).directions
            disparity = disparity / directions[:, 2].numpy().reshape(alpha.shape)
        return Frame(rgb, alpha, disparity)

    def render_rays(self, rays: Rays) -> Rendered:
        rendered = rasterised_rays(rays, self._draw_rays)
        if (embedding := self.appearance_embeddings()) is None:
            return rendered
        return rendered._replace(rgb=relit(embedding, rendered.rgb, rendered.alpha))

    def _draw_rays(self, camera: Camera, rays: np.ndarray) -> np.ndarray:
        lens = pack_lenses([camera])
        with self._rasterisers.borrowed() as rasteriser:
            rasteriser.project(self.chunks.numpy(), lens, self.viewport(lens)._replace(slack=f32(0.5), radial=True))
            return rasteriser.draw_rays(rays)

    # The schedule.

    def pixels_at(self, progress: float) -> float:
        """Few at first, for many quick steps."""
        settings = self.settings
        return settings.gaussians * settings.first_pixels * (settings.last_pixels / settings.first_pixels) ** progress

    def gaussians_at(self, progress: float) -> int:
        """The last densifications only replace those that were pruned."""
        settings = self.settings
        grown = min(1, progress / settings.densify_until / 0.8)
        return round(settings.gaussians * (settings.seeded + (1 - settings.seeded) * grown))

    def harmonics_at(self, progress: float) -> int:
        return (1 + min(self.settings.degree, int(12 * progress))) ** 2

    def loss_at(self, progress: float, usual_error: float) -> Loss:
        settings = self.settings
        early = progress < settings.densify_until
        robustness = max(settings.wild / (_OUTLIER * usual_error), early * settings.robustness)
        return Loss(*map(f32, (settings.huber, settings.structure, robustness**2, settings.negligible)))

    def rates_at(self, progress: float, focal: float) -> Rates:
        settings, late = self.settings, min(1, 0.05 + (1 - progress) / 0.28)
        mean, shape = (
            settings.learning_rate * 0.1**progress,
            (settings.scale_rate, settings.opacity_rate, settings.rotation_rate),
        )
        rates = (
            late * rate
            for rate in (mean, *shape, settings.colour_rate, settings.harmonics_rate, settings.harmonics_decay)
        )
        bounds = math.log(max(settings.thinnest, 1e-4)), math.log(settings.longest)
        return Rates(*map(f32, (*rates, settings.opacity_cost, focal, *bounds)))
