"""Telling the sky from surfaces. It has no parallax, so a model puts it at any depth, often just above the roofs."""

import numpy as np
from scipy import ndimage

from rayloom.geometry.cameras import Camera
from rayloom.rendering.frames import render_frame
from rayloom.rendering.model import Renderer

_SIDE = 96  # Of the picture in which it is sought.
_SMOOTH = 24  # The most by which levels differ within 3x3 of those pixels.
_LEAST_SHARE, _MOST_BELOW = 0.005, 0.1  # Of the picture; and of a patch, below the horizon.
_ALIKE = 20  # In levels: a gap between branches is sky if it has so nearly a colour of the open sky.


def sky_in(renderer: Renderer, camera: Camera, view: Camera, rgb: np.ndarray) -> np.ndarray:
    """Which pixels of `rgb` are sky. It is the picture of `view`, a pinhole that shows a part of what `camera` does."""
    if renderer.space.kind == "object":
        return np.zeros(rgb.shape[:2], bool)
    whole = Camera(camera.world_from_camera, camera.width, camera.height, camera.fx, camera.fy, camera.cx, camera.cy)
    whole = whole.downscaled(max(1, max(whole.width, whole.height) / _SIDE))
    if not (above := above_horizon(whole, renderer.space.up)).any():
        return np.zeros(rgb.shape[:2], bool)
    found = ndimage.binary_dilation(_open_sky(render_frame(renderer, whole).rgb, above), iterations=3)
    (xs, ys), last = _slopes(view), np.subtract(found.shape, 1)
    rows, columns = (ys * whole.fy + whole.cy).clip(0, last[0]), (xs * whole.fx + whole.cx).clip(0, last[1])
    return found[rows.astype(int), columns.astype(int)] & is_sky_coloured(rgb)


def _slopes(camera: Camera) -> tuple[np.ndarray, np.ndarray]:
    rows, columns = np.ogrid[: camera.height, : camera.width]
    return (columns + 0.5 - camera.cx) / camera.fx, (rows + 0.5 - camera.cy) / camera.fy


def above_horizon(camera: Camera, up: np.ndarray) -> np.ndarray:
    (xs, ys), (right, down, forward) = _slopes(camera), up @ camera.world_from_camera[:3, :3]
    return xs * right + ys * down + forward > 0


def is_sky_coloured(rgb: np.ndarray) -> np.ndarray:
    """Blue, or a white that is not warm."""
    red, green, blue = np.moveaxis(rgb[..., :3].astype(np.int16), -1, 0)
    return (blue >= green - 6) & (((blue > 110) & (blue > red + 10)) | ((red > 190) & (blue >= red - 4)))


def open_patches(rgb: np.ndarray, coloured: np.ndarray, above: np.ndarray) -> np.ndarray:
    """Smooth patches of the sky's colour that run out of the picture. One that goes on below the horizon is a wall."""
    contrast = ndimage.morphological_gradient(rgb, (3, 3, 1)).max(2)
    patches, count = ndimage.label(coloured & (contrast <= _SMOOTH))
    sizes, below = (np.bincount(part.ravel(), minlength=count + 1) for part in (patches, patches[~above]))
    high, leaves = below <= _MOST_BELOW * sizes, np.zeros(count + 1, bool)
    leaves[patches[[0, -1]]] = leaves[patches[:, [0, -1]]] = True
    high[0] = False
    return (high & leaves & (sizes > _LEAST_SHARE * patches.size))[patches]


def _open_sky(rgb: np.ndarray, above: np.ndarray) -> np.ndarray:
    if not (sky := open_patches(rgb, is_sky_coloured(rgb), above)).any():
        return sky
    colours = rgb[sky][:: 1 + sky.sum() // 32].astype(np.int16)
    return sky | (above & (abs(rgb[:, :, None] - colours).max(3).min(2) <= _ALIKE))
