"""Cameras: a pose, an image size and a lens.

Camera axes are OpenCV's: x right, y down, looking along +z. Pixel (i, j) has its centre at (i + 0.5, j + 0.5).
Poses stay in float64 until they have been moved next to the origin.

A ray at angle a from the axis meets the ideal image at radius r = tan(a) in a perspective camera, r = a in a fisheye.
Distortion then moves that point (x, y), before the focal lengths and the principal point make it a pixel:

    radial = (1 + k1 r^2 + k2 r^4 + k3 r^6 + k4 r^8) / (1 + d1 r^2 + d2 r^4 + d3 r^6)
    x' = x radial + 2 p1 x y + p2 (r^2 + 2 x^2) + s1 r^2
    y' = y radial + 2 p2 x y + p1 (r^2 + 2 y^2) + s2 r^2
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from rayloom.base.errors import RayloomError

MAX_PIXELS = 250_000_000
PROJECTIONS = ("perspective", "fisheye")
DISTORTION_TERMS = ("k1", "k2", "k3", "k4", "p1", "p2", "s1", "s2", "d1", "d2", "d3")
_FLIP_Y_AND_Z = np.diag([1.0, -1.0, -1.0, 1.0])


@dataclass(frozen=True, eq=False)
class Camera:
    """A pose (4x4 or 3x4, camera to world), an image size, and focal lengths and a principal point in pixels.

    `distortion` follows the order of `DISTORTION_TERMS`. Zeros at its end are dropped, so a pinhole's is empty.
    """

    world_from_camera: np.ndarray
    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    projection: str = "perspective"
    distortion: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "world_from_camera", _checked_pose(self.world_from_camera))
        object.__setattr__(self, "distortion", _checked_distortion(self.distortion))
        for name in ("width", "height"):
            size = _checked_number(name, getattr(self, name))
            if size < 1 or not size.is_integer():
                raise RayloomError(f"A camera's {name} must be a positive whole number, not {size:g}.")
            object.__setattr__(self, name, int(size))
        if self.width * self.height > MAX_PIXELS:
            raise RayloomError(f"{self.width}x{self.height} is over the limit of 250 megapixels an image.")
        for name in ("fx", "fy", "cx", "cy"):
            object.__setattr__(self, name, _checked_number(name, getattr(self, name)))
        if min(self.fx, self.fy) <= 0:
            raise RayloomError(f"A camera's focal lengths must be positive, not {self.fx:g} and {self.fy:g}.")
        if not isinstance(self.projection, str) or self.projection not in PROJECTIONS:
            raise RayloomError(f"A camera's projection is {' or '.join(PROJECTIONS)}, not {self.projection!r:.40}.")

    @classmethod
    def centred(cls, world_from_camera: np.ndarray, width: int, height: int, fov_x: float) -> Self:
        """A camera with square pixels and a full horizontal angle of view of `fov_x` radians."""
        if not 0 < fov_x < math.pi:
            raise RayloomError(f"An angle of view must lie between 0 and pi radians, not {fov_x}.")
        focal = width / 2 / math.tan(fov_x / 2)
        return cls(world_from_camera, width, height, focal, focal, width / 2, height / 2)

    @property
    def is_pinhole(self) -> bool:
        return self.projection == "perspective" and not self.distortion

    @property
    def position(self) -> np.ndarray:
        return self.world_from_camera[:3, 3]

    @property
    def forward(self) -> np.ndarray:
        return self.world_from_camera[:3, 2]

    @property
    def up(self) -> np.ndarray:
        return -self.world_from_camera[:3, 1]

    def resized(self, width: int, height: int) -> Self:
        """The same view on another grid of pixels."""
        x, y = width / self.width, height / self.height
        return replace(self, width=width, height=height, fx=self.fx * x, fy=self.fy * y, cx=self.cx * x, cy=self.cy * y)

    def downscaled(self, factor: float) -> Self:
        if not 0 < factor < math.inf:
            raise RayloomError(f"A camera can be downscaled only by a positive factor, not {factor}.")
        return self.resized(max(1, round(self.width / factor)), max(1, round(self.height / factor)))

    def posed(self, world_from_camera: np.ndarray) -> Self:
        return replace(self, world_from_camera=world_from_camera)

    def moved(self, new_from_world: np.ndarray) -> Self:
        """The same camera in a frame that differs by a rotation, a shift and a uniform scale."""
        return replace(self, world_from_camera=new_from_world @ self.world_from_camera)


def distortion_from(terms: Mapping[str, float]) -> tuple[float, ...]:
    """A camera's `distortion` from the terms that are not zero, by name."""
    return tuple(terms.get(name, 0.0) for name in DISTORTION_TERMS)


