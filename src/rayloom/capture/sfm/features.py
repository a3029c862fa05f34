"""SIFT features of one image."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageChops
from scipy.ndimage import minimum_filter

from rayloom.capture.sfm.sampling import grey_of
from rayloom.capture.sfm.sift import sift
from rayloom.scenes.images import opened

_MAX_ENLARGEMENT = 2.0  # Enlarging lets SIFT see the finest detail. Beyond twice there is none left.
_MASK_MARGIN = 7


@dataclass(frozen=True)
class Search:
    """How hard to look."""

    pixels: int
    """The image is shrunk or enlarged to this area."""
    contrast: float
    """The faintest blob that counts."""
    most: int


class Features(NamedTuple):
    """The most prominent come first."""

    positions: np.ndarray
    """float32 (n, 2) in pixels of the image file."""
    descriptors: np.ndarray
    """uint8 (n, 128), of length 512."""
    colours: np.ndarray
    """uint8 (n, 3)."""

    def only(self, kept: np.ndarray) -> "Features":
        return Features(*(values[kept] for values in self))

    def cells(self, along: int) -> np.ndarray:
        """The number of each one's cell, in a square grid with so many cells `along` the longer side."""
        return (self.positions * along // self.positions.max(initial=1)) @ (1, along + 1)


def find_features(path: Path, search: Search, mask: Path | None = None) -> Features:
    """There are none where the `mask` is dark."""
    with opened(path) as file:
        picture = file.copy()
    if mask:
        with opened(mask) as file:
            usable = file.convert("L")
        picture = picture.convert("RGBA")
        picture.putalpha(ImageChops.darker(picture.getchannel("A"), usable))
    box = _round_the_subject(picture) if picture.mode == "RGBA" else (0, 0, *picture.size)
    grey = grey_of(picture).crop(box)
    scale = min(_MAX_ENLARGEMENT, math.sqrt(search.pixels / (grey.width * grey.height)))
    size = math.ceil(grey.width * scale), math.ceil(grey.height * scale)
    found, descriptors = sift(np.asarray(grey.resize(size, Image.Resampling.BICUBIC)), search.contrast, search.most)
    positions = (found * np.divide(grey.size, size) + box[:2]).astype(np.float32)
    columns, rows = positions.astype(int).clip(0, np.subtract(picture.size, 1)).T
    features = Features(positions, descriptors, np.asarray(picture)[rows, columns, :3])
    # The mask's own edge makes blobs too.
    return features.only(minimum_filter(np.asarray(usable), _MASK_MARGIN)[rows, columns] > 0) if mask else features


def _round_the_subject(rgba: Image.Image) -> tuple[int, int, int, int]:
    """The box of what is not transparent. The search's pixels all go to that, and so find finer features."""
    left, top, right, bottom = rgba.getbbox() or (0, 0, *rgba.size)
    margin = max(rgba.size) // 50
    return (
        max(0, left - margin),
        max(0, top - margin),
        min(rgba.width, right + margin),
        min(rgba.height, bottom + margin),
    )
