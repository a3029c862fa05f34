"""Fit our lens model to the rays of any COLMAP camera. Only a child process may import this, because of pycolmap."""

import math
from typing import Any

import numpy as np
import pycolmap

from rayloom.geometry.cameras import PROJECTIONS, distortion_from

_GRID = 33
_ROUND_TRIP_PIXELS = 0.01

_Fit = tuple[float, dict[str, Any]]


def fit_lenses(cameras: list[tuple[str, int, int, list[float]]]) -> list[_Fit]:
    """For each model, width, height and parameters: the largest miss in pixels, and a `Camera`'s lens fields."""
    return [
        _best_fit(pycolmap.Camera(model=model, width=w, height=h, params=params)) for model, w, h, params in cameras
    ]


def _best_fit(camera: pycolmap.Camera) -> _Fit:
    grid = np.meshgrid(np.linspace(0, camera.width, _GRID), np.linspace(0, camera.height, _GRID))
    pixels = np.stack(grid, -1).reshape(-1, 2)
    rays = np.column_stack([np.asarray(camera.cam_from_img(pixels)), np.ones(len(pixels))])
    # The corners of a fisheye's image may have no ray.
    real = np.linalg.norm(np.asarray(camera.img_from_cam(rays)) - pixels, axis=1) < _ROUND_TRIP_PIXELS
    if real.mean() < 0.5:
        return math.inf, {}
    return min((_fit(camera, rays[real, :2], pixels[real], kind) for kind in PROJECTIONS), key=lambda fit: fit[0])


def _fit(camera: pycolmap.Camera, slopes: np.ndarray, pixels: np.ndarray, projection: str) -> _Fit:
    """Without its denominator the model is linear in its terms, and in a common scale of the focal lengths."""
    radius = np.linalg.norm(slopes, axis=1, keepdims=True) + 1e-12  # On the axis, atan(r) / r tends to 1.
    x, y = (slopes * np.arctan(radius) / radius if projection == "fisheye" else slopes).T
    rr = x * x + y * y
    shifts = {f"k{power}": (x * rr**power, y * rr**power) for power in range(5)}  # k0 is the scale.
    shifts |= {"p1": (2 * x * y, rr + 2 * y * y), "p2": (rr + 2 * x * x, 2 * x * y)}
    if projection == "fisheye":  # transforms.json can hold these for no other lens.
        shifts |= {"s1": (rr, 0 * rr), "s2": (0 * rr, rr)}
    focal = np.array([camera.focal_length_x, camera.focal_length_y])
    centre = camera.principal_point_x, camera.principal_point_y
    basis = np.column_stack([(np.column_stack(shift) * focal).ravel() for shift in shifts.values()])
    wanted = (pixels - centre).ravel()
    weights = np.linalg.lstsq(basis, wanted)[0]
    miss = np.linalg.norm((basis @ weights - wanted).reshape(-1, 2), axis=1).max()
    linear = dict(zip(("fx", "fy", "cx", "cy"), (*(focal * weights[0]), *centre), strict=True))
    terms = dict(zip(shifts, weights / weights[0], strict=True))
    return miss, linear | {"projection": projection, "distortion": distortion_from(terms)}
