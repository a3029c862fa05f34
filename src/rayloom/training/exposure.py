"""Evening out exposure and white balance between photos, so that the field need not explain them with floaters.

Each photo has a gain for each channel: the ratio of its pixels' sum to that of what was rendered for them. Training
divides it out. The gains average to 1, so new views, test views among them, get the capture's typical exposure.
"""

import numpy as np
import torch
from torch import Tensor

from rayloom.kernels.pixels import sum_light

_NOISE = 0.035  # Gains that spread no further than this come from gloss and sampling, and are not applied.
_PRIOR = 10.0  # As if so much light had been seen to match, which keeps a rarely drawn photo near 1.


class Exposure:
    def __init__(self, photos: int) -> None:
        self.gains = np.ones((photos, 3), np.float32)
        self.sums = np.zeros((photos, 2, 3))  # Of the photo's own pixels, and of the renders.

    def correct(self, photos: np.ndarray, pixels: np.ndarray) -> None:
        pixels /= self.gains.take(photos, 0)

    def note(self, photos: np.ndarray, corrected: np.ndarray, rendered: np.ndarray) -> None:
        sum_light(photos, self.gains, corrected, rendered, self.sums)

    def settle(self) -> None:
        settle(torch.from_numpy(self.gains), torch.from_numpy(self.sums))


def settle(gains: Tensor, sums: Tensor) -> None:
    """Estimate the gains anew, and let the evidence fade."""
    own, rendered = (sums.clamp(min=0) + _PRIOR).log().unbind(1)
    logs = own - rendered - (own - rendered).mean(0)
    needed = (1 - _NOISE**2 / (logs.square().mean() + 1e-12)).clamp(min=0)
    gains.copy_((needed * logs).exp())
    sums.mul_(0.5)
