"""Evening out exposure and white balance between photos, so that the field need not explain them with floaters.

Each photo has a gain for each channel: the ratio of its pixels' sum to that of what was rendered for them. Training
divides it out. The gains average to 1, so new views, test views among them, get the capture's typical exposure.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from rayloom.kernels.pixels import CLIPPED, sum_pixels
from rayloom.methods.corrections.base import Corrected, Correction
from rayloom.methods.steps import Draw
from rayloom.rendering.model import Capture

_NOISE = 0.035  # Gains that spread no further than this come from reflections and sampling, and are not applied.
_PRIOR = 10.0  # As if so much light had been seen to match, which keeps a rarely drawn photo near 1.


class Exposure(Correction):
    @dataclass(frozen=True)
    class Settings:
        pass

    gains: Tensor
    sums: Tensor  # (photos, 2, 3): of the photo's own pixels, and of the renders.

    def __init__(self, photos: int) -> None:
        super().__init__()
        self.register_buffer("gains", torch.ones(photos, 3), persistent=False)
        self.register_buffer("sums", torch.zeros(photos, 2, 3, dtype=torch.float64), persistent=False)

    @classmethod
    def create(cls, method: Corrected, capture: Capture) -> Self | None:
        """An object's pixels are partly background, which has no exposure. Appearance embeddings include it."""
        return None if method.space.kind == "object" or method.settings.wild else cls(len(capture.train))

    def correct(self, draw: Draw) -> None:
        if draw.new_pass:
            self.estimate()
        rays, targets, _ = draw.batch
        assert rays.photos is not None
        if targets.is_cpu:  # NumPy wakes no threads.
            targets.numpy()[:] /= self.gains.numpy().take(rays.photos.numpy(), 0)
        else:
            targets /= self.gains[rays.photos].where(_unmasked(draw), 1)

    def observe(self, draw: Draw, colours: Tensor) -> None:
        rays, targets, _ = draw.batch
        assert rays.photos is not None
        if not targets.is_cpu:
            pixels = targets * self.gains[rays.photos]
            counted = _unmasked(draw) & (pixels < CLIPPED)
            self.sums.index_add_(0, rays.photos, (torch.stack([pixels, colours], 1) * counted[:, None]).double())
        elif len(colours):
            sum_pixels(*(part.numpy() for part in (rays.photos, self.gains, targets, colours, self.sums)))

    def estimate(self) -> None:
        """Estimate the gains anew, and let the evidence fade."""
        own, rendered = (self.sums.clamp(min=0) + _PRIOR).log().unbind(1)
        logs = own - rendered - (own - rendered).mean(0)
        needed = (1 - _NOISE**2 / (logs.square().mean() + 1e-12)).clamp(min=0)
        self.gains.copy_((needed * logs).exp())
        self.sums.mul_(0.5)

    def training_state(self) -> dict[str, Tensor]:
        return {"gains": self.gains, "sums": self.sums}


def _unmasked(draw: Draw) -> Tensor:
    """(n, 1). A GPU's batch keeps the rays of masked pixels, with empty windows."""
    assert draw.batch.rays.windows is not None
    return draw.batch.rays.windows[:, 1:] > 0
