"""Reading grey pictures, and patches of them under affine warps.

warps: (n, 2, 3), from a patch's (x, y, 1) to pixels, whose centres are at halves. places: (3, samples) of (x, y, 1).
"""

import numpy as np
from PIL import Image


def grey_of(picture: Image.Image) -> Image.Image:
    """What is transparent becomes mid-grey."""
    grey = picture.convert("L")
    return Image.composite(grey, Image.new("L", grey.size, 128), picture) if picture.mode == "RGBA" else grey


def square(side: int) -> np.ndarray:
    """The places of a centred grid with unit spacing, row by row."""
    y, x = np.indices((side, side)).reshape(2, -1) - (side - 1) / 2
    return np.array([x, y, np.ones_like(x)], np.float32)


def sampled(picture: np.ndarray, warps: np.ndarray, places: np.ndarray) -> np.ndarray:
    """(n, samples) of a float32 picture, bilinearly, with its edges continued."""
    (height, width), pixels = picture.shape, picture.ravel()
    x, y = (warps.swapaxes(0, 1) - (0, 0, 0.5)).astype(np.float32) @ places
    x.clip(0, width - 1, x)
    y.clip(0, height - 1, y)
    left, top = np.floor(x), np.floor(y)
    x -= left
    y -= top
    index = (top.astype(np.int32) * width + left.astype(np.int32)).astype(np.intp)
    a, b, c, d = (pixels[min(step, len(pixels) - 1) :].take(index, mode="clip") for step in (0, 1, width, width + 1))
    return _lerp(_lerp(a, b, x), _lerp(c, d, x), y)


def _lerp(low: np.ndarray, high: np.ndarray, fraction: np.ndarray) -> np.ndarray:
    """Overwrites `high`, which spares the cache."""
    high -= low
    high *= fraction
    high += low
    return high
