"""Tone mapping from HDR video (ITU-R BT.2100) to sRGB.

signal: (..., 3) BT.2020 values in 0..1, as stored. light: linear, with a sheet of white paper at 1.
"""

from collections.abc import Callable

import numpy as np

_PAPER_NITS = 203  # ITU-R BT.2408.
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_SRGB_FROM_BT2020 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
_KNEE = 0.7  # Light below this is kept as it is; all above is squeezed into the rest of the range.


def light_from_pq(signal: np.ndarray) -> np.ndarray:
    power = signal ** (32 / 2523)
    return (np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305) * (1e4 / _PAPER_NITS)


def light_from_hlg(signal: np.ndarray) -> np.ndarray:
    """As the reference display of 1,000 nits shows it."""
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return scene * (scene @ _LUMINANCE)[..., None] ** 0.2 * (1000 / _PAPER_NITS)


LIGHT_FROM_SIGNAL: dict[int, Callable[[np.ndarray], np.ndarray]] = {16: light_from_pq, 18: light_from_hlg}
"""By the number that a video gives its transfer function."""


def tone_mapped(light: np.ndarray) -> np.ndarray:
    """uint8 sRGB. One curve serves all frames, so that a surface has the same colour in each."""
    linear = np.maximum(light @ _SRGB_FROM_BT2020.T, 0)
    excess = np.maximum(linear - _KNEE, 0)
    linear += excess / (1 + excess / (1 - _KNEE)) - excess
    encoded = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return np.rint(255 * encoded).astype(np.uint8)
