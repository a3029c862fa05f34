"""From a NeRF-VAE or a ShaRF to one instance's field."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw

from rayloom.geometry.cameras import Camera
from rayloom.methods.hash.method import Hash
from rayloom.rendering.frames import render_frame
from rayloom.rendering.paths import fitted, spread_out
from rayloom.research.priors.latent.conditional import Conditional
from rayloom.research.priors.latent.posed import Posed
from rayloom.research.priors.latent.sharf import Sharf
from rayloom.research.priors.latent.vae import Posterior, Vae
from rayloom.research.priors.meta import Rng
from rayloom.research.priors.starts.fields import FieldStart
from rayloom.research.priors.stored import Prior

_DRAWS, _GIVEN, _AROUND, _SIDE = 8, 2, 4, 96
_DARKEST = 48  # The deviation that is drawn black, in levels of 255.


class Inferred(NamedTuple):
    field: Hash
    uncertainty: Callable[[], np.ndarray] | None = None  # Draws the picture.


@torch.no_grad()
def inferred(prior: Prior, start: FieldStart, instance: Posed, looks: Posed | None, sample: bool, rng: Rng) -> Inferred:
    """ShaRF may give it another's `looks`. NeRF-VAE may give a `sample` of the posterior in place of its mean."""
    model, pacing = _copy_of(prior), prior.record.recipe
    if isinstance(model, Vae):
        posterior = model.infer(instance, pacing, rng)
        cameras = instance.photos.cameras, list(start.capture.train.values())
        field = _field_of(model, posterior.drawn(rng) if sample else posterior.mean, start)
        return Inferred(field, partial(_uncertainty_picture, model, posterior, *cameras, rng))
    assert isinstance(model, Sharf)
    latent = model.search(instance, pacing, rng)
    if looks and isinstance(other := _copy_of(prior), Sharf):
        latent[:, 1] = other.search(looks, pacing, rng)[:, 1]
    return Inferred(_field_of(model, latent, start))


@torch.no_grad()
def sampled(prior: Prior, start: FieldStart, rng: Rng) -> Hash:
    model = _copy_of(prior)
    return _field_of(model, model.sampled(rng), start)


@torch.no_grad()
def drawn_views(model: Vae, posterior: Posterior, cameras: Sequence[Camera], count: int, rng: Rng) -> np.ndarray:
    """(count, cameras, height, width, 3): so many samples of the posterior, each from all the cameras."""

    def views() -> list[np.ndarray]:
        with model.applying(model.decode(posterior.drawn(rng))) as field:
            return [render_frame(field, camera).rgb for camera in cameras]

    return np.array([views() for _ in range(count)])


def _uncertainty_picture(
    model: Vae, posterior: Posterior, given: Sequence[Camera], around: Sequence[Camera], rng: Rng
) -> np.ndarray:
    """A column for each camera. The rows are two samples, the mean of all, and how much they differ."""
    columns = {
        f"{name} {number}": fitted(cameras[index], _SIDE, _SIDE)
        for name, cameras, most in (("given", given, _GIVEN), ("around", around, _AROUND))
        for number, index in enumerate(spread_out(cameras, min(most, len(cameras))), 1)
    }
    views = drawn_views(model, posterior, list(columns.values()), _DRAWS, rng)
    spread = np.sqrt(views.var(0).mean(-1, keepdims=True)).repeat(3, -1)
    rows = {"sample": views[0], "another": views[1], "mean": views.mean(0), "spread": 255 - 255 * spread / _DARKEST}
    tiles = np.vstack([np.hstack(row) for row in rows.values()]).clip(0, 255).astype(np.uint8)
    sheet = Image.fromarray(np.pad(tiles, [(16, 0), (48, 0), (0, 0)], constant_values=255))
    pen = ImageDraw.Draw(sheet)
    for x, heading in enumerate(columns):
        pen.text((48 + (x + 0.3) * _SIDE, 2), heading, "black")
    for y, heading in enumerate(rows):
        pen.text((4, 16 + (y + 0.45) * _SIDE), heading, "black")
    return np.asarray(sheet)


def _copy_of(prior: Prior) -> Conditional:
    model = prior.record.module()
    assert isinstance(model, Conditional)
    model.load_state_dict(prior.module.state_dict())
    return model


def _field_of(model: Conditional, latent: torch.Tensor, start: FieldStart) -> Hash:
    own = start.module()
    with model.applying(model.decode(latent)) as field:
        own.load_state_dict(field.state_dict())
    return own
