"""Evening out exposure and white balance between photos, so that the field need not explain them with floaters.

Each photo has a gain for each channel: the ratio of its pixels' sum to that of what was rendered for them. Training
divides it out. The gains average to 1, so new views, test views among them, get the capture's typical exposure.
"""

import numpy as np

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
        """Estimate the gains anew, and let the evidence fade."""
        own, rendered = np.log(self.sums.clip(0) + _PRIOR).transpose(1, 0, 2)
        logs = own - rendered - np.mean(own - rendered, 0)
        needed = max(0, 1 - _NOISE**2 / (np.mean(logs**2) + 1e-12))
        self.gains[:] = np.exp(needed * logs)
        self.sums *= 0.5