def same_place(a: Camera, b: Camera) -> bool:
    return np.allclose(a.world_from_camera, b.world_from_camera, rtol=1e-9, atol=1e-6)


def pixels_showing(camera: Camera, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which points are in view, were the camera a pinhole; and of those, their pixels' flat indices and depths."""
    pose = camera.world_from_camera.astype(points.dtype)
    x, y, z = pose[:3, :3].T @ (points - pose[:3, 3]).T
    ahead = z.clip(1e-9)
    columns, rows = x / ahead * camera.fx + camera.cx, y / ahead * camera.fy + camera.cy
    shown = (z > 0) & (columns >= 0) & (columns < camera.width) & (rows >= 0) & (rows < camera.height)
    return shown, rows[shown].astype(int) * camera.width + columns[shown].astype(int), z[shown]


def swap_opengl_axes(world_from_camera: ArrayLike) -> np.ndarray:
    """Convert a pose between OpenGL's camera axes (y up, looking along -z) and ours. It is its own inverse."""
    return _checked_pose(world_from_camera) @ _FLIP_Y_AND_Z


def look_at(position: ArrayLike, target: ArrayLike, up: ArrayLike = (0, 0, 1)) -> np.ndarray:
    """`world_from_camera` for a camera at `position` that faces `target`."""
    position = np.asarray(position, float)
    offset = np.asarray(target, float) - position
    if not 0 < np.linalg.norm(offset) < math.inf:
        raise RayloomError("A camera cannot face its own position. Give a finite target some way from it.")
    forward = unit(offset)
    right = np.cross(forward, np.asarray(up, float))
    if np.linalg.norm(right) < 1e-9:  # Looking straight up or down, any roll will do.
        right = np.cross(forward, np.eye(3)[np.argmin(abs(forward))])
    right = unit(right)
    return _checked_pose(np.column_stack([right, np.cross(forward, right), forward, position]))


def unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector, axis=-1, keepdims=True)


def _finite_array(values: ArrayLike) -> np.ndarray | None:
    try:
        array = np.array(values, np.float64)
    except (TypeError, ValueError, OverflowError):
        return None
    return array if np.isfinite(array).all() else None


def _checked_number(name: str, value: float) -> float:
    number = _finite_array(value)
    if number is None or number.ndim:
        raise RayloomError(f"A camera's {name} must be a finite number, not {value!r:.40}.")
    return float(number)


def _checked_distortion(values: ArrayLike) -> tuple[float, ...]:
    terms = _finite_array(values)
    if terms is None or terms.ndim != 1 or len(terms) > len(DISTORTION_TERMS):
        raise RayloomError(f"A camera's distortion must list finite numbers for {' '.join(DISTORTION_TERMS)} at most.")
    return tuple(terms[: terms.nonzero()[0].max(initial=-1) + 1].tolist())


def _checked_pose(matrix: ArrayLike) -> np.ndarray:
    """A rigid 4x4 copy of `matrix`. A uniform scale, as Blender exports for a scaled camera object, is removed."""
    pose = _finite_array(matrix)
    if pose is None or pose.shape not in ((3, 4), (4, 4)):
        raise RayloomError("A camera pose must be a 4x4 or 3x4 matrix of finite numbers.")
    if len(pose) == 4 and abs(pose[3] - (0, 0, 0, 1)).max() > 1e-4:
        raise RayloomError("A camera pose must end with the row 0 0 0 1. Is it transposed?")
    with np.errstate(all="ignore"):  # Absurd numbers overflow, and are refused all the same.
        determinant = np.linalg.det(pose[:3, :3])
        rotation = pose[:3, :3] / np.cbrt(determinant)
        skew = abs(rotation.T @ rotation - np.eye(3)).max()
    if not (determinant > 0 and skew <= 0.02):  # Loose enough for poses written to two or three digits.
        raise RayloomError("A camera pose must hold a rotation, but this one is mirrored, sheared or flat.")
    return np.vstack([np.column_stack([rotation, pose[:3, 3]]), (0, 0, 0, 1)])
