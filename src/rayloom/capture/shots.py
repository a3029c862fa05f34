"""A shot is a photo or a video frame as the scene holds it: upright, sRGB, at training size, and without metadata."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image

from rayloom.scenes.images import Size, jpeg_bytes, write_png
from rayloom.scenes.panoramas import PANORAMA_FROM_FACE, face_of, face_side

MIN_SHOTS = 3
MASKS = "masks"
VIDEO = "video"  # The lens of a video's frames.
UNSTITCHED = "has a 360-degree camera's two circles. Stitch them in the camera's app, and export them equirectangular."
SHARPNESS_SIZE = 640  # Small enough to average out sensor noise, which would pass for detail.


@dataclass(frozen=True)
class Shot:
    file: str
    """Its name in the scene's images folder."""
    source: str
    """What the user knows it as: a path below the input folder, or a place in the video."""
    size: Size
    lens: str
    """Shots of one size that agree in this share their focal length and distortion."""
    focal: float | None
    """In pixels, if the camera recorded it."""
    sharpness: float
    pitch: float | None = None
    """In radians above the horizon, if a drone's gimbal recorded it."""
    mask: str | None = None
    """A file below the same folder, which is bright where its pixels count."""
    outlined: bool = False
    """Whether that mask is the subject's outline, and not a region to ignore."""
    face: str | None = None
    """Which face of a panorama it is. Those have the same `source`, and follow one another."""


def stations(shots: Sequence[Shot]) -> list[list[int]]:
    """The indices of the shots that were taken at once: a photo by itself, or the faces of a panorama."""
    groups = groupby(range(len(shots)), lambda index: shots[index].source if shots[index].face else index)
    return [list(group) for _, group in groups]


def write_shot(picture: Image.Image, folder: Path, name: str) -> str:
    """Write the pixels alone, as JPEG unless some are transparent, and return the file's name."""
    pixels = np.asarray(picture)
    if (pixels[..., 3:] < 255).any():
        write_png(folder / f"{name}.png", pixels * (pixels[..., 3:] > 0))  # What was cut away stays away.
        return f"{name}.png"
    (folder / f"{name}.jpg").write_bytes(jpeg_bytes(pixels[..., :3]))
    return f"{name}.jpg"


def write_shots(picture: Image.Image, mask: np.ndarray | None, folder: Path, shot: Shot, panorama: bool) -> list[Shot]:
    """Write a picture and its uint8 mask under the name in `shot.file`. A panorama gives six shots."""
    if panorama:
        side, pixels, shots = face_side(picture.width), np.asarray(picture), []
        for face in PANORAMA_FROM_FACE:
            part = replace(shot, file=f"{shot.file}_{face}", size=(side, side), focal=side / 2, pitch=None, face=face)
            own = None if mask is None else face_of(mask[..., None], face, side)[..., 0]
            shots += write_shots(Image.fromarray(face_of(pixels, face, side)), own, folder, part, False)
        return shots
    if mask is not None:
        shot = replace(shot, mask=f"{MASKS}/{shot.file}.png")
        (folder / MASKS).mkdir(exist_ok=True)
        write_png(folder / MASKS / f"{shot.file}.png", mask)
    return [replace(shot, file=write_shot(picture, folder, shot.file))]


def fitted(size: tuple[float, float], longest: int) -> Size:
    """`size`, shrunk if need be so that no side exceeds `longest`."""
    scale = min(1, longest / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def shrunk(picture: Image.Image, longest: int) -> Image.Image:
    return picture.resize(fitted(picture.size, longest), Image.Resampling.LANCZOS, reducing_gap=2)


def sharpness(picture: Image.Image) -> float:
    """The strength of fine detail along the axis that has less, since a shake smears only one way.

    It depends on the subject too, so it ranks neighbouring views and says little by itself.
    """
    grey = np.asarray(shrunk(picture.convert("L"), SHARPNESS_SIZE)).astype(np.int16)
    bends = (np.diff(grey, 2, axis).astype(np.float32) for axis in (0, 1))
    return float(min(map(np.linalg.norm, bends)) / np.sqrt(grey.size))
