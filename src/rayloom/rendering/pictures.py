"""Showing a frame's depth and normals as colours."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from rayloom.geometry.cameras import Camera
from rayloom.rendering.frames import Frame
from rayloom.rendering.model import Renderer
from rayloom.rendering.probes import probe_depth


def depth_range(renderer: Renderer, cameras: Sequence[Camera]) -> tuple[float, float]:
    """A near and a far that suit all the cameras, so that colours hold still from frame to frame."""
    depths = probe_depth(renderer, cameras, views=8, side=48).depths
    near, far = np.quantile(depths, [0.01, 0.97]).tolist() if len(depths) else (1.0, 2.0)
    return near, max(far, 1.01 * near)


def depth_picture(frame: Frame, near: float, far: float) -> np.ndarray:
    """Red when near and blue when far, evenly in 1 / depth, over black."""
    with np.errstate(divide="ignore"):
        share = (near * far / frame.depth - near) / (far - near)
    return _faded(_rainbow().take((share.clip(0, 1) * 255).astype(np.uint8), 0), frame)


def normal_picture(frame: Frame, normals: np.ndarray) -> np.ndarray:
    """x, y and z from -1 to 1 as red, green and blue, over black."""
    return _faded(127.5 * (normals + 1), frame)


def _faded(colours: np.ndarray, frame: Frame) -> np.ndarray:
    return (colours * frame.alpha.clip(0, 1)[..., None] + 0.5).astype(np.uint8)


@cache
def _rainbow() -> np.ndarray:
    from matplotlib import colormaps  # Slow to import.

    return colormaps["turbo"](np.linspace(0.05, 0.95, 256), bytes=True)[:, :3]
